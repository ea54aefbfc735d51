//! The behaviours of PostgreSQL and MariaDB that a transaction manager must allow for.

use multitrans_queue_client::QueueAdmin;
use multitrans_queue_protocol::{Filter, Settlement};
use multitrans_resources::postgres::fallible_iterator::FallibleIterator;
use multitrans_sdk::internal::{AllocateExt, Options};
use multitrans_test_databases::{MariaDb, Postgres};

use super::*;

fn start(host: &Host, database: &dyn Database, more: &str) -> Scheduler {
    host.configure(&resource("db", database));
    teller(host, "T", &["db"], 2, more);
    host.script_profile("NEXT", "cat", "");
    host.serve()
}

fn further_requests(host: &Host) -> Vec<RequestInfo> {
    Queue::at(host.socket())
        .list(Filter {
            tp: Some("NEXT".into()),
            ..Filter::default()
        })
        .map(Result::unwrap)
        .collect()
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn postgres_commits_all_or_nothing() {
    let host = Host::create();
    let database = with_ledger(Postgres::start());
    database.sql("CREATE TABLE once (number int UNIQUE DEFERRABLE INITIALLY DEFERRED)");
    let _scheduler = start(&host, &database, "");
    let work = |entry, last| format!("pg db {}\nput NEXT {entry}\n{last}", insert(entry));

    for (last, reason) in [
        ("fail", "failed on request"),
        ("pg-ignoring db SELECT 1/0", "an earlier statement"),
        ("pg db INSERT INTO once VALUES (1), (1)", "duplicate key"),
        ("pg db ROLLBACK; BEGIN", "ended or reset"),
        ("pg db COMMIT", "the TP sent COMMIT, but only the global"),
        ("pg-ignoring db COMMIT", "ended or reset"),
        (
            "pg db ROLLBACK\npg db INSERT INTO ledger VALUES ('alone')",
            "read-only",
        ),
        ("pg other SELECT 1", "the profile has no resource other"),
        ("put NOWHERE", "no profile is named"),
    ] {
        assert_mentions!(
            host.call(BOB, "T", &work("undone", last)).fails_with(86),
            reason
        );
        assert_mentions!(
            reply(&host, put(&host, "T", &work("undone", last))).unwrap_err(),
            "is dead",
            reason
        );
    }
    assert_eq!(
        (
            ledger(&database).len(),
            further_requests(&host).len(),
            in_doubt(&host).len()
        ),
        (0, 0, 0)
    );

    assert_eq!(
        reply(&host, put(&host, "T", &work("durable", ""))).unwrap(),
        "done"
    );
    assert_eq!(host.call(BOB, "T", &work("called", "")).succeeds(), "done");
    host.call(BOB, "T", &format!("pg db {}", insert("one phase")))
        .succeeds();
    assert_eq!(
        reply(
            &host,
            put(
                &host,
                "T",
                &work("undone", "again\npg-ask db SELECT count(*) FROM ledger")
            )
        )
        .unwrap(),
        "done 3"
    );
    assert_eq!(ledger(&database), ["called", "durable", "one phase"]);
    let owners: Vec<_> = further_requests(&host)
        .into_iter()
        .map(|request| request.owner.name)
        .collect();
    assert_eq!(owners, ["alice", "bob"]);
    assert_eq!(database.prepared(), [""; 0]);

    let twice = "pg db SET CONSTRAINTS ALL IMMEDIATE; INSERT INTO once VALUES (4711), (4711)";
    let refusal = host.call(BOB, "T", twice).fails_with(86);
    assert!(
        refusal.contains("duplicate key") && !refusal.contains("4711"),
        "{refusal}"
    );

    // A caller can set any tag, but only a delivery's token leads to a request.
    let forged = multitrans_sdk::Allocate::tp("T")
        .for_user("bob")
        .with_options(Options {
            tag: 1,
            ..Options::default()
        });
    assert_mentions!(host.client().call(forged, b"").unwrap_err(), "withdrawn");
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn a_warm_connection_carries_nothing_from_one_caller_to_the_next() {
    let host = Host::create();
    let (postgres, mariadb) = (Postgres::start(), MariaDb::start());
    postgres.sql("CREATE ROLE other; CREATE SEQUENCE numbers");
    host.configure(&format!(
        "[class.default]\nmax = 1\n{}{}",
        resource("pg", &postgres),
        resource("my", &mariadb)
    ));
    teller(&host, "T", &["pg", "my"], 1, "");
    let _scheduler = host.serve();
    let ask = "pg-ask pg SELECT concat_ws(',', pg_backend_pid(), current_user, to_regclass('notes'), nullif(current_setting('app.who', true), ''), \
               (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'), (SELECT count(*) FROM pg_cursors))\n\
               my-ask my SELECT concat_ws(',', connection_id(), database(), @who, is_used_lock('l'), @@sql_mode)";
    let fresh = host.call(ALICE, "T", ask).succeeds();
    for leftovers in [
        "pg pg CREATE TEMP TABLE notes (); SELECT pg_advisory_lock(1); SET app.who = alice; DECLARE c CURSOR WITH HOLD FOR SELECT 1; SET ROLE other",
        "my my SET @who = 'alice', @l = get_lock('l', 0), sql_mode = ''\nmy my USE information_schema",
    ] {
        host.call(ALICE, "T", leftovers).succeeds();
        assert_eq!(host.call(BOB, "T", ask).succeeds(), fresh);
    }
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn a_secret_stays_with_the_shell_and_recovery_needs_no_superuser() {
    let host = Host::create();
    let database = with_ledger(Postgres::start());
    database.sql("CREATE ROLE clerk; GRANT ALL ON ledger TO clerk; CREATE ROLE secret LOGIN PASSWORD 'hunter2' IN ROLE clerk; CREATE ROLE janitor LOGIN NOINHERIT IN ROLE clerk");
    let connection = |password: &str| {
        format!(
            "\u{feff}{} password={password}\r\n",
            database.connection_to("secret", "postgres")
        )
    };
    let file = host.write("secret", &connection("wrong2"));
    std::fs::set_permissions(file, std::os::unix::fs::PermissionsExt::from_mode(0o600)).unwrap();
    host.configure(&format!("[resource.db]\nkind = 'postgresql'\nconnection_file = 'secret'\nrecovery_connection = {:?}", database.connection_to("janitor", "postgres")));
    teller(&host, "T", &["db"], 2, "");
    let scheduler = host.serve();
    let work = |entry| format!("pg db SET LOCAL ROLE clerk; {}", insert(entry));
    let refusal = host.call(ALICE, "T", &work("refused")).fails_with(86);
    assert_mentions!(refusal, "password authentication failed");

    host.write("secret", &connection("hunter2"));
    reply(&host, put(&host, "T", &work("by the shell"))).unwrap();
    let pause = Pause::at(&host, "committing-db");
    let id = put(
        &host,
        "T",
        &format!("{}\n{}", pause.line(), work("by recovery")),
    );
    let shell = ["environ", "cmdline"]
        .map(|file| std::fs::read_to_string(format!("/proc/{}/{file}", pause.reached())).unwrap());
    pause.kill_teller();
    assert_eq!(reply(&host, id).unwrap(), "done");
    await_settled(&host, &[&database]);
    assert_eq!(ledger(&database), ["by recovery", "by the shell"]);
    let shown = [
        refusal,
        shell.concat(),
        scheduler.log(),
        host.run(ALICE, &["profile", "show", "T"]).succeeds(),
    ]
    .concat();
    assert!(
        !shown.contains("hunter2") && !shown.contains("wrong2"),
        "{shown}"
    );
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn processes_of_the_callers_own_run_transactions_too() {
    let host = Host::create();
    let database = with_ledger(Postgres::start());
    host.configure(&resource("db", &database));
    host.script_profile("NEXT", "cat", "");
    let schedules = ["per-user", "standard"];
    schedules.iter().for_each(|schedule| {
        host.open_profile(
            schedule,
            schedule,
            &["teller"],
            "[transaction]\nresources = ['db']",
        )
    });
    let _scheduler = host.serve();
    for tp in schedules {
        reply(
            &host,
            put(&host, tp, &format!("pg db {}\nput NEXT", insert(tp))),
        )
        .unwrap();
    }
    assert_eq!(ledger(&database), schedules);
    assert_eq!(
        Vec::from_iter(
            further_requests(&host)
                .iter()
                .map(|request| request.owner.uid)
        ),
        [ALICE.uid; 2]
    );
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn a_connection_string_sets_the_isolation_level_and_keeps_a_resource_read_only() {
    let host = Host::create();
    let database = with_ledger(Postgres::start());
    let options = " options='-c default_transaction_isolation=serializable -c default_transaction_read_only=on'";
    let connection = database.connection() + options;
    host.configure(&format!(
        "[resource.db]\nkind = 'postgresql'\nconnection = {connection:?}"
    ));
    teller(&host, "T", &["db"], 1, "");
    let _scheduler = host.serve();
    let level = host.call(ALICE, "T", "pg-ask db SHOW transaction_isolation");
    assert_eq!(level.succeeds(), "done serializable");
    let write = host.call(ALICE, "T", &format!("pg db {}", insert("refused")));
    assert_mentions!(write.fails_with(86), "read-only");
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn an_outage_makes_no_request_dead() {
    let host = Host::create();
    let mut database = with_ledger(Postgres::start());
    let _scheduler = start(&host, &database, "");
    host.call(ALICE, "T", "pg db SELECT 1").succeeds();
    database.crash();
    let id = put(&host, "T", &format!("pg db {}", insert("patient")));
    wait_until("more attempts than the profile allows", || {
        host.bill(ALICE, "T").conversations() > 4
    });
    assert_mentions!(info(&host, id).error.unwrap(), "db is unavailable");
    database.restart();
    reply(&host, id).unwrap();
    assert_eq!(
        (ledger(&database), info(&host, id).failures),
        (vec!["patient".into()], 0)
    );
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn phase_two_survives_a_lost_backend_and_reports_a_lost_branch() {
    let host = Host::create();
    let database = with_ledger(Postgres::start());
    let _scheduler = start(&host, &database, "");
    let paused = |entry| {
        let pause = Pause::at(&host, "committing-db");
        let id = put(
            &host,
            "T",
            &format!("{}\npg db {}", pause.line(), insert(entry)),
        );
        pause.reached();
        (pause, id)
    };
    let (pause, id) = paused("kept");
    database.sql("SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity WHERE query LIKE '%PREPARE TRANSACTION%' AND pid != pg_backend_pid()");
    pause.go_on();
    assert_eq!(reply(&host, id).unwrap(), "done");
    await_settled(&host, &[&database]);
    assert_eq!(ledger(&database), ["kept"]);

    for end in [Pause::go_on, Pause::kill_teller] {
        let (pause, _) = paused("lost");
        database.sql(&format!("ROLLBACK PREPARED '{}'", database.prepared()[0]));
        end(&pause);
        let damage = wait_for("an alarm", || {
            in_doubt(&host)
                .into_iter()
                .find(|line| line.state == "damaged")
        });
        wait_until("the record to be erased", || in_doubt(&host).len() == 1);
        Queue::at(host.socket())
            .settle(&damage.name, Settlement::Forget)
            .unwrap();
    }
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn a_commit_that_comes_after_the_time_out_is_refused() {
    let host = Host::create();
    let database = with_ledger(Postgres::start());
    host.configure(&resource("db", &database));
    teller(&host, "T", &["db"], 100, "timeout = '2s'");
    let _scheduler = host.serve();
    let pause = Pause::at(&host, "prepared-db");
    let id = put(
        &host,
        "T",
        &format!("{}\npg db {}", pause.line(), insert("once")),
    );
    pause.reached();
    await_settled(&host, &[&database]);
    pause.go_on();
    reply(&host, id).unwrap();
    wait_until("a second delivery", || {
        host.bill(ALICE, "T").conversations() > 1
    });
    assert_eq!(ledger(&database), ["once"]);
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn a_prepare_that_lands_after_its_shell_has_died_is_found() {
    let host = Host::create();
    let database = Postgres::start();
    database.sql("CREATE TABLE once (number int UNIQUE DEFERRABLE INITIALLY DEFERRED)");
    let _scheduler = start(&host, &database, "");
    let mut rival = database.client();
    rival
        .batch_execute("BEGIN; INSERT INTO once VALUES (1)")
        .unwrap();
    let pause = Pause::at(&host, "now");
    pause.go_on();
    let script = format!(
        "{}\nput NEXT\npg db INSERT INTO once VALUES (1)",
        pause.line()
    );
    let mut caller = host
        .command(ALICE, &["call", "T", "-d", &script])
        .stderr(std::process::Stdio::null())
        .spawn()
        .unwrap();
    let preparing = || {
        !database
            .sql("SELECT 1 FROM pg_stat_activity WHERE query LIKE 'PREPARE%' AND state = 'active'")
            .is_empty()
    };
    wait_until("the prepare to wait for its rival", preparing);
    pause.kill_teller();
    caller.wait().unwrap();
    rival.batch_execute("ROLLBACK").unwrap();
    wait_until("the prepare to land", || !preparing());
    await_settled(&host, &[&database]);
    assert_eq!(
        (
            database.sql("SELECT * FROM once").len(),
            further_requests(&host).len()
        ),
        (0, 0)
    );
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn recovery_touches_only_its_own_branches_and_trusts_only_their_server() {
    let host = Host::create();
    let database = with_ledger(Postgres::start());
    let foreign = [
        "1:mt-0000000000000000-0000000000000000-000000000001:db",
        "someone else's",
    ];
    foreign
        .iter()
        .for_each(|gid| drop(database.sql(&format!("BEGIN; PREPARE TRANSACTION $${gid}$$"))));
    let scheduler = start(&host, &database, "");
    let pause = Pause::at(&host, "committing-db");
    put(
        &host,
        "T",
        &format!("{}\npg db {}", pause.line(), insert("decided")),
    );
    pause.reached();
    scheduler.kill();

    let elsewhere = database.create_database("elsewhere");
    host.edit("multitrans.toml", &database.connection(), &elsewhere);
    let _scheduler = host.serve();
    wait_until("two scans there", || {
        database
            .sql("SELECT 1 FROM pg_stat_database WHERE datname = 'elsewhere' AND sessions > 1")
            .len()
            == 1
    });
    assert_mentions!(
        host.run(OPERATOR, &["xa", "list"]).succeeds(),
        "committing",
        "awaits db (database postgres"
    );
    host.edit("multitrans.toml", &elsewhere, &database.connection());
    host.run(None, &["reload"]).succeeds();
    await_settled(&host, &[]);
    assert_eq!(
        (ledger(&database), database.prepared()),
        (vec!["decided".into()], foreign.map(String::from).into())
    );
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn mariadb_may_deny_a_branch_that_a_stalled_session_holds() {
    let host = Host::create();
    let database = with_ledger(MariaDb::start());
    host.configure(&resource("db", &database));
    teller(&host, "T", &["db"], 100, "timeout = '2s'");
    let scheduler = host.serve();
    assert_mentions!(
        host.call(ALICE, "T", &format!("my db {}\nfail", insert("undone")))
            .fails_with(86),
        "on request"
    );
    assert_eq!(
        reply(
            &host,
            put(&host, "T", "my-ask db SELECT count(*) FROM ledger")
        )
        .unwrap(),
        "done 0"
    );
    let pause = Pause::at(&host, "committing-db");
    put(
        &host,
        "T",
        &format!("{}\nmy db {}", pause.line(), insert("decided")),
    );
    wait_until("recovery to be denied", || {
        scheduler.log().contains("still holds it")
    });
    assert_eq!(in_doubt(&host)[0].state, "committing");
    pause.kill_teller();
    await_settled(&host, &[&database]);
    assert_eq!(ledger(&database), ["decided"]);
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn a_lone_commit_outlasts_a_crash_of_mariadb_with_a_binary_log() {
    let host = Host::create();
    let mut database = with_ledger(MariaDb::with_binary_log());
    let _scheduler = start(&host, &database, "");
    host.call(ALICE, "T", &format!("my db {}", insert("kept")))
        .succeeds();
    database.crash();
    database.restart();
    assert_eq!(ledger(&database), ["kept"]);
}

#[test]
fn the_examples_totals_agree_after_crashes() {
    let demo = Path::new(env!("CARGO_MANIFEST_DIR")).join("../examples/queue-to-database/demo");
    let output = Command::new(demo)
        .arg(built("queue-to-database").parent().unwrap())
        .env("ORDERS", "100")
        .output();
    assert_mentions!(
        output.unwrap().succeeds(),
        "killing PostgreSQL",
        "100 placed, 100 booked",
        "The totals agree",
        "there are 101, of which the TP sees 100"
    );
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn a_write_to_a_foreign_table_never_commits_ahead_of_the_decision() {
    let host = Host::create();
    let database = with_ledger(Postgres::start());
    let [directory, user] = ["current_setting('unix_socket_directories')", "current_user"]
        .map(|value| database.sql(&format!("SELECT {value}")).remove(0));
    let name = database.sql("SELECT current_database()").remove(0);
    database.sql(&format!(
        "CREATE EXTENSION postgres_fdw;
         CREATE SERVER far FOREIGN DATA WRAPPER postgres_fdw OPTIONS (host '{directory}', dbname '{name}');
         CREATE USER MAPPING FOR PUBLIC SERVER far OPTIONS (user '{user}', password_required 'false');
         CREATE FOREIGN TABLE far (entry varchar(64)) SERVER far OPTIONS (table_name 'ledger');
         GRANT ALL ON far TO PUBLIC"
    ));
    let _scheduler = start(&host, &database, "");
    let id = put(&host, "T", "pg db INSERT INTO far VALUES ('early')");
    assert_mentions!(reply(&host, id).unwrap_err(), "cannot PREPARE");
    assert!(ledger(&database).is_empty());
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn a_one_phase_commit_past_the_time_out_is_backed_out() {
    let host = Host::create();
    let database = with_ledger(Postgres::start());
    let _scheduler = start(&host, &database, "timeout = '50ms'");
    let late = host.call(ALICE, "T", &format!("outlast 60\npg db {}", insert("late")));
    late.fails_with(86);
    assert!(ledger(&database).is_empty());
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn a_notice_goes_out_only_if_the_transaction_commits() {
    let host = Host::create();
    let database = Postgres::start();
    database.sql("CREATE TABLE once (number int UNIQUE DEFERRABLE INITIALLY DEFERRED)");
    host.configure(&(resource("bell", &database) + &resource("db", &database)));
    teller(&host, "T", &["bell", "db"], 1, "");
    let _scheduler = host.serve();
    let mut listener = database.client();
    listener.batch_execute("LISTEN news").unwrap();
    for (notice, rows) in [("refused", "(1), (1)"), ("kept", "(1)")] {
        let script =
            format!("pg bell NOTIFY news, '{notice}'\npg db INSERT INTO once VALUES {rows}");
        let (called, queued) = (host.call(ALICE, "T", &script), script.replace('1', "2"));
        let replied = reply(&host, put(&host, "T", &queued));
        assert_eq!(
            [called.status.success(), replied.is_ok()],
            [notice == "kept"; 2]
        );
    }
    let mut notices = listener.notifications();
    for _ in 0..2 {
        let notice = notices.timeout_iter(TEST_TIMEOUT).next().unwrap().unwrap();
        assert_eq!(notice.payload(), "kept");
    }
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn recovery_runs_no_function_of_the_databases_owner() {
    let host = Host::create();
    let database = with_ledger(Postgres::start());
    database.sql(
        "CREATE FUNCTION public.pg_xact_status(text) RETURNS text AS $$SELECT 'aborted'$$ LANGUAGE sql; \
         CREATE VIEW public.pg_prepared_xacts AS SELECT * FROM pg_catalog.pg_prepared_xacts WHERE false; \
         ALTER DATABASE postgres SET search_path = public, pg_catalog",
    );
    let _scheduler = start(&host, &database, "");
    let pause = Pause::at(&host, "committing-db");
    put(
        &host,
        "T",
        &format!("{}\npg db {}", pause.line(), insert("kept")),
    );
    pause.kill_teller();
    wait_until("the commit", || ledger(&database) == ["kept"]);
    await_settled(&host, &[]);
}
