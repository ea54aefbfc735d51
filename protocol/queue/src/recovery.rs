//! What the store's recovery asks of the helper process that talks to a resource.

use serde::{Deserialize, Serialize};

use crate::Xid;

/// Answered by a `Result<RecoveryAnswer, Fault>`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum RecoveryCall {
    Connect,
    Scan,
    Commit(Xid),
    Rollback(Xid),
    Forget(Xid),
    Fate(BranchReceipt),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum RecoveryAnswer {
    Done,
    Server(String),
    Branches(Vec<Xid>),
    Fate(Fate),
}

/// What a server needs to look up a branch that it no longer lists.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BranchReceipt {
    /// The server's own number for the branch. A server that has lost the end of its log gives
    /// such numbers out again, which the other two fields reveal.
    pub transaction: u64,
    /// The end of the server's log, just before the branch was prepared.
    pub position: u64,
    /// When the server was started.
    pub server_start: u64,
}

/// What a writable server knows of a branch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fate {
    Committed,
    Prepared,
    /// It was rolled back, or the server has gone back to a time before it.
    Undone,
    /// The server no longer remembers.
    Unknown,
}
