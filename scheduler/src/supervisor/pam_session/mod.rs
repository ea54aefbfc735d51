//! Opens the PAM sessions in which `standard` and `per-user` processes run.
//!
//! A helper process holds each session. One user's processes share a session, as those of one
//! login do, so that a busy user pays for PAM once.

pub mod helper;
mod rules;

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Stdio;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::Duration;

use multitrans_protocol::template::MAX_PLAN;
use multitrans_protocol::{ErrorKind, Result};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use tokio::process::{Child, Command};
use tokio::sync::{Semaphore, oneshot, watch};
use tokio::time::timeout;

use self::helper::Opened;
use super::plan::{self, Descriptors, Plan, SessionSettings};
use crate::directory::{Account, hold_until_hung};

/// How long modules get to open a session, and to close it. It is longer than a caller waits,
/// since killing pam_mkhomedir would leave half a home.
const MODULE_TIME: Duration = Duration::from_secs(60);
/// How long the helper of an open session gets to start a process.
const START_TIME: Duration = Duration::from_secs(10);
/// How many sessions open at once, not counting those that have hung. Hundreds that shared the cores
/// would all run out of time together.
const MAX_OPENING: usize = 16;
const HUNG_AFTER: Duration = Duration::from_secs(1);
/// How long a session waits for its user's next `standard` process.
const LINGER: Duration = Duration::from_secs(2);

#[derive(Clone, Default)]
pub struct PamSettings {
    /// `None` turns sessions off.
    pub service: Option<String>,
    /// How long a caller waits for a session.
    pub timeout: Duration,
}

pub struct PamSessions {
    /// The soft limit that the scheduler was started with.
    open_files: Option<u64>,
    settings: watch::Sender<PamSettings>,
    /// The sessions that take further processes, by the account's serial number.
    current: Mutex<HashMap<u64, Weak<PamSession>>>,
    opening: Semaphore,
    /// This has a receiver for each helper that is running.
    helpers: watch::Sender<()>,
}

/// Dropping it closes the session.
pub struct PamSession {
    socket: Mutex<UnixStream>,
    /// This is `None` while the session opens. Its sender is dropped when the helper ends.
    opened: watch::Receiver<Option<Opened>>,
    _in_use: oneshot::Sender<()>,
}

impl PamSessions {
    pub fn new(open_files: Option<u64>) -> Self {
        Self {
            open_files,
            settings: watch::Sender::default(),
            current: Mutex::default(),
            opening: Semaphore::new(MAX_OPENING),
            helpers: watch::Sender::default(),
        }
    }

    fn current(&self) -> MutexGuard<'_, HashMap<u64, Weak<PamSession>>> {
        self.current.lock().expect("no panic under this lock")
    }

    /// Later processes get new sessions, and so the host's rules as they are then.
    pub fn configure(&self, settings: PamSettings) {
        self.current().clear();
        self.settings.send_replace(settings);
    }

    /// Returns an open session, or `None` if sessions are off.
    ///
    /// Every failure is `TryLater`, since modules answer "permission denied" for a full disk too.
    pub async fn open(&self, account: &Account) -> Result<Option<Arc<PamSession>>> {
        let settings = self.settings.borrow().clone();
        let Some(service) = &settings.service else {
            return Ok(None);
        };
        let refuse = |why: &dyn std::fmt::Display| {
            ErrorKind::TryLater.because(format!(
                "PAM did not open a session for {} ({why}); see the system's log, under the PAM service `{service}`",
                account.user.name
            ))
        };
        let known = || {
            let session = self.current().get(&account.serial)?.upgrade();
            session.filter(|session| session.is_usable())
        };
        let slot = match known() {
            Some(_) => None,
            None => self.opening.acquire().await.ok(),
        };
        let session = match known() {
            Some(session) => session,
            None => (self.start(service, account)).map_err(|error| refuse(&error))?,
        };
        let mut opened = session.opened.clone();
        let answer = timeout(settings.timeout, opened.wait_for(Option::is_some));
        let answer = hold_until_hung(slot, HUNG_AFTER, answer).await;
        let outcome = |opened: &Opened| opened.as_ref().map(drop).map_err(String::clone);
        match answer.map(|answer| answer.ok().and_then(|opened| opened.as_ref().map(outcome))) {
            Ok(Some(Ok(()))) => Ok(Some(session)),
            Ok(Some(Err(why))) => Err(refuse(&why)),
            Ok(None) => Err(refuse(&"its helper has ended")),
            Err(_) => Err(refuse(&format!(
                "no answer within {}",
                humantime::format_duration(settings.timeout)
            ))),
        }
    }

    fn start(&self, service: &str, account: &Account) -> io::Result<Arc<PamSession>> {
        let (socket, theirs) = UnixStream::pair()?;
        socket.set_read_timeout(Some(START_TIME))?;
        socket.set_write_timeout(Some(START_TIME))?;
        let reports = socket.try_clone()?;
        let helper = Command::new("/proc/self/exe")
            .arg0("multitrans")
            .args(["pam-session", service, &account.user.name])
            .arg(self.open_files.map_or(String::new(), |n| n.to_string()))
            .env_clear()
            .current_dir("/")
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()?;
        let (report, opened) = watch::channel(None);
        let (in_use, released) = oneshot::channel();
        let session = Arc::new(PamSession {
            socket: Mutex::new(socket),
            opened,
            _in_use: in_use,
        });
        (self.current()).insert(account.serial, Arc::downgrade(&session));
        let (opening, running) = (session.clone(), self.helpers.subscribe());
        tokio::spawn(async move {
            let answer = timeout(MODULE_TIME, read_report(reports)).await;
            let grace = answer.as_ref().map_or(Duration::ZERO, |_| MODULE_TIME);
            report.send_replace(Some(match answer {
                Ok(Ok(opened)) => opened,
                Ok(Err(error)) => Err(format!("its helper failed: {error}")),
                Err(_) => Err("no answer".into()),
            }));
            // Until now this has kept callers who try again from starting further helpers.
            drop(opening);
            await_end(helper, released, grace).await;
            drop((report, running));
        });
        Ok(session)
    }

    /// Keeps the session open for a moment.
    pub fn linger(&self, session: Arc<PamSession>) {
        let mut settings = self.settings.subscribe();
        tokio::spawn(async move {
            let _ = timeout(LINGER, settings.changed()).await;
            drop(session);
        });
    }

    /// Returns once every session is closed. Call it when the last shell has ended.
    pub async fn close_all(&self) {
        self.settings.send_modify(|_| {});
        self.helpers.closed().await;
    }
}

impl PamSession {
    fn is_usable(&self) -> bool {
        self.opened.has_changed().is_ok() && !matches!(*self.opened.borrow(), Some(Err(_)))
    }

    /// What the open session gives a shell that is forked from a template.
    pub fn login(&self) -> Result<SessionSettings> {
        let opened = self.opened.borrow().clone().and_then(Result::ok);
        opened.expect("the session is open").map_err(|what| {
            ErrorKind::StartFailed.because(format!(
                "the user's PAM session has {what} of its own, which a forked shell can't take on; remove `preload` from the profile, or that module from the PAM service"
            ))
        })
    }

    /// Starts a process in the session. It may block.
    pub fn spawn(
        &self,
        plan: &Plan,
        command: &plan::Command,
        descriptors: &Descriptors<'_>,
    ) -> io::Result<Pid> {
        let socket = self.socket.lock().expect("no panic under this lock");
        helper::ask_to_start(&socket, plan, command, descriptors)
    }
}

async fn read_report(socket: UnixStream) -> io::Result<Opened> {
    socket.set_nonblocking(true)?;
    let mut socket = tokio::net::UnixStream::from_std(socket)?;
    let report = super::read_frame(&mut socket, MAX_PLAN).await;
    // The flag is shared with the session's own descriptor.
    socket.into_std()?.set_nonblocking(false)?;
    report
}

/// Collects the helper, and kills it if it outlasts the release of its session by `grace`.
async fn await_end(mut helper: Child, released: oneshot::Receiver<()>, grace: Duration) {
    let overdue = async {
        let _ = released.await;
        tokio::time::sleep(grace).await;
    };
    tokio::select! {
        _ = helper.wait() => return,
        () = overdue => {}
    }
    if let Some(pid) = helper.id() {
        tracing::warn!(pid, "a PAM module hangs, so its helper is killed");
        let _ = killpg(Pid::from_raw(pid as i32), Signal::SIGKILL);
    }
    let _ = helper.wait().await;
}
