//! What a connection string's keywords mean, and their defaults.

use std::collections::BTreeMap;
use std::fmt;
use std::io;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use crate::{error, syntax};

/// The keywords that both dialects have.
const COMMON: &str = "host port dbname user password connect_timeout keepalives keepalives_idle \
    keepalives_interval keepalives_count tcp_user_timeout sslmode sslrootcert sslcert sslkey \
    target_session_attrs";
/// libpq's further keywords. A TP that uses libpq may have them all.
const LIBPQ: &str = "hostaddr passfile options application_name fallback_application_name \
    channel_binding client_encoding sslnegotiation sslcompression sslpassword sslcertmode sslcrl \
    sslcrldir sslsni sslkeylogfile ssl_min_protocol_version ssl_max_protocol_version requirepeer \
    requiressl require_auth gssencmode krbsrvname gsslib gssdelegation replication service \
    load_balance_hosts min_protocol_version max_protocol_version";
/// The further keywords of the `mysql` crate, which reads them itself.
pub(crate) const MYSQL: &str = "socket db_name compress max_allowed_packet stmt_cache_size \
    prefer_socket secure_auth enable_cleartext_plugin server_key_path tcp_connect_timeout_ms \
    tcp_keepalive_time_ms tcp_keepalive_probe_interval_secs tcp_keepalive_probe_count \
    tcp_user_timeout_ms";
const NUMBERS: &str = "connect_timeout keepalives keepalives_idle keepalives_interval \
    keepalives_count tcp_user_timeout";
const CHOICES: [(&str, &str); 4] = [
    (
        "sslmode",
        "disable allow prefer require verify-ca verify-full",
    ),
    ("channel_binding", "disable prefer require"),
    ("load_balance_hosts", "disable random"),
    (
        "target_session_attrs",
        "any read-write read-only primary standby prefer-standby",
    ),
];
/// With these, a server whose host is cut off holds a client up for 20 s at most.
const TIME_LIMITS: [(&str, &str); 4] = [
    ("connect_timeout", "10"),
    ("keepalives_idle", "5"),
    ("keepalives_interval", "2"),
    ("tcp_user_timeout", "20000"),
];
pub(crate) const USUAL_SOCKET_DIRECTORY: &str = "/var/run/postgresql";
/// Where Debian, Red Hat, SUSE and Alpine keep the system's certificate authorities.
const SYSTEM_ROOTS: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

pub(crate) fn is_among(word: &str, words: &str) -> bool {
    words.split(' ').any(|other| other == word)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    Postgresql,
    /// MariaDB or MySQL.
    Mysql,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SslMode {
    Disable,
    Allow,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

/// One of the servers that a string names.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Endpoint {
    Socket(PathBuf),
    Tcp {
        /// The name that the server's certificate must have.
        host: String,
        /// Saves looking the name up.
        address: Option<IpAddr>,
        port: u16,
    },
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Socket(path) => path.display().fmt(f),
            Self::Tcp { host, port, .. } => write!(f, "{host} port {port}"),
        }
    }
}

/// A checked connection string. It has no `Debug`, since it may hold a password.
#[derive(Clone)]
pub struct ConnectionString {
    dialect: Dialect,
    values: BTreeMap<String, String>,
    endpoints: Vec<Endpoint>,
}

impl ConnectionString {
    pub fn parse(text: &str, dialect: Dialect) -> io::Result<Self> {
        Self::parse_with_defaults(text, dialect, &[])
    }

    /// `defaults` take the place of the usual ones.
    pub fn parse_with_defaults(
        text: &str,
        dialect: Dialect,
        defaults: &[(&str, &str)],
    ) -> io::Result<Self> {
        let mut string = Self {
            dialect,
            values: known_keywords(text, dialect)?,
            endpoints: Vec::new(),
        };
        string.check_values()?;
        string.find_system_roots()?;
        string.endpoints = string.read_endpoints()?;
        for (keyword, value) in defaults.iter().chain(&TIME_LIMITS) {
            string.set_default(keyword, value);
        }
        if string.endpoints.len() > 1 {
            string.set_default("target_session_attrs", "read-write");
        }
        Ok(string)
    }

    /// The text with all defaults written out, so that libpq does as our own clients do.
    pub fn expanded(&self) -> String {
        let pairs = self.values.iter();
        let pairs = pairs.map(|(keyword, value)| format!("{keyword}={}", syntax::quote(value)));
        Vec::from_iter(pairs).join(" ")
    }

    /// An empty value counts as none.
    pub fn get(&self, keyword: &str) -> Option<&str> {
        let value = self.values.get(keyword)?;
        (!value.is_empty()).then_some(value)
    }

    pub fn set_default(&mut self, keyword: &str, value: &str) {
        if self.get(keyword).is_none() {
            self.values.insert(keyword.into(), value.into());
        }
    }

    /// The value of a numeric keyword, unless that is 0 or less, which turns it off.
    pub fn number(&self, keyword: &str) -> Option<u32> {
        let number = self.get(keyword)?.parse().ok()?;
        (number > 0).then_some(number)
    }

    pub fn keywords(&self) -> impl Iterator<Item = (&str, &str)> {
        (self.values.keys()).filter_map(|keyword| Some((&**keyword, self.get(keyword)?)))
    }

    pub fn endpoints(&self) -> &[Endpoint] {
        &self.endpoints
    }

    pub fn ssl_mode(&self) -> SslMode {
        match self.get("sslmode") {
            Some("disable") => SslMode::Disable,
            Some("allow") => SslMode::Allow,
            Some("require") => SslMode::Require,
            Some("verify-ca") => SslMode::VerifyCa,
            Some("verify-full") => SslMode::VerifyFull,
            _ => SslMode::Prefer,
        }
    }

    /// Whether TLS may be tried. It never is on a Unix socket.
    pub fn may_use_tls(&self) -> bool {
        let is_tcp = |endpoint: &Endpoint| matches!(endpoint, Endpoint::Tcp { .. });
        self.ssl_mode() != SslMode::Disable && self.endpoints.iter().any(is_tcp)
    }

    fn check_values(&self) -> io::Result<()> {
        for (keyword, value) in self.keywords() {
            if is_among(keyword, NUMBERS) && value.parse::<i32>().is_err() {
                return Err(invalid(keyword, "a whole number"));
            }
            if let Some((_, choices)) = CHOICES.iter().find(|(name, _)| *name == keyword)
                && !is_among(value, choices)
            {
                let choices = choices.replace(' ', ", ");
                return Err(invalid(keyword, &format!("one of {choices}")));
            }
        }
        Ok(())
    }

    /// Replaces `sslrootcert=system` by a path, since libpq before version 16 would take it for one.
    fn find_system_roots(&mut self) -> io::Result<()> {
        if self.get("sslrootcert") != Some("system") {
            return Ok(());
        }
        self.set_default("sslmode", "verify-full");
        if self.ssl_mode() != SslMode::VerifyFull {
            return Err(invalid(
                "sslmode",
                "verify-full with sslrootcert=system, since anyone can get a public certificate",
            ));
        }
        let usual = || {
            SYSTEM_ROOTS
                .into_iter()
                .find(|file| Path::new(file).exists())
        };
        let file = (std::env::var("SSL_CERT_FILE").ok()).or_else(|| usual().map(str::to_owned));
        let missing =
            "sslrootcert=system finds no certificates; install the package ca-certificates";
        let file = file.ok_or_else(|| error(missing))?;
        self.values.insert("sslrootcert".into(), file);
        Ok(())
    }

    fn read_endpoints(&self) -> io::Result<Vec<Endpoint>> {
        if let Some(socket) = self.get("socket") {
            return Ok(vec![Endpoint::Socket(socket.into())]);
        }
        let [hosts, addresses, ports] = ["host", "hostaddr", "port"].map(|keyword| {
            let items = self.get(keyword).into_iter();
            Vec::from_iter(items.flat_map(|list| list.split(',').map(str::trim)))
        });
        let count = hosts.len().max(addresses.len()).max(1);
        if ![0, count].contains(&hosts.len()) || ![0, count].contains(&addresses.len()) {
            return Err(invalid("hostaddr", "one address for each host"));
        }
        if ![0, 1, count].contains(&ports.len()) {
            return Err(invalid("port", "one number, or one for each host"));
        }
        let (usual_host, usual_port) = match self.dialect {
            Dialect::Postgresql => (USUAL_SOCKET_DIRECTORY, 5432),
            Dialect::Mysql => ("localhost", 3306),
        };
        let endpoint = |index: usize| {
            let [host, address, port] = [&hosts, &addresses, &ports].map(|list| {
                let item = list.get(index).or(list.first());
                item.copied().filter(|item| !item.is_empty())
            });
            let port = port.map_or(Ok(usual_port), str::parse);
            let port = port.map_err(|_| invalid("port", "a number up to 65535"))?;
            let host = host.or(address).unwrap_or(usual_host);
            let address = address.map(str::parse).transpose();
            let address = address.map_err(|_| invalid("hostaddr", "an IP address"))?;
            Ok(match (host.starts_with('/'), address, self.dialect) {
                (true, None, Dialect::Postgresql) => {
                    Endpoint::Socket(Path::new(host).join(format!(".s.PGSQL.{port}")))
                }
                (true, None, Dialect::Mysql) => Endpoint::Socket(host.into()),
                _ => Endpoint::Tcp {
                    host: host.to_owned(),
                    address,
                    port,
                },
            })
        };
        (0..count).map(endpoint).collect()
    }
}

fn known_keywords(text: &str, dialect: Dialect) -> io::Result<BTreeMap<String, String>> {
    let (schemes, own) = match dialect {
        Dialect::Postgresql => (["postgresql", "postgres"], LIBPQ),
        Dialect::Mysql => (["mysql", "mariadb"], MYSQL),
    };
    let (mut values, mut follows_password) = (BTreeMap::new(), false);
    for (mut keyword, value) in syntax::parse(text, &schemes)? {
        // The `postgres` crate's name for it.
        if keyword == "keepalives_retries" {
            keyword = "keepalives_count".into();
        }
        if !is_among(&keyword, COMMON) && !is_among(&keyword, own) {
            let is_a_name = keyword
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "_-".contains(c));
            let could_be_secret = (follows_password || !is_a_name) && !is_among(&keyword, LIBPQ);
            return Err(error(match (could_be_secret, follows_password) {
                (true, true) => "the connection string's keyword after the password is unknown; \
                    if it is part of the password, quote that or, in a URL, write & as %26"
                    .into(),
                (true, false) => "the connection string is neither keyword=value nor a URL".into(),
                (false, _) => format!(
                    "the connection string has the unknown keyword `{keyword}`; see docs/connections.md"
                ),
            }));
        }
        follows_password = keyword.ends_with("password");
        values.insert(keyword, value);
    }
    Ok(values)
}

pub(crate) fn invalid(keyword: &str, wanted: &str) -> io::Error {
    error(format!(
        "`{keyword}` in the connection string must be {wanted}"
    ))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn parse(text: &str) -> io::Result<ConnectionString> {
        ConnectionString::parse(text, Dialect::Postgresql)
    }

    #[test]
    fn a_url_and_keywords_say_the_same() {
        for (url, keywords) in [
            (
                "postgresql://u:p%40%20w@a:1,[::1]:2/d%2Fb?sslmode=verify-ca",
                "host = a,::1 port=1,2\r\n user=u password='p@ w' dbname=d/b sslmode=verify-ca",
            ),
            ("postgres://%2Frun%2Fpg/d", "host=/run/pg dbname=d"),
            ("postgres:///d?host=/run/pg", "host=/run/pg dbname=d"),
            ("postgres://h?ssl=true", "host=x host=h sslmode=require"),
            ("postgres://u:a@b'?@h", r"user=u password=a@b\'? host=h"),
        ] {
            let [url, keywords] = [url, keywords].map(|text| parse(text).unwrap().expanded());
            assert_eq!(url, keywords);
        }
    }

    #[test]
    fn defaults_give_way_to_the_string() {
        let one = parse("host=a connect_timeout=3").unwrap();
        assert_eq!(one.number("connect_timeout"), Some(3));
        assert_eq!(one.number("tcp_user_timeout"), Some(20_000));
        assert_eq!(one.get("target_session_attrs"), None);
        let wanted = |text| parse(text).unwrap().values["target_session_attrs"].clone();
        assert_eq!(wanted("host=a,b"), "read-write");
        assert_eq!(wanted("host=a,b target_session_attrs=any"), "any");
    }

    #[test]
    fn a_mistake_is_named_and_no_part_of_the_password_is() {
        for (text, named) in [
            ("sslmod=require password=hunter2", "`sslmod`"),
            ("password=hunter2 sslmode=on", "one of disable, allow"),
            ("password=x hunter2", "single quotes"),
            ("password=x hunter2=y", "after the password"),
            ("password='hunter2", "not closed"),
            ("postgresql://u:hunter2/x@h/d", "%2F"),
            ("postgresql://u:hunter2", "`port`"),
            ("postgresql://h?password=x&hunter2=y", "after the password"),
            ("postgresql:/u:hunter2@h?sslmode=require", "nor a URL"),
            ("mysql://u:hunter2@h", "postgresql://"),
            ("host=a,b,c port=1,2", "one for each host"),
            ("sslrootcert=system sslmode=require", "verify-full"),
        ] {
            let error = parse(text).err().expect(text).to_string();
            assert!(error.contains(named), "{text}: {error}");
            assert!(!error.contains("hunter2"), "{text}: {error}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn any_password_survives_both_forms(password in "[ -~é\n]{1,20}") {
            let encoded = percent_encoding::utf8_percent_encode(&password, percent_encoding::NON_ALPHANUMERIC);
            let url = parse(&format!("postgresql://u:{encoded}@h/d")).unwrap();
            let again = parse(&url.expanded()).unwrap();
            prop_assert_eq!(again.get("password"), Some(&*password));
            prop_assert_eq!(again.expanded(), url.expanded());
        }

        #[test]
        fn what_parses_keeps_its_meaning_when_expanded(
            text in r"(postgres://)?(host|port|user|[=' ,:@/?&%\[\]\\1é]){0,12}",
        ) {
            if let Ok(string) = parse(&text) {
                prop_assert_eq!(parse(&string.expanded()).unwrap().values, string.values);
            }
        }
    }
}
