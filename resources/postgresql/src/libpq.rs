//! The driver for C and COBOL programs, which work on the transaction's own `PGconn`.

use std::ffi::c_void;

use multitrans_libpq::{Connection, Error};

use crate::{PostgresDriver, SqlError, SqlRow};

/// libpq as a [`PostgresDriver`].
#[derive(Default)]
pub struct Libpq(Option<Connection>);

impl Libpq {
    /// The `PGconn`, or null while there is no connection.
    pub fn connection(&self) -> *mut c_void {
        self.0
            .as_ref()
            .map_or(std::ptr::null_mut(), Connection::as_ptr)
    }
}

impl PostgresDriver for Libpq {
    fn connect(&mut self, connection: &str) -> Result<(), SqlError> {
        self.disconnect();
        self.0 = Some(Connection::open(connection)?);
        Ok(())
    }

    fn disconnect(&mut self) {
        self.0 = None;
    }

    fn query(&mut self, sql: &str) -> Result<Vec<SqlRow>, SqlError> {
        let connection = self.0.as_mut().ok_or_else(|| Error::new("not connected"))?;
        Ok(connection.query(sql)?)
    }

    fn another(&self) -> Result<Self, SqlError> {
        Ok(Self::default())
    }

    fn announced_pid(&self) -> Result<i32, SqlError> {
        Ok(self.0.as_ref().map_or(0, Connection::backend_pid))
    }

    fn failure(&self) -> Option<SqlError> {
        Some(self.0.as_ref()?.failure()?.into())
    }

    fn forget_failure(&mut self) {
        self.0.iter().for_each(Connection::forget_failure);
    }
}

impl From<Error> for SqlError {
    fn from(error: Error) -> Self {
        Self::of_server(error.state, &error.message, error.detail.as_deref())
    }
}
