//! A database's troubles cost a request no attempt, and the request's own faults still do.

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
