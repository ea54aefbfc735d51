//! What a client library must offer.

use crate::SqlError;

/// A row's values as text. NULL is `None`.
pub type SqlRow = Vec<Option<String>>;

/// What [`PostgresResource`](crate::PostgresResource) needs of a client library.
pub trait PostgresDriver: Send + Sized + 'static {
    /// Replaces the connection. The library must send no BEGIN or COMMIT of its own.
    fn connect(&mut self, connection: &str) -> Result<(), SqlError>;

    /// Closes the connection, if there is one.
    fn disconnect(&mut self);

    /// Sends one simple query, which may hold several statements. Only the last one's rows are
    /// looked at.
    fn query(&mut self, sql: &str) -> Result<Vec<SqlRow>, SqlError>;

    /// A second driver of this kind, not yet connected.
    fn another(&self) -> Result<Self, SqlError>;

    /// The process ID that the server gave at login.
    fn announced_pid(&self) -> Result<i32, SqlError>;

    /// The error that has failed the transaction, unless the TP has recovered from it through a
    /// savepoint. It is never an [aftereffect](SqlError::is_aftereffect).
    fn failure(&self) -> Option<SqlError>;

    /// Forgets the last transaction's failure.
    fn forget_failure(&mut self);

    /// Forgets what the library has cached of the database's types.
    fn forget_types(&mut self) {}

    /// `None` if each of our queries needs a round trip of its own.
    fn pipeline(&mut self) -> Option<&mut dyn Pipeline> {
        None
    }
}

/// A driver that can add statements to the round trips of others.
pub trait Pipeline {
    /// Runs one statement ahead of the next that anyone sends, and keeps it prepared. If it fails,
    /// that next one is not run, and the connection is lost.
    fn send_ahead(&mut self, sql: &str, parameters: &[&str]);

    /// The last row that such a statement has returned.
    fn last_row(&mut self) -> SqlRow;

    /// Begins to watch a transaction, and runs `guard` in it before the TP can end it.
    fn watch(&mut self, guard: &'static str);

    /// Whether the guard has been run in this transaction.
    fn is_guarded(&self) -> bool;

    /// Whether the server has said that a statement of this transaction changed rows.
    fn has_written(&self) -> bool;
}
