//! `multitrans dev`, and the diversions that it rests on.

mod alone;
mod diverting;
mod terminal;

use std::fs::{self, File};
use std::os::unix::fs::chown;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};

use multitrans_protocol::control::SOCKET_VARIABLE;
use multitrans_tests::*;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

const GREET: &str = "\
import multitrans
for tx in multitrans.Shell():
    with tx:
        request = tx.read()
        tx.reply(b'one ' + request)
";

/// A host without a scheduler of the system's.
fn bare_host() -> Host {
    let host = Host::create();
    fs::create_dir(host.path("run")).unwrap();
    host.bind(&host.path("run"), Path::new("/run"));
    host
}

fn home(host: &Host, user: TestUser) -> PathBuf {
    host.path(&format!("home/{}", user.name))
}

/// Gives `command` the environment of Alice's login, in which no socket is named.
fn log_in<'a>(host: &Host, command: &'a mut Command) -> &'a mut Command {
    let programs = [host.path("bin"), host.path("python/bin")].map(|it| it.display().to_string());
    command.env_clear().current_dir(home(host, ALICE));
    command.env("PATH", programs.join(":") + ":/usr/bin:/bin");
    command.envs(["HOME", "XDG_RUNTIME_DIR"].map(|name| (name, home(host, ALICE))));
    command.env("TMPDIR", host.path("shared"))
}

/// `multitrans`, as Alice types it.
fn typed(host: &Host, arguments: &[&str]) -> Command {
    let mut command = host.command(ALICE, arguments);
    log_in(host, &mut command);
    command
}

fn call(host: &Host, tp: &str, data: &str) -> Output {
    typed(host, &["call", tp, "-d", data]).output().unwrap()
}

fn start_call(host: &Host, tp: &str, data: &str) -> Child {
    let mut command = typed(host, &["call", tp, "-d", data]);
    let command = command.stdout(Stdio::piped()).stderr(Stdio::piped());
    command.spawn().unwrap()
}

/// Writes a file in Alice's home as many editors do: under another name, which it then replaces.
fn save(host: &Host, name: &str, text: &str) {
    let (path, draft) = (
        home(host, ALICE).join(name),
        home(host, ALICE).join(".draft"),
    );
    fs::write(&draft, text).unwrap();
    chown(&draft, Some(ALICE.uid), Some(ALICE.uid)).unwrap();
    fs::rename(draft, path).unwrap();
}

/// A running `multitrans dev`, which ends with the test.
struct Dev {
    child: Child,
    log: PathBuf,
}

impl Dev {
    /// Returns once it has said how to call the TP.
    #[track_caller]
    fn start(host: &Host, command: &mut Command) -> Self {
        let (file, log) = (tempfile::NamedTempFile::new_in(host.path("shared")).unwrap())
            .keep()
            .unwrap();
        let output = |file: &File| file.try_clone().unwrap();
        let child = command.stdout(output(&file)).stderr(output(&file)).spawn();
        let child = child.unwrap();
        let dev = Self { child, log };
        dev.awaits(" -d hello\n", 1);
        dev
    }

    fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }

    #[track_caller]
    fn awaits(&self, text: &str, times: usize) {
        wait_until(text, || {
            assert!(is_running(self.child.id()), "it has exited");
            self.log().matches(text).count() >= times
        });
    }

    /// The word that it has printed after `start`.
    fn printed(&self, start: &str) -> String {
        self.awaits(start, 1);
        let log = self.log();
        let rest = log.split_once(start).unwrap().1;
        rest.split([' ', '\n']).next().unwrap().to_owned()
    }

    fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.child.id() as i32), signal).unwrap();
    }

    #[track_caller]
    fn stop(mut self) {
        self.signal(Signal::SIGTERM);
        assert!(wait_for("its end", || self.child.try_wait().unwrap()).success());
    }
}

impl Drop for Dev {
    fn drop(&mut self) {
        if self.child.try_wait().unwrap().is_none() {
            self.signal(Signal::SIGTERM);
            let _ = self.child.wait();
        }
        if std::thread::panicking() {
            eprintln!("multitrans dev printed:\n{}", self.log());
        }
    }
}
