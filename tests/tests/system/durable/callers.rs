//! The database knows who has called, and no caller learns another's rows from it.

use multitrans_resource_manager::{FaultKind, ResourceKind, ResourceManager, ResourceSpec, Xid};
use multitrans_test_databases::MariaDb;
use multitrans_test_databases::tls::TlsMariaDb;

use super::*;

pub fn spec(kind: ResourceKind, connection: String, caller_role: bool) -> ResourceSpec {
    ResourceSpec {
        name: "db".into(),
        kind,
        connection,
        format_id: 1,
        caller_role,
        connect_attempts: 1,
        connect_interval: TEST_TIMEOUT,
    }
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn each_transaction_carries_its_callers_name() {
    let host = Host::create();
    let (postgres, mariadb) = (Postgres::start(), MariaDb::start());
    host.configure(&format!(
        "[class.default]\nmax = 1\n{}{}",
        resource("pg", &postgres),
        resource("my", &mariadb)
    ));
    teller(&host, "T", &["pg", "my"], 1, "");
    let _scheduler = host.serve();
    let ask = "pg-ask pg SELECT current_setting('multitrans.user') || ' ' || current_setting('application_name')\n\
               my-ask my SELECT @multitrans_user\n\
               pg pg SELECT set_config('multitrans.user', 'forged', false)";
    for user in [ALICE, BOB, ALICE] {
        assert_eq!(
            host.call(user, "T", ask).succeeds(),
            format!("done {0} {0} {0}", user.name)
        );
    }
    assert_eq!(
        reply(&host, put(&host, "T", ask)).unwrap(),
        "done alice alice alice"
    );
}

/// Drives the drivers alone, since no account of the tests has such a name.
#[test]
fn any_name_stays_text_and_none_becomes_the_logins_role() {
    use multitrans_postgresql::PostgresDriver;
    use multitrans_resources::mysql::prelude::Queryable;

    let (postgres, mariadb) = (Postgres::start(), TlsMariaDb::start());
    let (odd, long) = ("o'b\\r\"i`é $1;", "l".repeat(63));
    postgres.sql(&format!(
        "CREATE ROLE \"{}\"; CREATE ROLE {long}",
        odd.replace('"', "\"\"")
    ));
    mariadb.sql(&format!(
        "SET NAMES utf8mb4; CREATE ROLE `{0}`; GRANT `{0}` TO plain",
        odd.replace('`', "``")
    ));
    let url = format!(
        "mysql://plain@127.0.0.1:{}/test?sslmode=disable",
        mariadb.port
    );
    let xid = Xid::new(1, "name", "db").unwrap();
    for has_role in [false, true] {
        let (mut pg, mut my) = (
            multitrans_resources::Postgres::default(),
            multitrans_resources::Mysql::default(),
        );
        ResourceManager::connect(
            &mut pg,
            &spec(ResourceKind::Postgresql, postgres.connection(), has_role),
        )
        .unwrap();
        my.connect(&spec(ResourceKind::Mysql, url.clone(), has_role))
            .unwrap();
        for manager in [&mut pg as &mut dyn ResourceManager, &mut my] {
            for name in ["none", "NONE", &format!("{long}onger")] {
                manager.act_for(Some(name));
                let started = manager
                    .start(&xid, TEST_TIMEOUT)
                    .and_then(|()| manager.abort(&xid));
                assert_eq!(
                    started.err().map(|fault| fault.kind),
                    has_role.then_some(FaultKind::Refused)
                );
            }
            manager.act_for(Some(odd));
            manager.start(&xid, TEST_TIMEOUT).unwrap();
        }
        let seen = PostgresDriver::query(
            &mut *pg,
            "SELECT current_setting('multitrans.user'), current_user",
        );
        assert_eq!(
            seen.unwrap()[0],
            [odd, if has_role { odd } else { "admin" }].map(|it| Some(it.to_owned()))
        );
        let seen = my
            .query_first("SELECT @multitrans_user, current_role()")
            .unwrap();
        assert_eq!(
            seen,
            Some((odd.to_owned(), has_role.then(|| odd.to_owned())))
        );
        my.abort(&xid).unwrap();
    }
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn a_callers_role_has_its_own_rights_and_recovery_needs_none_of_them() {
    let host = Host::create();
    let database = Postgres::start();
    database.sql(
        "CREATE ROLE alice; CREATE ROLE bob; CREATE ROLE olive; CREATE ROLE shop LOGIN NOINHERIT IN ROLE alice, bob;
         CREATE ROLE janitor LOGIN NOINHERIT IN ROLE shop; CREATE TABLE checked (role text);
         CREATE TABLE ledger (entry text, owner text DEFAULT current_user); GRANT ALL ON ledger, checked TO PUBLIC;
         ALTER TABLE ledger ENABLE ROW LEVEL SECURITY; CREATE POLICY own ON ledger USING (owner = current_user);
         CREATE FUNCTION late() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO checked VALUES (current_user); RETURN NULL; END';
         CREATE CONSTRAINT TRIGGER late AFTER INSERT ON ledger INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION late()",
    );
    let [tps, recovery] =
        ["shop", "janitor"].map(|login| database.connection_to(login, "postgres"));
    host.configure(&format!(
        "[class.default]\nmax = 1\n[resource.db]\nkind = 'postgresql'\ncaller_role = true\nconnection = {tps:?}\nrecovery_connection = {recovery:?}"
    ));
    teller(&host, "T", &["db"], 1, "");
    let _scheduler = host.serve();
    let work = |entry| {
        format!(
            "pg db {}\npg-ask db SELECT string_agg(entry, ',') FROM ledger",
            insert(entry)
        )
    };
    assert_eq!(reply(&host, put(&host, "T", &work("a"))).unwrap(), "done a");
    for (user, why) in [(CAROL, "does not exist"), (OPERATOR, "permission denied")] {
        assert_mentions!(
            host.call(user, "T", &work("x")).fails_with(86),
            user.name,
            why,
            "grant it"
        );
        let mut queue = queue_of(&host, user);
        let id = queue.put("T", work("x").as_bytes()).unwrap().id;
        assert_mentions!(
            queue.wait(id, Some(TEST_TIMEOUT)).unwrap_err(),
            "is dead",
            why
        );
    }
    assert_eq!(host.call(BOB, "T", &work("b")).succeeds(), "done b");

    let pause = Pause::at(&host, "committing-db");
    put(&host, "T", &format!("{}\n{}", pause.line(), work("c")));
    pause.reached();
    assert_eq!(
        database.sql("SELECT owner FROM pg_prepared_xacts"),
        ["shop"]
    );
    pause.kill_teller();
    await_settled(&host, &[&database]);
    assert_eq!(
        database.sql("SELECT * FROM ledger ORDER BY 1"),
        ["a\talice", "b\tbob", "c\talice"]
    );
    assert_eq!(
        database.sql("SELECT * FROM checked ORDER BY 1"),
        ["alice", "alice", "bob"]
    );
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn mariadb_gives_a_caller_their_roles_rights_and_waits_out_a_read_only_spell() {
    let host = Host::create();
    let database = TlsMariaDb::start();
    database.sql(
        "CREATE TABLE test.ledger (entry text); CREATE USER shop; CREATE ROLE alice; CREATE ROLE bob; \
         GRANT ALL ON test.* TO alice; GRANT alice TO shop; GRANT bob TO shop",
    );
    host.configure(&format!(
        "[class.default]\nmax = 1\n[resource.db]\nkind = 'mariadb'\ncaller_role = true\nconnection = 'mysql://shop@127.0.0.1:{}/?sslmode=disable'",
        database.port
    ));
    teller(&host, "T", &["db"], 1, "");
    let _scheduler = host.serve();
    let work = "my db INSERT INTO test.ledger VALUES (current_role())";
    host.call(ALICE, "T", work).succeeds();
    assert_mentions!(host.call(BOB, "T", work).fails_with(86), "denied");
    assert_mentions!(
        host.call(CAROL, "T", work).fails_with(86),
        "carol",
        "grant it"
    );

    database.sql("REVOKE ALL ON test.* FROM alice; GRANT INSERT ON test.* TO alice; SET GLOBAL read_only = 1");
    let pause = Pause::at(&host, "committing-db");
    let id = put(&host, "T", &format!("{work}\n{}", pause.line()));
    assert_mentions!(wait_for("a try", || info(&host, id).error), "read-only");
    database.sql("SET GLOBAL read_only = 0");
    pause.kill_teller();
    wait_until("recovery", || database.sql("XA RECOVER").is_empty());
    assert_eq!(info(&host, id).failures, 0);
    assert_eq!(database.sql("SELECT * FROM test.ledger"), ["alice"; 2]);
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn only_operators_see_the_rows_in_a_databases_error() {
    let host = Host::create();
    let (postgres, mariadb) = (Postgres::start(), MariaDb::start());
    postgres.sql("CREATE TABLE now (pay int UNIQUE); CREATE TABLE late (pay int UNIQUE DEFERRABLE INITIALLY DEFERRED)");
    postgres.sql("INSERT INTO now VALUES (47114701); INSERT INTO late VALUES (47114702)");
    mariadb.sql("CREATE TABLE pay (pay int UNIQUE); INSERT INTO pay VALUES (47114703)");
    host.configure(&format!(
        "[class.default]\nmax = 1\n{}{}",
        resource("pg", &postgres),
        resource("my", &mariadb)
    ));
    teller(&host, "T", &["pg", "my"], 1, "");
    let _scheduler = host.serve();
    for (script, secret) in [
        ("pg pg INSERT INTO now SELECT * FROM now", "47114701"),
        ("pg pg INSERT INTO late SELECT * FROM late", "47114702"),
        ("my my INSERT INTO pay SELECT * FROM pay", "47114703"),
    ] {
        let id = put(&host, "T", script);
        let errors = [
            reply(&host, id).unwrap_err().to_string(),
            host.call(ALICE, "T", script).fails_with(86),
        ];
        errors
            .iter()
            .for_each(|error| assert_mentions!(error, "uplicate"));
        host.call(ALICE, "T", "fail").fails_with(86);
        wait_until("the log", || {
            host.run(OPERATOR, &["logs", "T"])
                .succeeds()
                .contains(secret)
        });
        let shown = [&["logs", "T"][..], &["queue", "show", &id.to_string()]]
            .map(|command| host.run(ALICE, command).succeeds());
        assert!(
            ![errors, shown].concat().concat().contains(secret),
            "{script}"
        );
    }
}

/// Under load a session is cleared without a round trip of its own, and the guard comes only when needed.
#[test]
fn a_busy_connection_is_as_clean_and_guarded_as_an_idle_one() {
    let database = with_ledger(Postgres::start());
    let mut resource = multitrans_resources::Postgres::default();
    let spec = spec(ResourceKind::Postgresql, database.connection(), false);
    resource.connect(&spec).unwrap();
    database.sql("CREATE SEQUENCE numbers; CREATE ROLE other; GRANT ALL ON ledger TO other");
    let look = "SELECT concat_ws(',', current_user, current_setting('multitrans.user'), nullif(current_setting('app.who', true), ''), \
                (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'), current_setting('transaction_isolation'))";
    let litter = "SELECT pg_advisory_lock(1), nextval('numbers'); SET app.who = last; SET ROLE other; \
                  SET default_transaction_read_only = off; SET default_transaction_isolation = serializable";
    for round in 0..20 {
        let (user, xid) = (
            format!("user{round}"),
            Xid::new(1, format!("t{round}"), "db").unwrap(),
        );
        resource.act_for(Some(&user));
        resource.start(&xid, TEST_TIMEOUT).unwrap();
        let seen: String = resource.query_one(look, &[]).unwrap().get(0);
        assert_eq!(seen, format!("admin,{user},0,read committed"));
        if round == 3 {
            // This is far more than a socket holds, in each direction.
            let large = "x".repeat(20 << 20);
            let echo = resource.query_one("SELECT $1::text", &[&large]).unwrap();
            assert!(echo.get::<_, &str>(0) == large);
        }
        resource
            .batch_execute(&format!("{litter}; {}", insert("kept")))
            .unwrap();
        if round % 5 == 4 {
            let stray = ["/**/ end", "ROLLBACK; INSERT INTO ledger VALUES ('alone')"][round % 2];
            resource.batch_execute(stray).unwrap_err();
            resource.prepare(&xid).unwrap_err();
            let _ = resource.abort(&xid);
        } else {
            resource.prepare(&xid).unwrap();
            resource.commit(&xid).unwrap();
        }
    }
    assert_eq!(ledger(&database), ["kept"; 16]);
}
