//! Gives the store an account of its own, and the files that are its.
//!
//! The state directory stays root's. Its group is the store's, which may add files to it, and the
//! sticky bit keeps root's own files there from being replaced.

use std::collections::HashSet;
use std::fs::{self, File, Permissions};
use std::hash::BuildHasher;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::Path;

use anyhow::{Context, bail, ensure};
use multitrans_daemon::store_id;
use multitrans_os::identity::User;
use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags, openat, statat};

use crate::launch_spec::ceiling::store_ids;

/// All that the store keeps in the state directory. An operator may keep other files there.
const ENTRIES: [&str; 17] = [
    "usage.db",
    "usage.db-wal",
    "usage.db-shm",
    "usage.db-journal",
    "usage.reserve",
    "audit.db",
    "audit.db-wal",
    "audit.db-shm",
    "audit.db-journal",
    "logs.db",
    "logs.db-wal",
    "logs.db-shm",
    "logs.db-journal",
    "queue",
    "queue.last-run",
    "shared-queue",
    "shared-queue.last-run",
];

/// Picks an id that no process has, nor any local account. It follows from the state directory, so
/// that each scheduler on a host has its own, and keeps it from one start to the next. May block.
pub fn choose_account(state_dir: &Path) -> anyhow::Result<User> {
    let [high, low] = &store_id::RANGES;
    let range = store_ids().with_context(|| {
        format!("the store process needs a uid and gid of its own, but this container maps neither {high:?} nor {low:?}; map one of them, or run the scheduler without root")
    })?;
    let directory = File::open(state_dir)?;
    wait_for_last_store(&directory);
    let state = directory.metadata()?;
    let first = rustc_hash::FxBuildHasher.hash_one((state.dev(), state.ino())) as usize
        % range.clone().count();
    let taken = ids_in_use();
    let mut candidates = range.clone().skip(first).chain(range.clone());
    let id = candidates.find(|id| !taken.contains(id));
    id.map(store_id::account).with_context(|| {
        format!("every uid in {range:?} is in use, and the store process needs one of its own")
    })
}

/// A killed scheduler's store outlives it for a moment, and has the id that we would choose.
fn wait_for_last_store(directory: &File) {
    for _ in 0..400 {
        if !matches!(directory.try_lock(), Err(fs::TryLockError::WouldBlock)) {
            break;
        }
        std::thread::sleep(std::time::Duration::from_millis(5));
    }
    let _ = directory.unlock();
}

/// The network's directory is not asked, so that its outage can't hold up the start. Admission
/// refuses any account with an id in the store's range.
fn ids_in_use() -> HashSet<u32> {
    let mut ids = HashSet::new();
    for file in ["/etc/passwd", "/etc/group"] {
        let text = String::from_utf8_lossy(&fs::read(file).unwrap_or_default()).into_owned();
        ids.extend(
            text.lines()
                .filter_map(|line| line.split(':').nth(2)?.parse::<u32>().ok()),
        );
    }
    let processes = procfs::process::all_processes()
        .into_iter()
        .flatten()
        .flatten();
    for status in processes.filter_map(|process| process.status().ok()) {
        if !status.state.starts_with('Z') {
            ids.extend([
                status.ruid,
                status.euid,
                status.suid,
                status.rgid,
                status.egid,
                status.sgid,
            ]);
            ids.extend(status.groups);
        }
    }
    ids
}

/// Makes the store's files `id`'s alone, whoever wrote them: an earlier release, or root restoring
/// a backup. May block.
pub fn hand_over_files(state_dir: &Path, id: u32) -> anyhow::Result<()> {
    let failed = |name: &str| {
        format!(
            "can't give {} to the store's account",
            state_dir.join(name).display()
        )
    };
    let directory = File::open(state_dir).with_context(|| failed(""))?;
    let share = || {
        let mode = directory.metadata()?.mode();
        fchown(&directory, None, Some(id))?;
        directory.set_permissions(Permissions::from_mode(mode | 0o1070))
    };
    share().with_context(|| failed(""))?;
    for name in ENTRIES {
        hand_over(directory.as_fd(), name.as_ref(), id, true).with_context(|| failed(name))?;
    }
    Ok(())
}

/// A store that was taken over may have left links to files that are not its own. So only root's
/// links in the state directory itself are followed, and the store can't make or move those.
fn hand_over(
    parent: BorrowedFd<'_>,
    name: &std::ffi::OsStr,
    id: u32,
    is_top: bool,
) -> anyhow::Result<()> {
    let entry = match statat(parent, name, AtFlags::SYMLINK_NOFOLLOW) {
        Err(rustix::io::Errno::NOENT) => return Ok(()),
        entry => entry?,
    };
    let follow = match FileType::from_raw_mode(entry.st_mode) {
        FileType::Symlink if is_top && entry.st_uid == 0 && entry.st_nlink == 1 => OFlags::empty(),
        FileType::RegularFile => OFlags::NOFOLLOW,
        FileType::Directory if is_top => OFlags::NOFOLLOW,
        _ => return Ok(()),
    };
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC | follow;
    let file = match openat(parent, name, flags, Mode::empty()) {
        // A link to a disk that is not mounted. The store reports that the queue is missing.
        Err(rustix::io::Errno::NOENT) => return Ok(()),
        opened => File::from(opened?),
    };
    let metadata = file.metadata()?;
    if !metadata.is_dir() && !metadata.is_file() {
        bail!("it is neither a file nor a directory");
    }
    if (metadata.uid(), metadata.gid()) != (id, id) {
        ensure!(
            metadata.is_dir() || metadata.nlink() == 1,
            "{} has another hard link; replace it with a copy",
            multitrans_protocol::text::printable(&name.to_string_lossy())
        );
        fchown(&file, Some(id), Some(id))?;
    }
    // The queue takes a needless change of a file for a sign that a backup was copied over it.
    let mode = if metadata.is_dir() { 0o700 } else { 0o600 };
    if metadata.mode() & 0o7777 != mode {
        file.set_permissions(Permissions::from_mode(mode))?;
    }
    if metadata.is_dir() {
        let directory = OwnedFd::from(file);
        for entry in Dir::read_from(&directory)? {
            let name = entry
                .map_err(io::Error::from)?
                .file_name()
                .to_bytes()
                .to_vec();
            hand_over(
                directory.as_fd(),
                std::os::unix::ffi::OsStrExt::from_bytes(&name),
                id,
                false,
            )?;
        }
    }
    Ok(())
}
