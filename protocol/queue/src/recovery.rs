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
    pub server: ServerStart,
}

/// Tells one start of a server from another. Times are in microseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ServerStart {
    pub at: u64,
    /// When the server last started from a crash, a backup or a standby. Clean restarts keep this.
    pub recovered_at: u64,
}

/// What a writable server knows of a branch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fate {
    /// The start is the present one, and takes the place of that in the receipt.
    Committed(ServerStart),
    Prepared,
    /// It was rolled back, or the server has gone back to a time before it.
    Undone,
    /// The server has been through a recovery, and can't show how far that got.
    Unproven,
    /// The server no longer remembers.
    Unknown,
}
