//! Logs in to the shared store. The store's own account has no name and can read no key, so the
//! scheduler's account stands in for it.

use std::fs::File;
use std::io;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use multitrans_connect::{ConnectionString, Dialect, postgresql};
use multitrans_profiles::{Connection, open_root_only};

use crate::store::{StoreError, StoreResult};

/// How long a host may be cut off, or stall while it has the lock, before its connection is ended.
pub const TIMEOUT: Duration = Duration::from_secs(5);

/// All that it takes to connect once.
pub struct Login {
    login: postgresql::Login,
    /// A connection to [`Self::socket_path`], opened under another account.
    pub socket: Option<UnixStream>,
}

impl Login {
    /// `open` opens the files that the string names.
    pub(crate) fn new(
        text: &str,
        scheduler_uid: u32,
        open: &dyn Fn(&Path) -> io::Result<File>,
    ) -> io::Result<Self> {
        let [seconds, milliseconds] =
            [TIMEOUT.as_secs().into(), TIMEOUT.as_millis()].map(|time| time.to_string());
        let mut defaults = vec![
            ("application_name", "multitrans"),
            ("connect_timeout", &seconds),
            ("tcp_user_timeout", &milliseconds),
            ("keepalives_idle", "1"),
            ("keepalives_interval", "1"),
        ];
        defaults.extend((scheduler_uid == 0).then_some(("user", "root")));
        let string = ConnectionString::parse_with_defaults(text, Dialect::Postgresql, &defaults)?;
        Ok(Self {
            login: postgresql::Login::with_files(string, open)?,
            socket: None,
        })
    }

    /// Does for an operator's command what the scheduler does for its store.
    pub fn for_command(connection: &Connection) -> io::Result<Self> {
        let uid = rustix::process::geteuid().as_raw();
        let open = |path: &Path| match uid {
            0 => open_root_only(path),
            _ => File::open(path),
        };
        let mut login = Self::new(&connection.read()?, uid, &open)?;
        if let (Connection::Public(_), Some(path)) = (connection, login.socket_path()) {
            let failed = |error| io::Error::other(format!("{}: {error}", path.display()));
            login.socket = Some(UnixStream::connect(&path).map_err(failed)?);
        }
        Ok(login)
    }

    /// The server's Unix socket, if that is its only address.
    pub(crate) fn socket_path(&self) -> Option<PathBuf> {
        self.login.only_socket()
    }

    /// The connection becomes a task of the current runtime.
    pub(super) async fn connect(self) -> StoreResult<tokio_postgres::Client> {
        let failed = |error| StoreError::Failed(format!("PostgreSQL: {error}"));
        let Some(socket) = self.socket else {
            let (client, connection) = self.login.connect().await.map_err(failed)?;
            tokio::spawn(connection);
            return Ok(client);
        };
        let (client, connection) = self.login.connect_over(socket).await.map_err(failed)?;
        tokio::spawn(connection);
        Ok(client)
    }
}
