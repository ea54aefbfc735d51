//! Clears a warm session of its last caller, and begins a transaction for the next.

use std::time::{Duration, Instant};

use multitrans_resource_manager::{Fault, FaultKind, longest_lock_wait, no_role};

use crate::{PostgresDriver, number, row};

/// The server's settings are read before each transaction. A connection that is never idle for
/// `BUSY_GAP` reads them only every `BUSY_RECHECK`.
const BUSY_GAP: Duration = Duration::from_millis(10);
const BUSY_RECHECK: Duration = Duration::from_millis(250);

/// With `UNPREPARABLE` and the release of advisory locks this is `DISCARD ALL`, less the prepared
/// statements, which hold no caller's data and keep a client warm.
const RESET: [&str; 3] = [
    "SET SESSION AUTHORIZATION DEFAULT",
    "RESET ALL",
    "DISCARD SEQUENCES",
];
/// PREPARE TRANSACTION would have refused a transaction that left any of these behind.
const UNPREPARABLE: [&str; 3] = ["CLOSE ALL", "UNLISTEN *", "DISCARD TEMP"];
/// After a TP's own ROLLBACK, its further statements find the session read-only.
const MAKE_READ_ONLY: &str = "pg_catalog.set_config('default_transaction_read_only', 'on', false)";
/// These settings make the server free the locks of a client whose host is cut off.
const KEEPALIVE: &str = ", pg_catalog.set_config('tcp_keepalives_idle', '5', false), \
    pg_catalog.set_config('tcp_keepalives_interval', '2', false), \
    pg_catalog.set_config('tcp_user_timeout', '20000', false)";
/// The last column is what ALTER ROLE and ALTER DATABASE have set, which applies only at login.
const SERVER_SETTINGS: &str = "current_setting('default_transaction_read_only'), \
    (extract(epoch FROM current_setting('statement_timeout')::interval) * 1000)::bigint, \
    (extract(epoch FROM current_setting('lock_timeout')::interval) * 1000)::bigint, \
    current_setting('application_name'), \
    ARRAY(SELECT setconfig::text FROM pg_catalog.pg_db_role_setting WHERE setrole IN (0, $role) \
          AND setdatabase IN (0, $database) ORDER BY setrole, setdatabase)";
/// PostgreSQL runs a held cursor's query at COMMIT, and this query fails. So a COMMIT that the TP
/// sends itself commits nothing. The SDK knows the error by its text.
const OPEN_GUARD: &str = "DECLARE multitrans_guard CURSOR WITH HOLD FOR \
    SELECT pg_catalog.concat('only the global transaction may commit')::int";
/// This fails in a transaction that has failed or ended, where PREPARE and COMMIT would report success.
pub const CLOSE_GUARD: &str = "CLOSE multitrans_guard";

/// What is known of one connection.
#[derive(Debug, Default)]
pub struct Session {
    /// The query that reads `settings`.
    settings_query: String,
    settings: Option<Settings>,
    over_tcp: bool,
    /// The oldest transaction that was running at the login.
    first_transaction: u32,
    /// Whether the connection string asks for read-only transactions.
    is_read_only_by_choice: bool,
    idle_since: Option<Instant>,
    was_prepared: bool,
}

#[derive(Debug)]
struct Settings {
    read_at: Instant,
    is_read_only: bool,
    /// The server's own limits, which a transaction's time-out may only shorten. 0 is none.
    statement_timeout_ms: u64,
    lock_timeout_ms: u64,
    has_application_name: bool,
    of_login: String,
}

/// Whom a transaction is for.
#[derive(Debug, Default)]
pub struct Caller {
    pub name: Option<String>,
    /// Whether the transaction runs under the role of that name.
    pub has_role: bool,
}

impl Session {
    pub fn new(driver: &mut impl PostgresDriver) -> Result<Self, Fault> {
        let [
            role,
            database,
            port,
            first_transaction,
            is_read_only_by_choice,
        ] = row(
            driver,
            "SELECT (SELECT oid FROM pg_roles WHERE rolname = session_user), \
             (SELECT oid FROM pg_database WHERE datname = current_database()), inet_client_port(), \
             pg_snapshot_xmin(pg_current_snapshot()), \
             setting = 'on' AND source = 'client' FROM pg_settings WHERE name = 'default_transaction_read_only'",
        )?;
        let columns = SERVER_SETTINGS
            .replace("$role", &role)
            .replace("$database", &database);
        Ok(Self {
            settings_query: format!("{}; SELECT {columns}, {MAKE_READ_ONLY}", RESET.join("; ")),
            over_tcp: !port.is_empty(),
            first_transaction: number(&first_transaction)? as u32,
            is_read_only_by_choice: is_read_only_by_choice == "t",
            ..Self::default()
        })
    }

    /// Whether the last transaction began read-only, and not because the connection string says so.
    pub fn is_read_only_for_now(&self) -> bool {
        !self.is_read_only_by_choice && self.settings.as_ref().is_some_and(|it| it.is_read_only)
    }

    /// The query for whether a column of any lasting table has changed since the login.
    pub fn has_column_changed(&self) -> String {
        format!(
            "SELECT EXISTS (SELECT FROM pg_catalog.pg_attribute a JOIN pg_catalog.pg_class c ON c.oid = attrelid \
             WHERE relpersistence <> 't' AND pg_catalog.age(a.xmin) BETWEEN 0 AND pg_catalog.age('{}'::pg_catalog.xid))",
            self.first_transaction
        )
    }

    pub fn note_prepared(&mut self) {
        self.was_prepared = true;
    }

    pub fn note_idle(&mut self) {
        self.idle_since = Some(Instant::now());
    }

    pub fn begin(
        &mut self,
        driver: &mut impl PostgresDriver,
        caller: &Caller,
        timeout: Duration,
    ) -> Result<(), Fault> {
        let settings = self.current_settings(driver)?;
        let set_up = self.set_up(&settings, caller, timeout);
        let mut statements = vec!["BEGIN"];
        statements.extend(RESET);
        if !std::mem::take(&mut self.was_prepared) {
            statements.extend(UNPREPARABLE);
        }
        // The settings are committed first, so that a ROLLBACK can't bring the last caller's back.
        let begin = if settings.is_read_only {
            "BEGIN READ ONLY"
        } else {
            "BEGIN READ WRITE"
        };
        statements.extend([&set_up, "COMMIT", begin]);
        self.settings = Some(settings);

        let name = caller.name.as_deref().unwrap_or_default();
        // A role can be missing, and a name can lie outside the database's encoding. Neither error
        // is to wait for the TP's first statement.
        let can_wait = !caller.has_role && name.is_ascii();
        if let Some(pipeline) = driver.pipeline().filter(|_| can_wait) {
            for statement in statements {
                let parameters: &[&str] = if statement == set_up { &[name] } else { &[] };
                pipeline.send_ahead(statement, parameters);
            }
        } else {
            statements.extend(driver.pipeline().is_none().then_some(OPEN_GUARD));
            begin_now(driver, &statements.join("; "), name, caller.has_role)?;
        }
        if let Some(pipeline) = driver.pipeline() {
            pipeline.watch(OPEN_GUARD);
        }
        driver.forget_failure();
        Ok(())
    }

    /// Fails if only a new connection can have them. The query also shows that an idle one has died.
    fn current_settings(&mut self, driver: &mut impl PostgresDriver) -> Result<Settings, Fault> {
        let is_busy = self.idle_since.is_some_and(|at| at.elapsed() < BUSY_GAP);
        let is_fresh = |it: &mut Settings| is_busy && it.read_at.elapsed() < BUSY_RECHECK;
        if let Some(settings) = self.settings.take_if(is_fresh) {
            return Ok(settings);
        }
        let [
            read_only,
            statement_timeout,
            lock_timeout,
            application_name,
            of_login,
            _,
        ] = row(driver, &self.settings_query)
            .map_err(|fault| FaultKind::Unreachable.because(fault.message))?;
        if self
            .settings
            .as_ref()
            .is_some_and(|it| it.of_login != of_login)
        {
            return Err(FaultKind::Unreachable.because("the login's settings have changed"));
        }
        driver.forget_types();
        Ok(Settings {
            read_at: Instant::now(),
            is_read_only: read_only == "on",
            statement_timeout_ms: number(&statement_timeout)?,
            lock_timeout_ms: number(&lock_timeout)?,
            has_application_name: !application_name.is_empty(),
            of_login,
        })
    }

    /// The statement that sets the session up for the user `$1`.
    fn set_up(&self, settings: &Settings, caller: &Caller, timeout: Duration) -> String {
        let idle = timeout.as_millis().clamp(1, i32::MAX as u128) as u64;
        let shorter = |servers: u64, ours: u64| {
            if servers == 0 {
                ours
            } else {
                servers.min(ours)
            }
        };
        let busy = shorter(settings.statement_timeout_ms, idle);
        let wait = longest_lock_wait(Duration::from_millis(busy)).as_millis() as u64;
        let wait = shorter(settings.lock_timeout_ms, wait.max(1));
        let only_if = |condition, sql| if condition { sql } else { "" };
        format!(
            "SELECT pg_catalog.pg_advisory_unlock_all(), {MAKE_READ_ONLY}, \
             pg_catalog.set_config('statement_timeout', '{busy}', false), \
             pg_catalog.set_config('lock_timeout', '{wait}', false), \
             pg_catalog.set_config('idle_in_transaction_session_timeout', '{idle}', false), \
             pg_catalog.set_config('multitrans.user', $1, false){}{}{}",
            only_if(self.over_tcp, KEEPALIVE),
            only_if(
                !settings.has_application_name,
                ", pg_catalog.set_config('application_name', $1, false)"
            ),
            only_if(
                caller.has_role,
                ", pg_catalog.set_config('role', $1, false)"
            ),
        )
    }
}

/// Fails with [`FaultKind::Refused`] only if the database won't take this user.
fn begin_now(
    driver: &mut impl PostgresDriver,
    begin: &str,
    name: &str,
    has_role: bool,
) -> Result<(), Fault> {
    let mut sql = begin.to_owned();
    if has_role {
        // PostgreSQL cuts a long name short, and takes "none" for the login itself.
        sql += "; SELECT current_user::text = $1";
    }
    let why = match driver.query(&sql.replace("$1", &literal(name))) {
        Ok(rows) if !has_role || rows.last() == Some(&vec![Some("t".to_owned())]) => return Ok(()),
        Ok(_) => "no role can have that name".to_owned(),
        Err(error) if error.is_of_name() => error.message,
        Err(error) => return Err(FaultKind::Unreachable.because(error.message)),
    };
    driver.query("ROLLBACK")?;
    Err(match has_role {
        true => no_role(name, &why),
        false => FaultKind::Refused.because(format!("it can't take the user's name: {why}")),
    })
}

/// SQL for `text`, whatever the session's encoding and its rules for backslashes.
fn literal(text: &str) -> String {
    if text
        .bytes()
        .all(|byte| byte.is_ascii_alphanumeric() || b"._-@".contains(&byte))
    {
        return format!("'{text}'");
    }
    let hex = String::from_iter(text.bytes().map(|byte| format!("{byte:02x}")));
    format!("pg_catalog.convert_from(pg_catalog.decode('{hex}', 'hex'), 'UTF8')")
}
