//! A PostgreSQL primary with a streaming standby.

use std::fs;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

use crate::{Database, Postgres, Server, TEST_TIMEOUT};

/// Two servers at fixed addresses, of which either may be the primary.
pub struct Replicated {
    servers: [Postgres; 2],
    primary: usize,
    is_synchronous: bool,
}

impl Replicated {
    pub fn synchronous() -> Self {
        Self::start(true)
    }

    pub fn asynchronous() -> Self {
        Self::start(false)
    }

    fn start(is_synchronous: bool) -> Self {
        let primary = Postgres::start();
        let rules = primary.0.path().join("data/pg_hba.conf");
        let text = fs::read_to_string(&rules).unwrap() + "local replication all trust\n";
        fs::write(rules, text).unwrap();
        primary.sql("SELECT pg_reload_conf()");
        let mut pair = Self {
            servers: [primary, Postgres(Server::new())],
            primary: 0,
            is_synchronous,
        };
        pair.rebuild_standby();
        pair
    }

    pub fn primary(&self) -> &Postgres {
        &self.servers[self.primary]
    }

    fn standby(&self) -> &Postgres {
        &self.servers[1 - self.primary]
    }

    /// Names both servers.
    pub fn connection_to(&self, user: &str, database: &str) -> String {
        let [one, other] = self
            .servers
            .each_ref()
            .map(|server| server.0.path().display());
        format!("host={one},{other} user={user} dbname={database}")
    }

    /// Returns once the standby has all that the primary has now, and gets nothing more.
    pub fn cut_replication(&self) {
        // A commit flushes all before it.
        self.sql("SELECT pg_logical_emit_message(true, 'test', '')");
        let end = self.sql("SELECT pg_current_wal_flush_lsn()").remove(0);
        await_true(
            self.standby(),
            &format!("SELECT pg_last_wal_replay_lsn() >= '{end}'"),
        );
        set(self.standby(), "primary_conninfo = ''");
        await_true(
            self.primary(),
            "SELECT count(*) = 0 FROM pg_stat_replication",
        );
    }

    /// Call it once the primary has crashed. It returns with a new standby in that one's place.
    pub fn promote(&mut self) {
        assert_eq!(self.standby().sql("SELECT pg_promote()"), ["t"]);
        self.primary = 1 - self.primary;
        self.rebuild_standby();
    }

    /// Shuts the primary down in order, and starts it again.
    pub fn restart_cleanly(&mut self) {
        let mut process = self.servers[self.primary].0.process.take().unwrap();
        kill_process(Pid::from_child(&process), Signal::INT).unwrap();
        process.wait().unwrap();
        self.restart();
    }

    fn rebuild_standby(&mut self) {
        let source = self.primary().connection();
        let standby = &mut self.servers[1 - self.primary];
        let _ = fs::remove_dir_all(standby.0.path().join("data"));
        let mut copy = standby.0.command(Postgres::program("pg_basebackup"));
        copy.args([
            "-D",
            "data",
            "-R",
            "--no-sync",
            "--no-manifest",
            "--checkpoint=fast",
            "-d",
            &source,
        ]);
        assert!(copy.status().unwrap().success(), "{}", standby.0.log());
        standby.restart();
        let mode = if self.is_synchronous { "sync" } else { "async" };
        if self.is_synchronous {
            set(self.primary(), "synchronous_standby_names = '*'");
            set(self.standby(), "synchronous_standby_names = '*'");
        }
        let streams = format!(
            "SELECT count(*) = 1 FROM pg_stat_replication WHERE state = 'streaming' AND sync_state = '{mode}'"
        );
        await_true(self.primary(), &streams);
    }
}

fn set(server: &Postgres, setting: &str) {
    server.sql(&format!("ALTER SYSTEM SET {setting}"));
    server.sql("SELECT pg_reload_conf()");
}

fn await_true(server: &Postgres, query: &str) {
    let start = Instant::now();
    while server.sql(query) != ["t"] {
        assert!(
            start.elapsed() < TEST_TIMEOUT,
            "{query}\n{}",
            server.0.log()
        );
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// All but `connection` concern the primary.
impl Database for Replicated {
    fn kind(&self) -> &'static str {
        self.primary().kind()
    }

    fn connection(&self) -> String {
        self.connection_to("admin", "postgres")
    }

    fn try_sql(&self, sql: &str) -> Result<Vec<String>, String> {
        self.primary().try_sql(sql)
    }

    fn prepared(&self) -> Vec<String> {
        self.primary().prepared()
    }

    fn crash(&mut self) {
        self.servers[self.primary].crash();
    }

    fn restart(&mut self) {
        self.servers[self.primary].restart();
    }
}
