//! Durable requests and global transactions, as both sides of the socket see them.

pub mod commit;
mod error;
mod few;
mod message;
pub mod recovery;
mod request;
mod resource;
mod xid;

pub use error::{Error, ErrorKind};
pub use message::{
    Answer, Call, Command, InDoubt, InDoubtKind, MAX_FRAME, MAX_WAIT, Operation, PreparedBranch,
    Scope, Settlement, XaCall, XaEnd, XaStart, await_frame, encode_frame, read_body, read_frame,
    read_length,
};
pub use request::{
    Contents, Filter, MAX_DATA, MAX_KEY, Owner, Receipt, RequestId, RequestInfo, RequestState,
    check_size,
};
pub use resource::{Fault, FaultKind, ResourceKind, ResourceManager, ResourceSpec, Vote};
pub use xid::{XaCode, Xid};
