//! The mail log facility, and through it the whole life of a multi-trans shell.

use std::fs;
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::process::Command;

use multitrans_operator_protocol::{Command as Operation, LogLine};
use multitrans_sdk::Allocate;
use multitrans_tests::mail_story::{JANET, JOHN, MLF, MailSetup, Step, run_steps};
use multitrans_tests::{
    CAROL, Finished, Host, TestUser, assert_mentions, built, wait_for, wait_until,
};

const ABENDED: i32 = 86;

/// Each user whose bill grew, and by how many conversations.
fn payers(step: &Step) -> Vec<(&str, u64)> {
    let bills = step.billed.as_ref().unwrap().iter();
    bills
        .map(|(user, bill)| (user.as_str(), bill.conversations))
        .collect()
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn the_manuals_ten_steps_run_and_are_billed_as_it_says() {
    let steps = run_steps(&MailSetup::on(Host::create()));
    let step = |number: usize| &steps[number - 1];
    let (pid, _) = step(2).process.unwrap();
    let (shell, john, janet) = (
        Some((pid, MLF.uid)),
        Some((pid, JOHN.uid)),
        Some((pid, JANET.uid)),
    );
    assert_eq!(
        steps.each_ref().map(|step| step.process),
        [
            None, shell, shell, john, shell, janet, shell, shell, john, shell
        ]
    );

    assert_eq!(payers(step(1)), []);
    // Steps 2 and 7 are billed together with the next.
    for number in [3, 8, 10] {
        assert_eq!(payers(step(number)), [("mlf", 0)], "step {number}");
    }
    assert!(
        payers(step(5)).iter().all(|payer| *payer == ("mlf", 0)),
        "{:?}",
        step(5)
    );
    for (number, user) in [(4, "john"), (6, "janet"), (9, "john")] {
        assert_eq!(payers(step(number)), [(user, 1)], "step {number}");
    }
    let cpu = |number: usize, user: &str| step(number).billed.as_ref().unwrap()[user].cpu;
    assert!(
        !cpu(4, "john").is_zero() && cpu(4, "john") < cpu(3, "mlf") / 2,
        "John paid for the start: {steps:#?}"
    );

    assert!(
        step(4)
            .shown
            .ends_with("\tMary <mary@example.org>\tBudget\n")
            && step(4).shown.lines().count() == 1
    );
    assert!(step(6).shown.ends_with("\tYour review\n") && step(6).shown.lines().count() == 1);
    assert_mentions!(step(8).shown, "\tLunch\t");
    assert_eq!(
        step(9).shown,
        "From: Janet <janet@example.org>\nSubject: Lunch\n\nNoon, downstairs?\n"
    );
    assert_mentions!(step(10).shown, "swept");
}

fn ask(host: &Host, user: TestUser, request: &str) -> String {
    host.call(user, "MLF", request).succeeds()
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn any_note_is_listed_on_one_line_and_read_back_whole() {
    let setup = MailSetup::on(Host::create());
    let notes: [Vec<u8>; 4] = [
        (0..3_000_000u32)
            .map(|n| (n.wrapping_mul(2_654_435_761) >> 24) as u8)
            .collect(),
        Vec::new(),
        b"Content-Type: multipart/mixed; boundary=\r\nSubject: =?x?B?\xff\r\n--".into(),
        "Subject: =?utf-8?q?a=0A9=09forged=1B[2J?=\n\n".into(),
    ];
    for (number, note) in notes.iter().enumerate() {
        setup.deliver("john", &number.to_string(), note);
    }
    let (host, _scheduler) = (setup.host().unwrap(), setup.serve());
    let list = ask(host, JOHN, "LIST\r\n");
    assert_eq!(
        list.lines()
            .map(|line| line.split('\t').count())
            .collect::<Vec<_>>(),
        [4; 4]
    );
    assert!(!list.contains('\x1b'));
    for (number, note) in (1..).zip(notes) {
        let reply = host.call(JOHN, "MLF", &format!("read {number}"));
        assert!(
            reply.status.success() && reply.stdout == note,
            "note {number}"
        );
    }
    assert_mentions!(
        host.call(JOHN, "MLF", "read 5").fails_with(ABENDED),
        "no note 5; you have 4"
    );
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn a_sent_note_names_its_true_sender_and_reaches_only_its_owner() {
    let setup = MailSetup::on(Host::create());
    let (host, _scheduler) = (setup.host().unwrap(), setup.serve());
    assert_eq!(
        ask(host, JANET, "send john\nSubject: One\n\nx"),
        "delivered to john\n"
    );
    ask(
        host,
        JANET,
        "send john\nFrom: boss@example.org\nSubject: Raise\n\nDoubled.\n",
    );

    let found = ask(host, JOHN, "search DOUBLED");
    assert!(
        found.starts_with("2\t") && found.ends_with("\tjanet@localhost\tRaise\n"),
        "{found}"
    );
    assert_eq!(
        ask(host, JANET, "list") + &ask(host, JANET, "search doubled"),
        ""
    );
    host.call(JANET, "MLF", "read 1").fails_with(ABENDED);
    assert_eq!(
        host.run(None, &["call", "MLF", "-d", "list", "--user", "john"])
            .succeeds()
            .lines()
            .count(),
        2
    );
    for nobody in ["../john", ".notices", "jhon"] {
        assert_mentions!(
            host.call(JANET, "MLF", &format!("send {nobody}\nx"))
                .fails_with(ABENDED),
            "no user"
        );
    }

    let notices = setup.spool().join(".notices/john/log");
    assert_eq!(
        JOHN.impersonate(|| fs::read_to_string(&notices))
            .unwrap()
            .lines()
            .count(),
        2
    );
    JANET.impersonate(|| {
        for hidden in [notices, setup.spool().join("john/new")] {
            assert_eq!(
                hidden.metadata().unwrap_err().kind(),
                std::io::ErrorKind::PermissionDenied
            );
        }
    });
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn a_send_is_confirmed_only_once_it_is_on_disk() {
    let setup = MailSetup::on(Host::create());
    setup.deliver("john", "1", "x");
    let (host, _scheduler) = (setup.host().unwrap(), setup.serve());
    let send = || {
        JANET.impersonate(|| {
            let mut conversation = host.client().allocate(Allocate::tp("MLF").confirm())?;
            conversation.send(b"send john\nHello")?;
            conversation.deallocate_confirmed()
        })
    };
    let new = setup.spool().join("john/new");
    send().unwrap();
    assert_eq!(fs::read_dir(&new).unwrap().count(), 2);
    fs::set_permissions(&new, fs::Permissions::from_mode(0o500)).unwrap();
    assert_mentions!(send().unwrap_err(), "can't store the note for john");
    assert_eq!(
        fs::read_dir(setup.spool().join("john/tmp"))
            .unwrap()
            .count(),
        0
    );
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn every_shell_shows_a_note_as_soon_as_it_is_sent() {
    let setup = MailSetup::on(Host::create());
    let host = setup.host().unwrap();
    host.edit("multitrans.toml", "max = 1", "min = 3");
    host.append("profiles/mlf.toml", "preload = true\n");
    let _scheduler = setup.serve();
    for count in 1..=20 {
        ask(host, JANET, &format!("send john\nSubject: {count}\n\n"));
        assert_eq!(ask(host, JOHN, "list").lines().count(), count);
    }
    assert!(host.status().shells.len() >= 4);
    assert_eq!(
        fs::read_to_string(setup.spool().join(".notices/john/log"))
            .unwrap()
            .lines()
            .count(),
        20
    );
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn an_unreadable_maildir_is_an_error_until_it_is_repaired() {
    let setup = MailSetup::on(Host::create());
    setup.deliver("john", "1", "Subject: Kept\n\n");
    chown(setup.spool().join("john"), Some(0), None).unwrap();
    let (host, _scheduler) = (setup.host().unwrap(), setup.serve());
    assert_mentions!(
        host.call(JOHN, "MLF", "list").fails_with(ABENDED),
        "can't read your Maildir"
    );
    assert_eq!(ask(host, JANET, "list"), "");
    let complaint = wait_for("the complaint", || {
        let logs = Operation::Logs {
            tp: "MLF".into(),
            after: 0,
            limit: 100,
            conversation: None,
        };
        host.rows::<LogLine>(logs)
            .into_iter()
            .find(|line| line.text.contains("spool/john"))
    });
    assert_mentions!(complaint.text, "must belong to the generic ID");

    chown(setup.spool().join("john"), Some(MLF.uid), None).unwrap();
    assert_mentions!(ask(host, JOHN, "list"), "Kept");
    fs::rename(setup.spool(), host.path("elsewhere")).unwrap();
    wait_until("the shell to end", || host.status().shells.is_empty());
    assert_mentions!(
        host.call(JOHN, "MLF", "list").fails_with(85),
        "can't open the spool"
    );
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn the_demo_runs_as_root_and_as_an_ordinary_user() {
    let host = Host::create();
    let runs_as = |output: &str| -> Vec<String> {
        let steps = output.lines().filter(|line| line.get(2..4) == Some(". "));
        steps
            .map(|line| line[53..].split_whitespace().next().unwrap().to_owned())
            .collect()
    };
    let output = Command::new(built("mail-demo"))
        .output()
        .unwrap()
        .succeeds();
    assert_eq!(
        runs_as(&output).join(" "),
        "- mlf mlf john mlf janet mlf mlf john mlf"
    );

    host.install("mlf");
    let output = Command::new(host.install("mail-demo"))
        .uid(CAROL.uid)
        .gid(CAROL.uid)
        .output()
        .unwrap()
        .succeeds();
    assert_eq!(runs_as(&output)[1..], ["carol"; 9]);
    assert_mentions!(
        output,
        "one user, carol, stands in for everyone",
        "Noon, downstairs?"
    );
}
