//! An open directory of the spool. Nothing reached through it follows a link or waits on a FIFO.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{Dir, Mode, OFlags, mkdirat, openat};
use rustix::io::Errno;

pub struct Directory(File);

impl Directory {
    /// `path` is the operator's, and may be a link.
    pub fn open(path: &Path) -> io::Result<Self> {
        Ok(Self(
            rustix::fs::open(path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?.into(),
        ))
    }

    pub fn child(&self, name: impl AsRef<OsStr>) -> io::Result<Self> {
        self.entry(name.as_ref(), OFlags::DIRECTORY).map(Self)
    }

    /// Makes the child first, private to the generic ID, if it is not there.
    pub fn make_child(&self, name: &str) -> io::Result<Self> {
        match mkdirat(self, name, Mode::RWXU) {
            Ok(()) => self.sync()?,
            Err(Errno::EXIST) => {}
            Err(error) => return Err(error.into()),
        }
        self.child(name)
    }

    /// Opens a regular file. One that `flags` creates is private to the generic ID.
    pub fn file(&self, name: impl AsRef<OsStr>, flags: OFlags) -> io::Result<File> {
        let file = self.entry(name.as_ref(), flags | OFlags::NONBLOCK | OFlags::NOCTTY)?;
        if !file.metadata()?.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        Ok(file)
    }

    /// The names in it, but for those that start with a dot.
    pub fn names(&self) -> io::Result<Vec<OsString>> {
        let mut names = Vec::new();
        for entry in Dir::read_from(self)? {
            names.push(OsStr::from_bytes(entry?.file_name().to_bytes()).to_owned());
        }
        names.retain(|name| !is_hidden(name));
        Ok(names)
    }

    pub fn sync(&self) -> io::Result<()> {
        self.0.sync_all()
    }

    fn entry(&self, name: &OsStr, flags: OFlags) -> io::Result<File> {
        if name.as_bytes().contains(&b'/') || name == ".." {
            return Err(io::Error::other("it is not a plain name"));
        }
        match openat(
            self,
            name,
            flags | OFlags::NOFOLLOW | OFlags::CLOEXEC,
            Mode::RUSR | Mode::WUSR,
        ) {
            Err(Errno::LOOP) => Err(io::Error::other("it is a symbolic link")),
            Err(Errno::NOTDIR) => Err(io::Error::other(
                "it is a file or a symbolic link, not a directory",
            )),
            opened => Ok(opened?.into()),
        }
    }
}

impl AsFd for Directory {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

pub fn is_hidden(name: &OsStr) -> bool {
    name.as_bytes().starts_with(b".")
}

/// Turns "not found" into `None`: mail is moved and deleted at any time.
pub fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}
