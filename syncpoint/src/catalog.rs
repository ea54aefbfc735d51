//! The parts of the configuration that the engine needs without asking the directory.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;
use std::{fs, io};

use multitrans_profiles::{
    Config, ConnectRetry, Connection, Profile, QueuePolicy, QueueSettings, Resource,
    ResourceKind as Configured, fold_name,
};
use multitrans_protocol::syncpoint::{ResourceKind, ResourceSpec};

#[derive(Debug, Default)]
pub struct Catalog {
    pub queue: QueueSettings,
    pub resources: BTreeMap<String, Resource>,
    /// By folded name.
    pub routes: HashMap<String, Route>,
}

/// Who gets a TP's requests.
#[derive(Debug)]
pub enum Route {
    /// The scheduler delivers them, to at most this many shells.
    Shells(u32),
    Consumers(QueuePolicy),
}

impl Catalog {
    pub fn new<'a>(config: &Config, profiles: impl IntoIterator<Item = &'a Profile>) -> Self {
        let mut routes = HashMap::new();
        for profile in profiles.into_iter().filter(|profile| profile.active) {
            let route = routes
                .entry(fold_name(&profile.name))
                .or_insert(Route::Shells(1));
            if !profile.queue.consumers.is_empty() {
                *route = Route::Consumers(profile.queue.clone());
            } else if let (Route::Shells(most), Some(class)) =
                (route, config.classes.get(&profile.class))
            {
                *most = class.max.max(*most);
            }
        }
        Self {
            queue: config.queue.clone(),
            resources: config.resources.clone(),
            routes,
        }
    }
}

/// Reads a secret anew each time, so that a changed password needs no reload.
pub fn connection_string(connection: &Connection) -> io::Result<String> {
    Ok(match connection {
        Connection::Public(string) => string.clone(),
        Connection::Secret(file) => fs::read_to_string(file)?
            .trim_start_matches('\u{feff}')
            .trim()
            .to_owned(),
    })
}

pub fn resource_spec(
    name: &str,
    resource: &Resource,
    connection: &Connection,
    retry: ConnectRetry,
) -> io::Result<ResourceSpec> {
    let kind = match (resource.switch.clone(), resource.kind) {
        (Some((library, symbol)), _) => ResourceKind::Xa { library, symbol },
        (None, Configured::Postgresql) => ResourceKind::Postgresql,
        (None, _) => ResourceKind::Mysql,
    };
    Ok(ResourceSpec {
        name: name.to_owned(),
        kind,
        connection: connection_string(connection)?,
        format_id: resource.format_id.into(),
        connect_attempts: if retry.enabled { retry.attempts } else { 1 },
        connect_interval: retry.interval,
    })
}

pub fn millis(duration: Duration) -> u64 {
    duration.as_millis() as u64
}
