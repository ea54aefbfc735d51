//! MariaDB and MySQL, through the `mysql` crate.

mod error;

use std::collections::HashMap;
use std::ops::{Deref, DerefMut};
use std::time::{Duration, Instant};

use multitrans_resource_manager::{
    Fault, FaultKind, ResourceKind, ResourceManager, ResourceSpec, Vote, Xid, longest_lock_wait,
    no_role,
};
use mysql::prelude::Queryable;
use mysql::{ChangeUserOpts, Conn, Row};

use self::error::{READ_ONLY_TRANSACTION, TABLE_IS_FULL, XA_RBROLLBACK, describe};

/// Counts the kinds of write that the session has made since it was last reset.
const WRITES: &str = "SHOW SESSION STATUS WHERE Variable_name IN \
    ('Handler_write', 'Handler_update', 'Handler_delete') AND Value <> '0'";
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
    user: Option<String>,
    has_caller_role: bool,
    /// Whether the open branch is the TP's, so that we have not yet begun to end it.
    is_working: bool,
    /// The branch that has voted read-only, until it is released.
    read_only_branch: Option<Xid>,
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
            FaultKind::Refused | FaultKind::Conflict => FaultKind::Other.because(fault.message),
            _ => fault,
        })
    }

    fn set_role(&mut self) -> Result<(), Fault> {
        let user = self.user.clone().unwrap_or_default();
        let connection = self.connection()?;
        let role = connection
            .query_drop(format!("SET ROLE `{}`", user.replace('`', "``")))
            .and_then(|()| connection.query_first("SELECT current_role()"));
        let role: Option<String> =
            role.map(Option::flatten)
                .map_err(|error| match describe(error) {
                    outage if outage.kind == FaultKind::Unreachable => outage,
                    fault => no_role(&user, &fault.message),
                })?;
        // MariaDB takes NONE for no role. MySQL adds quotes and a host.
        match role.is_some_and(|role| role == user || role == format!("`{user}`@`%`")) {
            true => Ok(()),
            false => Err(no_role(&user, "no role can have that name")),
        }
    }

    /// The error of the TP's last statement, which the server remembers. A statement that follows,
    /// such as a rollback to a savepoint, shows that the TP has dealt with it.
    fn failure(&mut self) -> Result<Option<Fault>, Fault> {
        let connection = self.connection()?;
        let mut ask = || {
            connection.query_drop("GET DIAGNOSTICS @multitrans_rows = ROW_COUNT")?;
            let errors: Vec<(String, u16, String)> = connection.query("SHOW ERRORS")?;
            if errors.is_empty() || connection.query_first("SELECT @multitrans_rows")? != Some(-1) {
                return Ok(None);
            }
            for (_, code, message) in errors {
                if code == TABLE_IS_FULL && !is_disk_full(connection, &message).unwrap_or(true) {
                    return Ok(Some(FaultKind::Conflict.because(message)));
                }
                let kind = error::kind(code, &message);
                if matches!(kind, FaultKind::Conflict | FaultKind::Unreachable) {
                    return Ok(Some(kind.because(message)));
                }
                if code == READ_ONLY_TRANSACTION {
                    let default = "SHOW GLOBAL VARIABLES WHERE Variable_name IN \
                        ('tx_read_only', 'transaction_read_only') AND Value = 'ON'";
                    let is_servers = connection.query_first::<Row, _>(default)?.is_some();
                    return Ok(is_servers.then(|| FaultKind::Unreachable.because(message)));
                }
            }
            Ok(None)
        };
        ask().map_err(describe)
    }

    /// Ends the TP's work, and returns whether it has written. Until that has succeeded, it is
    /// `abort` that finds out whose fault a failure is.
    fn end_work(&mut self, xid: &Xid, must_know_writes: bool) -> Result<bool, Fault> {
        let mut end = || {
            let connection = self.connection()?;
            let has_written = !must_know_writes
                || (connection.query_first::<Row, _>(WRITES).map_err(describe)?).is_some();
            self.xa("END", xid, "").map(|()| has_written)
        };
        let has_written = end().map_err(|fault| FaultKind::Refused.because(fault.message))?;
        self.is_working = false;
        Ok(has_written)
    }
}

/// Whether the table that `message` calls full is a lasting one of InnoDB's. A request can fill any
/// other by itself.
fn is_disk_full(connection: &mut Conn, message: &str) -> mysql::Result<bool> {
    let quoted = message
        .split_once('\'')
        .and_then(|(_, rest)| rest.rsplit_once('\''));
    let Some((table, _)) = quoted else {
        return Ok(!message.contains("#sql"));
    };
    // A temporary table hides a lasting one of the same name.
    let show = format!("SHOW CREATE TABLE `{}`", table.replace('`', "``"));
    let shown = connection.query_first::<Row, _>(show).ok().flatten();
    let definition = shown.and_then(|row| row.get::<Vec<u8>, _>(1));
    if definition.is_some_and(|it| it.starts_with(b"CREATE TEMPORARY")) {
        return Ok(false);
    }
    let lasting = format!(
        "SELECT 1 FROM information_schema.tables WHERE engine = 'InnoDB' AND table_type <> 'TEMPORARY' AND table_name = {}",
        literal(table)
    );
    Ok(connection.query_first::<Row, _>(lasting)?.is_some())
}

/// The SQL that shortens the session's waits for rows and for tables. They count whole seconds.
fn lock_limits(timeout: Duration) -> String {
    let ours = longest_lock_wait(timeout).as_secs().max(1);
    let share = longest_lock_wait(Duration::from_secs(1)).as_secs_f64();
    let limits = ["innodb_lock_wait_timeout", "lock_wait_timeout"].map(|name| {
        // Only MariaDB reads the comment.
        format!(
            "{name} = cast(least(@@{name}, {ours} \
             /*M! , if(@@max_statement_time, greatest(1, floor(@@max_statement_time * {share})), {ours}) */) AS unsigned)"
        )
    });
    limits.join(", ")
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The SQL for the name of the lock that a branch's session holds for as long as it lives.
fn lock_of(xid: &Xid) -> String {
    format!("sha2(X'{}', 256)", hex(xid.to_string().as_bytes()))
}

/// SQL for `text`, whatever the session's `sql_mode`. A plain name stays legible in the server's logs.
fn literal(text: &str) -> String {
    match text
        .bytes()
        .all(|byte| byte.is_ascii_alphanumeric() || b"._-@".contains(&byte))
    {
        true => format!("'{text}'"),
        false => format!("_utf8mb4 X'{}'", hex(text.as_bytes())),
    }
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
        self.has_caller_role = resource.caller_role;
        self.must_prepare = binary_log && version.contains("MariaDB");
        Ok(format!("{directory} on {host}"))
    }

    fn disconnect(&mut self) {
        (self.connection, self.used) = (None, false);
    }

    fn act_for(&mut self, user: Option<&str>) {
        self.user = user.map(str::to_owned);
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
            "SET SESSION wait_timeout = {seconds}, {}, @multitrans_lock = get_lock({}, 0), @multitrans_user = {}",
            lock_limits(timeout),
            lock_of(xid),
            literal(self.user.as_deref().unwrap_or_default())
        );
        self.connection()?.query_drop(limit).map_err(describe)?;
        if self.has_caller_role {
            self.set_role()?;
        }
        // Only a missing role is a refusal.
        (self.xa("START", xid, "")).map_err(|fault| FaultKind::Other.because(fault.message))?;
        self.is_working = true;
        Ok(())
    }

    fn prepare(&mut self, xid: &Xid) -> Result<Vote, Fault> {
        if !self.end_work(xid, true)? {
            self.read_only_branch = Some(xid.clone());
            return Ok(Vote::ReadOnly);
        }
        self.xa("PREPARE", xid, "")?;
        Ok(Vote::Prepared { receipt: None })
    }

    /// A read-only branch keeps its locks until now.
    fn release(&mut self, committed: bool) {
        let (verb, option) = if committed {
            ("COMMIT", "ONE PHASE")
        } else {
            ("ROLLBACK", "")
        };
        if let Some(xid) = self.read_only_branch.take()
            && self.xa(verb, &xid, option).is_err()
        {
            self.disconnect();
        }
    }

    fn can_commit_in_one_phase(&self) -> bool {
        !self.must_prepare
    }

    fn commit_one_phase(&mut self, xid: &Xid) -> Result<(), Fault> {
        self.end_work(xid, false)?;
        self.xa("COMMIT", xid, "ONE PHASE")
    }

    fn abort(&mut self, xid: &Xid) -> Result<(), Fault> {
        if !std::mem::take(&mut self.is_working) {
            return self.end_prepared("ROLLBACK", xid);
        }
        let failure = self.failure().ok().flatten();
        // XA END fails if the branch has lost a deadlock.
        let ended = self.xa("END", xid, "").err();
        let lost = self.end_prepared("ROLLBACK", xid).err().map(|fault| {
            self.disconnect();
            // The request may have done this itself. If the server is really gone, the repeat
            // finds that out when it connects.
            match fault.kind {
                FaultKind::Unreachable => FaultKind::Conflict.because(fault.message),
                _ => fault,
            }
        });
        let deadlock = ended.filter(|fault| fault.kind == FaultKind::Conflict);
        failure.or(deadlock).or(lost).map_or(Ok(()), Err)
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
