//! Standbys that are promoted, and backups that are restored, in the middle of a commit.

use multitrans_queue_protocol::Settlement;
use multitrans_sdk::ErrorKind;
use multitrans_sdk::queue::RequestState;
use multitrans_test_databases::{MariaDb, Replicated};

use super::*;

fn start(host: &Host, database: &dyn Database, more: &str) -> Scheduler {
    host.configure(&(resource("db", database) + more));
    teller(host, "T", &["db"], 3, "");
    host.serve()
}

fn book(entry: &str) -> String {
    format!("pg db {}", insert(entry))
}

/// Puts a request, and returns once its TP has stopped at `step`.
fn paused(host: &Host, step: &str, script: &str) -> (Pause, RequestId) {
    let pause = Pause::at(host, step);
    let id = put(host, "T", &format!("{}\n{script}", pause.line()));
    pause.reached();
    (pause, id)
}

/// Finished transactions are written in batches, and no command shows when.
fn await_record(host: &Host, name: &str) {
    // Once the store answers, it has emptied the last run's log.
    in_doubt(host);
    wait_until(name, || {
        let log = std::fs::read(host.path("state/queue/store.db-wal")).unwrap();
        String::from_utf8_lossy(&log).contains(name)
    });
}

fn await_refusal(host: &Host) {
    wait_until("recovery to turn the standby down", || {
        let status = host.run(None, &["status"]).succeeds();
        status.contains("recovery can't reach the resource db") && status.contains("standby")
    });
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn a_decision_waits_for_the_promotion_of_a_synchronous_standby() {
    let host = Host::create();
    let mut database = with_ledger(Replicated::synchronous());
    let _scheduler = start(&host, &database, "");
    let (pause, decided) = paused(&host, "committing-db", &book("decided"));
    database.crash();
    pause.go_on();
    let waiting = put(&host, "T", &book("waiting"));
    await_refusal(&host);
    assert_eq!(in_doubt(&host)[0].state, "committing");
    database.promote();
    for id in [decided, waiting] {
        assert_eq!(
            (reply(&host, id).unwrap(), info(&host, id).failures),
            ("done".into(), 0)
        );
    }
    await_settled(&host, &[&database]);
    assert_eq!(ledger(&database), ["decided", "waiting"]);
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn a_branch_that_a_lagging_standby_brings_back_is_committed() {
    let host = Host::create();
    let mut database = with_ledger(Replicated::asynchronous());
    let scheduler = start(&host, &database, "");
    let (pause, id) = paused(&host, "committing-db", &book("kept"));
    database.cut_replication();
    pause.go_on();
    reply(&host, id).unwrap();
    await_record(&host, "outcomes/");
    scheduler.stop();
    database.crash();
    database.promote();
    assert_eq!(database.prepared().len(), 1);
    let _scheduler = host.serve();
    await_settled(&host, &[&database]);
    assert_eq!(ledger(&database), ["kept"]);
}

/// The new primary gives the lost transactions' numbers to others, which commit.
#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn what_a_lagging_standby_lacks_is_reported_as_damage() {
    let host = Host::create();
    let mut database = with_ledger(Replicated::asynchronous());
    let scheduler = start(&host, &database, "");
    reply(&host, put(&host, "T", &book("kept"))).unwrap();
    database.cut_replication();
    let confirmed = put(&host, "T", &book("confirmed"));
    reply(&host, confirmed).unwrap();
    await_record(&host, "confirmed/db");
    let (_, decided) = paused(&host, "committing-db", &book("decided"));
    scheduler.kill();
    database.crash();
    database.promote();
    (0..10).for_each(|_| drop(database.sql("SELECT pg_current_xact_id()")));

    let _scheduler = host.serve();
    let lines = wait_for("two alarms", || {
        Some(in_doubt(&host))
            .filter(|lines| lines.iter().map(|line| &line.state).eq(["damaged"; 2]))
    });
    for (line, id) in lines.iter().zip([confirmed, decided]) {
        assert_mentions!(line.detail, "failover", format!("(request {id})"));
        Queue::at(host.socket())
            .settle(&line.name, Settlement::Forget)
            .unwrap();
    }
    reply(&host, put(&host, "T", &book("later"))).unwrap();
    await_settled(&host, &[&database]);
    assert_eq!(ledger(&database), ["kept", "later"]);
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn a_state_directory_that_is_restored_between_two_commits_rolls_nothing_back() {
    restore_between_two_commits("rm -r state; cp -a snapshot state");
    restore_between_two_commits("cp -a snapshot/. state/");
}

fn restore_between_two_commits(restore: &str) {
    let host = Host::create();
    let (postgres, mariadb) = (
        with_ledger(Postgres::start()),
        with_ledger(MariaDb::start()),
    );
    host.configure(&(resource("db", &postgres) + &resource("my", &mariadb)));
    teller(&host, "T", &["db", "my"], 3, "");
    let scheduler = host.serve();
    let (before, between) = (Pause::at(&host, "now"), Pause::at(&host, "committed-db"));
    let script = [
        before.line(),
        between.line(),
        book("x"),
        format!("my my {}", insert("x")),
    ];
    let id = put(&host, "T", &script.join("\n"));
    before.reached();
    let shell = |script| {
        Command::new("sh")
            .args(["-ec", script])
            .current_dir(host.path(""))
            .output()
    };
    shell("cp -a state snapshot").unwrap().succeeds();
    before.go_on();
    between.reached();
    scheduler.kill();
    shell(restore).unwrap().succeeds();

    let _scheduler = host.serve();
    let unknown = await_in_doubt(&host, "unknown");
    assert_mentions!(
        unknown.detail,
        "prepared in my",
        format!("request {id} of T is held")
    );
    host.run(OPERATOR, &["xa", "commit", &unknown.name])
        .succeeds();
    await_settled(&host, &[&postgres, &mariadb]);
    assert_eq!(info(&host, id).state, RequestState::Done);
    assert_eq!([ledger(&postgres), ledger(&mariadb)], [["x"]; 2]);
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn a_promotion_of_the_shared_store_holds_the_request_of_a_prepared_branch() {
    let host = Host::create();
    let (database, mut store) = (with_ledger(Postgres::start()), Replicated::asynchronous());
    let _scheduler = start(
        &host,
        &database,
        &format!("[queue]\nstore = {:?}", store.connection()),
    );
    for (step, settlement) in [("committing-db", "commit"), ("prepared-db", "rollback")] {
        let (before, pause) = (Pause::at(&host, "now"), Pause::at(&host, step));
        let id = wait_for("the store", || {
            let script = [before.line(), pause.line(), book(settlement)].join("\n");
            queue_of(&host, ALICE)
                .put_once("T", step, script.as_bytes())
                .ok()
                .map(|put| put.id)
        });
        before.reached();
        store.cut_replication();
        before.go_on();
        pause.reached();
        store.crash();
        pause.kill_teller();
        store.promote();

        let unknown = await_in_doubt(&host, "unknown");
        assert_mentions!(
            host.run(OPERATOR, &["xa", "list"]).succeeds(),
            format!("request {id} of T is held")
        );
        assert_mentions!(info(&host, id).holder.unwrap(), unknown.name);
        host.run(OPERATOR, &["xa", settlement, &unknown.name])
            .succeeds();
        let lost = reply(&host, id).err().map(|error| error.kind());
        assert_eq!(
            lost,
            (settlement == "commit").then_some(ErrorKind::ReplyLost)
        );
        await_settled(&host, &[&database]);
    }
    assert_eq!(ledger(&database), ["commit", "rollback"]);
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn a_resource_that_recovery_cannot_reach_is_not_enlisted_and_shows() {
    let host = Host::create();
    let database = with_ledger(Postgres::start());
    let janitor = format!(
        "recovery_connection = {:?}",
        database.connection_to("janitor", "postgres")
    );
    let _scheduler = start(&host, &database, &janitor);
    assert_mentions!(
        host.call(ALICE, "T", &book("refused")).fails_with(86),
        "recovery can't reach it",
        "janitor"
    );
    let id = put(&host, "T", &book("patient"));
    wait_until("an attempt", || info(&host, id).error.is_some());
    assert_mentions!(
        host.run(None, &["status"]).succeeds(),
        "recovery can't reach the resource db"
    );
    database.sql("CREATE ROLE janitor LOGIN SUPERUSER");
    reply(&host, id).unwrap();
    assert_eq!(
        (ledger(&database), info(&host, id).failures),
        (vec!["patient".into()], 0)
    );
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn a_prepare_that_waits_for_a_standby_past_the_time_out_costs_no_attempt() {
    let host = Host::create();
    let database = with_ledger(Postgres::start());
    let require = |standby: &str| {
        database.sql(&format!(
            "ALTER SYSTEM SET synchronous_standby_names = '{standby}'"
        ));
        database.sql("SELECT pg_reload_conf()");
    };
    require("absent");
    host.configure(&resource("db", &database));
    teller(&host, "T", &["db"], 1, "timeout = '2s'");
    let scheduler = host.serve();
    let id = put(&host, "T", &book("patient"));
    wait_until("recovery to take the transaction over", || {
        scheduler.log().contains("is busy")
    });
    require("");
    reply(&host, id).unwrap();
    await_settled(&host, &[&database]);
    assert_eq!(ledger(&database), ["patient"]);
}

/// Only a server that still runs on its recovery can show how far that got.
#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn a_failover_that_a_restart_has_covered_up_is_reported_and_a_checked_one_is_not() {
    let host = Host::create();
    let mut database = with_ledger(Replicated::asynchronous());
    let scheduler = start(&host, &database, "");
    reply(&host, put(&host, "T", &book("kept"))).unwrap();
    await_record(&host, "confirmed/db");
    scheduler.stop();
    database.cut_replication();
    database.crash();
    database.promote();
    let scheduler = host.serve();
    await_record(&host, "confirmed/db");
    database.restart_cleanly();
    database.cut_replication();
    reply(&host, put(&host, "T", &book("lost"))).unwrap();
    scheduler.stop();

    database.crash();
    database.promote();
    (0..10).for_each(|_| drop(database.sql("SELECT pg_current_xact_id(), pg_switch_wal()")));
    database.restart_cleanly();
    let scheduler = host.serve();
    assert_mentions!(await_in_doubt(&host, "damaged").detail, "may have lost");
    let log = scheduler.log();
    let (before, _) = log.rsplit_once("ready").unwrap();
    assert!(!before.contains("may have"), "{log}");
}
