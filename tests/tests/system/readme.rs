//! The README's commands, as it has them.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use multitrans_tests::*;

/// Runs one of the blocks that the README marks as tested.
fn run_block(host: &Host, index: usize, user: Option<TestUser>) -> String {
    let readme = include_str!("../../../README.md");
    let (_, tested) = readme.split_once("<!-- The tests run").unwrap();
    let block = tested.split("```sh\n").nth(index + 1).unwrap();
    let script = block.split_once("```").unwrap().0;
    let mut command = Command::new("timeout");
    command.args(["60", "sh", "-ec", script]).env_clear();
    command.env(
        "PATH",
        format!("{}:/usr/bin:/bin", host.path("bin").display()),
    );
    if let Some(user) = user {
        let home = host.path(&format!("home/{}", user.name));
        command.env("HOME", &home).env("XDG_RUNTIME_DIR", &home);
        command.uid(user.uid).gid(user.uid);
    }
    let output = command.current_dir("/").stdin(Stdio::null()).output();
    output.unwrap().succeeds()
}

#[test]
fn an_ordinary_user_can_try_it() {
    let host = host!();
    let output = run_block(&host, 0, Some(ALICE));
    assert_mentions!(output, "hello", "\"uid\":21001", "alice");
}

#[test]
fn root_serves_two_users_with_one_shell() {
    let host = host!();
    let etc = host.path("whole-etc");
    let copy = Command::new("cp").args(["-a", "/etc"]).arg(&etc).output();
    copy.unwrap().succeeds();
    let _ = std::fs::remove_dir_all(etc.join("multitrans"));
    host.bind(&etc, Path::new("/etc"));
    for (name, system) in [("run", "/run"), ("lib", "/var/lib")] {
        std::fs::create_dir(host.path(name)).unwrap();
        host.bind(&host.path(name), Path::new(system));
    }
    let output = run_block(&host, 1, None);
    let answers = output.lines().filter(|line| line.starts_with('{'));
    let answers: Vec<serde_json::Value> = answers.map(|line| line.parse().unwrap()).collect();
    assert_eq!(
        [&answers[0]["uid"], &answers[1]["uid"]],
        [ALICE.uid, BOB.uid]
    );
    assert_eq!(answers[0]["pid"], answers[1]["pid"]);
}
