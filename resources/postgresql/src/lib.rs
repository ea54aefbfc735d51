//! PostgreSQL's two-phase commit, over any client library.
#![forbid(unsafe_code)]

#[cfg(feature = "libpq")]
pub mod libpq;

use std::collections::HashMap;
use std::ops::{Deref, DerefMut};
use std::time::Duration;

use multitrans_resource_manager::{
    BranchReceipt, Fate, Fault, FaultKind, ResourceKind, ResourceManager, ResourceSpec, Vote, Xid,
};

/// `DISCARD ALL`, less the prepared statements, which hold no caller's data and keep a client warm.
/// After a TP's own ROLLBACK, its further statements find the session read-only.
const CLEAR_SESSION: &str = "SET SESSION AUTHORIZATION DEFAULT; RESET ALL; CLOSE ALL; UNLISTEN *; \
    SELECT pg_advisory_unlock_all(); DISCARD TEMP; DISCARD SEQUENCES; SET default_transaction_read_only = on";
/// These settings make the server free the locks of a client whose host is cut off.
const KEEPALIVE: &str =
    "SET tcp_keepalives_idle = 5; SET tcp_keepalives_interval = 2; SET tcp_user_timeout = 20000;";
const ABOUT_SERVER: &str = "SELECT current_setting('max_prepared_transactions'), system_identifier, \
    current_database(), current_user, (SELECT setting FROM pg_settings WHERE name = 'statement_timeout'), \
    current_setting('default_transaction_read_only'), inet_client_port(), pg_is_in_recovery() FROM pg_control_system()";
/// PostgreSQL runs a held cursor's query at COMMIT, and this query fails. So a COMMIT that the TP
/// sends itself commits nothing.
const OPEN_GUARD: &str = "DECLARE multitrans_guard CURSOR WITH HOLD FOR \
    SELECT pg_catalog.concat('only the global transaction may commit')::int";
/// This fails in a transaction that has failed or ended, where PREPARE and COMMIT would report success.
const CLOSE_GUARD: &str = "CLOSE multitrans_guard; SELECT pg_catalog.pg_current_xact_id_if_assigned(), \
    pg_catalog.pg_current_wal_insert_lsn() - '0/0', extract(epoch FROM pg_catalog.pg_postmaster_start_time()), current_user";
/// A write to a foreign table gives the transaction no number, but it takes this lock.
const MAY_HAVE_WRITTEN: &str = "SELECT pg_catalog.count(*) FROM pg_catalog.pg_locks \
    WHERE pid = pg_catalog.pg_backend_pid() AND locktype = 'relation' AND mode <> 'AccessShareLock'";

/// A row's values as text. NULL is `None`.
pub type SqlRow = Vec<Option<String>>;

/// A failed statement or connection.
#[derive(Clone, Debug)]
pub struct SqlError {
    /// The SQLSTATE, if the server sent one.
    pub state: Option<String>,
    /// What went wrong. It must not quote the connection string, which may hold a password.
    pub message: String,
}

/// What [`PostgresResource`] needs of a client library.
pub trait PostgresDriver: Send + 'static {
    /// Replaces the connection. The library must send no BEGIN or COMMIT of its own.
    fn connect(&mut self, connection: &str) -> Result<(), SqlError>;
    /// Closes the connection, if there is one.
    fn disconnect(&mut self);
    /// Sends one simple query, which may hold several statements. Only the last one's rows are
    /// looked at.
    fn query(&mut self, sql: &str) -> Result<Vec<SqlRow>, SqlError>;
}

/// PostgreSQL 13 or later as a resource. It dereferences to its driver.
#[derive(Debug, Default)]
pub struct PostgresResource<D> {
    driver: D,
    role: String,
    /// The server's own limit, which a transaction's time-out may only shorten.
    statement_timeout_ms: Option<u128>,
    read_only: bool,
    over_tcp: bool,
    /// The branches that another role than ours prepared. Only that role can end them.
    owners: HashMap<Xid, String>,
}

impl From<SqlError> for Fault {
    fn from(SqlError { state, message }: SqlError) -> Self {
        let outage = |state: &str| {
            ["08", "53", "57P", "58", "25P03"]
                .iter()
                .any(|class| state.starts_with(class))
        };
        match state.as_deref() {
            Some("25P02") => {
                FaultKind::Refused.because("an earlier statement of the transaction failed")
            }
            Some("34000") => FaultKind::Refused
                .because("the TP ended or reset the database's transaction itself"),
            Some(state) if !outage(state) => FaultKind::Refused.because(message),
            _ => FaultKind::Unreachable.because(message),
        }
    }
}

impl<D: PostgresDriver> PostgresResource<D> {
    /// The resource connects when it is first enlisted.
    pub fn new(driver: D) -> Self {
        Self {
            driver,
            role: String::new(),
            statement_timeout_ms: None,
            read_only: false,
            over_tcp: false,
            owners: HashMap::new(),
        }
    }

    fn run(&mut self, sql: &str) -> Result<(), Fault> {
        Ok(self.driver.query(sql).map(drop)?)
    }

    /// Returns the last row of the result, with NULL as an empty string.
    fn row<const N: usize>(&mut self, sql: &str) -> Result<[String; N], Fault> {
        columns(self.driver.query(sql)?.pop().unwrap_or_default())
    }

    /// Returns a receipt if the transaction has written anything.
    fn check_branch(&mut self, xid: &Xid) -> Result<Option<BranchReceipt>, Fault> {
        let [transaction, position, server_start, role] = self.row(CLOSE_GUARD)?;
        self.owners.clear();
        self.note_owner(xid, role);
        if transaction.is_empty() {
            return Ok(None);
        }
        Ok(Some(BranchReceipt {
            transaction: number(&transaction)?,
            position: number(&position)?,
            server_start: microseconds(&server_start)?,
        }))
    }

    fn note_owner(&mut self, xid: &Xid, owner: String) {
        if owner != self.role {
            self.owners.insert(xid.clone(), owner);
        }
    }

    fn end_prepared(&mut self, verb: &str, xid: &Xid) -> Result<(), Fault> {
        let owner = self.owners.remove(xid);
        if let Some(owner) = &owner {
            self.run(&format!("SET ROLE \"{}\"", owner.replace('"', "\"\"")))?;
        }
        let ended = self.driver.query(&format!("{verb} PREPARED '{xid}'"));
        if owner.is_some() {
            // If this fails, so does the next statement.
            let _ = self.run("RESET ROLE");
        }
        ended.map(drop).map_err(|error| {
            match (error.state.as_deref() == Some("42704"), Fault::from(error)) {
                (true, fault) => FaultKind::UnknownBranch.because(fault.message),
                (
                    _,
                    Fault {
                        kind: FaultKind::Refused,
                        message,
                    },
                ) => FaultKind::Other.because(message),
                (_, outage) => outage,
            }
        })
    }
}

/// A branch's gid is the text of its XID, which needs no quoting.
impl<D: PostgresDriver> ResourceManager for PostgresResource<D> {
    fn connect(&mut self, resource: &ResourceSpec) -> Result<String, Fault> {
        if resource.kind != ResourceKind::Postgresql {
            return Err(FaultKind::Other
                .because(r#"the TP uses it as PostgreSQL, but its `kind` is not "postgresql""#));
        }
        self.driver.connect(&resource.connection)?;
        let [
            slots,
            system,
            database,
            role,
            statement_timeout,
            read_only,
            port,
            is_standby,
        ] = self.row(ABOUT_SERVER)?;
        if is_standby == "t" {
            return Err(FaultKind::Unreachable
                .because("the server is a standby; promote it, or name the primary too"));
        }
        if slots == "0" {
            return Err(FaultKind::Unreachable.because(
                "PostgreSQL has max_prepared_transactions = 0; set it to at least the number of shells, and restart it",
            ));
        }
        (self.role, self.read_only, self.over_tcp) = (role, read_only == "on", !port.is_empty());
        self.statement_timeout_ms = statement_timeout.parse().ok().filter(|limit| *limit > 0);
        Ok(format!("database {database} of PostgreSQL system {system}"))
    }

    fn disconnect(&mut self) {
        self.driver.disconnect();
    }

    fn start(&mut self, _: &Xid, timeout: Duration) -> Result<(), Fault> {
        let idle = timeout.as_millis().clamp(1, i32::MAX as u128);
        let busy = idle.min(self.statement_timeout_ms.unwrap_or(idle));
        let keepalive = if self.over_tcp { KEEPALIVE } else { "" };
        let access = if self.read_only { "ONLY" } else { "WRITE" };
        self.run(&format!(
            "BEGIN; {CLEAR_SESSION}; {keepalive} SET statement_timeout = {busy}; \
             SET idle_in_transaction_session_timeout = {idle}; COMMIT; BEGIN READ {access}; {OPEN_GUARD}"
        ))
    }

    fn prepare(&mut self, xid: &Xid) -> Result<Vote, Fault> {
        let receipt = self.check_branch(xid)?;
        if receipt.is_none() && self.row(MAY_HAVE_WRITTEN)? == ["0"] {
            return Ok(Vote::ReadOnly);
        }
        self.run(&format!("PREPARE TRANSACTION '{xid}'"))?;
        Ok(Vote::Prepared { receipt })
    }

    /// A read-only branch stays open until now, since no query shows whether it holds a NOTIFY.
    fn release(&mut self, committed: bool) {
        if self
            .run(if committed { "COMMIT" } else { "ROLLBACK" })
            .is_err()
        {
            self.disconnect();
        }
    }

    fn commit_one_phase(&mut self, xid: &Xid) -> Result<(), Fault> {
        self.check_branch(xid)?;
        self.run("COMMIT")
    }

    fn abort(&mut self, _: &Xid) -> Result<(), Fault> {
        self.run("ROLLBACK")
    }

    fn commit(&mut self, xid: &Xid) -> Result<(), Fault> {
        self.end_prepared("COMMIT", xid)
    }

    fn rollback(&mut self, xid: &Xid) -> Result<(), Fault> {
        self.end_prepared("ROLLBACK", xid)
    }

    fn recover(&mut self) -> Result<Vec<Xid>, Fault> {
        // A branch can be ended only from its own database.
        let rows = self.driver.query(
            "SELECT gid, owner FROM pg_prepared_xacts WHERE database = current_database()",
        )?;
        let mut xids = Vec::new();
        for row in rows {
            let [gid, owner] = columns(row)?;
            if let Some(xid) = parse_gid(&gid) {
                self.note_owner(&xid, owner);
                xids.push(xid);
            }
        }
        Ok(xids)
    }

    /// The first query fails on a standby. Its last column is where a server's own part of the log
    /// begins, at the latest.
    fn fate(&mut self, receipt: &BranchReceipt) -> Result<Fate, Fault> {
        let [_, server_start, inherited] = self.row(
            "SELECT pg_current_wal_insert_lsn(), extract(epoch FROM pg_postmaster_start_time()), \
             coalesce(pg_last_wal_replay_lsn(), pg_current_wal_insert_lsn()) - '0/0'",
        )?;
        if microseconds(&server_start)? != receipt.server_start
            && number(&inherited)? <= receipt.position
        {
            return Ok(Fate::Undone);
        }
        let query = format!("SELECT pg_xact_status('{}')", receipt.transaction);
        match self.driver.query(&query) {
            Ok(mut rows) => Ok(match columns(rows.pop().unwrap_or_default())? {
                [status] if status == "committed" => Fate::Committed,
                [status] if status == "in progress" => Fate::Prepared,
                [status] if status == "aborted" => Fate::Undone,
                _ => Fate::Unknown,
            }),
            // "In the future": the server has been restored to a time before it.
            Err(error) if error.state.as_deref() == Some("22023") => Ok(Fate::Undone),
            Err(error) => Err(error.into()),
        }
    }
}

fn unexpected<E>(_: E) -> Fault {
    FaultKind::Other.because("PostgreSQL's answer has an unexpected shape")
}

fn number(text: &str) -> Result<u64, Fault> {
    text.parse().map_err(unexpected)
}

fn microseconds(seconds: &str) -> Result<u64, Fault> {
    Ok((seconds.parse::<f64>().map_err(unexpected)? * 1e6) as u64)
}

fn columns<const N: usize>(row: SqlRow) -> Result<[String; N], Fault> {
    let row = <[_; N]>::try_from(row).map_err(unexpected)?;
    Ok(row.map(Option::unwrap_or_default))
}

/// Returns `None` for a gid that multitrans did not write.
fn parse_gid(gid: &str) -> Option<Xid> {
    let mut parts = gid.split(':');
    let xid = Xid::new(parts.next()?.parse().ok()?, parts.next()?, parts.next()?).ok()?;
    (xid.to_string() == gid).then_some(xid)
}

impl<D> Deref for PostgresResource<D> {
    type Target = D;

    fn deref(&self) -> &D {
        &self.driver
    }
}

impl<D> DerefMut for PostgresResource<D> {
    fn deref_mut(&mut self) -> &mut D {
        &mut self.driver
    }
}
