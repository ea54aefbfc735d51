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
    run_script(host, block.split_once("```").unwrap().0, user)
}

fn run_script(host: &Host, script: &str, user: Option<TestUser>) -> String {
    let mut command = Command::new("timeout");
    command
        .args(["60", "sh", "-ec", script])
        .env_clear()
        .current_dir("/");
    command.env(
        "PATH",
        format!(
            "{0}/bin:{0}/python/bin:/usr/bin:/bin",
            host.path(".").display()
        ),
    );
    if let Some(user) = user {
        let home = host.path(&format!("home/{}", user.name));
        command.env("HOME", &home).env("XDG_RUNTIME_DIR", &home);
        command.uid(user.uid).gid(user.uid).current_dir(home);
    }
    let output = command.stdin(Stdio::null()).output();
    output.unwrap().succeeds()
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn an_ordinary_user_can_try_it() {
    let host = Host::create();
    host.python();
    std::fs::create_dir(host.path("run")).unwrap();
    host.bind(&host.path("run"), Path::new("/run"));
    assert_eq!(
        run_block(&host, 0, Some(ALICE)),
        "hello, alice\ngoodbye, alice\n"
    );
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn a_users_scheduler_without_a_configuration_has_two_tps() {
    let script = "
        multitrans serve &
        until multitrans status; do sleep 0.1; done
        multitrans call ECHO -d hello
        multitrans call WHOAMI -d ''
        multitrans usage
        kill $! && wait
    ";
    let output = run_script(&Host::create(), script, Some(ALICE));
    assert_mentions!(output, "hello", "\"uid\":21001", "alice");
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn a_users_own_queue_outlasts_their_login() {
    let host = Host::create();
    let script = r#"
        export XDG_RUNTIME_DIR=$HOME/login
        logged_in() {
            mkdir "$XDG_RUNTIME_DIR"
            multitrans serve &
            until multitrans status; do sleep 0.1; done
            multitrans queue "$@"
            kill $! && wait
            rm -r "$XDG_RUNTIME_DIR"
        }
        mkdir -p ~/.config/multitrans/profiles
        cd ~/.config/multitrans
        multitrans profile new ECHO --print -- cat | sed 's/^allow_users.*/allow_users = ["alice"]/' > profiles/echo.toml
        multitrans serve 2>&1 || true
        echo '# All defaults' > multitrans.toml
        logged_in put ECHO -d remembered
        logged_in wait 1
    "#;
    let output = run_script(&host, script, Some(ALICE));
    assert_mentions!(output, "multitrans.toml is missing", "remembered");
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn root_serves_two_users_with_one_shell() {
    let host = Host::create();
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
