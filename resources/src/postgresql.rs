//! PostgreSQL, through the `postgres` crate.

use std::error::Error;
use std::ops::{Deref, DerefMut};

use multitrans_connect::postgresql::Login;
use multitrans_postgresql::{PostgresDriver, PostgresResource, SqlError, SqlRow};
use postgres::{Client, SimpleQueryMessage};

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
pub struct PostgresClient(Option<Client>);

impl PostgresDriver for PostgresClient {
    fn connect(&mut self, connection: &str) -> Result<(), SqlError> {
        self.disconnect();
        let client = Login::new(connection).and_then(|login| login.connect_blocking());
        self.0 = Some(client.map_err(|error| client_error(&error.to_string()))?);
        Ok(())
    }

    fn disconnect(&mut self) {
        self.0 = None;
    }

    fn query(&mut self, sql: &str) -> Result<Vec<SqlRow>, SqlError> {
        let client = self
            .0
            .as_mut()
            .ok_or_else(|| client_error("not connected"))?;
        let rows = client
            .simple_query(sql)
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
}

fn client_error(message: &str) -> SqlError {
    SqlError {
        state: None,
        message: message.to_owned(),
    }
}

fn describe(error: postgres::Error) -> SqlError {
    match (error.as_db_error(), error.source()) {
        // Without the detail, which can quote other users' rows.
        (Some(error), _) => SqlError {
            state: Some(error.code().code().to_owned()),
            message: error.message().to_owned(),
        },
        (None, Some(cause)) => client_error(&format!("{error}: {cause}")),
        (None, None) => client_error(&error.to_string()),
    }
}

impl Deref for PostgresClient {
    type Target = Client;

    fn deref(&self) -> &Client {
        self.0.as_ref().expect("an enlisted resource is connected")
    }
}

impl DerefMut for PostgresClient {
    fn deref_mut(&mut self) -> &mut Client {
        self.0.as_mut().expect("an enlisted resource is connected")
    }
}
