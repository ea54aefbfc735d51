//! Decides when the program starts again, and when `multitrans dev` ends.

use std::os::fd::AsFd;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use multitrans_client::diversion::Diversion;
use multitrans_os::{children, socket};
use multitrans_protocol::diversion::Notice;
use nix::libc::SI_KERNEL;
use nix::sys::signal::Signal::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTTOU};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::{PollFd, PollFlags};
use rustix::process::{Pid, WaitOptions, WaitStatus};

use super::helpers::Helpers;
use super::process::{Command, end_children};
use super::watch::Watcher;
use super::{say, terminal};

/// A second Ctrl-C this soon ends a program that has caught the first.
const DOUBLE_INTERRUPT: Duration = Duration::from_secs(1);
const SCHEDULER_LOST: &str = "the scheduler has stopped";

enum Event {
    Exited(WaitStatus),
    /// Says why.
    Restart(String),
    Quit,
}

pub struct Supervisor<'a> {
    command: Command,
    diversion: &'a Diversion,
    helpers: Vec<Pid>,
    watcher: Option<Watcher>,
    signals: SignalFd,
    modes: terminal::Modes,
    /// When Ctrl-C was last typed at the running program.
    interrupted: Option<Instant>,
    is_debugger: bool,
}

impl<'a> Supervisor<'a> {
    pub fn new(
        command: Command,
        diversion: &'a Diversion,
        helpers: &Helpers,
        watcher: Option<Watcher>,
        is_debugger: bool,
    ) -> Result<Self> {
        let signals = SigSet::from_iter([SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM]);
        (signals | SIGTTOU).thread_block()?;
        children::adopt_orphans(true);
        Ok(Self {
            command,
            diversion,
            helpers: helpers.pids(),
            watcher,
            signals: SignalFd::with_flags(
                &signals,
                SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC,
            )?,
            modes: terminal::Modes::capture(),
            interrupted: None,
            is_debugger,
        })
    }

    pub fn run(mut self) -> Result<ExitCode> {
        loop {
            let mut event = self.run_once()?;
            if let Event::Exited(status) = event {
                if self.is_debugger {
                    return Ok(exit_code(status));
                }
                if self.notify(Notice::Exited)? {
                    // Under `standard` every conversation ends so.
                    if status.exit_status() != Some(0) {
                        say(format_args!("the program {}; restarting", describe(status)));
                    }
                    continue;
                }
                say(format_args!(
                    "the program {} before it took a request",
                    describe(status)
                ));
                if status.exit_status() == Some(0) {
                    say(
                        "a program that does not use the SDK needs --stdio, and a WSGI application `python -m multitrans.wsgi`",
                    );
                }
                if self.watcher.is_none() {
                    return Ok(exit_code(status));
                }
                event = self.wait_for_repair()?;
            }
            match event {
                Event::Restart(why) => say(format_args!("{why}; restarting")),
                Event::Exited(_) | Event::Quit => return Ok(ExitCode::SUCCESS),
            }
        }
    }

    fn notify(&self, notice: Notice) -> Result<bool> {
        self.diversion.notify(notice).context(SCHEDULER_LOST)
    }

    /// Nothing of the program is left afterwards.
    fn run_once(&mut self) -> Result<Event> {
        self.notify(Notice::Starting)?;
        self.watcher.iter_mut().for_each(Watcher::note_start);
        self.interrupted = None;
        let child = match self.command.spawn() {
            Ok(child) => child,
            Err(error) if self.watcher.is_none() => bail!("can't start the program: {error}"),
            // A linker may still be writing it.
            Err(error) => {
                say(format_args!("can't start the program: {error}"));
                self.notify(Notice::Exited)?;
                return self.wait_for_repair();
            }
        };
        let event = self.wait(Some(child));
        end_children(&self.helpers);
        self.modes.restore();
        event
    }

    fn wait_for_repair(&mut self) -> Result<Event> {
        say(match terminal::is_ours() {
            true => "waiting for a file to change, or for Enter",
            false => "waiting for a file to change",
        });
        self.wait(None)
    }

    fn wait(&mut self, child: Option<Pid>) -> Result<Event> {
        let stdin = rustix::stdio::stdin();
        loop {
            // The program may die of a Ctrl-C before we have read ours, so its end is looked at first.
            let status = self.reap(child)?;
            if self.must_quit(child.is_some())? {
                return Ok(Event::Quit);
            }
            match status {
                Some(_) if self.interrupted.is_some() && !self.is_debugger => {
                    return Ok(Event::Quit);
                }
                Some(status) => return Ok(Event::Exited(status)),
                None => {}
            }
            let watcher = self.watcher.as_mut();
            if let Some(file) = watcher.and_then(|watcher| watcher.changed(child.is_none())) {
                return Ok(Event::Restart(format!("{} changed", file.display())));
            }

            let reads_stdin = child.is_none() && terminal::is_ours();
            let sources = [self.signals.as_fd(), self.diversion.as_fd(), stdin];
            let mut sources = sources.map(|it| PollFd::from_borrowed_fd(it, PollFlags::IN));
            // SIGCHLD may have been read after the children were reaped.
            if !self.has_ended_child() {
                let timeout = self.watcher.as_ref().map(Watcher::time_to_next_look);
                socket::poll(&mut sources[..2 + usize::from(reads_stdin)], timeout)?;
            }
            if !sources[1].revents().is_empty() {
                bail!(SCHEDULER_LOST);
            }
            if !sources[2].revents().is_empty() {
                return Ok(match rustix::io::read(stdin, &mut [0; 1024]) {
                    Ok(1..) => Event::Restart("Enter was pressed".into()),
                    _ => Event::Quit,
                });
            }
        }
    }

    fn has_ended_child(&self) -> bool {
        use rustix::process::{WaitId, WaitIdOptions as Options, waitid};
        let options = Options::EXITED | Options::NOHANG | Options::NOWAIT;
        matches!(waitid(WaitId::All, options), Ok(Some(_)))
    }

    /// Reaps every child that has ended, and returns the status of `child` if it is among them.
    fn reap(&self, child: Option<Pid>) -> Result<Option<WaitStatus>> {
        let mut found = None;
        while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
            if self.helpers.contains(&pid) {
                bail!("the scheduler or the gateway {}", describe(status));
            }
            found = found.or((Some(pid) == child).then_some(status));
        }
        Ok(found)
    }

    /// Reads the pending signals. The terminal sends Ctrl-C to the program too, and a debugger
    /// survives it.
    fn must_quit(&mut self, is_running: bool) -> Result<bool> {
        while let Some(signal) = self.signals.read_signal()? {
            match Signal::try_from(signal.ssi_signo as i32)? {
                SIGCHLD => {}
                SIGINT if is_running && signal.ssi_code == SI_KERNEL => {
                    let last = self.interrupted.replace(Instant::now());
                    if !self.is_debugger && last.is_some_and(|at| at.elapsed() < DOUBLE_INTERRUPT) {
                        return Ok(true);
                    }
                }
                _ => return Ok(true),
            }
        }
        Ok(false)
    }
}

/// Completes "the program ...".
fn describe(status: WaitStatus) -> String {
    match status
        .terminating_signal()
        .map(|it| (it, Signal::try_from(it)))
    {
        Some((_, Ok(name))) => format!("was killed by {name}"),
        Some((number, Err(_))) => format!("was killed by signal {number}"),
        None => format!("exited with status {}", status.exit_status().unwrap_or(0)),
    }
}

fn exit_code(status: WaitStatus) -> ExitCode {
    let code = status.terminating_signal().map(|signal| 128 + signal);
    ExitCode::from(code.or(status.exit_status()).unwrap_or(1) as u8)
}
