//! `preload = true` in Python and C, and with the libraries that real programs load.

use std::fs;
use std::net::TcpListener;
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
sys.path.insert(0, '')
data = open('data', 'rb', buffering=0); data.read(7)
notes = open('notes', 'a'); notes.write('once')
handlers = [logging.FileHandler('log', 'w'), logging.handlers.SysLogHandler('syslog')]
logging.basicConfig(format='%(message)s', handlers=handlers)
own = random.Random(); context = ssl.create_default_context(); ssl.RAND_bytes(1)
os.environ['SET'] = 'early'
hooked = []; os.register_at_fork(after_in_child=lambda: hooked.append(os.environ['USER']))";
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
generator = numpy.random.default_rng(); legacy = numpy.random.RandomState()",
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
        "numpy.random.rand()",
        "generator.random()",
        "legacy.rand()",
        "generator.spawn(1)[0].random()",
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
