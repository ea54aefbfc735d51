//! MariaDB and MySQL, through the `mysql` crate.

use std::collections::HashMap;
use std::ops::{Deref, DerefMut};
use std::time::{Duration, Instant};

use multitrans_resource_manager::{
    Fault, FaultKind, ResourceKind, ResourceManager, ResourceSpec, Vote, Xid,
};
use mysql::prelude::Queryable;
use mysql::{ChangeUserOpts, Conn};

const XAER_NOTA: u16 = 1397;
const XA_RBROLLBACK: u16 = 1402;
/// Disk full, too many connections, shutdown in progress, and a killed connection.
const OUTAGES: [u16; 4] = [1021, 1040, 1053, 1927];
/// Wrong state (after a lost deadlock), and the `XA_RB*` answers.
const REFUSALS: [u16; 5] = [1213, 1399, XA_RBROLLBACK, 1613, 1614];
/// How long MariaDB gets to hand a branch over, after it has freed the locks of the session that
/// prepared it. A commit in between can be answered with OK, and yet not happen.
const HANDOVER: Duration = Duration::from_millis(250);

/// A resource of `kind = "mariadb"` or `"mysql"`. It dereferences to a [`mysql::Conn`].
///
/// Unlike in PostgreSQL, a failed statement leaves the earlier ones committable.
#[derive(Debug, Default)]
pub struct Mysql {
    connection: Option<Conn>,
    used: bool,
    /// After a crash, MariaDB with a binary log lists a one-phase commit as prepared again, and
    /// recovery would undo it.
    must_prepare: bool,
    /// The branches of the last scan, each with the time from which this session may end it. There
    /// is none while its own session lives.
    listed: HashMap<Xid, Option<Instant>>,
}

impl Mysql {
    fn connection(&mut self) -> Result<&mut Conn, Fault> {
        self.connection
            .as_mut()
            .ok_or_else(|| FaultKind::Unreachable.because("not connected"))
    }

    fn xa(&mut self, verb: &str, xid: &Xid, option: &str) -> Result<(), Fault> {
        let sql = format!(
            "XA {verb} X'{}', X'{}', {} {option}",
            hex(xid.gtrid()),
            hex(xid.bqual()),
            xid.format()
        );
        match self.connection()?.query_drop(sql) {
            // MariaDB says this of a prepared branch that changed nothing, and removes it.
            Err(mysql::Error::MySqlError(error))
                if error.code == XA_RBROLLBACK
                    && option.is_empty()
                    && ["COMMIT", "ROLLBACK"].contains(&verb) =>
            {
                Ok(())
            }
            result => result.map_err(describe),
        }
    }

    /// A refusal does not prove that a prepared branch is gone, so it becomes `Other`.
    fn end_prepared(&mut self, verb: &str, xid: &Xid) -> Result<(), Fault> {
        match self.listed.remove(xid) {
            Some(Some(free)) => std::thread::sleep(free.saturating_duration_since(Instant::now())),
            Some(None) => {
                return Err(FaultKind::UnknownBranch
                    .because("the session that prepared a branch still holds it"));
            }
            None => {}
        }
        self.xa(verb, xid, "").map_err(|fault| match fault.kind {
            FaultKind::Refused => FaultKind::Other.because(fault.message),
            _ => fault,
        })
    }
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The SQL for the name of the lock that a branch's session holds for as long as it lives.
fn lock_of(xid: &Xid) -> String {
    format!("sha2(X'{}', 256)", hex(xid.to_string().as_bytes()))
}

fn describe(error: mysql::Error) -> Fault {
    let mysql::Error::MySqlError(error) = error else {
        return FaultKind::Unreachable.because(error.to_string());
    };
    let kind = match error.code {
        XAER_NOTA => FaultKind::UnknownBranch,
        code if OUTAGES.contains(&code) => FaultKind::Unreachable,
        code if REFUSALS.contains(&code) => FaultKind::Refused,
        _ => FaultKind::Other,
    };
    kind.because(error.message)
}

/// Why a server can lose prepared branches, if it can.
fn durability_problem(version: &str, flushes_at_commit: u8) -> Option<String> {
    let numbers: Vec<u32> = version
        .split(['.', '-'])
        .map_while(|number| number.parse().ok())
        .collect();
    let oldest = if version.contains("MariaDB") {
        [10, 5, 2]
    } else {
        [8, 0, 30]
    };
    if numbers.as_slice() < oldest.as_slice() {
        Some(format!(
            "version {version} can lose prepared transactions; use MariaDB 10.5.2 or MySQL 8.0.30 or later"
        ))
    } else if ![1, 3].contains(&flushes_at_commit) {
        Some(
            "the server can lose prepared transactions; set innodb_flush_log_at_trx_commit = 1"
                .into(),
        )
    } else {
        None
    }
}

impl ResourceManager for Mysql {
    fn connect(&mut self, resource: &ResourceSpec) -> Result<String, Fault> {
        if resource.kind != ResourceKind::Mysql {
            return Err(FaultKind::Other.because(
                r#"the TP uses it as MySQL, but its `kind` is not "mariadb" or "mysql""#,
            ));
        }
        self.disconnect();
        let mut connection = multitrans_connect::mariadb::connect(&resource.connection)
            .map_err(|error| FaultKind::Unreachable.because(error.to_string()))?;
        let about = connection.query_first(
            "SELECT @@version, @@innodb_flush_log_at_trx_commit, @@log_bin, @@hostname, @@datadir, @@read_only",
        );
        let (version, flushes, binary_log, host, directory, read_only): (
            String,
            u8,
            bool,
            String,
            String,
            bool,
        ) = about.map_err(describe)?.unwrap_or_default();
        if read_only {
            return Err(FaultKind::Unreachable.because(
                "the server is read-only, as a replica is; promote it, or name the primary",
            ));
        }
        if let Some(durability_problem) = durability_problem(&version, flushes) {
            return Err(FaultKind::Unreachable.because(durability_problem));
        }
        self.connection = Some(connection);
        self.must_prepare = binary_log && version.contains("MariaDB");
        Ok(format!("{directory} on {host}"))
    }

    fn disconnect(&mut self) {
        (self.connection, self.used) = (None, false);
    }

    /// A reset would lose a prepared branch. None is here, since a session that may hold one is closed.
    fn start(&mut self, xid: &Xid, timeout: Duration) -> Result<(), Fault> {
        if std::mem::replace(&mut self.used, true) {
            // Unlike a plain reset, this restores the database and the role too.
            self.connection()?
                .change_user(ChangeUserOpts::DEFAULT)
                .map_err(describe)?;
        }
        // The server then frees the locks of a TP that stalls.
        let seconds = timeout.as_secs().clamp(1, 31_535_999) + 1;
        let limit = format!(
            "SET SESSION wait_timeout = {seconds}, @multitrans_lock = get_lock({}, 0)",
            lock_of(xid)
        );
        self.connection()?.query_drop(limit).map_err(describe)?;
        self.xa("START", xid, "")
    }

    fn prepare(&mut self, xid: &Xid) -> Result<Vote, Fault> {
        self.xa("END", xid, "")?;
        self.xa("PREPARE", xid, "")?;
        Ok(Vote::Prepared { receipt: None })
    }

    fn can_commit_in_one_phase(&self) -> bool {
        !self.must_prepare
    }

    fn commit_one_phase(&mut self, xid: &Xid) -> Result<(), Fault> {
        self.xa("END", xid, "")?;
        self.xa("COMMIT", xid, "ONE PHASE")
    }

    fn abort(&mut self, xid: &Xid) -> Result<(), Fault> {
        // XA END fails if the branch has been ended already, or has lost a deadlock.
        let _ = self.xa("END", xid, "");
        self.end_prepared("ROLLBACK", xid)
    }

    fn commit(&mut self, xid: &Xid) -> Result<(), Fault> {
        self.end_prepared("COMMIT", xid)
    }

    fn rollback(&mut self, xid: &Xid) -> Result<(), Fault> {
        self.end_prepared("ROLLBACK", xid)
    }

    fn recover(&mut self) -> Result<Vec<Xid>, Fault> {
        let rows: Vec<(i64, usize, usize, Vec<u8>)> =
            self.connection()?.query("XA RECOVER").map_err(describe)?;
        let xids = rows.iter().filter_map(|(format, gtrid_length, _, data)| {
            let (gtrid, bqual) = data.split_at_checked(*gtrid_length)?;
            Xid::new(*format, gtrid, bqual).ok()
        });
        let xids = Vec::from_iter(xids);
        self.listed.clear();
        for xid in &xids {
            let query = format!("SELECT is_free_lock({})", lock_of(xid));
            let is_free = self.connection()?.query_first(query).map_err(describe)?;
            let free = (is_free == Some(true)).then(|| Instant::now() + HANDOVER);
            self.listed.insert(xid.clone(), free);
        }
        Ok(xids)
    }
}

impl Deref for Mysql {
    type Target = Conn;

    fn deref(&self) -> &Conn {
        self.connection
            .as_ref()
            .expect("an enlisted resource is connected")
    }
}

impl DerefMut for Mysql {
    fn deref_mut(&mut self) -> &mut Conn {
        self.connection
            .as_mut()
            .expect("an enlisted resource is connected")
    }
}

#[cfg(test)]
mod tests {
    use super::durability_problem;

    #[test]
    fn servers_that_can_lose_a_prepared_branch_are_refused() {
        for version in ["10.11.19-MariaDB-0+deb12u1", "8.0.30", "9.6.0"] {
            assert_eq!(durability_problem(version, 1), None);
            assert!(
                durability_problem(version, 2)
                    .unwrap()
                    .contains("innodb_flush")
            );
        }
        for version in ["10.4.34-MariaDB", "8.0.29-21", "5.7.44-log"] {
            assert!(durability_problem(version, 1).unwrap().contains("or later"));
        }
    }
}
