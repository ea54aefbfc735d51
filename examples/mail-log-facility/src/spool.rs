//! Every user's notes in memory, kept in step with the Maildirs on disk.
//!
//! Whatever here touches the disk must run under the generic ID, which owns the spool.

use std::collections::{HashMap, HashSet};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};

use crate::compose::compose;
use crate::directory::{Directory, if_present};
use crate::mailbox::Mailbox;
use crate::maildir::{self, Folder};
use crate::note::one_line;
use crate::notices;
use crate::watcher::{Stale, Watcher};

/// `send` refuses to fill a mailbox beyond these.
const MAX_MAILBOX_NOTES: usize = 1_000_000;
const MAX_MAILBOX_BYTES: usize = 2 << 30;

pub struct Spool {
    path: PathBuf,
    watcher: Watcher,
    mailboxes: HashMap<String, Mailbox>,
    /// Why a Maildir could not be read. It is tried again at its owner's next request.
    unreadable: HashMap<String, String>,
    /// Maildirs that inotify had no room for. They are read at each of their owner's requests.
    unwatched: HashSet<String>,
    /// Whether the first load is over, so any further note is announced.
    loaded: bool,
}

impl Spool {
    /// Reads all the notes of all users.
    pub fn load(path: &Path) -> Result<Self> {
        // The working directory changes with each caller.
        let path = std::path::absolute(path)?;
        Self::catch_up(path, HashMap::new())
    }

    /// Calls `fork`, which may return in many processes and much later. They share the notes, but
    /// each needs an inotify instance of its own, and reads what has changed meanwhile.
    pub fn share<E>(self, fork: impl FnOnce() -> Result<(), E>) -> Result<Self>
    where
        anyhow::Error: From<E>,
    {
        drop(self.watcher);
        fork()?;
        Self::catch_up(self.path, self.mailboxes)
    }

    fn catch_up(path: PathBuf, mailboxes: HashMap<String, Mailbox>) -> Result<Self> {
        open(&path)?;
        let mut spool = Self {
            watcher: Watcher::new(&path)?,
            path,
            mailboxes,
            unreadable: HashMap::new(),
            unwatched: HashSet::new(),
            loaded: false,
        };
        spool.watcher.overflowed = true;
        spool.refresh_all()?;
        spool.loaded = true;
        Ok(spool)
    }

    /// Brings every mailbox up to date, and notifies the owners of new notes.
    pub fn refresh_all(&mut self) -> Result<()> {
        self.watcher.collect()?;
        if std::mem::take(&mut self.watcher.overflowed) {
            let on_disk = open(&self.path)?
                .names()?
                .into_iter()
                .filter_map(|name| name.into_string().ok());
            for user in on_disk.chain(self.mailboxes.keys().cloned()) {
                self.watcher.stale.entry(user).or_default().all = true;
            }
        }
        for (user, stale) in std::mem::take(&mut self.watcher.stale) {
            self.update(&user, stale);
        }
        Ok(())
    }

    /// Whether changes have been seen, but not yet read. The descriptor no longer shows those.
    pub fn has_backlog(&self) -> bool {
        self.watcher.overflowed || !self.watcher.stale.is_empty()
    }

    /// Whether the user's mailbox needs [`Self::refresh`]. Any identity may ask.
    pub fn is_stale(&mut self, user: &str) -> Result<bool> {
        self.watcher.collect()?;
        if self.watcher.overflowed
            || self.unreadable.contains_key(user)
            || self.unwatched.contains(user)
        {
            self.watcher.stale.entry(user.to_owned()).or_default().all = true;
        }
        Ok(self.watcher.stale.contains_key(user))
    }

    /// Brings one mailbox up to date, so that a caller neither waits nor pays for others' mail.
    pub fn refresh(&mut self, user: &str) {
        if let Some(stale) = self.watcher.stale.remove(user) {
            self.update(user, stale);
        }
    }

    /// The user's notes, from memory. `None` if the user has no Maildir yet.
    pub fn mailbox(&self, user: &str) -> Result<Option<&Mailbox>> {
        match self.unreadable.get(user) {
            Some(cause) => Err(anyhow::anyhow!(
                "can't read your Maildir: {cause}; ask the operator to repair it"
            )),
            None => Ok(self.mailboxes.get(user)),
        }
    }

    /// Puts a note on disk. Every shell, this one too, then learns of it through inotify.
    pub fn deliver(&self, sender: &str, recipient: &str, message: &[u8]) -> Result<()> {
        let now = since_epoch();
        let note = compose(sender, message, now.as_secs() as i64);
        let full = self.mailboxes.get(recipient).is_some_and(|mailbox| {
            mailbox.places().len() >= MAX_MAILBOX_NOTES
                || mailbox.bytes() + note.len() > MAX_MAILBOX_BYTES
        });
        ensure!(
            !full,
            "the mailbox of {recipient} is full; send the note again when there is room"
        );
        maildir::deliver(&open(&self.path)?, recipient, &note, now)
            .with_context(|| format!("can't store the note for {recipient}"))
    }

    /// Removes the files of interrupted deliveries, and counts them.
    pub fn clean_up(self) -> Result<usize> {
        let (spool, now) = (open(&self.path)?, since_epoch());
        let swept = self.mailboxes.keys().map(|user| {
            if_present(
                spool
                    .child(user)
                    .and_then(|maildir| maildir::sweep(&maildir, now)),
            )
            .unwrap_or_else(|error| {
                log_error("clean", &self.path.join(user).join("tmp"), &error);
                None
            })
            .unwrap_or(0)
        });
        Ok(swept.sum())
    }

    /// How many notes there are, and in how many Maildirs.
    pub fn counts(&self) -> (usize, usize) {
        (
            self.mailboxes
                .values()
                .map(|mailbox| mailbox.notes().len())
                .sum(),
            self.mailboxes.len(),
        )
    }

    fn update(&mut self, user: &str, stale: Stale) {
        self.unreadable.remove(user);
        if let Err(error) = self.read_maildir(user, stale) {
            log_error("read the Maildir", &self.path.join(user), &error);
            self.unreadable.insert(user.to_owned(), error.to_string());
        }
    }

    fn read_maildir(&mut self, user: &str, mut stale: Stale) -> io::Result<()> {
        let spool = Directory::open(&self.path)?;
        let Some(maildir) = if_present(spool.child(user))? else {
            self.mailboxes.remove(user);
            return Ok(());
        };
        if stale.all {
            // Watches come before the listing, so that no note falls between the two.
            self.watch(user);
        }
        let mailbox = self.mailboxes.entry(user.to_owned()).or_default();
        let mut folders = HashMap::new();
        for folder in Folder::ALL {
            let Some(directory) = if_present(maildir.child(folder.name()))? else {
                continue;
            };
            if stale.all {
                stale
                    .places
                    .extend(directory.names()?.into_iter().map(|name| (folder, name)));
            }
            folders.insert(folder, directory);
        }
        if stale.all {
            stale.places.extend(mailbox.places().cloned());
        }

        let mut news = Vec::new();
        for place in stale.places {
            let (folder, name) = &place;
            if let (false, Some(directory), Some(old)) =
                (self.loaded, folders.get(folder), mailbox.at(&place))
                && maildir::is_unchanged(directory, name, old)
            {
                continue;
            }
            let note = folders.get(folder).and_then(|directory| {
                if_present(maildir::read(directory, name).map(Rc::new)).unwrap_or_else(|error| {
                    log_error(
                        "read the note",
                        &self.path.join(user).join(folder.name()).join(name),
                        &error,
                    );
                    None
                })
            });
            // A file that is written in place is empty at first.
            let known = mailbox
                .at(&place)
                .is_some_and(|old| !old.1.bytes.is_empty());
            if self.loaded && *folder == Folder::New && !known {
                news.extend(note.clone().filter(|note| !note.1.bytes.is_empty()));
            }
            mailbox.set(place, note);
        }
        news.sort_by(|a, b| a.0.cmp(&b.0));
        if let Err(error) = notices::announce(&spool, user, &news) {
            log_error("notify the owner of", &self.path.join(user), &error);
        }
        Ok(())
    }

    fn watch(&mut self, user: &str) {
        self.unwatched.remove(user);
        let maildir = self.path.join(user);
        for folder in [None, Some(Folder::New), Some(Folder::Cur)] {
            let path = folder.map_or(maildir.clone(), |folder| maildir.join(folder.name()));
            if let Err(error) = if_present(self.watcher.watch(&path, user, folder)) {
                log_error("watch", &path, &error);
                self.unwatched.insert(user.to_owned());
            }
        }
    }
}

/// Readable when something in the spool has changed.
impl AsFd for Spool {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.watcher.as_fd()
    }
}

fn open(spool: &Path) -> Result<Directory> {
    Directory::open(spool).with_context(|| {
        format!(
            "can't open the spool {}, which must be a directory that belongs to the generic ID",
            spool.display()
        )
    })
}

fn log_error(action: &str, path: &Path, error: &io::Error) {
    let advice = match error.kind() {
        io::ErrorKind::PermissionDenied => {
            "; everything in the spool must belong to the generic ID"
        }
        io::ErrorKind::StorageFull if action == "watch" => {
            "; raise the sysctl fs.inotify.max_user_watches"
        }
        _ => "",
    };
    eprintln!(
        "mlf: can't {action} {}: {error}{advice}",
        one_line(&path.to_string_lossy())
    );
}

fn since_epoch() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

#[cfg(test)]
mod tests;
