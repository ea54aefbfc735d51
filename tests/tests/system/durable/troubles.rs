//! A database's troubles cost a request no attempt, and the request's own faults still do.

use multitrans_test_databases::tls::TlsMariaDb;
use multitrans_test_databases::{MariaDb, TROUBLE};

use super::*;

/// The TP `T` gets one attempt at each request.
fn start(host: &Host, settings: &str) -> Scheduler {
    host.configure(settings);
    teller(host, "T", &["db"], 1, "");
    host.serve()
}

fn one_shell(database: &dyn Database) -> String {
    format!("[class.default]\nmax = 1\n{}", resource("db", database))
}

#[track_caller]
fn assert_done(host: &Host, id: RequestId) {
    reply(host, id).unwrap();
    assert_eq!(info(host, id).failures, 0);
}

/// Returns the error of a request that dies of its first attempt.
#[track_caller]
fn dies_at_once(host: &Host, script: &str) -> String {
    let error = reply(host, put(host, "T", script)).unwrap_err().to_string();
    assert!(
        error.contains("is dead") && !error.contains("in a row"),
        "{script}: {error}"
    );
    error
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn serializable_requests_for_one_row_all_commit() {
    let host = Host::create();
    let database = Postgres::start();
    database.sql("CREATE TABLE hot AS SELECT 0 AS count; ALTER ROLE admin SET default_transaction_isolation = serializable");
    let _scheduler = start(
        &host,
        &format!("[class.default]\nmin = 6\n{}", resource("db", &database)),
    );
    let script = "pg db SELECT * FROM hot\noutlast 10\npg db UPDATE hot SET count = count + 1";
    for id in Vec::from_iter((0..60).map(|_| put(&host, "T", script))) {
        assert_done(&host, id);
    }
    assert_eq!(database.sql("SELECT count FROM hot"), ["60"]);
    wait_until("a conflict in the bill", || {
        host.bill(ALICE, "T").conversations() > 60
    });
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn postgres_troubles_are_free_wherever_they_come_and_however_the_tp_reacts() {
    let host = Host::create();
    let database = with_ledger(Postgres::start());
    database.sql(TROUBLE);
    database.sql(
        "CREATE TABLE late (state text);
         CREATE FUNCTION late() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM trouble(NEW.state); RETURN NULL; END';
         CREATE CONSTRAINT TRIGGER late AFTER INSERT ON late INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION late()",
    );
    let _scheduler = start(&host, &one_shell(&database));
    let scripts = [
        "pg db SELECT trouble('40001')",
        "pg db SELECT trouble('55P03')",
        "pg db SELECT trouble('53100')",
        "pg db SELECT trouble('killed')",
        "pg-ignoring db SELECT trouble('40P01')",
        "pg-ignoring db SELECT trouble('killed')",
        "pg-ignoring db SELECT trouble('40001')\npg db SELECT 1",
        "pg db INSERT INTO late VALUES ('40001')",
        "pg db INSERT INTO late VALUES ('53100')",
        "pg db INSERT INTO late VALUES ('53200')",
        "pg-copy db COPY late FROM STDIN",
        "pg db SAVEPOINT s; SELECT trouble('40001')",
    ];
    for (done, script) in scripts.iter().enumerate() {
        assert_done(
            &host,
            put(&host, "T", &format!("pg db {}\n{script}", insert("once"))),
        );
        assert_eq!(ledger(&database).len(), done + 1, "{script}");
        assert_eq!(
            database.sql("SELECT last_value FROM tries"),
            [(2 * done + 2).to_string()]
        );
    }

    let handled =
        "pg db SAVEPOINT s\npg-ignoring db DO 'BEGIN RAISE disk_full; END'\npg db ROLLBACK TO s";
    let spill = "pg db SET temp_file_limit = 0; SET work_mem = 64; SELECT count(*) FROM generate_series(1, 99999)";
    for (script, reason) in [
        (&*format!("{handled}\nfail"), "on request"),
        (&format!("{handled}\npg db SELECT 1/0"), "division by zero"),
        (spill, "temp_file_limit"),
        (
            "pg db SET statement_timeout = 1\npg db SELECT pg_sleep(9)",
            "statement timeout",
        ),
        ("pg db SELECT pg_read_file('nowhere')", "could not open"),
        (
            "pg db SET TRANSACTION READ ONLY; TRUNCATE ledger",
            "read-only",
        ),
        ("pg-copy db COPY nowhere FROM STDIN", "does not exist"),
    ] {
        assert_mentions!(dies_at_once(&host, script), reason);
    }
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn a_warm_connection_follows_the_servers_settings() {
    let host = Host::create();
    let database = with_ledger(Postgres::start());
    let _scheduler = start(&host, &one_shell(&database));
    let shows = |setting: &str, value: &str| {
        let ask = format!("pg-ask db SHOW {setting}");
        wait_until(setting, || {
            host.call(ALICE, "T", &ask).succeeds() == format!("done {value}")
        });
    };
    shows("work_mem", "4MB");
    database.sql("ALTER ROLE admin SET work_mem = '5MB'");
    shows("work_mem", "5MB");
    database.sql("ALTER DATABASE postgres SET statement_timeout = '1min'");
    shows("statement_timeout", "1min");

    let make_read_only = |value: &str| {
        database.sql(&format!(
            "ALTER SYSTEM SET default_transaction_read_only = {value}"
        ));
        database.sql("SELECT pg_reload_conf()");
    };
    make_read_only("on");
    shows("transaction_read_only", "on");
    let id = put(&host, "T", &format!("pg db {}", insert("patient")));
    assert_mentions!(wait_for("a try", || info(&host, id).error), "read-only");
    make_read_only("off");
    assert_done(&host, id);
    assert_eq!(ledger(&database), ["patient"]);
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn a_shell_whose_prepared_statement_is_outdated_is_replaced() {
    let host = Host::create();
    let database = with_ledger(Postgres::start());
    let _scheduler = start(&host, &one_shell(&database));
    let script = "pg-kept db INSERT INTO ledger VALUES ('kept') RETURNING *";
    for change in [
        "SELECT 1",
        "ALTER TABLE ledger ADD COLUMN note text",
        "SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity WHERE application_name = 'alice'",
    ] {
        database.sql(change);
        assert_done(&host, put(&host, "T", script));
    }
    assert_eq!(ledger(&database), ["kept"; 3]);
    assert_mentions!(
        dies_at_once(&host, "pg db SELECT 'x'::int"),
        "invalid input"
    );
    assert_mentions!(
        dies_at_once(&host, "pg db SELECT nothing()"),
        "does not exist"
    );
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn a_commit_waits_for_the_standby_whatever_the_session_says() {
    let host = Host::create();
    let database = with_ledger(Postgres::start());
    let _scheduler = start(&host, &one_shell(&database));
    database.sql("ALTER SYSTEM SET synchronous_commit = off");
    database.sql("ALTER SYSTEM SET synchronous_standby_names = absent");
    database.sql("SELECT pg_reload_conf()");
    // The checkpointer turns the waiting on, so it must have seen the change.
    database.sql("CHECKPOINT");
    let release = |statement: &str| {
        let cancel = format!(
            "SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep' AND query ~ '{statement}'"
        );
        wait_until(statement, || !database.sql(&cancel).is_empty());
    };
    for setting in [
        "",
        "SET synchronous_commit = local;",
        "SET LOCAL synchronous_commit = on;",
    ] {
        let script = format!("pg db {setting} {}", insert("safe"));
        let id = put(&host, "T", &script);
        release("^PREPARE");
        release("^COMMIT PREPARED");
        assert_done(&host, id);
        std::thread::scope(|scope| {
            scope.spawn(|| host.call(ALICE, "T", &script).succeeds());
            release("^COMMIT$");
        });
    }
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn pgbouncer_is_refused_unless_each_client_has_its_own_session() {
    let host = Host::create();
    let database = with_ledger(Postgres::start());
    let pooler = database.behind_pgbouncer();
    let resource = |mode| {
        format!(
            "[resource.{mode}]\nkind = 'postgresql'\nconnection = {:?}\n",
            pooler.connection(mode)
        )
    };
    host.configure(&(resource("session") + &resource("transaction")));
    teller(&host, "T", &["session", "transaction"], 1, "");
    let _scheduler = host.serve();
    let refusal = host.call(ALICE, "T", &format!("pg transaction {}", insert("refused")));
    assert_mentions!(refusal.fails_with(86), "PgBouncer in transaction mode");
    assert_done(
        &host,
        put(&host, "T", &format!("pg session {}", insert("kept"))),
    );

    let connect = || {
        multitrans_resources::postgres::Client::connect(
            &pooler.connection("transaction"),
            multitrans_resources::postgres::NoTls,
        )
    };
    let mut others = [(); 3].map(|()| connect().unwrap());
    for other in &mut others {
        let changed = other.simple_query("BEGIN; SELECT name FROM pg_settings WHERE source = 'session' AND name <> 'client_encoding'");
        assert!(!format!("{changed:?}").contains("Row("), "{changed:?}");
    }
    assert_eq!(ledger(&database), ["kept"]);
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn mariadb_troubles_are_free_and_a_reader_is_not_prepared() {
    let host = Host::create();
    let database = with_ledger(MariaDb::start());
    database.sql("CREATE TABLE hot (id int PRIMARY KEY, count int); INSERT INTO hot VALUES (1, 0), (2, 0); CREATE SEQUENCE tries");
    let _scheduler = start(
        &host,
        &format!("[class.default]\nmin = 4\n{}", resource("db", &database)),
    );
    let status = |name: &str| {
        let line = database
            .sql(&format!("SHOW GLOBAL STATUS LIKE '{name}'"))
            .remove(0);
        line.split_once('\t').unwrap().1.parse::<u32>().unwrap()
    };
    assert_done(
        &host,
        put(
            &host,
            "T",
            "my-ask db SELECT count(*) FROM hot GROUP BY count",
        ),
    );
    assert_eq!(status("Com_xa_prepare"), 0);

    let crossing = (0..12).map(|number| {
        let [first, second] = [number % 2, 1 - number % 2]
            .map(|id| format!("db UPDATE hot SET count = count + 1 WHERE id = {id} + 1"));
        let verb = ["my", "my-ignoring"][number / 2 % 2];
        put(
            &host,
            "T",
            &format!("my {first}\noutlast 30\n{verb} {second}"),
        )
    });
    Vec::from_iter(crossing)
        .into_iter()
        .for_each(|id| assert_done(&host, id));
    assert_eq!(database.sql("SELECT count FROM hot"), ["12", "12"]);
    assert!(status("Innodb_deadlocks") > 0);

    let signal = |code: u16| format!("SIGNAL SQLSTATE 'HY000' SET MYSQL_ERRNO = {code}");
    for trouble in [signal(1205), signal(1021), "KILL connection_id()".into()] {
        let script = format!(
            "my db {}\nmy db IF nextval(tries) % 2 THEN {trouble}; END IF",
            insert("once")
        );
        assert_done(&host, put(&host, "T", &script));
    }
    assert_eq!(ledger(&database), ["once"; 3]);

    database.sql("SET GLOBAL tx_read_only = 1");
    let id = put(&host, "T", &format!("my db {}", insert("patient")));
    assert_mentions!(wait_for("a try", || info(&host, id).error), "READ ONLY");
    database.sql("SET GLOBAL tx_read_only = 0");
    assert_done(&host, id);

    let handled = format!(
        "my db SAVEPOINT s\nmy-ignoring db {}\nmy db ROLLBACK TO s\nfail",
        signal(1021)
    );
    assert_mentions!(dies_at_once(&host, &handled), "on request");
    let slow = "my db SET STATEMENT max_statement_time = 0.01 FOR SELECT count(*) INTO @n FROM seq_1_to_999999999 WHERE seq % 7";
    assert_mentions!(dies_at_once(&host, slow), "max_statement_time");
}

#[test]
fn a_busy_pgbouncer_never_passes_for_a_session_of_ones_own() {
    use multitrans_resource_manager::{ResourceKind, ResourceManager};

    let database = Postgres::start();
    let pooler = database.behind_pgbouncer();
    let spec = super::callers::spec(
        ResourceKind::Postgresql,
        pooler.connection("transaction"),
        false,
    );
    std::thread::scope(|scope| {
        for _ in 0..6 {
            scope.spawn(|| {
                for _ in 0..50 {
                    let refusal = multitrans_resources::Postgres::default().connect(&spec);
                    assert_mentions!(refusal.unwrap_err(), "transaction mode");
                }
            });
        }
    });
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn a_connection_limit_only_slows_the_work() {
    let (postgres, mariadb) = (with_ledger(Postgres::start()), TlsMariaDb::start());
    postgres.sql("CREATE ROLE few LOGIN CONNECTION LIMIT 3; GRANT ALL ON ledger TO few");
    mariadb
        .sql("CREATE TABLE test.ledger (entry text); ALTER USER plain WITH MAX_USER_CONNECTIONS 3");
    for (verb, kind, connection) in [
        (
            "pg",
            "postgresql",
            postgres.connection_to("few", "postgres"),
        ),
        (
            "my",
            "mariadb",
            format!(
                "mysql://plain@localhost/test?socket={}",
                mariadb.file("socket")
            ),
        ),
    ] {
        let host = Host::create();
        let limited = format!("[resource.db]\nkind = '{kind}'\nconnection = '{connection}'");
        let _scheduler = start(
            &host,
            &format!("[class.default]\nmin = 12\nmax = 12\n{limited}"),
        );
        let script = format!("{verb} db {}\noutlast 20", insert("row"));
        for id in Vec::from_iter((0..100).map(|_| put(&host, "T", &script))) {
            assert_done(&host, id);
        }
        // A request that comes alone must find a shell with a connection too.
        for _ in 0..5 {
            assert_done(&host, put(&host, "T", &script));
        }
    }
    assert_eq!(ledger(&postgres).len(), 105);
    assert_eq!(mariadb.sql("SELECT count(*) FROM test.ledger"), ["105"]);
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn a_lock_that_outlasts_the_time_out_costs_no_attempt() {
    let (postgres, mariadb) = (
        with_ledger(Postgres::start()),
        with_ledger(MariaDb::start()),
    );
    let host = Host::create();
    host.configure(&(resource("pg", &postgres) + &resource("my", &mariadb)));
    teller(&host, "T", &["pg", "my"], 1, "timeout = '2s'");
    let _scheduler = host.serve();
    let mut migration = postgres.client();
    migration.batch_execute("BEGIN; LOCK ledger").unwrap();
    let mut other = multitrans_resources::mysql::Conn::new(&*mariadb.connection()).unwrap();
    multitrans_resources::mysql::prelude::Queryable::query_drop(
        &mut other,
        "LOCK TABLES ledger WRITE",
    )
    .unwrap();
    let ids =
        ["pg pg", "my my"].map(|verb| put(&host, "T", &format!("{verb} {}", insert("patient"))));
    wait_until("several tries", || {
        host.bill(ALICE, "T").conversations() >= 8
    });
    drop((migration, other));
    ids.into_iter().for_each(|id| assert_done(&host, id));

    postgres.sql("ALTER ROLE admin SET lock_timeout = 70");
    wait_until("the server's shorter limit", || {
        host.call(ALICE, "T", "pg-ask pg SHOW lock_timeout")
            .succeeds()
            == "done 70ms"
    });
}

/// An outage is repeated for ever, and a conflict only so often.
#[test]
fn only_what_a_request_cannot_cause_by_itself_is_an_outage() {
    use multitrans_resource_manager::{FaultKind, ResourceKind, ResourceManager, Xid};
    use multitrans_resources::mysql::prelude::Queryable;

    let xid = |number: u32| Xid::new(1, number.to_string(), "db").unwrap();
    let minute = std::time::Duration::from_secs(60);
    let database = with_ledger(MariaDb::start());
    database
        .sql("SET GLOBAL max_heap_table_size = 16384, SESSION max_heap_table_size = 16384; CREATE TABLE heap (x int) ENGINE = MEMORY");
    let mut mariadb = multitrans_resources::Mysql::default();
    mariadb
        .connect(&super::callers::spec(
            ResourceKind::Mysql,
            database.connection(),
            false,
        ))
        .unwrap();
    let overfill = |table| format!("INSERT INTO {table} SELECT seq FROM seq_1_to_99999");
    let temporary = |table| {
        format!(
            "CREATE TEMPORARY TABLE {table} (x int) ENGINE = MEMORY; {}",
            overfill(table)
        )
    };
    let full_disk = "SIGNAL SQLSTATE 'HY000' SET MYSQL_ERRNO = 1114, MESSAGE_TEXT = 'The table ''ledger'' is full'";
    for (sql, kind) in [
        (overfill("heap"), FaultKind::Conflict),
        (temporary("scratch"), FaultKind::Conflict),
        (temporary("ledger"), FaultKind::Conflict),
        (full_disk.into(), FaultKind::Unreachable),
    ] {
        mariadb.start(&xid(0), minute).unwrap();
        let failure = sql.split("; ").try_for_each(|sql| mariadb.query_drop(sql));
        assert_mentions!(failure.unwrap_err(), "is full");
        assert_eq!(mariadb.abort(&xid(0)).unwrap_err().kind, kind, "{sql}");
    }

    let database = Postgres::start();
    database.sql(
        "CREATE TABLE late (locks int);
         CREATE FUNCTION late() RETURNS trigger LANGUAGE plpgsql AS
         'BEGIN PERFORM pg_advisory_xact_lock(n) FROM generate_series(1, NEW.locks) n; RETURN NULL; END';
         CREATE CONSTRAINT TRIGGER late AFTER INSERT ON late INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION late()",
    );
    let mut postgres = multitrans_resources::Postgres::default();
    postgres
        .connect(&super::callers::spec(
            ResourceKind::Postgresql,
            database.connection(),
            false,
        ))
        .unwrap();
    let mut prepare = |number, locks: i32| {
        postgres.start(&xid(number), minute).unwrap();
        postgres
            .execute("INSERT INTO late VALUES ($1)", &[&locks])
            .unwrap();
        postgres.prepare(&xid(number)).err()
    };
    assert_eq!(prepare(0, 1_000_000).unwrap().kind, FaultKind::Conflict);
    let no_slot = (1..).find_map(|number| prepare(number, 0)).unwrap();
    assert_eq!(no_slot.kind, FaultKind::Unreachable, "{no_slot}");
}

#[test]
fn an_unfit_value_outdates_a_shell_only_after_a_change_of_columns() {
    use multitrans_resource_manager::{ResourceKind, ResourceManager, Xid};

    let database = Postgres::start();
    database.sql("CREATE TABLE items (code int)");
    let mut postgres = multitrans_resources::Postgres::default();
    postgres
        .connect(&super::callers::spec(
            ResourceKind::Postgresql,
            database.connection(),
            false,
        ))
        .unwrap();
    postgres
        .batch_execute("PREPARE kept AS INSERT INTO public.items VALUES ($1)")
        .unwrap();
    let xid = Xid::new(1, "a", "db").unwrap();
    for (change, is_outdated) in [
        ("SELECT 1", false),
        ("ALTER TABLE items ALTER code TYPE text", true),
    ] {
        database.sql(change);
        postgres
            .start(&xid, std::time::Duration::from_secs(60))
            .unwrap();
        postgres.batch_execute("EXECUTE kept('A1')").unwrap_err();
        assert_mentions!(postgres.abort(&xid).unwrap_err(), "invalid input");
        assert_eq!(postgres.is_outdated(), is_outdated);
    }
}
