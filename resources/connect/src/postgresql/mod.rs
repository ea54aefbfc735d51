//! Connects to PostgreSQL, through `tokio-postgres` and rustls.

mod certificate;
mod chain;
mod config;
mod stream;
mod tls;

use std::error::Error as _;
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::net::{IpAddr, Ipv4Addr, TcpListener, ToSocketAddrs};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use tokio_postgres::config::{SslMode as Negotiated, SslNegotiation};
use tokio_postgres::error::SqlState;
use tokio_postgres::{Client, Config, Error, NoTls, SimpleQueryMessage, Socket};

use self::stream::{Connector, Encryption};
pub use self::stream::{Duplex, Filter, Stream};
use crate::files::{Open, TlsFiles, default_to_own_account};
use crate::string::USUAL_SOCKET_DIRECTORY;
use crate::{ConnectionString, Dialect, Endpoint, SslMode, error};

/// The half of a connection that must be polled for its [`Client`] to get anywhere.
pub type Connection = tokio_postgres::Connection<Socket, Stream>;

/// A standby runs no query at the serializable level.
const ROLE_OF_SERVER: &str = "BEGIN ISOLATION LEVEL READ COMMITTED; \
    SELECT CASE WHEN pg_catalog.pg_is_in_recovery() THEN 'a standby' \
    WHEN pg_catalog.current_setting('transaction_read_only')::boolean THEN 'read-only' ELSE 'writable' END; ROLLBACK";

/// A connection string, with the contents of the files that it needs.
pub struct Login {
    string: ConnectionString,
    /// Lacks the host and what depends on it.
    config: Config,
    tls: Option<Arc<rustls::ClientConfig>>,
    password_file: String,
    filter: Option<Filter>,
}

impl Login {
    /// Logs in as libpq would under the process's effective uid, with that account's name and
    /// files as defaults.
    pub fn new(text: &str) -> io::Result<Self> {
        let mut string = ConnectionString::parse(text, Dialect::Postgresql)?;
        let home = default_to_own_account(&mut string);
        Self::load(string, home.as_deref(), &|path| File::open(path))
    }

    /// For a process that has no account, and has its files opened for it.
    pub fn with_files(string: ConnectionString, open: Open<'_>) -> io::Result<Self> {
        Self::load(string, None, open)
    }

    fn load(string: ConnectionString, home: Option<&Path>, open: Open<'_>) -> io::Result<Self> {
        let config = config::common(&string)?;
        let tls = || tls::config(&string, TlsFiles::open(&string, home, open)?);
        Ok(Self {
            tls: string.may_use_tls().then(tls).transpose()?.map(Arc::new),
            password_file: config::read_password_file(&string, home, open),
            config,
            string,
            filter: None,
        })
    }

    /// Passes all that is said on a connection through `filter`.
    pub fn with_filter(mut self, filter: Filter) -> Self {
        self.filter = Some(filter);
        self
    }

    /// The server's Unix socket, if that is its only address.
    pub fn only_socket(&self) -> Option<PathBuf> {
        match self.string.endpoints() {
            [Endpoint::Socket(path)] => Some(path.clone()),
            _ => None,
        }
    }

    /// Connects to the first of the string's servers that will do. It blocks while it looks up a
    /// name, since a thread for that would outlive a shell's request.
    pub async fn connect(&self) -> io::Result<(Client, Connection)> {
        self.try_each(async |config, connector, question| {
            let attempt = async {
                let (client, mut connection) = config.connect(connector).await?;
                let Some(question) = question else {
                    return Ok(((client, connection), Vec::new()));
                };
                let answer = tokio::select! {
                    biased;
                    answer = client.simple_query(question) => answer?,
                    Err(error) = &mut connection => return Err(error.into()),
                };
                Ok(((client, connection), answer))
            };
            let limit = self.timeout().unwrap_or(Duration::MAX);
            let result = tokio::time::timeout(limit, attempt).await;
            result.unwrap_or_else(|_| Err(stream::timed_out().to_string().into()))
        })
        .await
    }

    /// The same, for the `postgres` crate.
    pub fn connect_blocking(&self) -> io::Result<postgres::Client> {
        let attempts = self.try_each(async |config, connector, question| {
            let mut client = postgres::Config::from(config).connect(connector)?;
            let answer = question.map(|sql| client.simple_query(sql)).transpose()?;
            Ok((client, answer.unwrap_or_default()))
        });
        match pin!(attempts).poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(result) => result,
            Poll::Pending => unreachable!("a blocking attempt awaits nothing"),
        }
    }

    /// Logs in over a connection to [`Self::only_socket`] that another process has opened.
    pub async fn connect_over(
        &self,
        socket: UnixStream,
    ) -> io::Result<(Client, impl Future<Output = Result<(), Error>> + use<>)> {
        socket.set_nonblocking(true)?;
        let socket = tokio::net::UnixStream::from_std(socket)?;
        let config = self.config_for(&self.string.endpoints()[0], None);
        let limit = self.timeout().unwrap_or(Duration::MAX);
        tokio::time::timeout(limit, config.connect_raw(socket, NoTls))
            .await
            .map_err(|_| stream::timed_out())?
            .map_err(|failure| error(Failure::from(failure).message))
    }

    fn timeout(&self) -> Option<Duration> {
        self.config.get_connect_timeout().copied()
    }

    /// `attempt` connects, and returns the answer to the question if it is given one.
    async fn try_each<C>(
        &self,
        attempt: impl AsyncFn(
            Config,
            Connector,
            Option<&'static str>,
        ) -> Result<(C, Vec<SimpleQueryMessage>), Failure>,
    ) -> io::Result<C> {
        let wanted: &[&str] = match self.string.get("target_session_attrs") {
            Some("read-write") => &["writable"],
            Some("read-only") => &["read-only", "a standby"],
            Some("primary") => &["writable", "read-only"],
            Some("standby") => &["a standby"],
            _ => &[],
        };
        let question = (!wanted.is_empty()).then_some(ROLE_OF_SERVER);
        let mut endpoints = self.string.endpoints().to_vec();
        if self.string.get("load_balance_hosts") == Some("random") {
            let random = RandomState::new();
            endpoints.sort_by_key(|endpoint| random.hash_one(endpoint.to_string()));
        }
        let mut failures = Vec::new();
        for endpoint in &endpoints {
            let mut fail = |why: String| failures.push(format!("{endpoint}: {why}"));
            let addresses = addresses(endpoint).map_err(|error| fail(error.to_string()));
            for address in addresses.unwrap_or_default() {
                for &encryption in self.encryptions(endpoint) {
                    let mut connector = Connector::new(self, encryption);
                    let progress = connector.progress();
                    let (config, _stand_in) = self.route(endpoint, address, &mut connector)?;
                    let result = attempt(config, connector, question).await;
                    progress.end_login();
                    let failure = match result {
                        Ok((connected, answer)) => match first_value(&answer) {
                            Some(role) if !wanted.contains(&role) => {
                                fail(format!("the server is {role}"));
                                break;
                            }
                            _ => return Ok(connected),
                        },
                        Err(failure) => failure,
                    };
                    fail(failure.message);
                    let other_way_may_work = match encryption {
                        Encryption::Off => failure.is_refusal,
                        Encryption::IfOffered | Encryption::Required => progress.began_tls(),
                    };
                    if !other_way_may_work {
                        break;
                    }
                }
            }
        }
        failures.dedup();
        Err(error(failures.join("; ")))
    }

    /// The ways to try a server, in libpq's order.
    fn encryptions(&self, endpoint: &Endpoint) -> &'static [Encryption] {
        match (endpoint, self.string.ssl_mode()) {
            (Endpoint::Socket(_), _) | (_, SslMode::Disable) => &[Encryption::Off],
            (_, SslMode::Allow) => &[Encryption::Off, Encryption::IfOffered],
            (_, SslMode::Prefer) => &[Encryption::IfOffered, Encryption::Off],
            _ => &[Encryption::Required],
        }
    }

    /// tokio-postgres never hands a Unix socket to a `Connector`. So where a filter needs that, it
    /// is sent to a listener of our own, and the `Connector` exchanges that connection, still
    /// unused, for the real one.
    fn route(
        &self,
        endpoint: &Endpoint,
        address: Option<IpAddr>,
        connector: &mut Connector,
    ) -> io::Result<(Config, Option<TcpListener>)> {
        let direct = self.config_for(endpoint, address);
        let (Endpoint::Socket(path), Some(_)) = (endpoint, &self.filter) else {
            return Ok((direct, None));
        };
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))
            .map_err(|why| error(format!("the client needs the loopback interface: {why}")))?;
        let mut config = self.config.clone();
        config
            .host("localhost")
            .hostaddr(Ipv4Addr::LOCALHOST.into());
        config.port(listener.local_addr()?.port());
        config
            .ssl_mode(Negotiated::Require)
            .ssl_negotiation(SslNegotiation::Direct);
        if let Some(password) = direct.get_password() {
            config.password(password);
        }
        connector.instead = Some(path.clone());
        Ok((config, Some(listener)))
    }

    fn config_for(&self, endpoint: &Endpoint, address: Option<IpAddr>) -> Config {
        let mut config = self.config.clone();
        let (host, port) = match endpoint {
            Endpoint::Socket(path) => {
                let port = path
                    .extension()
                    .and_then(|port| port.to_str()?.parse().ok());
                let directory = path.parent().and_then(Path::to_str).unwrap_or_default();
                config.host_path(directory);
                config.ssl_mode(Negotiated::Disable);
                // A password file knows the usual socket as `localhost`.
                let host = if directory == USUAL_SOCKET_DIRECTORY {
                    "localhost"
                } else {
                    directory
                };
                (host, port.unwrap_or_default())
            }
            Endpoint::Tcp { host, port, .. } => {
                // With these, tokio-postgres hands the untouched socket to our `Connector`.
                config.host(host).ssl_mode(Negotiated::Require);
                config.ssl_negotiation(SslNegotiation::Direct);
                (&**host, *port)
            }
        };
        config.port(port);
        if let Some(address) = address {
            config.hostaddr(address);
        }
        if let Some(password) = config::password(&self.string, &self.password_file, host, port) {
            config.password(password);
        }
        config
    }
}

fn addresses(endpoint: &Endpoint) -> io::Result<Vec<Option<IpAddr>>> {
    Ok(match endpoint {
        Endpoint::Socket(_) => vec![None],
        Endpoint::Tcp { address, .. } if address.is_some() => vec![*address],
        Endpoint::Tcp { host, port, .. } => {
            let found = (&**host, *port).to_socket_addrs()?;
            found.map(|address| Some(address.ip())).collect()
        }
    })
}

fn first_value(messages: &[SimpleQueryMessage]) -> Option<&str> {
    messages.iter().find_map(|message| match message {
        SimpleQueryMessage::Row(row) => row.get(0),
        _ => None,
    })
}

struct Failure {
    message: String,
    /// Whether the server itself said no.
    is_refusal: bool,
}

impl From<String> for Failure {
    fn from(message: String) -> Self {
        Self {
            message,
            is_refusal: false,
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match (error.as_db_error(), error.source()) {
            (Some(refusal), _) => Self {
                message: match *refusal.code() {
                    SqlState::TOO_MANY_CONNECTIONS => crate::at_limit(refusal.message()),
                    _ => refusal.message().to_owned(),
                },
                is_refusal: true,
            },
            (None, Some(cause)) => cause.to_string().into(),
            (None, None) => error.to_string().into(),
        }
    }
}
