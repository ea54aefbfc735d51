//! Connects to MariaDB or MySQL, through the `mysql` crate.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::time::Duration;

use mysql::prelude::Queryable;
use mysql::{ClientIdentity, Conn, DriverError, Error, OptsBuilder, SslOpts};

use crate::files::{TlsFiles, default_to_own_account};
use crate::string::{MYSQL, invalid, is_among};
use crate::{ConnectionString, Dialect, Endpoint, SslMode, error};

/// The server's limit, that for every account, and one account's own.
const CONNECTION_LIMITS: [u16; 3] = [1040, 1203, 1226];

/// Connects to the first of the string's servers that will do.
pub fn connect(text: &str) -> io::Result<Conn> {
    let mut string = ConnectionString::parse(text, Dialect::Mysql)?;
    default_to_own_account(&mut string);
    let options = options(&string)?;
    let tls = string.may_use_tls().then(|| tls(&string)).transpose()?;
    let must_be_writable = match string.get("target_session_attrs") {
        None | Some("any") => false,
        Some("read-write" | "primary") => true,
        Some(_) => return Err(invalid("target_session_attrs", "any or read-write")),
    };
    let mut failures = Vec::new();
    for endpoint in string.endpoints() {
        let connected = connect_to(endpoint, options.clone(), string.ssl_mode(), &tls);
        let checked = connected.and_then(|mut connection| {
            let is_replica =
                must_be_writable && connection.query_first("SELECT @@read_only = 0")? != Some(true);
            Ok((!is_replica).then_some(connection))
        });
        let why = match checked {
            Ok(Some(connection)) => return Ok(connection),
            Ok(None) => "the server is read-only".into(),
            Err(error) => describe(error),
        };
        failures.push(format!("{endpoint}: {why}"));
    }
    Err(error(failures.join("; ")))
}

fn connect_to(
    endpoint: &Endpoint,
    options: OptsBuilder,
    mode: SslMode,
    tls: &Option<SslOpts>,
) -> mysql::Result<Conn> {
    let options = match endpoint {
        Endpoint::Socket(path) => return Conn::new(options.socket(path.to_str())),
        Endpoint::Tcp { host, port, .. } => options.ip_or_hostname(Some(host)).tcp_port(*port),
    };
    let plain = || Conn::new(options.clone());
    let encrypted = || Conn::new(options.clone().ssl_opts(tls.clone()));
    // Of two errors, the one that is kept is from the attempt that came further.
    match mode {
        SslMode::Disable => plain(),
        SslMode::Allow => plain().or_else(|first| match first {
            Error::MySqlError(_) => encrypted().map_err(|second| match second {
                Error::DriverError(DriverError::TlsNotSupported) => first,
                second => second,
            }),
            first => Err(first),
        }),
        SslMode::Prefer => encrypted().or_else(|first| match first {
            Error::DriverError(DriverError::TlsNotSupported) => plain(),
            Error::DriverError(DriverError::CouldNotConnect(_) | DriverError::ConnectTimeout) => {
                Err(first)
            }
            first => plain().map_err(|_| first),
        }),
        SslMode::Require | SslMode::VerifyCa | SslMode::VerifyFull => encrypted(),
    }
}

fn options(string: &ConnectionString) -> io::Result<OptsBuilder> {
    let keepalive =
        |keyword| (string.number(keyword)).filter(|_| string.get("keepalives") != Some("0"));
    let seconds = |seconds: u32| Duration::from_secs(seconds.into());
    let mut options = OptsBuilder::new()
        .user(string.get("user"))
        .pass(string.get("password"))
        .db_name(string.get("dbname"))
        .tcp_connect_timeout(string.number("connect_timeout").map(seconds))
        .tcp_user_timeout_ms(string.number("tcp_user_timeout"))
        .tcp_keepalive_time_ms(keepalive("keepalives_idle").map(|idle| idle.saturating_mul(1000)))
        .tcp_keepalive_probe_interval_secs(keepalive("keepalives_interval"))
        .tcp_keepalive_probe_count(keepalive("keepalives_count"));
    for (keyword, value) in string.keywords() {
        if is_among(keyword, MYSQL) {
            options = options
                .from_hash_map(&HashMap::from([(keyword.into(), value.into())]))
                .map_err(|_| invalid(keyword, "a value that the `mysql` crate takes"))?;
        }
    }
    // By default the client would move from the address that it was given to a local socket.
    Ok(options.prefer_socket(false))
}

/// The `mysql` crate always trusts the public authorities too. Anyone can get a certificate from
/// those, so `verify-ca` is worth something only if it checks the name as well.
fn tls(string: &ConnectionString) -> io::Result<SslOpts> {
    let TlsFiles { roots, identity } = TlsFiles::open(string, None, &|path| File::open(path))?;
    let identity =
        identity.map(|(certificate, key)| ClientIdentity::new(certificate.path, key.path));
    Ok(SslOpts::default()
        .with_danger_accept_invalid_certs(roots.is_none())
        .with_danger_skip_domain_validation(string.ssl_mode() < SslMode::VerifyCa)
        .with_root_cert_path(roots.map(|roots| roots.path))
        .with_client_identity(identity))
}

fn describe(error: Error) -> String {
    let text = error.to_string();
    match error {
        Error::MySqlError(error) if CONNECTION_LIMITS.contains(&error.code) => {
            crate::at_limit(&error.message)
        }
        Error::MySqlError(error) => error.message,
        Error::DriverError(DriverError::TlsNotSupported) => crate::NO_TLS.into(),
        // The crate has wrapped rustls's error in several of its own.
        _ if text.contains("UnknownIssuer") || text.contains("BadSignature") => {
            crate::UNKNOWN_ISSUER.into()
        }
        Error::DriverError(error) => error.to_string(),
        Error::IoError(error) => error.to_string(),
        Error::CodecError(error) => error.to_string(),
        _ => text,
    }
}
