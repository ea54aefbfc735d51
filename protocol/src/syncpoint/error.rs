//! Why the queue or the transaction manager did not do what was asked.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::XaCode;

/// A failure, with a message that names its cause and remedy.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
}

/// Nothing was changed, unless the variant says otherwise.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ErrorKind {
    UnknownTp,
    NotAllowed,
    /// There is no such request or branch, or it is someone else's.
    NotFound,
    /// A delivery, a consumer or a transaction has the request. The message names it.
    Held,
    /// The call does not fit the state of the request, the transaction or the session.
    WrongState,
    /// A bad argument, such as a key that was used for other data.
    Invalid,
    /// A stated limit was reached.
    Limit,
    /// The scheduler, its store or a resource is out of reach. Try again later.
    Unavailable,
    /// The call may or may not have taken effect.
    OutcomeUnknown,
    /// The wait ended first. The request goes on.
    TimedOut,
    /// The request that was waited for failed or was cancelled.
    Failed,
    /// The work has committed, but its reply did not arrive.
    ReplyLost,
    /// The transaction was backed out.
    RolledBack,
    /// The transaction committed, but a resource ended its branch another way.
    Heuristic,
    /// The answer of the queue as an XA resource.
    Xa(XaCode),
}

impl ErrorKind {
    pub fn because(self, message: impl Into<String>) -> Error {
        Error {
            kind: self,
            message: message.into(),
        }
    }
}

impl Error {
    /// What an `xa_switch_t` entry point returns for this failure.
    pub fn xa_code(&self) -> XaCode {
        match self.kind {
            ErrorKind::Xa(code) => code,
            ErrorKind::Unavailable | ErrorKind::OutcomeUnknown => XaCode::RMFAIL,
            ErrorKind::Invalid => XaCode::INVAL,
            ErrorKind::WrongState => XaCode::PROTO,
            _ => XaCode::RMERR,
        }
    }
}

/// For the refusals that a put shares with an allocate.
impl From<crate::Error> for Error {
    fn from(error: crate::Error) -> Self {
        let kind = match error.kind() {
            crate::ErrorKind::UnknownTp => ErrorKind::UnknownTp,
            crate::ErrorKind::NotAllowed => ErrorKind::NotAllowed,
            crate::ErrorKind::Parameter | crate::ErrorKind::Protocol => ErrorKind::Invalid,
            _ => ErrorKind::Unavailable,
        };
        kind.because(error.to_string())
    }
}

/// Safe to print, whatever a TP or a database put in it.
impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&crate::text::printable(&self.message))
    }
}

impl std::error::Error for Error {}
