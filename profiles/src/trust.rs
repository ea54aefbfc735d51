//! Whether anyone but root could change a file, or what its path leads to.

use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use crate::Problem;
use crate::problem::{printable, printable_path};

/// The kernel's limit on symbolic links in one path.
const MAX_SYMLINKS: u32 = 40;

/// Who may be able to change the configuration and its programs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trust {
    /// For a scheduler that runs as root: whoever can change these files can act as any caller.
    RootOnly,
    /// For a scheduler that serves only its own user.
    Anyone,
}

impl Trust {
    pub(crate) fn check(self, path: &Path) -> Result<(), Untrusted> {
        match self {
            Self::RootOnly => check_root_only(path),
            Self::Anyone => Ok(()),
        }
    }
}

/// A path that a scheduler must not rely on.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{cause}; {remedy}")]
pub struct Untrusted {
    /// The part of the path that is at fault.
    pub path: PathBuf,
    pub cause: String,
    pub remedy: String,
}

impl Untrusted {
    /// `fault` continues a sentence that starts with the path.
    pub(crate) fn new(path: &Path, fault: &str, remedy: impl AsRef<str>) -> Self {
        Self {
            path: path.to_owned(),
            cause: format!("{} {fault}", printable_path(path)),
            remedy: printable(remedy.as_ref()),
        }
    }

    pub(crate) fn unreadable(path: &Path, error: &io::Error) -> Self {
        if error.kind() == io::ErrorKind::NotFound {
            return Self::new(path, "does not exist", "correct the path, or create it");
        }
        Self::new(
            path,
            &format!("can't be examined: {error}"),
            "check the path and its permissions",
        )
    }

    pub(crate) fn into_problem(self, file: &Path) -> Problem {
        Problem::in_file(file, self.cause, self.remedy)
    }
}

/// Opens `path` for reading, if only root can change it.
pub fn open_root_only(path: &Path) -> io::Result<fs::File> {
    check_root_only(path).map_err(io::Error::other)?;
    fs::File::open(path)
}

/// Checks that only root can change `path`, the directories above it and the links on the way.
///
/// A sticky directory such as `/tmp` may lie on the way, since nobody else can replace root's
/// entry in it. It may not be the end, since anybody can add to it.
pub fn check_root_only(path: &Path) -> Result<(), Untrusted> {
    let mut rest =
        std::path::absolute(path).map_err(|error| Untrusted::unreadable(path, &error))?;
    let mut reached = PathBuf::new();
    let mut symlinks = 0;
    let examine = |path: &Path| {
        fs::symlink_metadata(path).map_err(|error| Untrusted::unreadable(path, &error))
    };
    loop {
        let mut components = rest.components();
        let Some(component) = components.next() else {
            return check_entry(&reached, &examine(&reached)?, false);
        };
        let mut next = components.as_path().to_owned();
        match component {
            Component::CurDir => {}
            // `reached` holds no link, so its parent is the kernel's `..`.
            Component::ParentDir => drop(reached.pop()),
            _ => {
                reached.push(component);
                let metadata = examine(&reached)?;
                check_entry(&reached, &metadata, true)?;
                if metadata.is_symlink() {
                    symlinks += 1;
                    if symlinks > MAX_SYMLINKS {
                        return Err(Untrusted::new(
                            path,
                            "leads through a loop of symbolic links",
                            "repair the links",
                        ));
                    }
                    let target = fs::read_link(&reached)
                        .map_err(|error| Untrusted::unreadable(&reached, &error))?;
                    next = target.join(next);
                    reached.pop();
                }
            }
        }
        rest = next;
    }
}

fn check_entry(path: &Path, metadata: &Metadata, is_ancestor: bool) -> Result<(), Untrusted> {
    let refuse = |fault: &str, command: &str| {
        let remedy = format!(
            "a root scheduler uses only what root alone can change: move the files to such a place, or, outside users' homes, run `{command} {}`",
            shell_word(path)
        );
        Err(Untrusted::new(path, fault, remedy))
    };
    if metadata.uid() != 0 {
        return refuse(
            &format!("belongs to uid {}, not to root", metadata.uid()),
            "chown -h root",
        );
    }
    let mode = metadata.mode();
    let sticky = metadata.is_dir() && mode & libc::S_ISVTX != 0;
    if metadata.is_symlink() || (sticky && is_ancestor) {
        Ok(())
    } else if mode & libc::S_IWOTH != 0 {
        refuse("is writable by everyone", "chmod go-w")
    } else if mode & libc::S_IWGRP != 0 {
        // With a POSIX ACL these bits are its mask, which bounds every named user and group.
        refuse("is writable by its group or through an ACL", "chmod go-w")
    } else {
        Ok(())
    }
}

/// Quotes a path, because a remedy gets pasted into root's shell and someone else may have named
/// the file.
fn shell_word(path: &Path) -> String {
    let text = path.to_string_lossy();
    shlex::try_quote(&text).unwrap_or_default().into_owned()
}
