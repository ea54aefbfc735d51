//! A store's place in the state directory, and the marker file that reveals a lost or swapped
//! store.
//!
//! Presumed abort reads "no record" as "roll back", so an empty or stale store in the place of the
//! real one would undo committed work.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use super::{StoreError, StoreResult};

/// The directory of the embedded store.
pub const EMBEDDED: &str = "queue";
/// The directory of a shared store. It holds nothing, and serves as a lock.
pub const SHARED: &str = "shared-queue";

/// An empty file in the embedded store's directory, which is written once for each run.
const RUN_FILE: &str = "run";

/// A path for a message. The store process reaches its files through `/proc/self/cwd`, which means
/// nothing to an operator.
pub fn shown(path: &Path) -> String {
    let within = path.strip_prefix("/proc/self/cwd").ok();
    let real = within.and_then(|rest| Some(std::env::current_dir().ok()?.join(rest)));
    let path: PathBuf = real.as_deref().unwrap_or(path).components().collect();
    path.display().to_string()
}

/// The marker lies outside the directory, so that it outlives the directory's loss or a missing mount.
fn marker_of(directory: &Path) -> PathBuf {
    directory.with_extension("last-run")
}

/// What no tool can carry over to a copy: the marker's inode and time of birth, and the time at which
/// the run's empty file was last changed. That one shows a copy which overwrites files in place.
fn identity(marker: &fs::Metadata, directory: &Path) -> String {
    let born = (marker.created().ok()).and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    let changed =
        fs::metadata(directory.join(RUN_FILE)).map(|file| (file.ctime(), file.ctime_nsec()));
    let (born, (seconds, nanoseconds)) = (
        born.unwrap_or_default().as_nanos(),
        changed.unwrap_or_default(),
    );
    format!("{}.{born}.{seconds}.{nanoseconds}", marker.ino())
}

/// Whether a store of this kind has been in use under `state_dir`.
pub fn was_used(state_dir: &Path, kind: &str) -> bool {
    let directory = state_dir.join(kind);
    marker_of(&directory).exists()
        || directory
            .read_dir()
            .is_ok_and(|mut entries| entries.next().is_some())
}

pub struct Files {
    pub directory: PathBuf,
    /// The run that the marker names.
    pub last_run: Option<String>,
    /// The store has had at least this many commits.
    pub last_commit: i64,
    /// The marker is not the file that was written, so the whole state directory may be a backup.
    pub is_copy: bool,
    marker: Option<File>,
    /// The directory, locked against a second scheduler.
    lock: File,
}

impl From<io::Error> for StoreError {
    fn from(error: io::Error) -> Self {
        Self::Failed(error.to_string())
    }
}

impl Files {
    pub fn lock(state_dir: &Path, kind: &str) -> StoreResult<Self> {
        let directory = state_dir.join(kind);
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&directory)?;
        let lock = File::open(&directory)?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => StoreError::Failed(format!(
                "another scheduler has {}; stop it, or use another state_dir",
                shown(&directory)
            )),
            TryLockError::Error(error) => error.into(),
        })?;
        let marker = match fs::read(marker_of(&directory)) {
            Ok(bytes) => Some(String::from_utf8_lossy(&bytes).into_owned()),
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            Err(error) => return Err(error.into()),
        };
        let word = |at| {
            marker
                .as_ref()
                .map(|text| text.split_whitespace().nth(at).unwrap_or_default())
        };
        // The marker of format 1 does not name its file.
        let is_copy = match word(2).filter(|written| !written.is_empty()) {
            Some(written) => written != identity(&fs::metadata(marker_of(&directory))?, &directory),
            None => false,
        };
        Ok(Self {
            directory,
            is_copy,
            last_commit: word(0).and_then(|count| count.parse().ok()).unwrap_or(0),
            last_run: word(1).map(|run| run.escape_default().to_string()),
            marker: None,
            lock,
        })
    }

    pub fn wrong_store_error(&self, symptom: &str) -> StoreError {
        StoreError::Damaged(format!(
            "{symptom}, so the queue's store is not the one that was last used. Bring that one back \
             or, to accept the loss, remove {}",
            shown(&marker_of(&self.directory))
        ))
    }

    /// Writes the marker. Call it once `run` is in the store.
    pub fn write_marker(&mut self, run: &str, commit: i64) -> StoreResult<()> {
        if self.directory.ends_with(EMBEDDED) {
            let mut options = File::options();
            let options = options.write(true).create(true).truncate(true).mode(0o600);
            options.open(self.directory.join(RUN_FILE))?.sync_all()?;
        }
        self.lock.sync_all()?;
        let mut file = tempfile::NamedTempFile::new_in(self.state_dir())?;
        let identity = identity(&file.as_file().metadata()?, &self.directory);
        writeln!(file, "{commit:020} {run} {identity}")?;
        file.as_file().sync_all()?;
        let marker = file.persist(marker_of(&self.directory));
        (self.marker, self.last_commit) = (Some(marker.map_err(|failure| failure.error)?), commit);
        Ok(File::open(self.state_dir())?.sync_all()?)
    }

    /// Updates the marker's count. Call it once `commit` is on disk. The marker may lag, so it
    /// needs no sync, and a failed write is ignored.
    pub fn record_commit(&mut self, commit: i64) {
        if let Some(marker) = self.marker.as_ref().filter(|_| commit > self.last_commit) {
            let _ = marker.write_all_at(format!("{commit:020}").as_bytes(), 0);
            self.last_commit = commit;
        }
    }

    pub fn remove_marker(&self) -> io::Result<()> {
        fs::remove_file(marker_of(&self.directory))
    }

    /// Sets the directory aside, and returns where it is now.
    pub fn retire(&self) -> StoreResult<PathBuf> {
        let aside = self.directory.with_extension("migrated");
        self.remove_marker()?;
        fs::rename(&self.directory, &aside)?;
        File::open(self.state_dir())?.sync_all()?;
        Ok(aside)
    }

    fn state_dir(&self) -> &Path {
        self.directory.parent().unwrap_or(Path::new("."))
    }
}

/// Dropping the file alone would leave it locked while a child that we forked has yet to exec.
impl Drop for Files {
    fn drop(&mut self) {
        let _ = self.lock.unlock();
    }
}
