//! Runs recovery's requests on a resource.

use multitrans_queue_protocol::Fault;
use multitrans_queue_protocol::recovery::{RecoveryAnswer, RecoveryCall};

use crate::ResourceManager;

/// Makes the call that `recovery_call` asks for.
pub fn answer_recovery_call(
    recovery_call: &RecoveryCall,
    resource: &multitrans_queue_protocol::ResourceSpec,
    manager: &mut dyn ResourceManager,
) -> Result<RecoveryAnswer, Fault> {
    match recovery_call {
        RecoveryCall::Connect => manager.connect(resource).map(RecoveryAnswer::Server),
        RecoveryCall::Scan => manager.recover().map(RecoveryAnswer::Branches),
        RecoveryCall::Commit(xid) => manager.commit(xid).map(|()| RecoveryAnswer::Done),
        RecoveryCall::Rollback(xid) => manager.rollback(xid).map(|()| RecoveryAnswer::Done),
        RecoveryCall::Forget(xid) => manager.forget(xid).map(|()| RecoveryAnswer::Done),
        RecoveryCall::Fate(receipt) => manager.fate(receipt).map(RecoveryAnswer::Fate),
    }
}
