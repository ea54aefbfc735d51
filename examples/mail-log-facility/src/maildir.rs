//! The Maildir format on disk: reading a note, delivering one, and sweeping up after crashes.

use std::ffi::{OsStr, OsString};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use rustix::fs::{AtFlags, OFlags, linkat, statat, unlinkat};

use crate::directory::Directory;
use crate::note::Note;

const MAX_NOTE_BYTES: u64 = 256 << 20;
/// By Maildir's convention, a delivery that began this long ago has died.
const ABANDONED_AFTER: Duration = Duration::from_hours(36);

/// Where a Maildir keeps delivered notes. A mail reader moves them from `new` to `cur`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Folder {
    New,
    Cur,
}

impl Folder {
    /// The folders in the order in which notes move, so that a scan misses no note that is moved meanwhile.
    pub const ALL: [Self; 2] = [Self::New, Self::Cur];

    pub fn name(self) -> &'static str {
        match self {
            Self::New => "new",
            Self::Cur => "cur",
        }
    }
}

/// Identifies a note through moves and changes of its flags, and sorts by time of delivery.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct NoteId {
    delivered: (i64, i64),
    /// The file's name, less its flags.
    pub unique: OsString,
    inode: u64,
}

/// Whether the file is still the one that a note was read from.
pub fn is_unchanged(folder: &Directory, name: &OsStr, (id, note): &(NoteId, Note)) -> bool {
    rustix::fs::statat(folder, name, rustix::fs::AtFlags::SYMLINK_NOFOLLOW).is_ok_and(|file| {
        (file.st_ino, file.st_size) == (id.inode, note.bytes.len() as i64)
            && (file.st_mtime, file.st_mtime_nsec as i64) == id.delivered
    })
}

pub fn read(folder: &Directory, name: &OsStr) -> io::Result<(NoteId, Note)> {
    let file = folder.file(name, OFlags::RDONLY)?;
    let metadata = file.metadata()?;
    if metadata.len() > MAX_NOTE_BYTES {
        return Err(io::Error::other(format!(
            "it is larger than {} MiB",
            MAX_NOTE_BYTES >> 20
        )));
    }
    let mut bytes = Vec::with_capacity(metadata.len() as usize);
    file.take(metadata.len()).read_to_end(&mut bytes)?;
    let unique = name
        .as_bytes()
        .split(|byte| *byte == b':')
        .next()
        .unwrap_or_default();
    let id = NoteId {
        delivered: (metadata.mtime(), metadata.mtime_nsec()),
        unique: OsStr::from_bytes(unique).to_owned(),
        inode: metadata.ino(),
    };
    Ok((id, Note::new(bytes, metadata.mtime())))
}

/// Stores a note for `user`. On success it is on disk, whole, and survives a power cut.
pub fn deliver(spool: &Directory, user: &str, note: &[u8], now: Duration) -> io::Result<()> {
    let maildir = spool.make_child(user)?;
    let (tmp, new) = (
        maildir.make_child("tmp")?,
        maildir.make_child(Folder::New.name())?,
    );
    maildir.make_child(Folder::Cur.name())?;

    let name = format!(
        "{}.M{:06}P{}.mlf",
        now.as_secs(),
        now.subsec_micros(),
        std::process::id()
    );
    let mut file = tmp.file(&name, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?;
    let delivered = (|| {
        file.write_all(note)?;
        file.sync_all()?;
        // Unlike a rename, a link never replaces another note.
        linkat(&tmp, &name, &new, &name, AtFlags::empty())?;
        new.sync()
    })();
    // If this fails, a later sweep removes the file.
    let _ = unlinkat(&tmp, &name, AtFlags::empty());
    delivered
}

/// Removes what interrupted deliveries left in `tmp`, and counts it.
pub fn sweep(maildir: &Directory, now: Duration) -> io::Result<usize> {
    let tmp = maildir.child("tmp")?;
    let cutoff = now.saturating_sub(ABANDONED_AFTER).as_secs() as i64;
    let abandoned = |name: &&OsString| {
        statat(&tmp, *name, AtFlags::SYMLINK_NOFOLLOW)
            .is_ok_and(|stat| stat.st_mtime.max(stat.st_atime) < cutoff)
    };
    Ok(tmp
        .names()?
        .iter()
        .filter(abandoned)
        .filter(|name| unlinkat(&tmp, *name, AtFlags::empty()).is_ok())
        .count())
}
