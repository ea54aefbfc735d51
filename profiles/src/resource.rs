//! Databases that join global transactions: `[resource.NAME]`, and a profile's use of them.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;
use std::{fs, io};

use serde::{Deserialize, Serialize};

use crate::value::keywords;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Resource {
    pub kind: ResourceKind,
    /// The library and its `xa_switch_t`, for the kind `xa`.
    pub switch: Option<(PathBuf, String)>,
    /// How TPs connect.
    pub connection: Connection,
    /// How recovery connects. TPs never get this string, unless it equals `connection`.
    pub recovery_connection: Connection,
    /// Overrides [`Self::recovery_account`]'s choice.
    pub recovery_user: Option<String>,
    pub format_id: u32,
    /// Whether each transaction runs under the database role that has its caller's name.
    pub caller_role: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ResourceKind {
    Postgresql,
    Mariadb,
    Mysql,
    Xa,
}

keywords!(ResourceKind { Postgresql = "postgresql", Mariadb = "mariadb", Mysql = "mysql", Xa = "xa" });

/// A connection string, or the open string of an XA library.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Connection {
    /// A string without a secret, which any TP may have.
    Public(String),
    /// A file that is read at each connect, and whose text only multi-trans shells get.
    Secret(PathBuf),
}

impl Connection {
    /// Reads a secret anew each time, so that a changed password needs no reload.
    pub fn read(&self) -> io::Result<String> {
        match self {
            Self::Public(string) => Ok(string.clone()),
            Self::Secret(file) => fs::read(file)
                .map_err(|error| format!("can't be read: {error}"))
                .and_then(secret_text)
                .map_err(|why| {
                    io::Error::other(format!("its connection file {} {why}", file.display()))
                }),
        }
    }
}

/// The error quotes none of the text.
fn secret_text(bytes: Vec<u8>) -> Result<String, String> {
    // UTF-16 without a byte order mark can pass for UTF-8 with NULs.
    let text = String::from_utf8(bytes)
        .ok()
        .filter(|text| !text.contains('\0'));
    let text = text.ok_or("is not UTF-8 text; save it as UTF-8")?;
    let text = text.trim_start_matches('\u{feff}');
    if let Some(index) = text
        .lines()
        .position(|line| line.trim_start().starts_with('#'))
    {
        return Err(format!(
            "has a comment on line {}; keep only the connection string in it",
            index + 1
        ));
    }
    match text.trim() {
        "" => Err("is empty; write the connection string in it".into()),
        text => Ok(text.to_owned()),
    }
}

/// A TP's global transactions.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Transactions {
    /// The resources that may join.
    pub resources: BTreeMap<String, ConnectRetry>,
    pub timeout: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ConnectRetry {
    pub enabled: bool,
    pub attempts: u32,
    pub interval: Duration,
}

impl Default for Transactions {
    fn default() -> Self {
        Self {
            resources: BTreeMap::new(),
            timeout: Duration::from_mins(5),
        }
    }
}

impl Default for ConnectRetry {
    fn default() -> Self {
        Self {
            enabled: true,
            attempts: 3,
            interval: Duration::from_secs(1),
        }
    }
}
