//! `preload = true`: shells that are forked from a template.

use std::fs;
use std::io::ErrorKind::PermissionDenied;
use std::os::unix::fs::PermissionsExt;

use multitrans_operator_protocol::ShellState;
use multitrans_tests::*;
use nix::errno::Errno;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

const SCHEDULES: [&str; 3] = ["per-user", "standard", "multi-trans"];
const NO_CAPABILITY: &str = "0000000000000000";
const SETUID_AND_SETGID: &str = "00000000000000c0";

fn preload_keys(schedule: &str) -> &'static str {
    match schedule {
        "multi-trans" => "preload = true",
        _ => "preload = true\ngeneric_id = 'generic'",
    }
}

/// `start_up` holds the probe's commands.
pub fn preloaded(host: &Host, name: &str, schedule: &str, start_up: &[&str], more: &str) {
    let command = [&["probe", "one-thread"], start_up].concat();
    let more = format!("{}\n{more}", preload_keys(schedule));
    host.open_profile(name, schedule, &command, &more);
}

fn templates(host: &Host) -> Vec<u32> {
    let shells = host.status().shells.into_iter();
    let templates = shells.filter(|shell| shell.state == ShellState::Template);
    templates.flat_map(|shell| shell.pid).collect()
}

fn template(host: &Host) -> u32 {
    wait_for("one template", || match templates(host)[..] {
        [pid] => Some(pid),
        _ => None,
    })
}

fn pid_for(host: &Host, user: TestUser) -> u32 {
    let pid = host.call_alone(user, "TP", "pid").succeeds();
    pid.trim().parse().unwrap()
}

fn monitor_of(shell: u32) -> u32 {
    process_status(shell, "PPid").parse().unwrap()
}

fn signal(pid: u32, signal: impl Into<Option<Signal>>) -> nix::Result<()> {
    kill(Pid::from_raw(pid as i32), signal)
}

fn counting_starts(host: &Host) -> String {
    format!("sh id -u >> {}", host.path("shared/starts").display())
}

fn starts(host: &Host) -> usize {
    let text = fs::read_to_string(host.path("shared/starts")).unwrap();
    assert!(text.lines().all(|uid| uid == GENERIC.uid.to_string()));
    text.lines().count()
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn start_up_runs_once_and_each_shell_is_its_callers_under_every_schedule() {
    for schedule in SCHEDULES {
        let host = Host::create();
        let start_up = [&*counting_starts(&host), "burn 300", "print loaded"];
        let more = "keep_log = 'always'\n[recycle]\nconversations = 1";
        let more = if schedule == "standard" {
            "keep_log = 'always'"
        } else {
            more
        };
        preloaded(&host, "TP", schedule, &start_up, more);
        let secret = host.private_file("home/alice/secret", ALICE);
        let scheduler = host.serve();
        let template = template(&host);
        for user in [ALICE, BOB, ALICE] {
            let ask = |request: &str| host.call(user, "TP", request).succeeds();
            let home = host.path(&format!("home/{}", user.name));
            assert_eq!(
                ask("sh echo $(id -u) $USER $HOME $PWD $MULTITRANS_TEMPLATE").trim(),
                format!("{} {} {2} {2}", user.uid, user.name, home.display())
            );
            let read = ask(&format!("read {}", secret.display()));
            assert_eq!(read.contains("secret of alice"), user.uid == ALICE.uid);
            ask(&format!("print from {}\nburn 20", user.name));
        }
        assert_eq!(starts(&host), 1, "{schedule}");

        let cpu = |user| host.bill(user, "TP").cpu.as_millis();
        assert!(cpu(GENERIC) >= 300 && (20..300).contains(&cpu(BOB)));
        let log = |user: TestUser| host.run(user, &["logs", "TP"]).succeeds();
        wait_until("the log", || log(BOB).contains("from bob"));
        assert!(!log(BOB).contains("from alice") && !log(BOB).contains("loaded"));
        assert_mentions!(log(OPERATOR), "loaded");
        scheduler.stop();
        assert!(!is_running(template));
    }
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn start_up_has_no_use_of_the_capability_and_passes_none_on() {
    let host = Host::create();
    let [own, childs] = ["shared/own", "shared/childs"].map(|name| host.path(name));
    let script = format!(
        "sh grep ^Cap /proc/$PPID/status > {}; grep ^Cap /proc/self/status > {}",
        own.display(),
        childs.display()
    );
    preloaded(&host, "TP", "per-user", &[&script], "");
    preloaded(&host, "GRAB", "per-user", &["setuid 0"], "");
    let wrapper = format!(
        "#!/bin/sh\n/bin/true\nexec {}\n",
        host.path("bin/probe").display()
    );
    let wrapper = host.write("bin/wrapper", &wrapper);
    fs::set_permissions(&wrapper, fs::Permissions::from_mode(0o755)).unwrap();
    let settings = "preload = true\ngeneric_id = 'generic'\nallow_users = ['*']";
    host.profile("WRAPPED", &format!("program = [{wrapper:?}]\n{settings}"));
    let _scheduler = host.serve();

    let template = template(&host);
    for (file, permitted) in [(own, SETUID_AND_SETGID), (childs, NO_CAPABILITY)] {
        let text = fs::read_to_string(file).unwrap();
        assert_mentions!(text, format!("CapPrm:\t{permitted}"));
        for set in ["CapEff", "CapInh", "CapAmb"] {
            assert_mentions!(text, format!("{set}:\t{NO_CAPABILITY}"));
        }
    }
    pid_for(&host, ALICE);
    assert_eq!(process_status(template, "CapEff"), NO_CAPABILITY);
    let generic = GENERIC.uid.to_string();
    assert_eq!(process_status(template, "Uid"), [&*generic; 4].join(" "));

    let refusal = |tp| String::from_utf8(host.call(ALICE, tp, "pid").stderr).unwrap();
    assert_mentions!(refusal("GRAB"), "EPERM");
    assert_mentions!(refusal("WRAPPED"), "no script that wraps it");
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn a_shell_can_regain_nothing_and_no_user_can_read_it_or_reach_the_template() {
    let host = Host::create();
    preloaded(&host, "TP", "per-user", &[], "");
    let _scheduler = host.serve();
    let (shell, template) = (pid_for(&host, ALICE), template(&host));
    let monitor = monitor_of(shell);

    let ids = [&*ALICE.uid.to_string(); 4].join(" ");
    for pid in [shell, monitor] {
        for (field, value) in [("Uid", &*ids), ("Gid", &ids), ("NoNewPrivs", "1")] {
            assert_eq!(process_status(pid, field), value);
        }
        for set in ["CapPrm", "CapEff", "CapInh", "CapAmb"] {
            assert_eq!(process_status(pid, set), NO_CAPABILITY);
        }
        assert!(!process_status(pid, "Groups").contains(&GENERIC.uid.to_string()));
    }
    for id in [0, GENERIC.uid, BOB.uid] {
        for call in ["setuid", "setgid", "setgroups"] {
            let answer = host.call(ALICE, "TP", &format!("{call} {id}")).succeeds();
            assert_mentions!(answer, "EPERM");
        }
    }
    let namespace = |pid: &str| fs::read_link(format!("/proc/{pid}/ns/user")).unwrap();
    assert_eq!(namespace(&shell.to_string()), namespace("self"));

    // Whatever the two had in common would be a way from one to the other.
    let open_files = |pid: u32| {
        let entries = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten();
        let targets = entries.flat_map(|entry| fs::read_link(entry.path()));
        let targets = targets.map(|target| target.display().to_string());
        Vec::from_iter(targets.filter(|it| it != "/dev/null" && !it.starts_with("anon_inode")))
    };
    let of_template = open_files(template);
    for pid in [shell, monitor] {
        let own = open_files(pid);
        assert!(!own.is_empty());
        assert!(
            own.iter()
                .all(|it| !of_template.contains(it) && !it.contains("cgroup"))
        );
    }

    for user in [ALICE, BOB, GENERIC] {
        for pid in [shell, monitor, template] {
            // Each of these takes the right to trace the process.
            for file in ["mem", "environ", "maps", "fd/1"] {
                let opened = user.impersonate(|| fs::read(format!("/proc/{pid}/{file}")));
                assert_eq!(opened.unwrap_err().kind(), PermissionDenied, "{file}");
            }
        }
    }
    for (user, pid) in [(ALICE, template), (BOB, template), (BOB, shell)] {
        assert_eq!(user.impersonate(|| signal(pid, None)), Err(Errno::EPERM));
    }
    assert_eq!(ALICE.impersonate(|| signal(shell, None)), Ok(()));
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn a_multi_trans_template_and_its_shells_stay_under_the_ceiling() {
    let host = Host::create();
    preloaded(&host, "TP", "multi-trans", &[], "");
    let _scheduler = host.serve();
    let (shell, template) = (pid_for(&host, ALICE), template(&host));
    assert_eq!(pid_for(&host, BOB), shell);
    assert_mentions!(host.call(ALICE, "TP", "setuid 0").succeeds(), "EINVAL");
    let childs = host.call(ALICE, "TP", "sh grep CapPrm /proc/self/status");
    assert_mentions!(childs.succeeds(), NO_CAPABILITY);
    let of = |pid: u32, file: &str| fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap();
    assert_eq!(of(template, "uid_map"), of(shell, "uid_map"));
    assert_ne!(of(template, "uid_map"), of(std::process::id(), "uid_map"));
    assert_eq!(process_status(monitor_of(shell), "CapPrm"), NO_CAPABILITY);
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn a_shell_has_its_own_cgroup_and_limits_and_ends_as_any_other_does() {
    for schedule in ["per-user", "multi-trans"] {
        let host = Host::create();
        preloaded(&host, "TP", schedule, &[], "[limits]\ncpu = '200ms'");
        let scheduler = host.serve();
        let (shell, template) = (pid_for(&host, ALICE), template(&host));
        let cgroup = |pid: u32| fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap();
        if !scheduler.log().contains("no cgroup is delegated") {
            let owner = if schedule == "per-user" {
                ALICE
            } else {
                GENERIC
            };
            assert_mentions!(cgroup(shell), format!("/user-{}/shell-", owner.uid));
            assert_ne!(cgroup(shell), cgroup(template));
        }
        assert!(host.status().shells.iter().any(|it| it.pid == Some(shell)));

        for (user, request, reason) in [
            (ALICE, "exit 7", "exited with status 7"),
            (ALICE, "sh kill -USR1 $PPID", "SIGUSR1"),
            (BOB, "sh kill -STOP $PPID", "stopped by a signal"),
            (BOB, "burn 60000", "limits.cpu"),
        ] {
            let failure = host.call(user, "TP", request).stderr;
            assert_mentions!(String::from_utf8_lossy(&failure), reason);
        }
        let shell = pid_for(&host, CAROL);
        let monitor = monitor_of(shell);
        scheduler.kill();
        wait_until("all to end", || {
            ![shell, monitor, template].into_iter().any(is_running)
        });
    }
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn a_templates_death_or_a_reload_disturbs_no_conversation() {
    for (schedule, has_cgroups) in SCHEDULES
        .into_iter()
        .flat_map(|it| [(it, true), (it, false)])
    {
        let host = Host::create();
        if !has_cgroups {
            host.bind(&host.path("shared"), "/sys/fs/cgroup".as_ref());
            host.configure("pam_service = false");
        }
        preloaded(&host, "TP", schedule, &[&counting_starts(&host)], "");
        let _scheduler = host.serve();
        let (first, gate) = (template(&host), host.path("shared/gate"));
        let request = format!("await {}\nsay done", gate.display());
        let mut calls = vec![host.start_call(ALICE, "TP", &request)];
        host.await_load(1, 0);

        signal(first, Signal::SIGKILL).unwrap();
        calls.push(host.start_call(BOB, "TP", &request));
        host.await_load(2, 0);
        let second = template(&host);
        assert_eq!((starts(&host), is_running(first)), (2, false));

        host.run(None, &["reload"]).succeeds();
        wait_until("the old template's end", || !is_running(second));
        assert_eq!(host.call(CAROL, "TP", "user").succeeds().trim(), "carol");
        assert_eq!(starts(&host), 3);
        fs::write(gate, "").unwrap();
        for call in calls {
            assert_eq!(call.wait_with_output().unwrap().succeeds().trim(), "done");
        }
    }
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn a_version_whose_start_up_fails_leaves_the_old_one_serving() {
    for schedule in ["per-user", "standard"] {
        let host = Host::create();
        preloaded(&host, "TP", schedule, &[], "");
        let _scheduler = host.serve();
        let (old, warm) = (template(&host), pid_for(&host, ALICE));
        let is_warm = || pid_for(&host, ALICE) == warm;

        preloaded(&host, "TP", schedule, &["exit 3"], "");
        for command in [&["reload"][..], &["restart", "TP"]] {
            assert_mentions!(host.run(None, command).fails_with(1), "status 3");
            assert_eq!(host.call(BOB, "TP", "user").succeeds().trim(), "bob");
            assert_eq!((template(&host), is_warm()), (old, schedule == "per-user"));
        }
        preloaded(&host, "TP", schedule, &[], "");
        host.run(None, &["reload"]).succeeds();
        assert!(template(&host) != old && !is_warm());
    }
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn no_request_is_lost_while_templates_are_killed() {
    let host = Host::create();
    preloaded(&host, "TP", "standard", &[], "");
    let _scheduler = host.serve();
    let has_ended = std::sync::atomic::AtomicBool::new(false);
    let (calls, order) = (
        std::sync::atomic::AtomicU32::new(0),
        std::sync::atomic::Ordering::SeqCst,
    );
    std::thread::scope(|scope| {
        for user in [ALICE, BOB, CAROL] {
            let (host, has_ended, calls) = (&host, &has_ended, &calls);
            scope.spawn(move || {
                let (_, client) = (user.switch_thread_ids(), host.client());
                while !has_ended.load(order) {
                    let reply = client.call("TP", b"user");
                    has_ended.fetch_or(reply.is_err(), order);
                    assert_eq!(reply.unwrap(), user.name.as_bytes());
                    calls.fetch_add(1, order);
                }
            });
        }
        for _ in 0..15 {
            let (template, before) = (template(&host), calls.load(order));
            wait_until("calls", || {
                calls.load(order) > before + 10 || has_ended.load(order)
            });
            signal(template, Signal::SIGKILL).unwrap();
            wait_until("its end", || !templates(&host).contains(&template));
        }
        has_ended.store(true, order);
    });
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn a_start_up_that_fails_or_hangs_is_reported_and_tried_again() {
    let host = Host::create();
    let file = host.path("shared/needed");
    preloaded(
        &host,
        "TP",
        "per-user",
        &[&format!("read {}", file.display())],
        "",
    );
    let hangs = ["await /nonexistent"];
    preloaded(
        &host,
        "SLOW",
        "per-user",
        &hangs,
        "[limits]\nstart_timeout = '300ms'",
    );
    let settings = "preload = true\ngeneric_id = 'generic'";
    host.open_profile("THREAD", "per-user", &["probe"], settings);
    let _scheduler = host.serve();
    for (tp, reason) in [
        ("TP", "No such file"),
        ("SLOW", "start_timeout"),
        ("THREAD", "the thread `probe`"),
    ] {
        let failure = host.call(ALICE, tp, "pid").stderr;
        assert_mentions!(String::from_utf8_lossy(&failure), reason);
        wait_until(reason, || host.status().warnings.concat().contains(reason));
    }
    assert_mentions!(
        host.run(None, &["restart", "TP"]).fails_with(1),
        "No such file"
    );
    fs::write(file, "").unwrap();
    pid_for(&host, BOB);
    assert!(!host.status().warnings.concat().contains("No such file"));
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn a_client_and_a_watched_signal_from_start_up_are_each_shells_own() {
    let host = Host::create();
    host.open_profile("WHO", "multi-trans", &["probe"], "");
    host.edit("profiles/WHO.toml", "[\"*\"]", "['*', 'generic']");
    preloaded(
        &host,
        "TP",
        "per-user",
        &["call WHO user", "watch-signal 1"],
        "",
    );
    let _scheduler = host.serve();
    for user in [ALICE, BOB] {
        assert_eq!(
            host.call(user, "TP", "call WHO user").succeeds().trim(),
            user.name
        );
    }
    signal(pid_for(&host, ALICE), Signal::SIGHUP).unwrap();
    let events = |user| host.call(user, "TP", "events").succeeds();
    wait_until("the event", || events(ALICE).contains("event 0 as 21001"));
    assert_eq!(events(BOB).trim(), "");
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn a_profile_needs_a_generic_id_and_the_sdk() {
    let host = Host::create();
    host.open_profile("TP", "per-user", &["probe"], "preload = true");
    host.script_profile("CAT", "cat", "preload = true\ngeneric_id = 'generic'");
    let config = host.path("multitrans.toml");
    let checked = host.run(None, &["check", "--config", config.to_str().unwrap()]);
    assert!(!checked.status.success());
    let text = String::from_utf8([checked.stdout, checked.stderr].concat()).unwrap();
    assert_mentions!(
        text,
        "`preload` needs a `generic_id`",
        "only a program that uses the SDK"
    );
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn a_scheduler_without_root_forks_shells_too() {
    let host = Host::create();
    for schedule in SCHEDULES {
        preloaded(&host, schedule, schedule, &["sh echo >> starts"], "");
    }
    let (config, socket) = (host.path("multitrans.toml"), host.path("home/alice/socket"));
    host.edit("multitrans.toml", "\"socket\"", "'home/alice/socket'");
    host.edit("multitrans.toml", "\"state\"", "'home/alice/state'");
    let mut serve = host.command(ALICE, &["serve", "--config", config.to_str().unwrap()]);
    let _scheduler = Scheduler::start(&mut serve, &socket, &host.path("scheduler.log"));
    for schedule in [SCHEDULES; 2].concat() {
        let call = || multitrans_sdk::Client::at(&socket).call(schedule, b"user");
        assert_eq!(ALICE.impersonate(call).unwrap(), b"alice");
    }
    assert_eq!(fs::read(host.path("home/alice/starts")).unwrap().len(), 3);
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn a_stop_ends_a_template_that_is_still_starting() {
    let host = Host::create();
    preloaded(
        &host,
        "TP",
        "per-user",
        &["await /nonexistent"],
        "[limits]\nstart_timeout = '1h'",
    );
    let scheduler = host.serve();
    let pid = wait_for("its process", || host.status().shells.first()?.pid);
    assert_eq!(host.status().shells[0].state, ShellState::Preloading);
    scheduler.stop();
    assert!(!is_running(pid));
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn a_syncpoint_from_start_up_commits_for_each_shells_user() {
    for schedule in SCHEDULES {
        let host = Host::create();
        host.open_profile("TP", schedule, &["teller"], preload_keys(schedule));
        host.open_profile("NEXT", "per-user", &["probe"], "");
        let _scheduler = host.serve();
        for user in [ALICE, BOB] {
            let note = host.path(&format!("home/{}/note", user.name));
            host.call(user, "TP", &format!("put NEXT write {}", note.display()))
                .succeeds();
            wait_until("the request that it has put", || note.exists());
        }
    }
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn a_search_path_that_leads_into_users_directories_is_refused() {
    let cases = [
        ("LD_LIBRARY_PATH", "/opt/x:", Some("empty or relative")),
        ("LD_LIBRARY_PATH", "/usr/lib;lib", Some("empty or relative")),
        ("LD_LIBRARY_PATH", "/usr/lib:$ORIGIN/lib", None),
        ("COB_LIBRARY_PATH", "/usr/lib", Some("end it with `:.`")),
        (
            "COB_LIBRARY_PATH",
            ".:/usr/lib:.",
            Some("empty or relative"),
        ),
        ("COB_LIBRARY_PATH", "/usr/lib:.", None),
    ];
    let host = Host::create();
    for (index, (name, value, _)) in cases.iter().enumerate() {
        let variable = format!("[environment]\n{name} = {value:?}");
        preloaded(&host, &format!("FORK{index}"), "per-user", &[], &variable);
        host.open_profile(
            &format!("POOL{index}"),
            "multi-trans",
            &["probe"],
            &variable,
        );
    }
    let _scheduler = host.serve();
    for (index, (name, _, reason)) in cases.iter().enumerate() {
        for tp in ["FORK", "POOL"] {
            let call = host.call(ALICE, &format!("{tp}{index}"), "user");
            match reason {
                Some(reason) => {
                    assert_mentions!(String::from_utf8_lossy(&call.stderr), name, reason)
                }
                None => assert_eq!(call.succeeds().trim(), "alice"),
            }
        }
    }
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn the_generic_id_cannot_lower_later_shells_limits() {
    let host = Host::create();
    preloaded(&host, "TP", "standard", &[], "");
    let _scheduler = host.serve();
    let limits = || {
        host.call(ALICE, "TP", "sh ulimit -Sf; ulimit -Hf")
            .succeeds()
    };
    let before = limits();
    for (maximum, is_replaced) in [(None, false), (Some(4096), true)] {
        let (pid, current) = (template(&host), Some(4096));
        let lower = || {
            let pid = rustix::process::Pid::from_raw(pid as i32);
            let limit = rustix::process::Rlimit { current, maximum };
            rustix::process::prlimit(pid, rustix::process::Resource::Fsize, limit)
        };
        GENERIC.impersonate(lower).unwrap();
        assert_eq!(limits(), before);
        assert_eq!(template(&host) != pid, is_replaced);
    }
}
