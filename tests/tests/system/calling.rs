//! `call`, `ping`, the built-in TPs, and the errors that a caller can get.

use std::io::Write;
use std::process::Stdio;

use multitrans_tests::*;
use serde_json::{Value, json};

fn whoami(host: &Host, user: TestUser) -> Value {
    serde_json::from_str(&host.call(user, "whoami", "").succeeds()).unwrap()
}

#[test]
fn one_warm_shell_serves_each_caller_as_that_caller() {
    let host = host!();
    host.open_profile("WHOAMI", "multi-trans", &["multitrans", "tp", "whoami"], "");
    let _scheduler = host.serve();
    let first = whoami(&host, ALICE);
    let expected = |user: TestUser, groups: &[u32]| json!({ "pid": first["pid"], "uid": user.uid, "gid": user.uid, "groups": groups });
    assert_eq!(first, expected(ALICE, &[ALICE.uid, STAFF, 22001]));
    assert_eq!(whoami(&host, BOB), expected(BOB, &[BOB.uid, STAFF, 22002]));
    assert_eq!(whoami(&host, CAROL), expected(CAROL, &[CAROL.uid]));
}

#[test]
fn one_binary_runs_under_every_schedule_type() {
    let host = host!();
    for (schedule, processes) in [("multi-trans", 1), ("per-user", 2), ("standard", 4)] {
        host.open_profile("WHOAMI", schedule, &["multitrans", "tp", "whoami"], "");
        let _scheduler = host.serve();
        let pids = [ALICE, BOB, ALICE, BOB].map(|user| {
            let answer = whoami(&host, user);
            assert_eq!(answer["uid"], user.uid);
            answer["pid"].as_u64().unwrap()
        });
        assert_eq!(
            std::collections::HashSet::from(pids).len(),
            processes,
            "{schedule}"
        );
    }
}

#[test]
fn replies_come_back_byte_for_byte() {
    let host = host!();
    host.open_profile("ECHO", "multi-trans", &["multitrans", "tp", "echo"], "");
    host.script_profile("CAT", "cat", "");
    let _scheduler = host.serve();
    for (tp, size) in ["ECHO", "CAT"]
        .into_iter()
        .flat_map(|tp| [0, 1, 32 << 10, (256 << 10) + 1, 5_000_003].map(|size| (tp, size)))
    {
        let request: Vec<u8> = (0..size)
            .map(|index: u32| (index.wrapping_mul(2_654_435_761) >> 24) as u8)
            .collect();
        let mut call = host
            .command(ALICE, &["call", tp])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut stdin = call.stdin.take().unwrap();
        let output = std::thread::scope(|scope| {
            let request = &request;
            scope.spawn(move || stdin.write_all(request).unwrap());
            call.wait_with_output().unwrap()
        });
        assert!(
            output.status.success() && output.stdout == request,
            "{tp} with {size} bytes"
        );
        assert!(
            ALICE.acts(|| host.client().call(tp, &request)).unwrap() == request,
            "{tp} with {size} bytes, half-duplex"
        );
    }
}

#[test]
fn ping_counts_and_checks_its_conversations() {
    let host = host!();
    host.open_profile("ECHO", "multi-trans", &["multitrans", "tp", "echo"], "");
    host.open_profile("WHOAMI", "multi-trans", &["multitrans", "tp", "whoami"], "");
    let _scheduler = host.serve();
    let result: Value = serde_json::from_str(
        &host
            .run(ALICE, &["ping", "ECHO", "--count", "5000", "--json"])
            .succeeds(),
    )
    .unwrap();
    assert!(result["per_second"].as_f64().unwrap() > 0.0);
    let bill = host.bill(ALICE, "ECHO");
    assert_eq!(
        (bill.succeeded, bill.bytes_in, bill.bytes_out),
        (5000, 500_000, 500_000)
    );
    assert_mentions!(
        host.run(ALICE, &["ping", "WHOAMI"]).fails_with(1),
        "differs from the request"
    );
}
