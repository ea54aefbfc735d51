//! The files of the embedded store, and the marker that gives a lost or swapped one away.
//!
//! Presumed abort reads "no record" as "roll back", so an empty or stale store in the place of the
//! real one would undo committed work.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use super::{StoreError, Stored};

const DIRECTORY: &str = "queue";
/// Outside the directory, so that it outlives the directory's loss or a missing mount.
const MARKER: &str = "queue.last-run";

/// Whether a store was ever made under `state_dir`.
pub fn exists(state_dir: &Path) -> bool {
    state_dir.join(DIRECTORY).exists() || state_dir.join(MARKER).exists()
}

pub struct Files {
    pub database: PathBuf,
    marker: PathBuf,
    /// The run that the marker names.
    pub last_run: Option<String>,
    /// Locked, against a second scheduler.
    directory: File,
}

impl From<io::Error> for StoreError {
    fn from(error: io::Error) -> Self {
        Self::Failed(error.to_string())
    }
}

impl Files {
    pub fn lock(state_dir: &Path) -> Stored<Self> {
        let (path, marker) = (state_dir.join(DIRECTORY), state_dir.join(MARKER));
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&path)?;
        let directory = File::open(&path)?;
        directory.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => StoreError::Failed(format!(
                "another scheduler has {}; give each its own state_dir",
                path.display()
            )),
            TryLockError::Error(error) => error.into(),
        })?;
        let last_run = match fs::read(&marker) {
            Ok(bytes) => Some(String::from_utf8_lossy(&bytes).trim().to_owned()),
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            Err(error) => return Err(error.into()),
        };
        let files = Self {
            database: path.join("store.db"),
            marker,
            last_run,
            directory,
        };
        if files.last_run.is_some() {
            // SQLite would make either anew, or drop the log beside an empty database.
            for (part, least) in [(&files.database, 1), (&path.join("store.db-wal"), 0)] {
                if !fs::metadata(part).is_ok_and(|metadata| metadata.len() >= least) {
                    return Err(files.not_the_last(&format!("{} is missing", part.display())));
                }
            }
        }
        Ok(files)
    }

    pub fn not_the_last(&self, sign: &str) -> StoreError {
        StoreError::Damaged(format!(
            "{sign}, so the queue's store is not the one that was last used. Bring that one back \
             or, to accept the loss, remove {}",
            self.marker.display()
        ))
    }

    /// Call it once `run` is in the store.
    pub fn mark(&self, run: &str) -> Stored<()> {
        self.directory.sync_all()?;
        let state_dir = self.marker.parent().unwrap_or(Path::new("."));
        let mut file = tempfile::NamedTempFile::new_in(state_dir)?;
        writeln!(file, "{run}")?;
        file.as_file().sync_all()?;
        file.persist(&self.marker)
            .map_err(|failure| failure.error)?;
        Ok(File::open(state_dir)?.sync_all()?)
    }
}
