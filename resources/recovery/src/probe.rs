//! One trial connection of `multitrans check --connect`, in a process of its own that takes the
//! account for good.

use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, anyhow};
use multitrans_connect::postgresql::Login;
use multitrans_daemon::store_id;
use multitrans_profiles::Connection;
use multitrans_protocol::message;
use multitrans_queue_protocol::{MAX_FRAME, ResourceKind};
use multitrans_resources::mysql::prelude::Queryable;
use multitrans_store_protocol::RecoveryJob;
use serde::{Deserialize, Serialize};

/// For a client or a vendor's library that has no time limit of its own.
const TIMEOUT: Duration = Duration::from_secs(60);
const ABOUT_POSTGRESQL: &str = "SELECT current_user::text, current_setting('max_prepared_transactions')::int, \
    current_setting('max_connections')::int, current_setting('fsync')::bool, \
    array(SELECT rolname::text FROM pg_roles WHERE pg_has_role(oid, \
        CASE WHEN current_setting('server_version_num')::int < 160000 THEN 'MEMBER' ELSE 'SET' END)), \
    CASE WHEN rolsuper THEN -1 ELSE rolconnlimit END, CASE WHEN rolsuper THEN -1 ELSE datconnlimit END, \
    current_setting('synchronous_standby_names') <> '' \
        AND NOT EXISTS (SELECT FROM pg_stat_replication WHERE coalesce(sync_state IN ('sync', 'quorum'), true)), \
    (SELECT setting = 'on' AND source <> 'client' FROM pg_settings WHERE name = 'default_transaction_read_only') \
    FROM pg_roles, pg_database WHERE rolname = session_user AND datname = current_database()";

#[derive(Serialize, Deserialize)]
pub enum Probe {
    /// Connects with the job's `recovery_connection`, and lists the branches if `scans`.
    Resource {
        job: Box<RecoveryJob>,
        scans: bool,
    },
    Store(Connection),
}

/// What a connection has shown.
#[derive(Default, Serialize, Deserialize)]
pub struct Facts {
    pub server: String,
    /// In PostgreSQL: the role, and all those that it may become.
    pub roles: Option<(String, Vec<String>)>,
    /// In PostgreSQL: `max_prepared_transactions`.
    pub prepared_limit: Option<u32>,
    /// The limits on connections, with their names.
    pub connection_limits: Vec<(String, u32)>,
    pub warnings: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Failure {
    pub message: String,
    /// The string has a keyword that only libpq knows, so it may be right for C and Python.
    pub needs_libpq: bool,
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        let kind = error.downcast_ref().map(io::Error::kind);
        Self {
            message: error.to_string(),
            needs_libpq: kind == Some(io::ErrorKind::Unsupported),
        }
    }
}

impl Probe {
    pub fn run(&self) -> Result<Result<Facts, Failure>> {
        let (mut link, far_end) = UnixStream::pair()?;
        link.set_read_timeout(Some(TIMEOUT))?;
        let mut process = Command::new("/proc/self/exe")
            .arg("probe")
            .current_dir("/")
            .stdin(OwnedFd::from(far_end))
            .spawn()?;
        link.write_all(&message::encode(self))?;
        let answer = message::read(&mut link, MAX_FRAME);
        process.kill()?;
        process.wait()?;
        let silent =
            |_| Err(anyhow!("the client crashed, or gave no answer in {TIMEOUT:?}").into());
        Ok(answer.unwrap_or_else(silent))
    }
}

pub fn serve() -> Result<()> {
    let (mut link, probe) = crate::take_job()?;
    let facts = match probe {
        Probe::Resource { job, scans } => try_resource(&job, scans),
        Probe::Store(connection) => try_store(&connection),
    };
    Ok(link.write_all(&message::encode(&facts.map_err(Failure::from)))?)
}

fn try_resource(job: &RecoveryJob, scans: bool) -> Result<Facts> {
    let (spec, mut manager) = crate::prepare(job)?;
    let mut facts = Facts::default();
    match spec.kind {
        ResourceKind::Postgresql => {
            let mut client = Login::new(&spec.connection)?.connect_blocking()?;
            // This may be a superuser, who must run no function of the database's owner.
            client.batch_execute(
                "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL search_path = pg_catalog, pg_temp",
            )?;
            let row = client.query_typed_one(ABOUT_POSTGRESQL, &[])?;
            client.batch_execute("ROLLBACK")?;
            facts.roles = Some((row.try_get(0)?, row.try_get(4)?));
            facts.prepared_limit = Some(row.try_get::<_, i32>(1)?.cast_unsigned());
            let role: String = row.try_get(0)?;
            for (column, name) in [
                (2, "max_connections".to_owned()),
                (5, format!("the CONNECTION LIMIT of the role {role}")),
                (6, "the database's CONNECTION LIMIT".to_owned()),
            ] {
                // -1 is no limit.
                let limit = u32::try_from(row.try_get::<_, i32>(column)?);
                facts
                    .connection_limits
                    .extend(limit.map(|limit| (name, limit)));
            }
            for (applies, warning) in [
                (
                    !row.try_get::<_, bool>(3)?,
                    "the server loses commits when its power fails; set fsync = on",
                ),
                (
                    row.try_get(7)?,
                    "no synchronous standby is connected, so every commit waits; start one, or clear synchronous_standby_names",
                ),
                (
                    row.try_get(8)?,
                    "the server is read-only for now, so requests that write wait; turn default_transaction_read_only off",
                ),
            ] {
                facts.warnings.extend(applies.then(|| warning.to_owned()));
            }
        }
        ResourceKind::Mysql => {
            let mut connection = multitrans_connect::mariadb::connect(&spec.connection)?;
            let about =
                "SELECT @@max_connections, @@max_user_connections, @@default_storage_engine";
            let (limit, of_user, engine): (u32, i64, String) =
                connection.query_first(about)?.unwrap_or_default();
            facts
                .connection_limits
                .push(("max_connections".into(), limit));
            if let Ok(limit @ 1..) = u32::try_from(of_user) {
                facts
                    .connection_limits
                    .push(("max_user_connections".into(), limit));
            }
            if engine != "InnoDB" {
                facts.warnings.push(format!(
                    "new tables are {engine}, and only InnoDB's can be rolled back; set default_storage_engine = InnoDB"
                ));
            }
        }
        ResourceKind::Xa { .. } => {}
    }
    facts.server = manager.connect(&spec).map_err(|fault| anyhow!("{fault}"))?;
    if scans {
        let remedy = match spec.kind {
            ResourceKind::Mysql => "; on MySQL, grant it XA_RECOVER_ADMIN",
            _ => "",
        };
        (manager.recover()).map_err(|fault| anyhow!("it can't list branches: {fault}{remedy}"))?;
    }
    manager.disconnect();
    Ok(facts)
}

fn try_store(connection: &Connection) -> Result<Facts> {
    let login = multitrans_queue::Login::for_command(connection)?;
    if rustix::process::geteuid().is_root() {
        // The store's own number is known only while it runs. The last range exists everywhere.
        let [.., range] = store_id::RANGES;
        multitrans_process::privilege::drop_privileges(Some(&store_id::account(*range.end())))?;
    }
    login.check()?;
    Ok(Facts::default())
}
