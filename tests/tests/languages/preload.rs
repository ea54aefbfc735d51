//! `preload = true` in Python and C, and with the libraries that real programs load.

use std::fs;
use std::net::{TcpListener, UdpSocket};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixDatagram;

use multitrans_tests::*;

use crate::logged;
use crate::puppet::{compile, repository};

const SETTINGS: &str = "preload = true\ngeneric_id = 'generic'\nallow_users = ['*']";

/// A per-user TP. `in_each_shell` runs after `end_preload`.
fn python(host: &Host, name: &str, start_up: &str, in_each_shell: &str) {
    let script = host.write("bin/preloaded.py", include_str!("programs/preloaded.py"));
    let start_up = format!(
        "import os, sys\nos.chdir({:?})\n{start_up}",
        host.path("shared")
    );
    let (python, script) = (host.python(), script.to_str().unwrap());
    let program = [
        python.to_str().unwrap(),
        "-I",
        script,
        &start_up,
        in_each_shell,
    ];
    host.profile(
        name,
        &format!("schedule = 'per-user'\nprogram = {program:?}\n{SETTINGS}"),
    );
}

fn eval(host: &Host, user: TestUser, expression: &str) -> String {
    host.call(user, "TP", expression)
        .succeeds()
        .trim()
        .to_owned()
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn a_start_up_that_leaves_what_a_fork_would_break_is_refused_by_name() {
    let host = Host::create();
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = server.local_addr().unwrap();
    let connect = format!(
        "import socket; s = socket.create_connection(('127.0.0.1', {}))",
        address.port()
    );
    let cases = [
        (&*connect, &*format!("a connection to {address}")),
        (
            "import sqlite3; d = sqlite3.connect('my.db'); d.execute('create table if not exists t(x)')",
            "my.db",
        ),
        (
            "import mmap; m = mmap.mmap(-1, 4096)",
            "a writable shared mapping",
        ),
        (
            "import multiprocessing; m = multiprocessing.Lock()",
            "a writable shared mapping of /dev/shm",
        ),
        (
            "import threading; threading.Thread(target=threading.Event().wait).start()",
            "the thread `",
        ),
        ("p = os.pipe()", "a pipe"),
        ("f = open('scratch', 'a+b')", "scratch, open for reading"),
        (
            "from socket import *; s = socket(AF_INET, SOCK_DGRAM); s.bind(('127.0.0.1', 0))",
            "a UDP socket that is bound to 127.0.0.1:",
        ),
        (
            "from socket import *; s = socket(AF_INET, SOCK_DGRAM); s.bind(('', 0)); port = s.getsockname(); s.close(); s = socket(AF_INET, SOCK_DGRAM); s.bind(port)",
            "a UDP socket that is bound to 0.0.0.0:",
        ),
        (
            "import asyncio; loop = asyncio.new_event_loop()",
            "an eventpoll instance",
        ),
    ];
    for (index, (start_up, _)) in cases.iter().enumerate() {
        python(&host, &format!("BAD{index}"), start_up, "");
    }
    python(&host, "TP", "", &connect);
    let _scheduler = host.serve();
    for (index, (_, name)) in cases.iter().enumerate() {
        let failure = host.call(ALICE, &format!("BAD{index}"), "1").stderr;
        assert_mentions!(String::from_utf8_lossy(&failure), name, "`end_preload`");
    }
    let port = |user| eval(&host, user, "s.getsockname()");
    assert_ne!(port(ALICE), port(BOB));
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn each_shell_has_its_own_offsets_randomness_and_environment() {
    let host = Host::create();
    host.private_file("shared/data", GENERIC);
    let syslog = UnixDatagram::bind(host.path("shared/syslog")).unwrap();
    std::os::unix::fs::chown(host.path("shared/syslog"), Some(GENERIC.uid), None).unwrap();
    host.write("home/alice/planted.py", "");
    let start_up = "\
import gc, importlib.util, logging, logging.handlers, random, ssl, subprocess, tempfile, uuid
early = subprocess.getoutput(f'grep -h ^CapEff /proc/self/status /proc/{os.getpid()}/status')
data = open('data', 'rb', buffering=0); data.read(7)
notes = open('notes', 'a'); notes.write('once')
handlers = [logging.FileHandler('log', 'w'), logging.handlers.SysLogHandler('syslog')]
logging.basicConfig(format='%(message)s', handlers=handlers)
own = random.Random(); system = random.SystemRandom()
random.gauss(0, 1), own.gauss(0, 1), system.gauss(0, 1)
context = ssl.create_default_context(); ssl.RAND_bytes(1)
os.environ['SET'] = 'early'
hooked = []; os.register_at_fork(after_in_child=lambda: hooked.append(os.environ['USER']))
os.chdir('/'); sys.path.insert(0, '')";
    python(
        &host,
        "TP",
        start_up,
        "me = shell.own_user.name; os.environ['LATE'] = me",
    );
    let _scheduler = host.serve();
    for user in [ALICE, BOB] {
        let (name, eval) = (user.name, |expression| eval(&host, user, expression));
        assert_eq!(eval("data.read()"), "b'of generic'");
        assert_eq!(eval("hooked, me"), format!("(['{name}'], '{name}')"));
        assert_eq!(
            eval("subprocess.getoutput('echo $SET $LATE $USER')"),
            format!("early {name} {name}")
        );
        assert_eq!(
            eval("[name for name in os.environ if 'TEMPLATE' in name]"),
            "[]"
        );
        assert_eq!(eval("tx.begin().commit()"), "None");
        assert_eq!(eval("gc.get_freeze_count() > 1000"), "True");
        assert_eq!(eval("importlib.util.find_spec('planted')"), "None");
        eval("logging.error(me), notes.flush()");
        let mut message = [0; 100];
        let length = syslog.recv(&mut message).unwrap();
        assert_mentions!(String::from_utf8_lossy(&message[..length]), name);
    }
    assert_eq!(eval(&host, BOB, "early.count('0' * 16)"), "2");
    let read = |name| fs::read_to_string(host.path(name)).unwrap();
    assert_eq!(
        [read("shared/log"), read("shared/notes")],
        ["alice\nbob\n", "once"]
    );
    for draw in [
        "random.gauss(0, 1)",
        "own.gauss(0, 1)",
        "system.gauss(0, 1)",
        "random.random()",
        "own.random()",
        "ssl.RAND_bytes(16)",
        "uuid.uuid4()",
    ] {
        assert_ne!(eval(&host, ALICE, draw), eval(&host, BOB, draw), "{draw}");
    }
}

/// Returns a directory with the libraries in tests/python-libraries.txt, which every user can reach.
fn libraries(host: &Host) -> String {
    let (source, target) = (
        repository("target/python-libraries"),
        host.path("libraries"),
    );
    assert!(source.exists(), "run `make test-prerequisites` first");
    fs::create_dir(&target).unwrap();
    host.bind(&source, &target);
    target.display().to_string()
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn numpy_and_pandas_work_in_each_shell() {
    let host = Host::create();
    let start_up = format!(
        "sys.path.append({:?})
import numpy, pandas
square = numpy.ones((300, 300)); square @ square
table = pandas.DataFrame({{'key': [1, 1, 2], 'value': [1, 2, 3]}})
generator = numpy.random.default_rng(); legacy = numpy.random.RandomState()
seeds = numpy.random.SeedSequence()
numpy.random.randn(), legacy.randn()",
        libraries(&host)
    );
    python(&host, "TP", &start_up, "");
    host.append(
        "profiles/TP.toml",
        "[environment]\nOPENBLAS_NUM_THREADS = '2'\n",
    );
    let _scheduler = host.serve();
    for user in [ALICE, BOB] {
        assert_eq!(eval(&host, user, "(square @ square).sum()"), "27000000.0");
        assert_eq!(
            eval(&host, user, "table.groupby('key').value.sum().tolist()"),
            "[3, 3]"
        );
    }
    for draw in [
        "numpy.random.randn()",
        "legacy.randn()",
        "numpy.random.rand()",
        "generator.random()",
        "legacy.rand()",
        "generator.spawn(1)[0].random()",
        "numpy.random.default_rng(seeds.spawn(1)[0]).random()",
    ] {
        assert_ne!(eval(&host, ALICE, draw), eval(&host, BOB, draw), "{draw}");
    }
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn wsgi_loads_django_once_and_the_application_for_all_or_for_each_user() {
    let host = Host::create();
    let application = "\
import getpass
from django.conf import settings
settings.configure(SECRET_KEY='x', ROOT_URLCONF='site_urls', ALLOWED_HOSTS=['*'], LOADED_BY=getpass.getuser())
from django.core.wsgi import get_wsgi_application
application = get_wsgi_application()";
    let urls = "\
import getpass, os
from django.conf import settings
from django.http import HttpResponse
from django.urls import path
loaders = f'{settings.LOADED_BY} {getpass.getuser()}'
urlpatterns = [path('', lambda request: HttpResponse(f'{loaders} {os.getuid()}'))]";
    host.write("bin/site_urls.py", urls);
    host.write("bin/site_app.py", application);
    host.write(
        "bin/common.py",
        "import os; print('common loaded by', os.getuid())",
    );
    let (python, directory, libraries) = (host.python(), host.path("bin"), libraries(&host));
    for (name, options) in [
        ("ALL", &[][..]),
        ("EACH", &["--preload", "django.core.wsgi,common"]),
    ] {
        let (python, directory) = (python.to_str().unwrap(), directory.to_str().unwrap());
        let command = [
            python,
            "-m",
            "multitrans.wsgi",
            "--app-dir",
            directory,
            "site_app",
        ];
        let program = [&command, options].concat();
        let environment = format!("[environment]\nPYTHONPATH = {libraries:?}");
        host.profile(
            name,
            &format!("schedule = 'per-user'\nprogram = {program:?}\n{SETTINGS}\n{environment}"),
        );
    }
    let _scheduler = host.serve();
    for user in [ALICE, BOB] {
        for (tp, loader) in [("ALL", "generic"), ("EACH", user.name)] {
            let reply = user.impersonate(|| {
                let mut conversation = host.client().allocate(tp).unwrap();
                let head = "GATEWAY_INTERFACE multitrans/1 REQUEST_METHOD GET PATH_INFO / \
                            REQUEST_SCHEME http SERVER_NAME x SERVER_PORT 80";
                conversation
                    .send(head.replace(' ', "\0").as_bytes())
                    .unwrap();
                conversation.send(b"").unwrap();
                conversation.receive_all().unwrap()
            });
            assert_mentions!(
                String::from_utf8_lossy(&reply),
                "200 OK",
                format!("{loader} {loader} {}", user.uid)
            );
        }
    }
    let loads = [(
        "generic".to_owned(),
        format!("common loaded by {}", GENERIC.uid),
    )];
    assert_eq!(logged(&host, "EACH", "common"), loads);
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn a_c_program_runs_its_fork_handlers_and_gets_its_own_random_numbers() {
    let host = Host::create();
    host.install("libcpic.so");
    for name in ["preloaded", "plain"] {
        let program = host.path(&format!("bin/{name}"));
        compile(
            &repository(&format!("tests/tests/languages/programs/{name}.c")),
            &program,
        );
        host.profile(name, &format!("program = [{program:?}]\n{SETTINGS}"));
    }
    let _scheduler = host.serve();
    let [first, second] = [ALICE, BOB].map(|user| {
        assert_eq!(
            host.call(user, "plain", "").succeeds().trim(),
            user.uid.to_string()
        );
        let reply = host.call(user, "preloaded", "").succeeds();
        let (uids, random) = reply.rsplit_once(' ').unwrap();
        assert_eq!(uids, format!("{} {1} {1}", GENERIC.uid, user.uid));
        random.to_owned()
    });
    assert_ne!(first, second);
    let once = [("generic".to_owned(), "started".to_owned())];
    assert_eq!(logged(&host, "preloaded", "started"), once);
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn each_shell_has_its_own_locks_and_udp_sockets() {
    let host = Host::create();
    let server = UdpSocket::bind("127.0.0.1:0").unwrap();
    let start_up = format!(
        "import fcntl; from socket import *
lock = open('lock', 'w')
def try_lock():
    try: return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB) or 'locked'
    except BlockingIOError: return 'busy'
server = '127.0.0.1', {}
plain = socket(AF_INET, SOCK_DGRAM); plain.setsockopt(SOL_SOCKET, SO_BROADCAST, 1)
plain.setblocking(False); plain.sendto(b'early', server)
connected = socket(AF_INET, SOCK_DGRAM); connected.connect(server); connected.send(b'early')",
        server.local_addr().unwrap().port()
    );
    python(&host, "TP", &start_up, "");
    let _scheduler = host.serve();
    let mut ports = std::collections::HashSet::new();
    for (user, lock) in [(ALICE, "locked"), (BOB, "busy")] {
        assert_eq!(eval(&host, user, "try_lock()"), lock);
        let options = "plain.getsockopt(SOL_SOCKET, SO_BROADCAST), os.get_blocking(plain.fileno())";
        assert_eq!(eval(&host, user, options), "(1, False)");
        eval(
            &host,
            user,
            "plain.sendto(b'x', server), connected.send(b'x')",
        );
    }
    for length in [5, 5, 1, 1, 1, 1] {
        let (received, sender) = server.recv_from(&mut [0; 9]).unwrap();
        assert_eq!(received, length);
        assert!(length == 5 || ports.insert(sender.port()));
    }
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn a_shell_keeps_the_umask_and_limits_that_start_up_has_set() {
    for pam in ["", "pam_service = false"] {
        let host = Host::create();
        host.configure(pam);
        let start_up = "\
from resource import *
os.umask(0o077)
setrlimit(RLIMIT_NOFILE, (321, getrlimit(RLIMIT_NOFILE)[1]))
setrlimit(RLIMIT_FSIZE, (1 << 30, 1 << 31))";
        python(&host, "TP", start_up, "");
        let _scheduler = host.serve();
        let settings = "oct(os.umask(0)), getrlimit(RLIMIT_NOFILE)[0], getrlimit(RLIMIT_FSIZE)";
        assert_eq!(
            eval(&host, ALICE, settings),
            "('0o77', 321, (1073741824, 2147483648))"
        );
    }
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn without_cgroups_a_time_out_ends_a_forks_daemon_and_its_time_is_billed() {
    let host = Host::create();
    host.bind(&host.path("shared"), "/sys/fs/cgroup".as_ref());
    host.configure("pam_service = false");
    let start_up = format!(
        "import time
def burn():
    while time.process_time() < 0.3: pass
def daemon():
    if os.fork() == 0:
        os.setsid()
        if pid := os.fork():
            with open({:?}, 'w') as file: file.write(str(pid))
        else: time.sleep(100)
        os._exit(0)
    os.wait()",
        host.path("shared/pid")
    );
    python(&host, "TP", &start_up, "");
    host.append(
        "profiles/TP.toml",
        "[limits]\nconversation_timeout = '4s'\n",
    );
    let _scheduler = host.serve();
    for (user, request) in [
        (ALICE, "daemon(), burn(), time.sleep(100)"),
        (BOB, "burn(), os.kill(os.getppid(), 9), time.sleep(100)"),
    ] {
        assert!(!host.call(user, "TP", request).status.success());
        wait_until("the bill", || host.bill(user, "TP").cpu.as_millis() >= 250);
    }
    let daemon = fs::read_to_string(host.path("shared/pid")).unwrap();
    wait_until("the daemon's end", || !is_running(daemon.parse().unwrap()));
}

fn script_profile(host: &Host, name: &str, lines: &str, more: &str) {
    let script = host.write(&format!("bin/{name}"), &format!("#!/bin/sh\n{lines}\n"));
    fs::set_permissions(&script, fs::Permissions::from_mode(0o755)).unwrap();
    host.profile(name, &format!("program = [{script:?}]\n{SETTINGS}\n{more}"));
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn a_template_runs_no_code_that_others_can_change() {
    let host = Host::create();
    let [shared, bin, home] = ["shared", "bin", "home/generic"].map(|it| host.path(it));
    let ran = host.path("shared/ran");
    let code = format!("open({ran:?}, 'w')");
    for directory in ["shared", "home/generic"] {
        host.write(&format!("{directory}/argparse.py"), &code);
    }
    let application = "\
import argparse, os, multitrans
start = os.getcwd()
for tx in multitrans.Shell():
    tx.reply(f'{start} {os.getcwd()}'.encode())";
    host.write("bin/app.py", application);
    let loose = host.write("bin/loose.py", &code);
    fs::set_permissions(loose, fs::Permissions::from_mode(0o664)).unwrap();
    let library = host.path("shared/library.so");
    let mut compiler = std::process::Command::new("cc");
    compiler.args(["-shared", "-x", "c", "/dev/null", "-o"]);
    compiler.arg(&library).output().unwrap().succeeds();
    std::os::unix::fs::chown(&library, Some(ALICE.uid), None).unwrap();

    let interpreter = host.python();
    let run = |before: &str, options: &str| {
        format!("export PYTHONPATH={bin:?}; {before}\nexec {interpreter:?} {options}")
    };
    let within = |directory| format!("working_directory = {directory:?}");
    let alices = host.path("home/alice");
    let good = [
        (String::new(), "/".as_ref(), &alices),
        (within(&shared), "/".as_ref(), &shared),
        (within(&bin), bin.as_path(), &bin),
    ];
    for (index, (more, ..)) in good.iter().enumerate() {
        script_profile(&host, &format!("GOOD{index}"), &run("", "-m app"), more);
    }
    let version = fs::read_dir(host.path("python/lib"))
        .unwrap()
        .next()
        .unwrap()
        .unwrap();
    let site = format!(
        "PYTHONPATH=$PYTHONPATH:{:?}",
        version.path().join("site-packages")
    );
    let (open, owned) = ("shared\" is writable by everyone", "not to root");
    let bad = [
        (run(&format!("cd {home:?}"), "-m app"), owned),
        (
            run(&format!("PYTHONPATH={shared:?}"), "-m multitrans.wsgi app"),
            open,
        ),
        (
            run(
                &format!("PYTHONPATH=$PYTHONPATH:{shared:?}/missing"),
                "-m app",
            ),
            open,
        ),
        (
            run("", &format!("-m multitrans.wsgi --app-dir {shared:?} app")),
            open,
        ),
        (
            run("", "-c 'import loose, app'"),
            "loose.py\" is writable by its group",
        ),
        (
            run(
                "",
                &format!("-c 'import ctypes; ctypes.CDLL({library:?}); import app'"),
            ),
            "library.so\" belongs to",
        ),
        (
            run(&format!("export LD_LIBRARY_PATH={shared:?}"), "-m app"),
            open,
        ),
        (run(&site, "-S -m app"), "virtual environment"),
    ];
    for (index, (lines, _)) in bad.iter().enumerate() {
        script_profile(&host, &format!("BAD{index}"), lines, "");
    }
    let _scheduler = host.serve();
    for (index, (_, start, end)) in good.iter().enumerate() {
        let reply = host.call(ALICE, &format!("GOOD{index}"), "").succeeds();
        assert_eq!(
            reply.trim(),
            format!("{} {}", start.display(), end.display())
        );
    }
    for (index, (_, reason)) in bad.iter().enumerate() {
        let failure = host.call(ALICE, &format!("BAD{index}"), "").stderr;
        assert_mentions!(String::from_utf8_lossy(&failure), reason);
    }
    assert!(!ran.exists());
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn a_monitor_that_its_template_never_reported_is_reaped() {
    use nix::libc::{CLONE_PARENT, SIGCHLD, SYS_clone};
    use nix::sys::signal::{Signal, kill};
    let host = Host::create();
    let start_up = format!(
        "import ctypes
template, monitor = os.getpid(), ctypes.PyDLL(None).syscall({SYS_clone}, {}, 0, 0, 0, 0)
if monitor == 0: os._exit(0)",
        CLONE_PARENT | SIGCHLD
    );
    python(&host, "TP", &start_up, "");
    let _scheduler = host.serve();
    let [template, monitor] = ["template", "monitor"]
        .map(|name| nix::unistd::Pid::from_raw(eval(&host, ALICE, name).parse().unwrap()));
    assert_eq!(kill(monitor, None), Ok(()));
    kill(template, Signal::SIGKILL).unwrap();
    wait_until("the reaping", || kill(monitor, None).is_err());
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn shells_share_no_key_and_remove_no_directory_of_start_ups() {
    let host = Host::create();
    let start_up = "import atexit, multiprocessing, shutil, tempfile\n\
        kept = tempfile.TemporaryDirectory(dir='.'); cache = tempfile.mkdtemp(dir='.')\n\
        atexit.register(shutil.rmtree, cache)\n\
        paths = [os.path.abspath(path) for path in (kept.name, cache)]\n\
        for path in paths: os.chmod(path, 0o777); open(path + '/file', 'w').close()";
    python(&host, "TP", start_up, "");
    let _scheduler = host.serve();
    let key = "bytes(multiprocessing.current_process().authkey).hex()";
    assert_ne!(eval(&host, ALICE, key), eval(&host, BOB, key));
    eval(&host, ALICE, "atexit._run_exitfuncs()");
    assert_eq!(
        eval(&host, BOB, "[os.listdir(path) for path in paths]"),
        "[['file'], ['file']]"
    );
}
