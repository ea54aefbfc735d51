//! The thread that sees requests arrive, feeds the policy, and carries out its actions.
//!
//! No conversation data passes through it, and nothing that it does can block.

mod actions;
mod books;
mod control;
mod output;
mod reports;
mod sessions;
mod shells;
mod status;

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender};
use multitrans_os::clock;
use multitrans_protocol::link::SessionId;
use multitrans_protocol::patience::Patience;
use multitrans_protocol::{ErrorKind, Result};
use rustc_hash::FxHashMap;
use rustix::event::{EventfdFlags, Timespec, epoll};
use tokio::sync::oneshot;

use self::books::Books;
pub use self::sessions::Opening;
use self::sessions::{Session, Sessions};
use self::shells::Shell;
use crate::admission::Blueprint;
use crate::ledger::Ledger;
use crate::policy::{Action, Policy, RequestId, ShellId, Time, TpId};
use crate::supervisor::Supervisor;

/// While no request waits for them, a busy shell's reports are read this often.
const REPORT_INTERVAL: Duration = Duration::from_millis(50);

type Task = Box<dyn FnOnce(&mut Dispatcher) + Send>;

/// How other threads have the dispatcher do something.
#[derive(Clone)]
pub struct Handle {
    tasks: Sender<Task>,
    wake: Arc<OwnedFd>,
}

impl Handle {
    pub fn tell(&self, task: impl FnOnce(&mut Dispatcher) + Send + 'static) {
        if self.tasks.send(Box::new(task)).is_ok() {
            let _ = rustix::io::write(&self.wake, &1u64.to_ne_bytes());
        }
    }

    pub async fn ask<T: Send + 'static>(
        &self,
        task: impl FnOnce(&mut Dispatcher) -> T + Send + 'static,
    ) -> Result<T> {
        let (answer, answered) = oneshot::channel();
        self.tell(move |dispatcher| drop(answer.send(task(dispatcher))));
        answered
            .await
            .map_err(|_| ErrorKind::TryLater.because("the scheduler is stopping"))
    }
}

/// What an epoll event is about. The kind is in the token's two lowest bits.
#[derive(Clone, Copy)]
enum Source {
    Tasks,
    HangUp(SessionId),
    Doorbell(u32),
    Link(ShellId),
    Output(ShellId),
}

impl Source {
    fn token(self) -> u64 {
        match self {
            Self::Tasks => u64::MAX,
            Self::HangUp(session) => session << 2,
            Self::Doorbell(uid) => u64::from(uid) << 2 | 1,
            Self::Link(shell) => shell.0 << 2 | 2,
            Self::Output(shell) => shell.0 << 2 | 3,
        }
    }

    fn from_token(token: u64) -> Self {
        match token & 3 {
            _ if token == u64::MAX => Self::Tasks,
            0 => Self::HangUp(token >> 2),
            1 => Self::Doorbell((token >> 2) as u32),
            2 => Self::Link(ShellId(token >> 2)),
            _ => Self::Output(ShellId(token >> 2)),
        }
    }
}

struct Poller(OwnedFd);

impl Poller {
    fn add(&self, descriptor: impl AsFd, source: Source) -> io::Result<()> {
        let flags = match source {
            // The bytes on a session's socket are for its shell.
            Source::HangUp(_) => epoll::EventFlags::RDHUP,
            // An edge for each write, so that the counter need not be read.
            Source::Tasks => epoll::EventFlags::IN | epoll::EventFlags::ET,
            Source::Doorbell(_) | Source::Link(_) | Source::Output(_) => epoll::EventFlags::IN,
        };
        Ok(epoll::add(
            &self.0,
            descriptor,
            epoll::EventData::new_u64(source.token()),
            flags,
        )?)
    }

    /// Closing is not enough while another process holds the same open file.
    fn remove(&self, descriptor: impl AsFd) {
        let _ = epoll::delete(&self.0, descriptor);
    }

    fn wait(&self, events: &mut Vec<epoll::Event>, timeout: Option<Duration>) {
        // Whole milliseconds, rounded up, as every kernel takes them.
        let milliseconds =
            timeout.map(|timeout| timeout.as_nanos().div_ceil(1_000_000).min(i32::MAX as u128));
        let timeout = milliseconds
            .and_then(|count| Timespec::try_from(Duration::from_millis(count as u64)).ok());
        match epoll::wait(
            &self.0,
            rustix::buffer::spare_capacity(events),
            timeout.as_ref(),
        ) {
            Ok(_) | Err(rustix::io::Errno::INTR) => {}
            Err(error) => panic!("epoll failed: {error}"),
        }
    }
}

pub struct Dispatcher {
    now: Time,
    policy: Policy,
    actions: Vec<Action>,
    poller: Poller,
    tasks: Receiver<Task>,
    handle: Handle,
    supervisor: Arc<Supervisor>,
    blueprints: FxHashMap<TpId, Arc<Blueprint>>,
    sessions: Sessions,
    /// Requests that are queued or offered.
    pending: FxHashMap<RequestId, Rc<Session>>,
    last_request: RequestId,
    /// Sessions with a request that the shell standing by has left to us.
    passed_on: Vec<SessionId>,
    shells: FxHashMap<ShellId, Box<Shell>>,
    /// Shells whose reports are polled. Every other shell wakes us when it has one.
    attended: Vec<ShellId>,
    books: Books,
    sweep_due: bool,
    /// Set once the scheduler stops: whom to tell when the last shell has gone.
    stopping: Option<oneshot::Sender<()>>,
}

/// Starts the thread, which runs until the process ends.
pub fn start(supervisor: Arc<Supervisor>, ledger: Ledger) -> io::Result<Handle> {
    let (sender, tasks) = crossbeam_channel::unbounded();
    let wake = Arc::new(rustix::event::eventfd(
        0,
        EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK,
    )?);
    let poller = Poller(epoll::create(epoll::CreateFlags::CLOEXEC)?);
    poller.add(&wake, Source::Tasks)?;
    let handle = Handle {
        tasks: sender,
        wake,
    };
    let own_handle = handle.clone();
    std::thread::Builder::new()
        .name("dispatcher".into())
        .spawn(move || {
            Dispatcher {
                now: clock::now(),
                policy: Policy::default(),
                actions: Vec::new(),
                poller,
                tasks,
                handle: own_handle,
                supervisor,
                blueprints: FxHashMap::default(),
                sessions: Sessions::new(),
                pending: FxHashMap::default(),
                last_request: ledger.last_conversation(),
                passed_on: Vec::new(),
                shells: FxHashMap::default(),
                attended: Vec::new(),
                books: Books::new(ledger),
                sweep_due: false,
                stopping: None,
            }
            .run()
        })?;
    Ok(handle)
}

impl Dispatcher {
    fn run(mut self) {
        let (mut events, mut patience) = (Vec::with_capacity(256), Patience::default());
        loop {
            self.now = clock::now();
            for event in events.drain(..) {
                self.handle_event(event);
            }
            self.read_attended_reports();
            self.scan_watched_sessions();
            self.act();
            self.keep_house();
            // Only requests that come through here are worth waiting actively for.
            let worth_waiting = self.sessions.is_watching();
            let mut has_news = || {
                self.poller.wait(&mut events, Some(Duration::ZERO));
                !events.is_empty() || self.sessions.has_posted() || self.has_awaited_reports()
            };
            if !(worth_waiting && patience.wait(&mut has_news)) {
                self.sleep(&mut events);
            }
        }
    }

    fn handle_event(&mut self, event: epoll::Event) {
        match Source::from_token(event.data.u64()) {
            Source::Tasks => {
                while let Ok(task) = self.tasks.try_recv() {
                    task(self);
                    // A later task may ask about what this one has set in motion.
                    self.act();
                }
                if std::mem::take(&mut self.sweep_due) {
                    self.sweep();
                }
            }
            Source::HangUp(session) => self.on_hang_up(session),
            Source::Doorbell(uid) => self.on_doorbell(uid),
            Source::Link(shell) => self.on_link(shell),
            Source::Output(shell) => self.on_output(shell),
        }
    }

    fn keep_house(&mut self) {
        if self.books.is_due(self.now) {
            self.close_books();
            self.act();
        }
        if self.sessions.next_sweep.is_some_and(|due| due <= self.now) {
            self.sweep_idle_sessions();
        }
        if self.shells.is_empty() && self.pending.is_empty() && self.stopping.is_some() {
            self.finish_stopping();
        }
    }

    fn sleep(&mut self, events: &mut Vec<epoll::Event>) {
        let quiet = self.stop_watching_sessions() && self.arm_shells();
        let unarmed = !self.attended.is_empty() && !self.policy.awaits_reports();
        let alarms = [
            self.policy.next_alarm(),
            self.books.due,
            self.sessions.next_sweep,
            unarmed.then_some(self.now + REPORT_INTERVAL),
        ];
        let timeout = alarms
            .into_iter()
            .flatten()
            .min()
            .map(|alarm| alarm.saturating_sub(self.now));
        self.poller
            .wait(events, if quiet { timeout } else { Some(Duration::ZERO) });
        for id in &self.attended {
            self.shells[id].link.own_bell().disarm();
        }
    }
}
