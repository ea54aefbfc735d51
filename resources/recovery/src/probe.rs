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
        CASE WHEN current_setting('server_version_num')::int < 160000 THEN 'MEMBER' ELSE 'SET' END))";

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
    /// The server's settings that each shell needs one of.
    pub limits: Vec<(String, u32)>,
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
            client.batch_execute("BEGIN; SET LOCAL search_path = pg_catalog, pg_temp")?;
            let row = client.query_typed_one(ABOUT_POSTGRESQL, &[])?;
            client.batch_execute("ROLLBACK")?;
            facts.roles = Some((row.try_get(0)?, row.try_get(4)?));
            for (column, name) in [(1, "max_prepared_transactions"), (2, "max_connections")] {
                let limit: i32 = row.try_get(column)?;
                facts.limits.push((name.into(), limit.cast_unsigned()));
            }
            if !row.try_get::<_, bool>(3)? {
                let warning = "the server loses commits when its power fails; set fsync = on";
                facts.warnings.push(warning.into());
            }
        }
        ResourceKind::Mysql => {
            let mut connection = multitrans_connect::mariadb::connect(&spec.connection)?;
            let about = "SELECT @@max_connections, @@default_storage_engine";
            let (limit, engine): (u32, String) = connection.query_first(about)?.unwrap_or_default();
            facts.limits.push(("max_connections".into(), limit));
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
