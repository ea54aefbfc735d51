//! What a database must offer to join a global transaction.

use std::any::Any;
use std::time::Duration;

use multitrans_queue_protocol::{BranchReceipt, Fate, Fault, ResourceSpec, Xid};

/// One connection to a resource. It has at most one branch, or part of a transaction, at a time.
pub trait ResourceManager: Any + Send {
    /// Replaces the connection. Returns a name for the server that outlasts its restarts, so that
    /// recovery never takes a branch for finished because a different server does not list it.
    /// A standby must be refused, since it lists no branches.
    fn connect(&mut self, resource: &ResourceSpec) -> Result<String, Fault>;

    /// Closes the connection, and sends nothing that could end a prepared branch.
    fn disconnect(&mut self);

    /// Clears whatever the last transaction left in the session, and starts a branch.
    fn start(&mut self, xid: &Xid, timeout: Duration) -> Result<(), Fault>;

    /// Ends the branch's work and votes. An error is a vote against.
    fn prepare(&mut self, xid: &Xid) -> Result<Vote, Fault>;

    /// Tells a branch that voted [`Vote::ReadOnly`] whether the rest has committed.
    fn release(&mut self, _committed: bool) {}

    /// Whether a commit of an unprepared branch outlasts a crash.
    fn can_commit_in_one_phase(&self) -> bool {
        true
    }

    /// Ends the branch's work and commits it unprepared.
    fn commit_one_phase(&mut self, xid: &Xid) -> Result<(), Fault>;

    /// Undoes a branch that is not known to be prepared.
    fn abort(&mut self, xid: &Xid) -> Result<(), Fault>;

    /// Commits a prepared branch.
    fn commit(&mut self, xid: &Xid) -> Result<(), Fault>;

    /// Undoes a prepared branch.
    fn rollback(&mut self, xid: &Xid) -> Result<(), Fault>;

    /// Lists the prepared and the heuristically ended branches, of all transaction managers.
    fn recover(&mut self) -> Result<Vec<Xid>, Fault>;

    /// Discards a heuristically ended branch. Only XA libraries have them.
    fn forget(&mut self, _xid: &Xid) -> Result<(), Fault> {
        Ok(())
    }

    /// Looks up a branch by the receipt in its vote. Only a writable server may answer.
    fn fate(&mut self, _receipt: &BranchReceipt) -> Result<Fate, Fault> {
        Ok(Fate::Unknown)
    }
}

/// A resource's answer to the first phase of a commit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Vote {
    /// There is a `receipt` if the server can look up the outcome later.
    Prepared { receipt: Option<BranchReceipt> },
    /// Nothing was written, so there is nothing to recover.
    ReadOnly,
}
