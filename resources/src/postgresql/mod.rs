//! PostgreSQL, through the `postgres` crate.

mod filter;
mod wire;

use std::error::Error;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use multitrans_connect::postgresql::Login;
use multitrans_postgresql::{Pipeline, PostgresDriver, PostgresResource, SqlError, SqlRow};
use postgres::{Client, SimpleQueryMessage};

use self::filter::SharedWire;

/// A resource of `kind = "postgresql"`. It dereferences to a [`postgres::Client`].
///
/// ```no_run
/// # use multitrans_sdk::{Shell, syncpoint::Syncpoint};
/// use multitrans_resources::Postgres;
///
/// let shell = Shell::start()?;
/// let mut syncpoint = Syncpoint::new(&shell);
/// shell.serve(|request| {
///     let item = String::from_utf8(request.receive_all()?)?;
///     let mut work = syncpoint.begin(request)?;
///     let orders = work.resource::<Postgres>("orders")?;
///     orders.execute("INSERT INTO orders (item) VALUES ($1)", &[&item])?;
///     Ok(work.commit_and_reply(b"accepted")?)
/// })?;
/// # Ok::<(), multitrans_sdk::Error>(())
/// ```
pub type Postgres = PostgresResource<PostgresClient>;

/// The driver of [`Postgres`].
#[derive(Default)]
pub struct PostgresClient {
    client: Option<Client>,
    wire: SharedWire,
}

impl PostgresDriver for PostgresClient {
    fn connect(&mut self, connection: &str) -> Result<(), SqlError> {
        self.disconnect();
        let wire = self.wire.clone();
        let client = Login::new(connection).and_then(|login| {
            let login = login.with_filter(Arc::new(move |stream| Box::new(wire.follow(stream))));
            login.connect_blocking()
        });
        self.client = Some(client.map_err(|error| client_error(&error.to_string()))?);
        Ok(())
    }

    fn disconnect(&mut self) {
        self.client = None;
    }

    fn query(&mut self, sql: &str) -> Result<Vec<SqlRow>, SqlError> {
        let client = (self.client.as_mut()).ok_or_else(|| client_error("not connected"))?;
        // Our own statements may end the transaction.
        let guard = self.wire.lock().guard.take();
        let messages = client.simple_query(sql);
        self.wire.lock().guard = guard;
        let rows = messages
            .map_err(describe)?
            .into_iter()
            .filter_map(|message| match message {
                SimpleQueryMessage::Row(row) => Some(
                    (0..row.len())
                        .map(|column| row.get(column).map(str::to_owned))
                        .collect(),
                ),
                _ => None,
            });
        Ok(rows.collect())
    }

    fn another(&self) -> Result<Self, SqlError> {
        Ok(Self::default())
    }

    fn announced_pid(&self) -> Result<i32, SqlError> {
        Ok(self.wire.lock().backend_pid)
    }

    fn failure(&self) -> Option<SqlError> {
        self.wire.lock().failure.clone()
    }

    fn forget_failure(&mut self) {
        self.wire.lock().failure = None;
    }

    fn forget_types(&mut self) {
        self.client.iter().for_each(Client::clear_type_cache);
    }

    fn pipeline(&mut self) -> Option<&mut dyn Pipeline> {
        Some(&mut self.wire)
    }
}

impl Pipeline for SharedWire {
    fn send_ahead(&mut self, sql: &str, parameters: &[&str]) {
        self.lock().send_ahead(sql, parameters);
    }

    fn last_row(&mut self) -> SqlRow {
        std::mem::take(&mut self.lock().last_row)
    }

    fn watch(&mut self, guard: &'static str) {
        let mut wire = self.lock();
        wire.has_written = false;
        wire.guard = (!wire.has_needed_guard).then_some(guard);
        if wire.has_needed_guard {
            wire.send_ahead(guard, &[]);
        }
    }

    fn is_guarded(&self) -> bool {
        self.lock().has_needed_guard
    }

    fn has_written(&self) -> bool {
        self.lock().has_written
    }
}

fn client_error(message: &str) -> SqlError {
    SqlError {
        state: None,
        message: message.to_owned(),
    }
}

fn describe(error: postgres::Error) -> SqlError {
    match (error.as_db_error(), error.source()) {
        (Some(error), _) => {
            let state = Some(error.code().code().to_owned());
            SqlError::of_server(state, error.message(), error.detail())
        }
        (None, Some(cause)) => client_error(&format!("{error}: {cause}")),
        (None, None) => client_error(&error.to_string()),
    }
}

impl Deref for PostgresClient {
    type Target = Client;

    fn deref(&self) -> &Client {
        self.client
            .as_ref()
            .expect("an enlisted resource is connected")
    }
}

impl DerefMut for PostgresClient {
    fn deref_mut(&mut self) -> &mut Client {
        self.client
            .as_mut()
            .expect("an enlisted resource is connected")
    }
}
