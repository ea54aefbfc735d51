//! The examples, built as their guides say: outside the checkout, against what is installed.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use multitrans_protocol::control::SOCKET_VARIABLE;
use multitrans_tests::{ALICE, BOB, Finished, GATEWAY, Host, assert_mentions, built};

use crate::puppet::repository;
use crate::{output_of, python_as};

/// Copies an example to `bin/`, and installs its profile with `bin/` in place of `directory`.
fn copy(host: &Host, example: &str, profile: &str, directory: &str) {
    let source = repository(&format!("examples/{example}/."));
    output_of(
        Command::new("cp")
            .args(["-r", "--no-preserve=mode"])
            .arg(source)
            .arg(host.path("bin")),
    );
    let profile_text = fs::read_to_string(host.path(&format!("bin/{profile}"))).unwrap();
    let account = profile_text
        .lines()
        .find(|line| line.starts_with("generic_id"));
    let text = (profile_text.replace(account.unwrap(), "generic_id = 'generic'")).replace(
        "/opt/file-portal/bin/python",
        &host.path("python/bin/python").to_string_lossy(),
    );
    host.write(
        &format!("profiles/{profile}"),
        &text.replace(directory, host.path("bin").to_str().unwrap()),
    );
}

fn build(host: &Host, example: &str, profile: &str) {
    let (prefix, library) = (host.path("usr"), built("libcpic.so"));
    let mut install = Command::new("make");
    install
        .arg("-C")
        .arg(repository(""))
        .args(["install-cpic", "LDCONFIG=true"]);
    output_of(install.env("PREFIX", &prefix).env("LIBCPIC", library));
    copy(host, example, profile, "/usr/local/lib/multitrans");
    let mut make = Command::new("make");
    make.arg("-B")
        .current_dir(host.path("bin"))
        .env("CFLAGS", "-Werror");
    make.env("PKG_CONFIG_PATH", prefix.join("lib/pkgconfig"));
    output_of(make.env("LD_RUN_PATH", prefix.join("lib")));
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn the_c_example_counts_only_what_its_caller_may_read() {
    let host = Host::create();
    build(&host, "cpic", "wordcount.toml");
    let file = host.private_file("home/alice/text", ALICE);
    let ask = |user: u32, tp: &str, text: &str| {
        let mut ask = Command::new(host.path("bin/ask"));
        ask.env_clear().env(SOCKET_VARIABLE, host.socket());
        ask.uid(user).gid(user).args([tp, text]).output().unwrap()
    };
    for schedule in ["'per-user'", "'standard'", "'multi-trans'"] {
        host.edit("profiles/wordcount.toml", "\"per-user\"", schedule);
        let _scheduler = host.serve();
        assert_eq!(
            ask(ALICE.uid, "WORDCOUNT", "text").succeeds(),
            "0 lines, 3 words\n"
        );
        let refused = ask(BOB.uid, "WORDCOUNT", file.to_str().unwrap());
        assert_mentions!(refused.fails_with(1), "returned 17", "Permission denied");
        assert_mentions!(ask(BOB.uid, "NOSUCH", "").fails_with(1), "returned 9");
        host.edit("profiles/wordcount.toml", schedule, "\"per-user\"");
    }
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn the_cobol_example_serves_each_caller_from_a_warm_shell() {
    let host = Host::create();
    build(&host, "cobol", "order.toml");
    let _scheduler = host.serve();
    let order = |user: multitrans_tests::TestUser, text: &str| {
        user.impersonate(|| host.client().call("ORDER", text.as_bytes()))
    };
    assert_eq!(
        host.call(ALICE, "ORDER", "paper 12").succeeds(),
        "12 PAPER 57.00\n"
    );
    assert_eq!(order(BOB, "Toner 1\r\n").unwrap(), b"1 TONER 61.20\n");
    fs::remove_file(host.path("bin/prices.txt")).unwrap();
    assert_mentions!(order(BOB, "glue 1").unwrap_err(), "no such item");
    for bad in [
        "",
        "paper",
        "paper 0",
        "paper -1",
        "paper 1.5",
        "paper 10001",
        &"x".repeat(99),
    ] {
        assert_mentions!(order(BOB, bad).unwrap_err(), "from 1 to 9999");
    }
    order(ALICE, "staples 3").unwrap();
    for (user, orders) in [
        (ALICE, "12 PAPER 57.00\n3 STAPLES 2.85\n"),
        (BOB, "1 TONER 61.20\n"),
    ] {
        let path = host.path(&format!("home/{}/orders.txt", user.name));
        assert_eq!(fs::read_to_string(&path).unwrap(), orders);
        assert_eq!(path.metadata().unwrap().uid(), user.uid);
    }
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn the_file_portal_serves_each_users_files() {
    let host = Host::create();
    copy(&host, "file-portal", "files.toml", "/opt/file-portal");
    host.python();
    host.edit("etc/passwd", "carol:/bin/sh", "carol:/usr/sbin/nologin");
    let _scheduler = host.serve();
    let portal = |user: &str, arguments: &[&str]| {
        let mut portal = python_as(&host, GATEWAY);
        portal
            .arg(host.path("bin/portal.py"))
            .args(["--user", user])
            .args(arguments);
        portal
    };
    let content = "line\n".repeat(300_000);
    let upload = File::open(host.write("upload", &content)).unwrap();
    output_of(portal("alice", &["write", "it's mine"]).stdin(upload));
    let path = host.path("home/alice/it's mine");
    assert_eq!(path.metadata().unwrap().uid(), ALICE.uid);

    let broken_off = ALICE.impersonate(|| {
        let mut files = host
            .client()
            .allocate(multitrans_sdk::Allocate::tp("FILES").confirm())?;
        files.send(b"write \"it's mine\"\nhalf")?;
        files.confirm()
    });
    broken_off.unwrap();
    host.bill(ALICE, "FILES");
    assert!(output_of(&mut portal("alice", &["read", "~/it's mine"])) == content);
    let listing = host.call(ALICE, "FILES", "list .").succeeds();
    assert_eq!(
        listing,
        "{\"name\": \"it's mine\", \"size\": 1500000, \"directory\": false}\n"
    );
    let refused = portal("bob", &["read", path.to_str().unwrap()]).output();
    assert_mentions!(refused.unwrap().fails_with(1), "Permission denied");
    assert_eq!(
        output_of(&mut portal("bob", &["run", "id", "-un"])),
        "bob\n"
    );
    let failed = host.call(BOB, "FILES", "run false");
    assert_mentions!(String::from_utf8(failed.stderr).unwrap(), "exit status 1");
    let barred = portal("carol", &["run", "touch", "ran"]).output();
    assert_mentions!(barred.unwrap().fails_with(1), "exit status 1");
    assert!(!host.path("home/carol/ran").exists());
}
