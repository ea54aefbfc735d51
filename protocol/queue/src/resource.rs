//! A resource is a database that can join a global transaction. This is how one is described, and
//! how it fails.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Error, XaCode, Xid};

/// How to reach one configured resource.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ResourceSpec {
    pub name: String,
    pub kind: ResourceKind,
    /// The connection or open string. It may hold a password.
    pub connection: String,
    /// The formatID of our XIDs there.
    pub format_id: i64,
    /// Whether each transaction runs under the database role that has its caller's name.
    pub caller_role: bool,
    /// How often to try to connect: 1 when retry is off.
    pub connect_attempts: u32,
    pub connect_interval: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ResourceKind {
    Postgresql,
    /// MariaDB or MySQL.
    Mysql,
    Xa {
        library: PathBuf,
        symbol: String,
        /// Identifies the TPs' open string, since XA has no name for a server.
        instance: u16,
    },
}

impl ResourceSpec {
    /// This resource's branch of a global transaction.
    pub fn branch_of(&self, transaction: &str) -> Result<Xid, Error> {
        Xid::new(self.format_id, transaction, self.name.as_str())
    }
}

impl fmt::Debug for ResourceSpec {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = formatter.debug_struct("ResourceSpec");
        fields
            .field("name", &self.name)
            .field("kind", &self.kind)
            .finish_non_exhaustive()
    }
}

/// A resource's refusal or failure. The message holds no secret.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fault {
    pub kind: FaultKind,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FaultKind {
    /// An outage, which is no fault of the request. The call may have taken effect.
    Unreachable,
    /// The resource refused the work, and has not committed it.
    Refused,
    /// Like `Refused`, but for another transaction's sake, as in a deadlock.
    Conflict,
    /// The resource knows no such branch.
    UnknownBranch,
    /// The resource ended the branch on its own, and remembers that until told to forget.
    Heuristic(XaCode),
    /// Any other failure. Only a scan shows what became of the branch.
    Other,
}

impl FaultKind {
    /// Whether this answer to a commit means that a branch which is then gone was not committed.
    pub fn may_have_lost_branch(self) -> bool {
        !matches!(self, Self::Unreachable | Self::Heuristic(_))
    }

    pub fn because(self, message: impl Into<String>) -> Fault {
        Fault {
            kind: self,
            message: message.into(),
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for Fault {}
