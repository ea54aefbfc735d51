//! How one TP is run and who may call it, as checked values.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

/// One profile file, with defaults filled in and paths made absolute.
#[derive(Clone, Debug, PartialEq)]
pub struct Profile {
    /// The file it came from. Empty for a built-in profile.
    pub path: PathBuf,
    /// As written. Callers may use any letter case.
    pub name: String,
    pub aliases: Vec<String>,
    pub level: Level,
    pub active: bool,
    pub schedule: Schedule,
    pub io: Io,
    /// Present for `multi-trans`, and wherever `anonymous` is set.
    pub generic_id: Option<String>,
    pub class: String,
    /// The executable, as an absolute path. `None` stands for `multitrans` itself.
    pub executable: Option<PathBuf>,
    /// `program` as written: the name, then the arguments.
    pub program: Vec<String>,
    /// `allow_users` holds `"*"`.
    pub allow_everyone: bool,
    pub allow_users: Vec<String>,
    pub allow_groups: Vec<String>,
    /// Requests without a user run, under the generic ID.
    pub anonymous: bool,
    /// Leaves `no_new_privs` off. Never set for `multi-trans`.
    pub allow_setuid_programs: bool,
    pub environment: BTreeMap<String, String>,
    /// `None`: the home directory of whoever the process runs as, else `/`.
    pub working_directory: Option<PathBuf>,
    pub umask: u32,
    /// A label that usage is also totalled by.
    pub account: Option<String>,
    /// Stores a usage record for each conversation, beside the totals.
    pub record_conversations: bool,
    pub keep_log: KeepLog,
    pub limits: Limits,
    pub recycle: Recycle,
}

/// Whom a profile is for. The narrowest level that fits a caller wins.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Level {
    User(String),
    Group(String),
    System,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Schedule {
    Standard,
    MultiTrans,
    PerUser,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Io {
    /// The program uses the SDK.
    Conversation,
    /// An unchanged program, on stdin and stdout.
    Stdio,
}

/// When a conversation's output stays in the TP's log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeepLog {
    Error,
    Always,
    Never,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Limits {
    /// From the start of the process to its first request for work.
    pub start_timeout: Duration,
    pub conversation_timeout: Duration,
    /// How long a caller may keep the TP waiting.
    pub idle_timeout: Duration,
    /// The same, while another user waits for a shell.
    pub contended_idle_timeout: Duration,
    /// CPU time for one conversation, children included.
    pub cpu: Option<Duration>,
    /// Bytes, for one shell.
    pub memory: Option<u64>,
}

/// When a warm shell is replaced by a fresh one.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Recycle {
    pub conversations: Option<u64>,
    pub age: Option<Duration>,
    /// Resident bytes.
    pub size: Option<u64>,
}
