//! How TPs, recovery and the shared store log in, and what `check --connect` says of that.

use std::fs;
use std::os::unix::fs::chown;

use multitrans_test_databases::tls::{TlsMariaDb, TlsPostgres};

use super::*;

const LEDGER: &str = "CREATE TABLE ledger (entry text); GRANT ALL ON ledger TO PUBLIC";

fn shop(connection: &str) -> String {
    format!("[resource.shop]\nkind = 'postgresql'\nconnection = {connection:?}\n")
}

fn count(server: &TlsPostgres, rows: &str) -> i64 {
    let sql = format!("SELECT count(*) FROM {rows}");
    server.client().query_one(&sql, &[]).unwrap().get(0)
}

/// Kills a TP after the decision to commit, so that only recovery can write the row.
fn assert_recovers(host: &Host, server: &TlsPostgres) {
    let pause = Pause::at(host, "committing-shop");
    put(
        host,
        "TELLER",
        &format!("{}\npg shop {}", pause.line(), insert("x")),
    );
    pause.reached();
    assert_eq!(count(server, "pg_prepared_xacts"), 1);
    pause.kill_teller();
    wait_until("recovery's commit", || count(server, "ledger") == 1);
}

/// Returns whether it passed, and all that it printed.
fn check(host: &Host) -> (bool, String) {
    let file = host.path("multitrans.toml");
    let output = host.run(
        None,
        &["check", "--connect", "--config", file.to_str().unwrap()],
    );
    let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(!printed.contains("hunter"), "{printed}");
    (output.status.success(), printed)
}

#[track_caller]
fn assert_passes(host: &Host) -> String {
    let (passed, printed) = check(host);
    assert!(passed, "{printed}");
    printed
}

#[track_caller]
fn assert_fails(host: &Host, reason: &str) {
    let (passed, printed) = check(host);
    assert!(!passed && printed.contains(reason), "{printed}");
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn a_tp_recovery_and_the_store_use_certificates_and_skip_a_standby() {
    let host = Host::create();
    let primary = TlsPostgres::start();
    primary.sql(&format!(
        "{LEDGER}; ALTER ROLE certified SET synchronous_commit = local"
    ));
    let standby = primary.start_standby();
    for (from, to) in [
        ("ca.crt", "ca.crt"),
        ("client.crt", "client.crt"),
        ("client.key", "shop.key"),
        ("client.key", "store.key"),
    ] {
        fs::copy(primary.file(from), host.path(to)).unwrap();
    }
    let connection = |key: &str| {
        format!(
            "postgresql://certified@localhost:{},localhost:{}/postgres?sslrootcert=system&sslcert={}&sslkey={}",
            standby.port,
            primary.port,
            host.path("client.crt").display(),
            host.path(key).display()
        )
    };
    host.bind(
        &host.path("ca.crt"),
        "/etc/ssl/certs/ca-certificates.crt".as_ref(),
    );
    host.configure(&format!(
        "{}[queue]\nstore = {:?}",
        shop(&connection("shop.key")),
        connection("store.key")
    ));
    teller(&host, "TELLER", &["shop"], 3, "");

    assert_fails(&host, "for TPs as generic: can't read `sslkey`");
    chown(host.path("shop.key"), Some(GENERIC.uid), None).unwrap();
    assert_fails(&host, "GRANT CREATE ON DATABASE postgres TO certified");
    primary.sql("GRANT CREATE ON DATABASE postgres TO certified");
    assert_mentions!(assert_passes(&host), "the shared store: connects");

    let _scheduler = host.serve();
    assert_recovers(&host, &primary);

    // A trigger shows the setting under which the store commits.
    primary.sql(
        "CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN \
         INSERT INTO public.ledger VALUES (current_setting('synchronous_commit')); RETURN NULL; END $$; \
         CREATE TRIGGER note AFTER INSERT ON multitrans.requests EXECUTE FUNCTION note()",
    );
    put(&host, "TELLER", "");
    assert!(count(&primary, "ledger WHERE entry = 'on'") > 0);
    assert_eq!(count(&primary, "ledger WHERE entry = 'local'"), 0);
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn with_peer_authentication_recovery_runs_as_the_generic_id() {
    let host = Host::create();
    let server = TlsPostgres::start();
    server.sql(&format!("{LEDGER}; CREATE ROLE generic LOGIN"));
    host.configure(&shop(&server.socket()));
    teller(&host, "TELLER", &["shop"], 3, "");
    assert_mentions!(assert_passes(&host), "for recovery as generic: connects");
    let _scheduler = host.serve();
    assert_recovers(&host, &server);
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn for_tps_that_log_in_as_their_callers_recovery_runs_as_the_server() {
    let host = Host::create();
    let server = TlsPostgres::start();
    server.sql(&format!("{LEDGER}; CREATE ROLE alice LOGIN"));
    // The server runs as `nobody`, which would prove nothing, since that is the last resort too.
    server.sql("CREATE ROLE carol LOGIN SUPERUSER");
    let socket = server.file(&format!(".s.PGSQL.{}", server.port));
    chown(socket, Some(CAROL.uid), None).unwrap();
    host.configure(&shop(&server.socket()));
    host.open_profile(
        "TELLER",
        "per-user",
        &["teller"],
        "[transaction]\nresources = ['shop']",
    );
    host.edit("profiles/TELLER.toml", "\"*\"", "'alice', 'bob'");
    let printed = assert_passes(&host);
    assert_mentions!(&printed, "for recovery as carol: connects");
    assert_mentions!(&printed, "warning: resource shop, for TPs as bob");
    let _scheduler = host.serve();
    assert_recovers(&host, &server);
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn check_names_what_postgresql_lacks() {
    let host = Host::create();
    let mut server = TlsPostgres::start();
    let standby = server.start_standby();
    teller(&host, "TELLER", &["shop"], 3, "");
    let local = shop(&server.socket());
    host.configure(&local);
    assert_fails(&host, "role \"generic\" does not exist");
    server.sql("CREATE ROLE generic LOGIN; CREATE ROLE bob LOGIN");
    assert_mentions!(
        assert_passes(&host),
        "max_prepared_transactions is 64, but its TPs may have 256 shells"
    );
    server
        .sql("ALTER ROLE generic CONNECTION LIMIT 256; ALTER DATABASE postgres CONNECTION LIMIT 9");
    server.sql("ALTER ROLE generic SET default_transaction_read_only = on");
    server.restart_with(&["synchronous_standby_names=absent", "max_wal_senders=0"]);
    assert_mentions!(
        assert_passes(&host),
        "CONNECTION LIMIT of the role generic is 256",
        "database's CONNECTION LIMIT is 9",
        "no synchronous standby",
        "read-only for now"
    );
    server.restart_with(&[]);
    host.configure(&format!("{local}recovery_user = 'bob'"));
    assert_fails(&host, "GRANT \"generic\" TO \"bob\"");
    server.sql("GRANT generic TO bob");
    assert_passes(&host);

    let elsewhere = format!("{} dbname=template1", server.socket());
    host.configure(&format!("{local}recovery_connection = {elsewhere:?}"));
    assert_fails(&host, "name the same database");
    host.configure(&format!("{local}recovery_user = 'missing'"));
    assert_fails(&host, "there is no account missing");
    let replica = format!("{} user=admin", standby.socket());
    host.configure(&shop(&replica));
    assert_fails(&host, "is a standby");
    host.configure(&shop(&format!(
        "{replica} options=--default_transaction_isolation=serializable"
    )));
    let (_, printed) = check(&host);
    assert!(
        printed.contains("is a standby") && !printed.contains("recovery_user"),
        "{printed}"
    );
    host.configure(&format!("{local}[queue]\nstore = {replica:?}"));
    assert_fails(&host, "store can't be used: the server is a standby");

    host.configure("[resource.shop]\nkind = 'postgresql'\nconnection_file = 'secret'");
    let secret = host.write("secret", "");
    fs::set_permissions(&secret, std::os::unix::fs::PermissionsExt::from_mode(0o600)).unwrap();
    for (bytes, reason) in [
        (&b"\xef\xbb\xbf\r\n"[..], "secret is empty"),
        (b"\xff\xfeh\0o\0", "secret is not UTF-8 text; save it"),
        (b"h\0o\0", "secret is not UTF-8 text; save it"),
        (b"host=a\n# hunter2", "secret has a comment on line 2"),
        (
            b"password=my hunter2",
            "secret: the connection string is malformed",
        ),
    ] {
        fs::write(&secret, bytes).unwrap();
        assert_fails(&host, reason);
    }
    let login = format!(
        "port={} dbname=postgres user=secret password=hunter2 sslmode=verify-full",
        server.port
    );
    for (more, ca, reason) in [
        ("host=127.0.0.1", "ca.crt", "not for 127.0.0.1"),
        ("host=localhost", "other-ca.crt", "certificate"),
        (
            "host=localhost password=hunter3",
            "ca.crt",
            "password authentication failed",
        ),
        ("host=localhost krbsrvname=x", "ca.crt", "`krbsrvname`"),
    ] {
        fs::write(
            &secret,
            format!("{login} {more} sslrootcert={}", server.file(ca)),
        )
        .unwrap();
        assert_fails(&host, reason);
    }
    host.configure(&local);
    server.restart_with(&["max_prepared_transactions=0"]);
    assert_fails(&host, "max_prepared_transactions = 0");
    host.write(
        "profiles/LOST.toml",
        "name = 'LOST'\nprogram = ['/nowhere']",
    );
    assert_fails(&host, "no connection was tried");
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn mariadb_is_checked_used_and_recovered_through_tls() {
    let host = Host::create();
    let server = TlsMariaDb::start();
    server.sql("CREATE TABLE test.ledger (entry text); ALTER USER plain REQUIRE SSL");
    host.configure(&format!(
        "[resource.shop]\nkind = 'mariadb'\nconnection = 'mysql://plain@localhost:{}/test?sslmode=verify-full&sslrootcert={}'",
        server.port,
        server.file("ca.crt")
    ));
    teller(&host, "TELLER", &["shop"], 3, "");
    server.sql("SET GLOBAL innodb_flush_log_at_trx_commit = 2");
    assert_fails(&host, "innodb_flush_log_at_trx_commit = 1");
    server.sql("SET GLOBAL innodb_flush_log_at_trx_commit = 1");
    assert_passes(&host);

    let _scheduler = host.serve();
    let pause = Pause::at(&host, "committing-shop");
    put(
        &host,
        "TELLER",
        &format!("{}\nmy shop {}", pause.line(), insert("x")),
    );
    pause.kill_teller();
    wait_until("recovery's commit", || {
        server.sql("SELECT * FROM test.ledger") == ["x"]
    });
}
