//! Turns libpq's keywords into tokio-postgres's settings.

use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio_postgres::Config;
use tokio_postgres::config::ChannelBinding;

use crate::files::Open;
use crate::{ConnectionString, SslMode};

/// The settings that are the same for all of a string's servers.
pub fn common(string: &ConnectionString) -> io::Result<Config> {
    let mut config = Config::new();
    for (keyword, value) in string.keywords() {
        let number = string.number(keyword);
        let seconds = number.map(|seconds| Duration::from_secs(seconds.into()));
        match (keyword, value) {
            ("user", _) => _ = config.user(value),
            ("dbname", _) => _ = config.dbname(value),
            ("options", _) => _ = config.options(value),
            ("application_name" | "fallback_application_name", _) => {
                config.application_name(string.get("application_name").unwrap_or(value));
            }
            ("connect_timeout", _) => _ = seconds.map(|time| config.connect_timeout(time)),
            ("keepalives", _) => _ = config.keepalives(value != "0"),
            ("keepalives_idle", _) => _ = seconds.map(|time| config.keepalives_idle(time)),
            ("keepalives_interval", _) => _ = seconds.map(|time| config.keepalives_interval(time)),
            ("keepalives_count", _) => _ = number.map(|count| config.keepalives_retries(count)),
            ("tcp_user_timeout", _) => _ = seconds.map(|time| config.tcp_user_timeout(time / 1000)),
            ("channel_binding", "disable") => _ = config.channel_binding(ChannelBinding::Disable),
            ("channel_binding", "require") => _ = config.channel_binding(ChannelBinding::Require),
            ("sslnegotiation", "direct") if string.ssl_mode() >= SslMode::Require => {}
            ("target_session_attrs", wanted) if wanted != "prefer-standby" => {}
            // These are read elsewhere.
            ("host" | "hostaddr" | "port" | "load_balance_hosts" | "password" | "passfile", _)
            | ("sslmode" | "sslrootcert" | "sslcert" | "sslkey", _)
            | ("sslsni", "0" | "1")
            | ("sslcertmode", "disable" | "allow")
            | ("ssl_min_protocol_version", "TLSv1" | "TLSv1.1" | "TLSv1.2" | "TLSv1.3")
            | ("ssl_max_protocol_version", "TLSv1.2" | "TLSv1.3") => {}
            // These ask for what the client does anyway.
            ("channel_binding", "prefer")
            | ("sslnegotiation", "postgres")
            | ("sslcompression", "0")
            | ("gssencmode", "disable" | "prefer") => {}
            ("client_encoding", _) if value.replace('-', "").eq_ignore_ascii_case("utf8") => {}
            _ => {
                return Err(io::Error::new(
                    io::ErrorKind::Unsupported,
                    format!(
                        "only libpq can honour the connection string's `{keyword}`, which recovery, \
                     the store and Rust TPs don't use; remove it from their string"
                    ),
                ));
            }
        }
    }
    Ok(config)
}

/// The text of `passfile` or `~/.pgpass`. As in libpq, one that others can read does not count.
pub fn read_password_file(
    string: &ConnectionString,
    home: Option<&Path>,
    open: Open<'_>,
) -> String {
    let read = || {
        let named = string.get("passfile").map(PathBuf::from);
        let mut file = open(&named.or_else(|| Some(home?.join(".pgpass")))?).ok()?;
        let mut text = String::new();
        file.read_to_string(&mut text).ok()?;
        (file.metadata().ok()?.mode() & 0o077 == 0).then_some(text)
    };
    let is_needed = string.get("password").is_none();
    is_needed.then(read).flatten().unwrap_or_default()
}

/// The string's password, or else that of the first `host:port:database:user:password` in `file`
/// that matches.
pub fn password(string: &ConnectionString, file: &str, host: &str, port: u16) -> Option<String> {
    if let Some(password) = string.get("password") {
        return Some(password.to_owned());
    }
    let (user, port) = (string.get("user")?, port.to_string());
    let wanted = [host, &port, string.get("dbname").unwrap_or(user), user];
    file.lines().find_map(|line| {
        let (mut fields, mut characters) = (vec![String::new()], line.chars());
        while let Some(character) = characters.next() {
            match character {
                ':' => fields.push(String::new()),
                '\\' => fields.last_mut()?.extend(characters.next()),
                _ => fields.last_mut()?.push(character),
            }
        }
        let mut pairs = fields.iter().zip(wanted);
        let matches = pairs.all(|(field, wanted)| field == "*" || field == wanted);
        fields.into_iter().nth(4).filter(|_| matches)
    })
}
