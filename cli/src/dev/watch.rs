//! Notices that a TP's files have changed.
//!
//! It looks at them by name, several times a second. Unlike inotify, that works on NFS and in a
//! container's shared folder, follows links, and does not care how an editor saves.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::ffi::OsStr;
use std::fs::{self, Metadata};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use super::program::Program;

const INTERVAL: Duration = Duration::from_millis(100);
/// Looking takes at most 1/N of the time, for this N.
const REST_FACTOR: u32 = 20;
/// The most entries that are read in one search of directories. The nearest come first.
const MAX_ENTRIES: usize = 20_000;
/// One directory of data must not use them all up.
const MAX_IN_DIRECTORY: usize = 4_000;
/// A directory with one of these holds a build's output, or a Python environment.
const GENERATED_MARKS: [&str; 3] = ["CACHEDIR.TAG", "pyvenv.cfg", "conda-meta"];
const GENERATED_NAMES: [&str; 3] = ["__pycache__", "node_modules", "site-packages"];

/// The ctime is left out, since a build with nothing to do may link its output again.
#[derive(PartialEq)]
struct Version {
    inode: u64,
    size: u64,
    modified: Option<SystemTime>,
}

pub struct Watcher {
    files: Vec<PathBuf>,
    /// Every file in these counts.
    trees: Vec<PathBuf>,
    /// In these, the files with `extensions` count.
    source_trees: Vec<PathBuf>,
    extensions: Vec<&'static str>,
    /// Lists the modules that a Python program has imported, each followed by a NUL.
    module_list: PathBuf,
    modules: BTreeSet<PathBuf>,
    versions: HashMap<PathBuf, Version>,
    started: SystemTime,
    next_look: Instant,
    /// The first of some changes that have yet to come to rest.
    pending: Option<PathBuf>,
    has_warned: bool,
}

impl Watcher {
    pub fn new(program: &Program, named: Vec<PathBuf>, module_list: PathBuf) -> Self {
        let (trees, mut files): (Vec<_>, Vec<_>) = named.into_iter().partition(|it| it.is_dir());
        files.extend(program.files().map(Path::to_owned));
        let python_path = std::env::var_os("PYTHONPATH").unwrap_or_default();
        let source_trees = (program
            .scripts()
            .filter_map(Path::parent)
            .map(Path::to_owned))
        .chain([".".into()])
        .chain(std::env::split_paths(&python_path));
        let mut watcher = Self {
            files,
            trees,
            source_trees: Vec::from_iter(BTreeSet::from_iter(
                source_trees.flat_map(fs::canonicalize),
            )),
            extensions: program.source_extensions(),
            module_list,
            modules: BTreeSet::new(),
            versions: HashMap::new(),
            started: SystemTime::now(),
            next_look: Instant::now(),
            pending: None,
            has_warned: false,
        };
        watcher.look(false);
        watcher
    }

    /// Call this just before the program starts.
    pub fn note_start(&mut self) {
        self.read_modules();
        let _ = fs::remove_file(&self.module_list);
        self.started = SystemTime::now();
    }

    fn read_modules(&mut self) {
        let list = fs::read(&self.module_list).unwrap_or_default();
        let paths = list.split(|&byte| byte == 0).map(OsStr::from_bytes);
        self.modules.extend(paths.map(PathBuf::from));
    }

    pub fn time_to_next_look(&self) -> Duration {
        self.next_look.saturating_duration_since(Instant::now())
    }

    /// Returns a file that has changed, once none is changing any more. A program that `has_failed`
    /// may not have told of the module at fault, so then every Python file counts.
    pub fn changed(&mut self, has_failed: bool) -> Option<PathBuf> {
        let began = Instant::now();
        if began < self.next_look {
            return None;
        }
        let changed = self.look(has_failed);
        self.next_look = Instant::now() + INTERVAL.max(began.elapsed() * REST_FACTOR);
        match changed {
            Some(file) => drop(self.pending.get_or_insert(file)),
            None => return self.pending.take(),
        }
        None
    }

    /// A file that is missing has not changed yet: it may be about to be replaced.
    fn look(&mut self, has_failed: bool) -> Option<PathBuf> {
        let mut changed = None;
        for path in self.candidates(has_failed) {
            let Ok(file) = path.metadata() else { continue };
            let version = Version {
                inode: file.ino(),
                size: file.len(),
                modified: file.modified().ok(),
            };
            let has_changed = match self.versions.get(&path) {
                Some(known) if *known == version => continue,
                Some(_) => true,
                None => status_changed_at(&file) > self.started,
            };
            if has_changed {
                remove_bytecode(&path);
                changed.get_or_insert_with(|| path.clone());
            }
            self.versions.insert(path, version);
        }
        changed
    }

    fn candidates(&mut self, has_failed: bool) -> Vec<PathBuf> {
        self.read_modules();
        let mut found = Vec::from_iter(self.files.iter().chain(&self.modules).cloned());
        let mut is_complete = search(&self.trees, |_| true, &mut found);
        if has_failed || !self.extensions.is_empty() {
            let is_source = |path: &Path| {
                path.extension().is_some_and(|extension| {
                    (has_failed && extension == "py")
                        || self.extensions.iter().any(|it| extension == *it)
                })
            };
            is_complete &= search(&self.source_trees, is_source, &mut found);
        }
        if !is_complete && !std::mem::replace(&mut self.has_warned, true) {
            super::say(format_args!(
                "only the nearest {MAX_ENTRIES} files, and {MAX_IN_DIRECTORY} in one directory, are searched for changes; if yours are missed, name them with --watch"
            ));
        }
        found
    }
}

fn status_changed_at(file: &Metadata) -> SystemTime {
    UNIX_EPOCH + Duration::new(file.ctime().max(0) as u64, file.ctime_nsec() as u32)
}

/// Adds the wanted files under `roots` to `found`. Returns false if there are too many entries.
fn search(roots: &[PathBuf], is_wanted: impl Fn(&Path) -> bool, found: &mut Vec<PathBuf>) -> bool {
    let (mut directories, mut count) = (VecDeque::from(roots.to_vec()), 0);
    let mut is_complete = true;
    while let Some(directory) = directories.pop_front() {
        let mut entries = fs::read_dir(directory).into_iter().flatten().flatten();
        for entry in entries.by_ref().take(MAX_IN_DIRECTORY) {
            count += 1;
            if count > MAX_ENTRIES {
                return false;
            }
            let (name, path) = (entry.file_name(), entry.path());
            // These are hidden, or an editor's own.
            if let [b'.' | b'#', ..] | [.., b'~'] = name.as_bytes() {
                continue;
            }
            if !entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                found.extend(is_wanted(&path).then_some(path));
            } else if !GENERATED_NAMES.iter().any(|it| name == *it)
                && !GENERATED_MARKS.iter().any(|mark| path.join(mark).exists())
                && !roots.contains(&path)
            {
                directories.push_back(path);
            }
        }
        is_complete &= entries.next().is_none();
    }
    is_complete
}

/// Python takes a module for unchanged if it has the same size, and was saved in the same second.
fn remove_bytecode(source: &Path) {
    let (Some(name), Some("py")) = (
        source.file_stem(),
        source.extension().and_then(OsStr::to_str),
    ) else {
        return;
    };
    let prefix = [name.as_bytes(), b"."].concat();
    let cache = fs::read_dir(source.with_file_name("__pycache__"));
    for entry in cache.into_iter().flatten().flatten() {
        let name = entry.file_name();
        if name.as_bytes().starts_with(&prefix) && name.as_bytes().ends_with(b".pyc") {
            let _ = fs::remove_file(entry.path());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_directory_hides_no_other() {
        let root = tempfile::tempdir().unwrap();
        let (data, source) = (root.path().join("data"), root.path().join("src/deep"));
        fs::create_dir_all(&source).unwrap();
        fs::create_dir(&data).unwrap();
        fs::write(source.join("a.rs"), "").unwrap();
        for number in 0..=MAX_ENTRIES {
            fs::write(data.join(number.to_string()), "").unwrap();
        }
        let mut found = Vec::new();
        let is_source = |path: &Path| path.extension().is_some();
        assert!(!search(&[root.path().into()], is_source, &mut found));
        assert_eq!(found, [source.join("a.rs")]);
    }

    #[test]
    fn a_search_skips_what_tools_generate() {
        let root = tempfile::tempdir().unwrap();
        for file in [
            "src/deep/a.rs",
            "src/.a.rs.swp",
            "src/a.rs~",
            "target/CACHEDIR.TAG",
            "target/out.rs",
            "env/pyvenv.cfg",
            "env/b.py",
            ".git/c",
            "node_modules/d.js",
        ] {
            let path = root.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, "").unwrap();
        }
        std::os::unix::fs::symlink(root.path(), root.path().join("src/loop")).unwrap();
        let mut found = Vec::new();
        let is_file = |path: &Path| path.is_file();
        assert!(search(&[root.path().into()], is_file, &mut found));
        assert_eq!(found, [root.path().join("src/deep/a.rs")]);
    }
}
