//! On a host whose scheduler serves many users.

use std::os::unix::process::CommandExt;

use multitrans_client::diversion::{Diversion, accept};
use multitrans_protocol::diversion::Registration;
use multitrans_sdk::{Allocate, ErrorKind};

use super::*;
use crate::puppet::{compile, repository};

const WHICH: &str = "env WHICH";

/// APP answers [`WHICH`] with `installed`. OUTER is for nested calls.
fn shared_host(more: &str) -> (Host, Scheduler) {
    let host = Host::create();
    let settings = format!(
        "aliases = ['ALIAS']\nanonymous = true\n{more}\n[environment]\nWHICH = 'installed'\nSECRET = 'x'"
    );
    host.open_profile("APP", "multi-trans", &["probe"], &settings);
    host.open_profile("OUTER", "multi-trans", &["probe"], "");
    let scheduler = host.serve();
    (host, scheduler)
}

/// APP then answers [`WHICH`] with `diverted`.
fn divert(host: &Host) -> Dev {
    let mut command = typed(host, &["dev", "--divert", "alias", "probe"]);
    command.env(SOCKET_VARIABLE, host.socket());
    Dev::start(host, command.env("WHICH", "diverted"))
}

/// What serves Alice's request when the gateway, another TP and the durable queue make it.
fn indirect(host: &Host) -> [String; 3] {
    let receipt = host
        .run(ALICE, &["queue", "put", "APP", "-d", WHICH])
        .succeeds();
    [
        host.run(GATEWAY, &["call", "APP", "--user", "alice", "-d", WHICH]),
        host.call(ALICE, "OUTER", &format!("call APP {WHICH}")),
        host.run(ALICE, &["queue", "wait", receipt.trim()]),
    ]
    .map(|output| output.succeeds().trim().to_owned())
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn only_the_developers_own_calls_are_diverted_and_are_audited_as_such() {
    let (host, _scheduler) = shared_host("");
    let client = host.client();
    let on_kept_session = || ALICE.impersonate(|| client.call("APP", WHICH.as_bytes()).unwrap());
    assert_eq!(on_kept_session(), b"installed\n");

    let dev = divert(&host);
    assert_mentions!(dev.log(), "serving APP (multi-trans)", "`developers`");
    assert_eq!(on_kept_session(), b"diverted\n");
    assert_eq!(host.call(BOB, "APP", WHICH).succeeds(), "installed\n");
    let anonymous = Allocate::tp("APP").anonymous();
    let reply = ALICE.impersonate(|| client.call(anonymous, WHICH.as_bytes()));
    assert_eq!(reply.unwrap(), b"installed\n");
    assert_eq!(indirect(&host), ["installed"; 3]);

    let ask = |request: &str| host.call(ALICE, "ALIAS", request).succeeds();
    assert_eq!(ask("burn 20\nenv SECRET"), "\n");
    assert_eq!(ask("as-generic uid"), ALICE.uid.to_string());
    assert_mentions!(ask(&format!("setuid {}", BOB.uid)), "EPERM");
    assert_eq!(ask("call OUTER user"), "alice");
    assert!(!host.run(BOB, &["status"]).succeeds().contains("(dev)"));
    assert_mentions!(host.run(ALICE, &["status"]).succeeds(), "APP (dev)");
    assert_eq!(host.status().classes.len(), 1);
    let bill = host.bill(ALICE, "APP (dev)");
    assert!(bill.bytes_in > 0 && bill.cpu.is_zero(), "{bill:?}");
    host.run(None, &["reload"]).succeeds();
    assert_eq!(on_kept_session(), b"diverted\n");

    dev.stop();
    assert_eq!(on_kept_session(), b"installed\n");
    assert_mentions!(
        host.audit(None, "").join("\n"),
        "alice - local APP divert succeeded 1",
        "alice alice local APP (dev) call succeeded 6",
        "alice - local APP end diversion succeeded 1"
    );
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn a_profile_can_let_a_developer_take_indirect_requests_but_never_durable_ones() {
    let (host, scheduler) = shared_host("developers = ['alice']");
    let mut dev = divert(&host);
    assert_eq!(indirect(&host), ["diverted", "diverted", "installed"]);
    let for_bob = host.run(GATEWAY, &["call", "APP", "--user", "bob", "-d", WHICH]);
    assert_eq!(for_bob.succeeds(), "installed\n");

    host.edit("profiles/APP.toml", "developers = ['alice']", "");
    host.run(None, &["reload"]).succeeds();
    assert_eq!(indirect(&host), ["installed"; 3]);
    host.edit("profiles/APP.toml", "\"*\"", "\"bob\"");
    host.run(None, &["reload"]).succeeds();
    host.call(ALICE, "APP", WHICH).fails_with(82);

    scheduler.stop();
    assert_eq!(dev.child.wait().unwrap().code(), Some(1));
    assert_mentions!(dev.log(), "the scheduler has stopped");
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn diversions_are_checked_and_limited() {
    let host = Host::create();
    for number in 0..9 {
        host.open_profile(&format!("TP{number}"), "per-user", &["probe"], "");
    }
    host.profile("BOBS", "program = ['/bin/true']\nallow_users = ['bob']");
    let scheduler = host.serve();
    let register = |tp: &str| {
        let (tp, rest) = (tp.to_owned(), Registration::default());
        Diversion::register(&host.socket(), Registration { tp, ..rest }).map_err(|it| it.kind())
    };
    let as_alice = |tp: &str| ALICE.impersonate(|| register(tp));
    assert_eq!(register("TP0").unwrap_err(), ErrorKind::NotAllowed);
    assert_eq!(as_alice("BOBS").unwrap_err(), ErrorKind::NotAllowed);
    assert_eq!(as_alice("NEW").unwrap_err(), ErrorKind::UnknownTp);

    let mut held = Vec::from_iter((0..8).map(|number| as_alice(&format!("TP{number}")).unwrap()));
    assert_eq!(as_alice("tp0").unwrap_err(), ErrorKind::State);
    assert_eq!(as_alice("TP8").unwrap_err(), ErrorKind::LimitReached);
    let taken = BOB.impersonate(|| accept(&host.socket(), held[0].registered.id));
    assert_eq!(taken.unwrap_err().kind(), ErrorKind::NotScheduled);
    BOB.impersonate(|| register("TP0")).unwrap();

    // A request that waits for a process moves to the installed program.
    let waiting = host.start_call(ALICE, "TP7", "say installed");
    wait_until("the request", || !host.status().conversations.is_empty());
    held.pop().unwrap().end();
    assert_eq!(waiting.wait_with_output().unwrap().succeeds(), "installed");
    wait_until("room for another", || as_alice("TP8").is_ok());
    scheduler.stop();
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn a_c_program_registers_accepts_and_unregisters_tests() {
    let (host, _scheduler) = shared_host("");
    host.install("libcpic.so");
    let program = host.path("bin/test_shell");
    compile(
        &repository("tests/tests/languages/programs/test_shell.c"),
        &program,
    );
    let mut command = Command::new(program);
    log_in(&host, &mut command).env(SOCKET_VARIABLE, host.socket());
    let output = command
        .uid(ALICE.uid)
        .gid(ALICE.uid)
        .output()
        .unwrap()
        .succeeds();
    let expected = ["tested\ninstalled\n".repeat(10), "installed\n".into()];
    assert_eq!(output, expected.concat());
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn a_diverted_tp_has_transactions_but_not_the_profiles_databases() {
    let host = Host::create();
    host.python();
    let secret = host.private_file(
        "connection",
        TestUser {
            name: "root",
            uid: 0,
        },
    );
    host.write("connection", "host=/nonexistent password=secret");
    host.configure(&format!(
        "[resource.shop]\nkind = 'postgresql'\nconnection_file = {secret:?}"
    ));
    host.open_profile(
        "APP",
        "multi-trans",
        &["probe"],
        "[transaction]\nresources = ['shop']",
    );
    host.open_profile("OTHER", "per-user", &["probe"], "");
    let _scheduler = host.serve();
    let program = "import multitrans\nfor tx in multitrans.Shell():\n  with tx, tx.begin() as work:\n    \
                   if tx.read(): work.postgres('shop')\n    tx.reply(b'%d' % work.put('OTHER', b'user').id)\n";
    save(&host, "tp.py", program);
    let mut command = typed(&host, &["dev", "--divert", "APP", "python", "tp.py"]);
    let dev = Dev::start(&host, command.env(SOCKET_VARIABLE, host.socket()));
    let id = host.call(ALICE, "APP", "").succeeds();
    assert_eq!(host.run(ALICE, &["queue", "wait", &id]).succeeds(), "alice");
    host.call(ALICE, "APP", "database").fails_with(86);
    dev.awaits("ParameterError", 1);
}
