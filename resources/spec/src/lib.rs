//! Turns a configured resource into what a connection to it needs.
#![forbid(unsafe_code)]

use std::io;

use multitrans_connect::{ConnectionString, Dialect};
use multitrans_profiles::{ConnectRetry, Resource, ResourceKind as Configured};
use multitrans_queue_protocol::{ResourceKind, ResourceSpec};
use twox_hash::XxHash64;

/// `None` for an XA library, whose string is the vendor's affair.
pub fn dialect(resource: &Resource) -> Option<Dialect> {
    match resource.kind {
        Configured::Postgresql => Some(Dialect::Postgresql),
        Configured::Mariadb | Configured::Mysql => Some(Dialect::Mysql),
        Configured::Xa => None,
    }
}

/// `tp_connection` is the text of the TPs' connection string, and `connection` that of the one to use.
pub fn resource_spec(
    name: &str,
    resource: &Resource,
    tp_connection: &str,
    connection: &str,
    retry: ConnectRetry,
) -> io::Result<ResourceSpec> {
    let kind = match (resource.switch.clone(), resource.kind) {
        (Some((library, symbol)), _) => ResourceKind::Xa {
            library,
            symbol,
            // Sixteen bits are too few to give a password away.
            instance: XxHash64::oneshot(0, tp_connection.as_bytes()) as u16,
        },
        (None, Configured::Postgresql) => ResourceKind::Postgresql,
        (None, _) => ResourceKind::Mysql,
    };
    // Python's and C's libpq get our defaults in this way.
    let connection = match dialect(resource) {
        Some(dialect) => ConnectionString::parse(connection, dialect)?.expanded(),
        None => connection.to_owned(),
    };
    Ok(ResourceSpec {
        name: name.to_owned(),
        kind,
        connection,
        format_id: resource.format_id.into(),
        caller_role: resource.caller_role,
        connect_attempts: if retry.enabled { retry.attempts } else { 1 },
        connect_interval: retry.interval,
    })
}
