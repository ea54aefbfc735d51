//! Servers that listen on the loopback address too, with TLS and real logins.

use std::fs::{self, Permissions};
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use postgres::{Client, NoTls};
use rustix::process::{Pid, Signal, kill_process};

use crate::{MariaDb, Postgres, Server};

/// Each `NAME.crt` has a `NAME.key`. `old` and `old-client` are made as PostgreSQL's manual says,
/// which gives X.509 version 1.
const MAKE_CERTIFICATES: &str = r#"
set -e
request() { name=$1 subject=$2; shift 2
    openssl req -new -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -keyout $name.key -subj /CN=$subject "$@"; }
sign() { openssl x509 -req -CA ca.crt -CAkey ca.key -copy_extensions copy -out "$@"; }
request ca authority -x509 -out ca.crt
request other-ca authority -x509 -out other-ca.crt
request self-signed localhost -x509 -out self-signed.crt
request server unused -addext subjectAltName=DNS:localhost | sign server.crt -sha384
request expired unused -addext subjectAltName=DNS:localhost | sign expired.crt -days -1
request client certified -addext extendedKeyUsage=clientAuth | sign client.crt
request old localhost | sign old.crt
request old-client certified | sign old-client.crt
"#;

/// `secret` needs its password and TLS, `certified` a certificate, and `plain` no TLS. On the
/// socket, all but the superuser go by peer authentication.
const LOGINS: &str = "local all admin trust\nlocal replication admin trust\nlocal all all peer\n\
    hostssl all secret samehost scram-sha-256\nhostssl all certified samehost cert\n\
    hostnossl all plain samehost trust\nhost all admin samehost trust\n";

fn free_port() -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.local_addr().unwrap().port()
}

fn with_certificates() -> Server {
    let server = Server::new();
    run(&server, "sh", &["-c", MAKE_CERTIFICATES]);
    server
}

fn run(server: &Server, program: impl Into<PathBuf>, arguments: &[&str]) {
    let status = server.command(program.into()).args(arguments).status();
    assert!(status.unwrap().success(), "{}", server.log());
}

/// Its certificate `server` is for `localhost` alone, and signed by `ca`. The password of the role
/// `secret` is `hunter2`.
pub struct TlsPostgres {
    server: Server,
    pub port: u16,
}

impl TlsPostgres {
    pub fn start() -> Self {
        let server = with_certificates();
        let options = ["--no-sync", "--locale=C", "-U", "admin", "data"];
        run(&server, Postgres::program("initdb"), &options);
        fs::write(server.path().join("data/pg_hba.conf"), LOGINS).unwrap();
        let postgres = Self::serve(server);
        postgres.sql(
            "CREATE ROLE secret LOGIN PASSWORD 'hunter2'; CREATE ROLE certified LOGIN; CREATE ROLE plain LOGIN",
        );
        postgres
    }

    /// It has the same certificates.
    pub fn start_standby(&self) -> Self {
        let (server, directory) = (Server::new(), self.server.path().display());
        run(
            &server,
            "sh",
            &["-c", &format!("cp {directory}/*.crt {directory}/*.key .")],
        );
        let primary = format!("{} user=admin", self.socket());
        let options = [
            "-R",
            "-D",
            "data",
            "--no-sync",
            "-c",
            "fast",
            "-d",
            &primary,
        ];
        run(&server, Postgres::program("pg_basebackup"), &options);
        Self::serve(server)
    }

    fn serve(server: Server) -> Self {
        let port = free_port();
        let mut postgres = Self { server, port };
        postgres.restart_with(&[]);
        postgres
    }

    /// The settings are `NAME=VALUE`.
    pub fn restart_with(&mut self, settings: &[&str]) {
        self.server.crash();
        let mut command = self.server.command(Postgres::program("postgres"));
        command.args([
            "-D",
            "data",
            "-h",
            "127.0.0.1",
            "-p",
            &self.port.to_string(),
            "-k",
        ]);
        command.arg(self.server.path());
        let usual = [
            "max_prepared_transactions=64",
            "shared_buffers=16MB",
            "fsync=off",
            "dynamic_shared_memory_type=mmap",
            "ssl=on",
            "ssl_ca_file=../ca.crt",
            "ssl_cert_file=../server.crt",
            "ssl_key_file=../server.key",
        ];
        command.args(usual.iter().chain(settings).map(|it| format!("--{it}")));
        let admin = self.admin();
        (self.server).start(&mut command, || Client::connect(&admin, NoTls).is_ok());
    }

    /// Runs a shell script among the certificates, as the server's account.
    pub fn shell(&self, script: &str) {
        run(&self.server, "sh", &["-ec", script]);
    }

    /// Leaves a server whose port takes connections, and that answers none.
    pub fn freeze(&self) {
        let process = self.server.process.as_ref().unwrap();
        kill_process(Pid::from_child(process), Signal::STOP).unwrap();
    }

    /// The part of a connection string that names the socket and the database.
    pub fn socket(&self) -> String {
        let directory = self.server.path().display();
        format!("host={directory} port={} dbname=postgres", self.port)
    }

    fn admin(&self) -> String {
        format!("{} user=admin", self.socket())
    }

    pub fn client(&self) -> Client {
        Client::connect(&self.admin(), NoTls).unwrap()
    }

    pub fn sql(&self, sql: &str) {
        self.client().batch_execute(sql).unwrap();
    }

    /// The path of a certificate or key.
    pub fn file(&self, name: &str) -> String {
        self.server.path().join(name).display().to_string()
    }
}

/// Has the certificates and the accounts of a [`TlsPostgres`], and the database `test`.
pub struct TlsMariaDb {
    server: Server,
    pub port: u16,
}

impl TlsMariaDb {
    pub fn start() -> Self {
        let server = with_certificates();
        let data = format!("--datadir={}/data", server.path().display());
        let options = [
            "--no-defaults",
            &data,
            "--auth-root-authentication-method=normal",
        ];
        let small = ["--innodb-log-file-size=8M", "--innodb-buffer-pool-size=16M"];
        let quick = ["--skip-test-db", "--skip-name-resolve", "--debug-no-sync"];
        run(
            &server,
            "mariadb-install-db",
            &[options.as_slice(), &small, &quick].concat(),
        );
        fs::set_permissions(server.path().join("data"), Permissions::from_mode(0o755)).unwrap();
        let port = free_port();
        let mut mariadb = Self { server, port };
        mariadb.restart(true);
        mariadb.sql(
            "CREATE DATABASE test; CREATE USER plain; GRANT ALL ON test.* TO plain; \
             CREATE USER secret IDENTIFIED BY 'hunter2' REQUIRE SSL; GRANT ALL ON test.* TO secret; \
             CREATE USER certified REQUIRE X509; GRANT ALL ON test.* TO certified",
        );
        mariadb
    }

    pub fn restart(&mut self, with_tls: bool) {
        self.server.crash();
        let mut command = self.server.command("mariadbd");
        command.args([
            "--no-defaults",
            "--bind-address=127.0.0.1",
            "--skip-name-resolve",
        ]);
        command.args(["--innodb-log-file-size=8M", "--innodb-buffer-pool-size=16M"]);
        command.arg(format!("--port={}", self.port));
        let files = [
            ("datadir", "data"),
            ("socket", "socket"),
            ("ssl-ca", "ca.crt"),
            ("ssl-cert", "server.crt"),
            ("ssl-key", "server.key"),
        ];
        for (option, file) in &files[..if with_tls { 5 } else { 2 }] {
            command.arg(format!("--{option}={}", self.file(file)));
        }
        let directory = self.server.path().to_owned();
        self.server.start(&mut command, || {
            MariaDb::client_at(&directory, &["-uroot", "-e", "SELECT 1"]).is_ok()
        });
    }

    pub fn sql(&self, sql: &str) -> Vec<String> {
        MariaDb::client_at(self.server.path(), &["-uroot", "-e", sql]).unwrap()
    }

    pub fn file(&self, name: &str) -> String {
        self.server.path().join(name).display().to_string()
    }
}
