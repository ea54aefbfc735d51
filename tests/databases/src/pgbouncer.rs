//! PgBouncer in front of a test's PostgreSQL.

use std::fs;

use postgres::{Client, NoTls};

use crate::{Postgres, Server};

/// Has the databases `session` and `transaction`, each pooled in the mode of that name.
pub struct PgBouncer(Server);

impl Postgres {
    pub fn behind_pgbouncer(&self) -> PgBouncer {
        let mut pooler = PgBouncer(Server::new());
        let (server, here) = (self.connection_to("admin", "postgres"), pooler.0.path());
        let settings = format!(
            "[databases]\nsession = {server} pool_mode=session\ntransaction = {server} pool_mode=transaction\n\
             [pgbouncer]\nauth_type = any\nlisten_port = 5432\nunix_socket_dir = {}\n",
            here.display()
        );
        fs::write(here.join("pgbouncer.ini"), settings).unwrap();
        let (mut command, connection) =
            (pooler.0.command("pgbouncer"), pooler.connection("session"));
        pooler.0.start(command.arg("pgbouncer.ini"), || {
            Client::connect(&connection, NoTls).is_ok()
        });
        pooler
    }
}

impl PgBouncer {
    pub fn connection(&self, mode: &str) -> String {
        format!("host={} user=admin dbname={mode}", self.0.path().display())
    }
}
