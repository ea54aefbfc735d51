//! Refuses files that anyone but root could change, and names the remedy.

use std::path::{Path, PathBuf};
use std::{fs, io};

use multitrans_os::root_only::{self, Fault};

use crate::Problem;
use crate::problem::{printable, printable_path};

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
pub fn check_root_only(path: &Path) -> Result<(), Untrusted> {
    root_only::check(path).map_err(|(path, fault)| {
        let run = |command: &str| {
            format!(
                "a root scheduler uses only what root alone can change: move the files to such a place, or, outside users' homes, run `{command} {}`",
                shell_word(&path)
            )
        };
        let remedy = match &fault {
            Fault::Unreadable(error) => return Untrusted::unreadable(&path, error),
            Fault::LinkLoop => "repair the links".into(),
            Fault::Owner(_) => run("chown -h root"),
            Fault::WritableByAll | Fault::WritableByGroup => run("chmod go-w"),
        };
        Untrusted::new(&path, &fault.to_string(), remedy)
    })
}

/// Quotes a path, because a remedy gets pasted into root's shell and someone else may have named
/// the file.
fn shell_word(path: &Path) -> String {
    let text = path.to_string_lossy();
    shlex::try_quote(&text).unwrap_or_default().into_owned()
}
