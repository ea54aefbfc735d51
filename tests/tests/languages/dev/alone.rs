//! With a scheduler of its own.

use std::os::unix::process::CommandExt;

use super::*;

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn a_saved_file_takes_effect_and_a_syntax_error_is_survived() {
    let host = bare_host();
    host.python();
    save(&host, "greet.py", GREET);
    let dev = Dev::start(
        &host,
        &mut typed(&host, &["dev", "--", "python", "greet.py"]),
    );
    assert_mentions!(dev.log(), "    multitrans call GREET -d hello\n");
    assert_eq!(call(&host, "greet", "a").succeeds(), "one a");

    save(&host, "greet.py", "def (");
    dev.awaits("waiting for a file", 1);
    assert_mentions!(dev.log(), "SyntaxError");
    assert_mentions!(call(&host, "GREET", "b").fails_with(85), "multitrans dev");

    save(&host, "greet.py", &GREET.replace("one", "two"));
    dev.awaits("greet.py changed", 2);
    wait_until("the repair", || {
        call(&host, "GREET", "c").stdout == b"two c"
    });
    typed(&host, &["queue", "put", "GREET", "-d", "d"])
        .output()
        .unwrap()
        .succeeds();
    let reply = typed(&host, &["queue", "wait", "1"]).output().unwrap();
    assert_eq!(reply.succeeds(), "two d");

    let log = dev.log.clone();
    dev.stop();
    call(&host, "GREET", "e").fails_with(80);
    let left = fs::read_dir(host.path("shared")).unwrap().flatten();
    assert_eq!(Vec::from_iter(left.map(|entry| entry.path())), [log]);
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn imported_modules_are_watched_and_other_files_are_not() {
    let host = bare_host();
    host.python();
    let library = host.path("shared/library");
    fs::create_dir(&library).unwrap();
    chown(&library, Some(ALICE.uid), None).unwrap();
    let lazy = |word: &str| {
        // With one time and one size, Python would take its compiled copy for current.
        let draft = library.join("draft");
        fs::write(&draft, format!("WORD = b'{word}'")).unwrap();
        let file = File::options().write(true).open(&draft).unwrap();
        file.set_modified(std::time::UNIX_EPOCH).unwrap();
        fs::rename(draft, library.join("lazy.py")).unwrap();
    };
    lazy("aaa");
    save(&host, "early.py", "def (");
    let program = format!(
        "import early, multitrans, sys\nsys.path.append({library:?})\nfor tx in multitrans.Shell():\n  \
         import lazy\n  open('written.py', 'wb').write(tx.read())\n  tx.reply(early.WORD + lazy.WORD)\n"
    );
    save(&host, "tp.py", &program);
    let dev = Dev::start(&host, &mut typed(&host, &["dev", "python", "tp.py"]));
    dev.awaits("waiting for a file", 1);
    let answers = |reply: &[u8]| wait_until("a reply", || call(&host, "TP", "x").stdout == reply);
    save(&host, "early.py", "WORD = b'1'");
    answers(b"1aaa");
    save(&host, "unrelated.py", "");
    lazy("bbb");
    answers(b"1bbb");
    save(&host, "early.py", "WORD = b'2'");
    answers(b"2bbb");
    assert_eq!(dev.log().matches("restarting").count(), 3);
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn a_binary_restarts_when_it_is_rebuilt_or_crashes_and_leaves_nothing_running() {
    let host = bare_host();
    let binary = host.install("probe");
    let dev = Dev::start(&host, &mut typed(&host, &["dev", "probe"]));
    let ask = |request: &str| call(&host, "PROBE", request).succeeds();
    assert_eq!(ask("cwd"), home(&host, ALICE).to_str().unwrap());
    assert_eq!(ask("user"), "alice");
    assert_mentions!(ask("call PROBE pid"), "can't call itself");
    // In production, crashes this frequent would bring a penalty of 30 s.
    for _ in 0..12 {
        call(&host, "PROBE", "exit 3").fails_with(86);
    }
    let pids = [ask("pid"), ask("spawn exec sleep 600")].map(|it| it.parse().unwrap());

    fs::remove_file(&binary).unwrap();
    let install = Command::new("install")
        .arg(built("probe"))
        .arg(&binary)
        .output();
    install.unwrap().succeeds();
    dev.awaits("probe changed", 1);
    assert_eq!(pids.map(is_running), [false; 2]);

    let pid = wait_for("the new binary", || {
        String::from_utf8(call(&host, "PROBE", "pid").stdout)
            .unwrap()
            .parse()
            .ok()
    });
    dev.signal(Signal::SIGKILL);
    wait_until("the TP and the scheduler to end", || {
        !is_running(pid) && !home(&host, ALICE).join("multitrans/socket").exists()
    });
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn several_run_at_once_under_any_schedule_and_root_may_too() {
    let host = bare_host();
    host.install("probe");
    let standard = ["dev", "--schedule", "standard", "probe"];
    let _first = Dev::start(&host, &mut typed(&host, &standard));
    let pid = || call(&host, "PROBE", "pid").succeeds();
    assert_eq!(
        std::collections::HashSet::from([pid(), pid(), pid()]).len(),
        3
    );

    save(&host, "count.sh", "wc -c; echo oh >&2; exit 4");
    let second = Dev::start(
        &host,
        &mut typed(&host, &["dev", "--stdio", "sh", "count.sh"]),
    );
    let socket = second.printed("--socket ");
    let counted = typed(&host, &["--socket", &socket, "call", "COUNT", "-d", "abc"]).output();
    let counted = counted.unwrap();
    assert_eq!(counted.stdout, b"3\n");
    assert_eq!(counted.fails_with(4), "oh\n");

    let joined = [
        "dev",
        "--divert",
        "OTHER",
        "--schedule",
        "multi-trans",
        "probe",
    ];
    let _third = Dev::start(&host, &mut typed(&host, &joined));
    assert_eq!(call(&host, "PROBE", "call OTHER user").succeeds(), "alice");

    let _roots = Dev::start(
        &host,
        &mut host.command(None, &["dev", host.path("bin/probe").to_str().unwrap()]),
    );
    assert_eq!(host.call(None, "PROBE", "user").succeeds(), "root");
    host.call(BOB, "PROBE", "user").fails_with(82);
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn mistakes_name_their_remedy() {
    let host = bare_host();
    save(&host, "tp.py", GREET);
    for (arguments, code, remedy) in [
        (&["tp.py"][..], 1, "./tp.py"),
        (&["./tp.py"], 1, "python3 tp.py"),
        (&["--watch", "nothing", "true"], 1, "can't use nothing"),
        (&["--name", "a b", "true"], 1, "no TP's name"),
        (&["--divert", "TP", "true"], 80, "multitrans serve"),
        (
            &["--no-watch", "sh", "-c", "exit 7"],
            7,
            "before it took a request",
        ),
    ] {
        let output = typed(&host, &[&["dev"], arguments].concat()).output();
        assert_mentions!(output.unwrap().fails_with(code), remedy);
    }
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn http_serves_the_developer_and_no_other_user_or_site() {
    let host = bare_host();
    host.python();
    let application = "def app(environ, start):\n  start('200 OK', [])\n  \
                       return [(environ['REMOTE_USER'] + environ['PATH_INFO']).encode()]\n";
    save(&host, "portal.py", application);
    let arguments = "dev --http 0 -- python -m multitrans.wsgi --app-dir . portal:app";
    let dev = Dev::start(
        &host,
        &mut typed(&host, &Vec::from_iter(arguments.split(' '))),
    );
    let url = dev.printed("curl ") + "page";
    let get = |uid: u32, header: &str| {
        let mut curl = Command::new("curl");
        curl.args(["-s", "-w", " %{http_code}", "-H", header, &url]);
        curl.env_clear().uid(uid).output().unwrap().succeeds()
    };
    for header in [
        "Host: localhost:1",
        "Sec-Fetch-Site: none",
        "X-Remote-User: bob",
    ] {
        assert_eq!(get(ALICE.uid, header), "alice/page 200");
    }
    for (uid, header) in [
        (BOB.uid, "X-Remote-User: alice"),
        (0, "Accept: */*"),
        (ALICE.uid, "Host: localhost.example.org"),
        (ALICE.uid, "Origin: http://example.org"),
        (ALICE.uid, "Sec-Fetch-Site: same-site"),
    ] {
        assert!(get(uid, header).ends_with(" 403"), "{uid} {header}");
    }
    save(
        &host,
        "portal.py",
        &application.replace("200 OK", "201 Created"),
    );
    wait_until("the change", || {
        get(ALICE.uid, "Accept: */*") == "alice/page 201"
    });

    let port = url.split([':', '/']).nth(4).unwrap();
    let taken = typed(&host, &["dev", "--http", port, "true"]).output();
    assert_mentions!(taken.unwrap().fails_with(1), "--http 0");
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn a_waiting_request_outlasts_a_restart_but_not_a_failed_start() {
    let host = bare_host();
    host.python();
    let slow = "import multitrans, os, time\nshell = multitrans.Shell()\nprint('loading')\n\
                while not os.path.exists('go'): time.sleep(0.005)\nraise OSError";
    save(&host, "tp.py", slow);
    let dev = Dev::start(&host, &mut typed(&host, &["dev", "python", "tp.py"]));
    let queue_one = || {
        let caller = start_call(&host, "TP", "a");
        wait_until("it to wait", || {
            let status = typed(&host, &["status"]).output().unwrap();
            status.succeeds().contains("queued")
        });
        caller
    };
    let caller = queue_one();
    dev.awaits("loading", 1);
    save(&host, "tp.py", GREET);
    assert_eq!(caller.wait_with_output().unwrap().succeeds(), "one a");

    save(&host, "tp.py", slow);
    dev.awaits("restarting", 2);
    let caller = queue_one();
    save(&host, "go", "");
    caller.wait_with_output().unwrap().fails_with(85);
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn a_users_own_scheduler_diverts_durable_requests_until_the_diversion_ends() {
    let host = bare_host();
    host.install("probe");
    let mut serve = typed(&host, &["serve"]);
    let socket = home(&host, ALICE).join("multitrans/socket");
    let _scheduler = Scheduler::start(&mut serve, &socket, &host.path("scheduler.log"));
    let durable = || {
        let put = typed(&host, &["queue", "put", "ECHO", "-d", "user"]).output();
        let wait = typed(&host, &["queue", "wait", put.unwrap().succeeds().trim()]).output();
        wait.unwrap().succeeds()
    };
    assert_eq!(durable(), "user");
    let dev = Dev::start(
        &host,
        &mut typed(&host, &["dev", "--divert", "ECHO", "probe"]),
    );
    assert_eq!(durable(), "alice");
    dev.stop();
    assert_eq!(durable(), "user");
}
