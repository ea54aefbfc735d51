//! The interface between a global transaction and its databases, and the two-phase commit over it.
//!
//! Implement [`ResourceManager`] to let a TP enlist a database that multitrans has no driver for.
#![forbid(unsafe_code)]

pub mod commit;
mod recovery_call;
mod resource_manager;

pub use multitrans_queue_protocol::{
    BranchReceipt, Fate, Fault, FaultKind, ResourceKind, ResourceSpec, ServerStart, XaCode, Xid,
};
pub use recovery_call::answer_recovery_call;
pub use resource_manager::{
    ResourceManager, Vote, is_connection_limit, longest_lock_wait, no_role,
};
