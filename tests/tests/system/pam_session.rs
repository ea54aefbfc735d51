//! What the host's session rules give a `standard` or `per-user` process, with real PAM modules.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use multitrans_tests::*;

const PACKAGED: &str = include_str!("../../../packaging/etc/pam.d/multitrans");
const PLAIN: &str = "session required pam_unix.so\n";

/// Gives the host an /etc/pam.d with only these files, and its own files for the modules to read.
fn with_rules(files: &[(&str, &str)]) -> Host {
    let host = Host::create();
    for directory in ["pam.d", "security", "default"] {
        let own = host.path(&format!("etc/{directory}"));
        fs::create_dir(&own).unwrap();
        host.bind(&own, &Path::new("/etc").join(directory));
    }
    host.write("etc/pam.d/common-account", "account required pam_unix.so\n");
    for (name, text) in files {
        host.write(&format!("etc/pam.d/{name}"), text);
    }
    host.write("etc/security/limits.conf", "");
    host.write("etc/security/pam_env.conf", "");
    host.write("etc/default/locale", "LANG=fr_CH.UTF-8\n");
    for (name, text) in [
        ("login.defs", "UMASK 077\n"),
        ("environment", "SITE=ours\n"),
    ] {
        let own = host.write(&format!("etc/{name}"), text);
        host.bind(&own, &Path::new("/etc").join(name));
    }
    host.open_profile("FRESH", "standard", &["probe"], "");
    host.open_profile("OWN", "per-user", &["probe"], "");
    host.open_profile("SHARED", "multi-trans", &["probe"], "");
    host.script_profile("STDIO", "read -r _ script; eval \"$script\"", "");
    host
}

fn sh(host: &Host, user: TestUser, tp: &str, script: &str) -> String {
    let output = host.call(user, tp, &format!("sh {script}")).succeeds();
    output.trim().to_owned()
}

/// A rule that appends a line to `shared/sessions` at each opening and closing, and runs `more`.
fn logging_rule(host: &Host, more: &str) -> String {
    let log = host.write("shared/sessions", "");
    let script = format!(
        "echo $PAM_SERVICE $PAM_TYPE $PAM_USER >>{}\n{more}",
        log.display()
    );
    let script = host.write("bin/log-session", &script);
    format!(
        "session required pam_exec.so /bin/sh {}\n",
        script.display()
    )
}

fn logged(host: &Host, event: &str) -> usize {
    let log = fs::read_to_string(host.path("shared/sessions")).unwrap();
    log.matches(&format!("multitrans {event}")).count()
}

fn helpers(scheduler: &Scheduler) -> Vec<u32> {
    let children = format!("/proc/{0}/task/{0}/children", scheduler.pid());
    let is_helper = |pid: &u32| {
        fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|name| name == "multitrans-pam\n")
    };
    let children = fs::read_to_string(children).unwrap();
    let pids = children.split_whitespace().map(|pid| pid.parse().unwrap());
    pids.filter(is_helper).collect()
}

const SETTINGS: &str = "echo $(ulimit -Hn) $LANG $SITE $(umask) $(cat /proc/self/loginuid)";

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn a_process_starts_as_after_a_login_with_the_package_or_without() {
    let common = "auth required pam_deny.so\nsession optional pam_mkhomedir.so\n";
    let account_only = ("multitrans", "@include common-account\n");
    for files in [
        &[("multitrans", PACKAGED), ("common-session", common)][..],
        &[("common-session", common)],
        &[account_only, ("common-session", common)],
        &[("system-auth", common)],
    ] {
        let host = with_rules(files);
        host.write(
            "etc/security/limits.conf",
            "alice hard nofile 345\nbob hard nofile 456\n",
        );
        let home = host.path("home/alice");
        fs::remove_dir(&home).unwrap();
        crate::preload::preloaded(&host, "FORKED", "per-user", &[], "");
        let _scheduler = host.serve();
        for tp in ["STDIO", "FRESH", "OWN", "FORKED"] {
            assert_eq!(
                sh(&host, ALICE, tp, SETTINGS),
                "345 fr_CH.UTF-8 ours 0077 21001"
            );
            assert_eq!(
                sh(&host, BOB, tp, SETTINGS),
                "456 fr_CH.UTF-8 ours 0077 21002"
            );
            assert_eq!(Path::new(&sh(&host, ALICE, tp, "pwd")), home);
        }
        assert_eq!(home.metadata().unwrap().uid(), ALICE.uid);
        assert_eq!(sh(&host, ALICE, "SHARED", "echo $LANG $(umask)"), "0022");
    }
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn a_key_in_the_user_keyring_reaches_that_user_alone() {
    let host = with_rules(&[]);
    let _scheduler = host.serve();
    // By default only a process that reaches a key through its session keyring may read it.
    let name = host.path("").file_name().unwrap().display().to_string();
    let add = format!("keyctl timeout $(echo secret | keyctl padd user {name} @u) 60");
    let read = format!("keyctl pipe $(keyctl search @s user {name}) || echo none");
    assert_eq!(sh(&host, ALICE, "STDIO", &add), "");
    host.run(None, &["flush"]).succeeds();
    for tp in ["FRESH", "OWN"] {
        assert_eq!(sh(&host, ALICE, tp, &read), "secret");
        assert_eq!(sh(&host, BOB, tp, &read), "none");
    }
    assert_eq!(sh(&host, ALICE, "SHARED", &read), "none");
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn the_profile_wins_and_sessions_can_be_turned_off() {
    let host = with_rules(&[]);
    host.write(
        "etc/environment",
        "SITE=ours\nHOME=/wrong\nMULTITRANS_SOCKET=/wrong\n",
    );
    let explicit = "umask = '002'\n[environment]\nLANG = 'C'";
    host.open_profile("OWN", "per-user", &["probe"], explicit);
    let scheduler = host.serve();
    let script = "echo $LANG $SITE $(umask) $HOME $MULTITRANS_SOCKET";
    let fixed = format!(
        "{} {}",
        host.path("home/alice").display(),
        host.socket().display()
    );
    assert_eq!(
        sh(&host, ALICE, "OWN", script),
        format!("C ours 0002 {fixed}")
    );

    host.configure("pam_service = false");
    host.run(None, &["reload"]).succeeds();
    assert_eq!(sh(&host, ALICE, "FRESH", script), format!("0022 {fixed}"));
    wait_until("the helper to end", || helpers(&scheduler).is_empty());
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn a_session_is_shared_until_a_refresh_and_closed_after_its_last_process() {
    let host = with_rules(&[]);
    host.configure("directory_refresh = '1h'");
    host.write("etc/pam.d/common-session", &logging_rule(&host, ""));
    let scheduler = host.serve();
    let shell = host.call_alone(ALICE, "OWN", "pid").succeeds();
    (0..3).for_each(|_| drop(host.call_alone(ALICE, "FRESH", "pid").succeeds()));
    assert_eq!(
        (logged(&host, "open_session alice"), logged(&host, "close")),
        (1, 0)
    );

    host.write("etc/security/limits.conf", "alice hard nofile 345\n");
    host.run(None, &["flush"]).succeeds();
    assert_eq!(sh(&host, ALICE, "FRESH", "ulimit -Hn"), "345");
    wait_until("the second session to close", || {
        logged(&host, "close") == 1
    });
    assert_eq!(host.call_alone(ALICE, "OWN", "pid").succeeds(), shell);
    assert_mentions!(host.call(ALICE, "OWN", "exit 7").fails_with(86), "status 7");
    wait_until("the first session to close", || logged(&host, "close") == 2);

    for tp in ["OWN", "FRESH", "STDIO"] {
        sh(&host, BOB, tp, "true");
    }
    scheduler.stop();
    assert_eq!(logged(&host, "close_session bob"), 1);

    let scheduler = host.serve();
    let shell = host.call(CAROL, "OWN", "pid").succeeds().parse().unwrap();
    scheduler.kill();
    wait_until("the shell and its session to end", || {
        !is_running(shell) && logged(&host, "close_session carol") == 1
    });
    host.serve().stop();
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn a_session_that_fails_or_hangs_stops_only_its_own_user() {
    let host = with_rules(&[]);
    host.configure("directory_timeout = '3s'");
    let (stall, refuse) = (
        host.write("shared/stall", ""),
        host.write("shared/refuse", ""),
    );
    let script = format!(
        "case $PAM_USER in alice) test ! -e {};; carol) while test -e {}; do sleep 0.1; done;; esac",
        refuse.display(),
        stall.display()
    );
    host.write("etc/pam.d/common-session", &logging_rule(&host, &script));
    let _scheduler = host.serve();
    let mark = format!("sh touch {}", host.path("shared/ran").display());
    let stalled = ["FRESH", "OWN"].map(|tp| host.start_call(CAROL, tp, &mark));
    for tp in ["STDIO", "FRESH", "OWN"] {
        let refusal = host.call(ALICE, tp, &mark).fails_with(89);
        assert_mentions!(refusal, "PAM did not open a session for alice");
        assert_eq!(sh(&host, BOB, tp, "echo served"), "served");
    }
    for call in stalled {
        assert_mentions!(call.wait_with_output().unwrap().fails_with(89), "within 3s");
    }
    assert_eq!(logged(&host, "open_session carol"), 1);
    assert!(!host.path("shared/ran").exists());

    let id = host
        .run(ALICE, &["queue", "put", "FRESH", "-d", "say durable"])
        .succeeds();
    let refusals = logged(&host, "open_session alice");
    wait_until("a delivery to be refused", || {
        logged(&host, "open_session alice") > refusals
    });
    [stall, refuse]
        .into_iter()
        .for_each(|file| fs::remove_file(file).unwrap());
    assert_eq!(
        host.run(ALICE, &["queue", "wait", id.trim()]).succeeds(),
        "durable"
    );
    wait_until("carol to be served", || {
        host.call(CAROL, "OWN", "").status.success()
    });
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn broken_rules_run_nothing() {
    for (rules, cause) in [
        ("@include absent\n", "no file `absent`"),
        ("session include multitrans\n", "includes itself"),
        ("session required pam_absent.so\n", "Module is unknown"),
        ("session requierd pam_permit.so\n", "PAM did not open"),
    ] {
        let host = with_rules(&[("multitrans", rules), ("common-session", PLAIN)]);
        let _scheduler = host.serve();
        assert_mentions!(host.call(ALICE, "FRESH", "").fails_with(89), cause);
    }
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn pam_systemd_is_skipped_and_no_notice_is_printed() {
    let host = with_rules(&[("multitrans", PACKAGED)]);
    let motd = host.write("etc/motd", "Welcome\n");
    // This path has no module, so the session opens only if the line is skipped and still counted.
    let nested = format!(
        "session [success=1 \\\n default=die] /absent/pam_systemd.so # a comment\n\
         session requisite pam_deny.so\n\
         session optional pam_motd.so motd={}\n\
         session optional pam_exec.so stdout /bin/echo Welcome\n{PLAIN}",
        motd.display()
    );
    host.write("etc/pam.d/nested", &nested);
    host.write("etc/pam.d/common-session", "session substack nested\n");
    host.script_profile("STDIO", "cat /proc/self/cgroup", "keep_log = 'always'");
    let scheduler = host.serve();
    let output = host.call_alone(ALICE, "STDIO", "");
    assert_eq!(String::from_utf8_lossy(&output.stderr), "");
    assert_mentions!(output.succeeds(), "/user-21001/shell-");
    let logs = host.run(None, &["logs", "STDIO"]).succeeds();
    assert!(!(logs + &scheduler.log()).contains("Welcome"));
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn the_helper_is_out_of_the_users_reach_and_its_death_ends_no_shell() {
    for has_cgroups in [true, false] {
        let host = with_rules(&[("common-session", PLAIN)]);
        if !has_cgroups {
            host.bind(&host.path("shared"), "/sys/fs/cgroup".as_ref());
        }
        let scheduler = host.serve();
        let shell = host.call_alone(ALICE, "OWN", "pid").succeeds();
        let pid = shell.parse().unwrap();
        assert_eq!(process_status(pid, "PPid"), scheduler.pid().to_string());
        assert_eq!(process_status(pid, "NSsid"), shell);
        let [helper] = helpers(&scheduler)[..] else {
            panic!("one user needs one helper")
        };
        assert_eq!(process_status(helper, "Uid"), "0 0 0 0");
        let reach = format!(
            "kill -0 {helper} || cat /proc/{helper}/environ || ls /proc/{helper}/fd || echo refused"
        );
        assert_eq!(sh(&host, ALICE, "OWN", &reach), "refused");
        let maps = fs::read_to_string(format!("/proc/{}/maps", scheduler.pid())).unwrap();
        assert!(!maps.contains("libpam"));

        let helper_pid = nix::unistd::Pid::from_raw(helper as i32);
        nix::sys::signal::kill(helper_pid, nix::sys::signal::Signal::SIGKILL).unwrap();
        wait_until("the helper to be collected", || {
            helpers(&scheduler).is_empty()
        });
        assert_eq!(sh(&host, ALICE, "FRESH", "umask"), "0077");
        assert_eq!(host.call(ALICE, "OWN", "pid").succeeds(), shell);
    }
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn a_forked_shell_never_runs_outside_its_sessions_mount_namespace() {
    let host = with_rules(&[("multitrans", "session required pam_namespace.so\n")]);
    let rule = format!("{} none tmpfs bob\n", host.path("shared").display());
    host.write("etc/security/namespace.conf", &rule);
    crate::preload::preloaded(&host, "FORKED", "per-user", &[], "");
    let _scheduler = host.serve();
    let refusal = host.call(ALICE, "FORKED", "user").stderr;
    assert_mentions!(
        String::from_utf8_lossy(&refusal),
        "a mount namespace",
        "remove `preload`"
    );
    assert_eq!(sh(&host, BOB, "FORKED", "id -un"), "bob");
    assert_eq!(sh(&host, ALICE, "OWN", "id -un"), "alice");
}
