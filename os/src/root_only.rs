//! Whether anyone but root could change a file, or what its path leads to.

use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::{fmt, io};

/// The kernel's limit on symbolic links in one path.
const MAX_SYMLINKS: u32 = 40;

#[derive(Debug)]
pub enum Fault {
    Unreadable(io::Error),
    LinkLoop,
    Owner(u32),
    WritableByAll,
    WritableByGroup,
}

/// Continues a sentence that starts with the path.
impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unreadable(error) => write!(f, "can't be examined: {error}"),
            Self::LinkLoop => f.write_str("leads through a loop of symbolic links"),
            Self::Owner(uid) => write!(f, "belongs to uid {uid}, not to root"),
            Self::WritableByAll => f.write_str("is writable by everyone"),
            Self::WritableByGroup => f.write_str("is writable by its group or through an ACL"),
        }
    }
}

/// Checks that only root can change `path`, the directories above it and the links on the way. An
/// error has the part of the path that is at fault.
///
/// A sticky directory such as `/tmp` may lie on the way, since nobody else can replace root's
/// entry in it. It may not be the end, since anybody can add to it.
pub fn check(path: &Path) -> Result<(), (PathBuf, Fault)> {
    let unreadable = |path: &Path, error| (path.to_owned(), Fault::Unreadable(error));
    let mut rest = std::path::absolute(path).map_err(|error| unreadable(path, error))?;
    let mut reached = PathBuf::new();
    let mut symlinks = 0;
    let examine = |path: &Path, is_ancestor| {
        let metadata = fs::symlink_metadata(path).map_err(|error| unreadable(path, error))?;
        match fault(&metadata, is_ancestor) {
            Some(fault) => Err((path.to_owned(), fault)),
            None => Ok(metadata),
        }
    };
    loop {
        let mut components = rest.components();
        let Some(component) = components.next() else {
            return examine(&reached, false).map(drop);
        };
        let mut next = components.as_path().to_owned();
        match component {
            Component::CurDir => {}
            // `reached` holds no link, so its parent is the kernel's `..`.
            Component::ParentDir => drop(reached.pop()),
            _ => {
                reached.push(component);
                if examine(&reached, true)?.is_symlink() {
                    symlinks += 1;
                    if symlinks > MAX_SYMLINKS {
                        return Err((path.to_owned(), Fault::LinkLoop));
                    }
                    let target =
                        fs::read_link(&reached).map_err(|error| unreadable(&reached, error))?;
                    next = target.join(next);
                    reached.pop();
                }
            }
        }
        rest = next;
    }
}

fn fault(metadata: &Metadata, is_ancestor: bool) -> Option<Fault> {
    let mode = metadata.mode();
    let sticky = metadata.is_dir() && mode & libc::S_ISVTX != 0;
    if metadata.uid() != 0 {
        Some(Fault::Owner(metadata.uid()))
    } else if metadata.is_symlink() || (sticky && is_ancestor) {
        None
    } else if mode & libc::S_IWOTH != 0 {
        Some(Fault::WritableByAll)
    } else {
        // With a POSIX ACL these bits are its mask, which bounds every named user and group.
        (mode & libc::S_IWGRP != 0).then_some(Fault::WritableByGroup)
    }
}
