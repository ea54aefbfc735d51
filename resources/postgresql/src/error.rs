//! PostgreSQL's errors, and whose fault each is.

use multitrans_resource_manager::{Fault, FaultKind};

/// A serialization failure, a deadlock and a lock time-out.
const CONFLICTS: [&str; 3] = ["40001", "40P01", "55P03"];
/// Insufficient resources, a full disk, too many connections, a system error and an I/O error.
const SERVER_TROUBLES: [&str; 5] = ["53000", "53100", "53300", "58000", "58030"];
const OUT_OF_MEMORY: &str = "53200";
const PROTOCOL_VIOLATION: &str = "08P01";
const READ_ONLY: &str = "25006";
const TRANSACTION_HAS_FAILED: &str = "25P02";
const NO_SUCH_CURSOR: &str = "34000";
const NO_SUCH_STATEMENT: &str = "26000";
/// What a prepared statement gives once its result's type, or that of a parameter's column, has changed.
const CHANGED_TYPES: [&str; 4] = ["0A000", "22P03", "42804", "42883"];
/// A value that does not fit its parameter's type. Bad input gives these too.
const UNFIT_VALUES: [&str; 2] = ["22003", "22P02"];
/// Text outside the database's encoding, a role that does not exist, and one that is not granted.
const BAD_NAME: [&str; 4] = ["22021", "22P05", "22023", "42501"];

/// A failed statement or connection.
#[derive(Clone, Debug)]
pub struct SqlError {
    /// The SQLSTATE, if the server sent one.
    pub state: Option<String>,
    /// What went wrong. It must not quote the connection string, which may hold a password.
    pub message: String,
}

impl SqlError {
    /// The detail is written as libpq would write it, so that the SDK can keep it from the caller.
    pub fn of_server(state: Option<String>, message: &str, detail: Option<&str>) -> Self {
        let message = match detail {
            Some(detail) => format!("{message}\nDETAIL: {detail}"),
            None => message.to_owned(),
        };
        Self { state, message }
    }

    /// Whether it says only that an earlier statement has failed.
    pub fn is_aftereffect(&self) -> bool {
        self.state() == TRANSACTION_HAS_FAILED
    }

    pub(crate) fn may_be_of_outdated_statement(&self) -> bool {
        CHANGED_TYPES.contains(&self.state()) || self.is_of_unfit_value()
    }

    pub(crate) fn is_of_unfit_value(&self) -> bool {
        UNFIT_VALUES.contains(&self.state())
    }

    pub(crate) fn is_out_of_memory(&self) -> bool {
        self.state() == OUT_OF_MEMORY
    }

    pub(crate) fn is_of_name(&self) -> bool {
        BAD_NAME.contains(&self.state())
    }

    pub(crate) fn is_of_lost_statement(&self) -> bool {
        self.state() == NO_SUCH_STATEMENT
    }

    /// The fault for an error in a statement of the TP's.
    ///
    /// An outage holds up the user's queue for as long as it lasts. So what a request could also
    /// bring about by itself is a conflict, which is repeated only so often. If the server is
    /// really gone, the repeat finds that out when it connects.
    pub(crate) fn blame(self, is_read_only_for_now: bool) -> Fault {
        let kind = match self.state() {
            READ_ONLY if is_read_only_for_now => FaultKind::Unreachable,
            _ if self.is_of_connection() => FaultKind::Conflict,
            _ => return self.blame_for_commit(),
        };
        kind.because(self.message)
    }

    /// The fault for an error in PREPARE or COMMIT, which run the request's deferred triggers. The
    /// request may have used up the memory itself, or filled the disk with temporary files.
    pub(crate) fn blame_for_commit(self) -> Fault {
        let is_of_temporary_file =
            SERVER_TROUBLES.contains(&self.state()) && self.message.contains("pgsql_tmp");
        match self.is_out_of_memory() || is_of_temporary_file {
            true => FaultKind::Conflict.because(self.message),
            false => self.into(),
        }
    }

    fn state(&self) -> &str {
        self.state.as_deref().unwrap_or_default()
    }

    fn is_of_connection(&self) -> bool {
        let state = self.state();
        state.is_empty()
            || state.starts_with("57P")
            || (state.starts_with("08") && state != PROTOCOL_VIOLATION)
    }
}

/// The fault for an error in a statement of ours.
impl From<SqlError> for Fault {
    fn from(error: SqlError) -> Self {
        let kind = match error.state() {
            TRANSACTION_HAS_FAILED => {
                return FaultKind::Refused
                    .because("an earlier statement of the transaction failed");
            }
            NO_SUCH_CURSOR => {
                return FaultKind::Refused
                    .because("the TP ended or reset the database's transaction itself");
            }
            state if CONFLICTS.contains(&state) => FaultKind::Conflict,
            state if SERVER_TROUBLES.contains(&state) || state == OUT_OF_MEMORY => {
                FaultKind::Unreachable
            }
            _ if error.is_of_connection() => FaultKind::Unreachable,
            _ => FaultKind::Refused,
        };
        kind.because(error.message)
    }
}
