//! Callers' sessions: opening them, noticing their requests, and closing them.

use std::cell::{Cell, RefCell};
use std::collections::hash_map::Entry;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::rc::Rc;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use multitrans_os::socket;
use multitrans_protocol::control::{self, Welcome};
use multitrans_protocol::gate::{GateState, Generation, Phase, Standby};
use multitrans_protocol::link::SessionId;
use multitrans_protocol::session::{SessionMemory, Side};
use multitrans_protocol::{Error, ErrorKind, Result};
use rustc_hash::FxHashMap;
use rustix::net::RecvFlags;
use rustix::process::{Resource, getrlimit};

use super::{Dispatcher, Source};
use crate::admission::Grant;
use crate::policy::{Kind, Pool, Request, RequestId, ShellId, Time};
use crate::server::Seat;

/// Each session is a mapping, of which Linux allows 65,530 by default.
const MOST_SESSIONS: u64 = 60_000;
/// A session is polled for this long after its last request came through the dispatcher.
const WATCH_TIME: Duration = Duration::from_millis(2);
/// An idle session that a large conversation has filled is closed within twice this time.
const SWEEP_INTERVAL: Duration = Duration::from_secs(5);
const RINGS_AT_ONCE: usize = 64;

/// A connection that has been admitted.
pub struct Opening {
    pub socket: OwnedFd,
    pub grant: Arc<Grant>,
    /// It comes from a process of a running TP.
    pub nested: bool,
    pub seat: Seat,
}

pub struct Session {
    pub id: SessionId,
    pub memory: SessionMemory,
    /// Given up when descriptors are scarce, if the memory can be reopened without it.
    file: Option<OwnedFd>,
    pub socket: OwnedFd,
    pub grant: Arc<Grant>,
    pub pool: Pool,
    min_version: u64,
    nested: bool,
    seat: Seat,
    pub generation: Cell<Generation>,
    /// The request that is queued or offered, and when it arrived.
    pub pending: Cell<Option<(RequestId, Time)>>,
    pub closed: Cell<bool>,
    /// When its last request came through the dispatcher, while it is polled.
    watched: Cell<Option<Time>>,
    pub last_used: Cell<Time>,
    pub shells: RefCell<Vec<ShellId>>,
}

impl Session {
    /// The memory's, and the socket.
    pub fn with_descriptors<T>(
        &self,
        send: impl FnOnce(&[BorrowedFd<'_>]) -> io::Result<T>,
    ) -> io::Result<T> {
        match &self.file {
            Some(file) => send(&[file.as_fd(), self.socket.as_fd()]),
            None => send(&[self.memory.raw().reopen()?.as_fd(), self.socket.as_fd()]),
        }
    }

    pub fn next_generation(&self) -> Generation {
        self.generation.get().wrapping_add(1)
    }

    pub fn wake_caller(&self) {
        if self.memory.bell(Side::Caller).ring() {
            socket::wake(&self.socket);
        }
    }
}

/// The socket on which all sessions of one account announce requests. Sharing it saves a
/// descriptor for each session, and an account can spoil only its own.
struct Doorbell {
    ours: OwnedFd,
    theirs: OwnedFd,
    sessions: usize,
}

pub struct Sessions {
    pub open: FxHashMap<SessionId, Rc<Session>>,
    watched: Vec<Rc<Session>>,
    doorbells: FxHashMap<u32, Doorbell>,
    last_id: SessionId,
    most: usize,
    /// Past this many, sessions give up their memory's descriptor.
    most_with_file: usize,
    pub next_sweep: Option<Time>,
    discarder: Option<JoinHandle<()>>,
}

impl Sessions {
    pub fn new() -> Self {
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let can_reopen =
            SessionMemory::create().is_ok_and(|(memory, _)| memory.raw().reopen().is_ok());
        // The rest is left for doorbells, shells and connections that are being admitted.
        let most = (descriptors / if can_reopen { 5 } else { 10 } * 3).min(MOST_SESSIONS) as usize;
        Self {
            open: FxHashMap::default(),
            watched: Vec::new(),
            doorbells: FxHashMap::default(),
            last_id: 0,
            most,
            most_with_file: if can_reopen {
                (descriptors / 16) as usize
            } else {
                most
            },
            next_sweep: None,
            discarder: None,
        }
    }

    pub fn is_watching(&self) -> bool {
        !self.watched.is_empty()
    }

    pub fn has_posted(&self) -> bool {
        self.watched
            .iter()
            .any(|session| is_ours_to_queue(session.memory.gate().load()))
    }

    /// On a thread of its own, and one at most, since a caller can hold the memory's lock.
    fn discard_rings(&mut self, sessions: &[Rc<Session>]) {
        if sessions.is_empty()
            || self
                .discarder
                .as_ref()
                .is_some_and(|last| !last.is_finished())
        {
            return;
        }
        let map =
            |session: &Rc<Session>| session.with_descriptors(|all| SessionMemory::map(all[0]));
        let memories = Vec::from_iter(sessions.iter().flat_map(map));
        let discard = move || memories.iter().for_each(SessionMemory::discard_rings);
        self.discarder = std::thread::Builder::new().spawn(discard).ok();
    }

    pub fn note_use(&mut self, session: &Session, now: Time) {
        session.last_used.set(now);
        self.next_sweep.get_or_insert(now + SWEEP_INTERVAL);
    }
}

fn is_ours_to_queue(gate: GateState) -> bool {
    gate.phase == Phase::Posted && gate.standby == Standby::None && !gate.retired
}

impl Dispatcher {
    /// Welcomes the caller or refuses it. Closing without an answer makes it ask again.
    pub fn open_session(&mut self, opening: Opening) {
        if self.stopping.is_some() || !self.honours(&opening.grant) {
            return;
        }
        match self.make_session(&opening) {
            Ok((id, memory, file)) => self.adopt_session(opening, id, memory, file),
            Err(error) => drop(socket::send(
                &opening.socket,
                &control::encode(&Err::<Welcome, _>(error)),
                &[],
            )),
        }
    }

    /// Whether what admission decided still holds.
    pub(super) fn honours(&self, grant: &Grant) -> bool {
        grant.is_current()
            && self
                .blueprints
                .get(&grant.tp)
                .is_some_and(|blueprint| blueprint.can_serve(&grant.account))
    }

    fn make_session(&mut self, opening: &Opening) -> Result<(SessionId, SessionMemory, OwnedFd)> {
        let scarce = |error: io::Error| {
            ErrorKind::TryLater.because(format!("the scheduler can't open a session: {error}"))
        };
        if self.sessions.open.len() >= self.sessions.most && !self.close_longest_idle() {
            let most = self.sessions.most;
            return Err(ErrorKind::TryLater.because(format!(
                "all {most} sessions are in use; raise the scheduler's limit on open files"
            )));
        }
        let (memory, file) = SessionMemory::create().map_err(scarce)?;
        let uid = opening.seat.uid();
        let doorbell = match self.sessions.doorbells.entry(uid) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let (ours, theirs) = socket::packet_pair().map_err(scarce)?;
                socket::refuse_descriptors(&ours);
                self.poller
                    .add(&ours, Source::Doorbell(uid))
                    .map_err(scarce)?;
                entry.insert(Doorbell {
                    ours,
                    theirs,
                    sessions: 0,
                })
            }
        };
        self.sessions.last_id += 1;
        let id = self.sessions.last_id;
        let blueprint = &self.blueprints[&opening.grant.tp];
        let welcome = Welcome {
            session: id,
            tp: blueprint.profile.name.clone(),
            stdio: blueprint.tp.kind == Kind::Launcher,
            remote: blueprint.profile.is_relay,
        };
        self.poller
            .add(&opening.socket, Source::HangUp(id))
            .map_err(scarce)?;
        let frame = control::encode(&Ok::<_, Error>(welcome));
        socket::send(
            &opening.socket,
            &frame,
            &[file.as_fd(), doorbell.theirs.as_fd()],
        )
        .map_err(scarce)?;
        doorbell.sessions += 1;
        Ok((id, memory, file))
    }

    fn adopt_session(
        &mut self,
        Opening {
            socket,
            grant,
            nested,
            seat,
        }: Opening,
        id: SessionId,
        memory: SessionMemory,
        file: OwnedFd,
    ) {
        let shared = self.blueprints[&grant.tp].tp.kind == Kind::Shared;
        let pool = Pool {
            tp: grant.tp,
            owner: (!shared).then_some(grant.account.serial),
        };
        let too_narrow = self
            .shells
            .values()
            .map(|shell| &shell.blueprint)
            .filter(|blueprint| {
                blueprint.tp.id == grant.tp && !blueprint.can_serve(&grant.account)
            });
        let session = Rc::new(Session {
            id,
            memory,
            file: (self.sessions.open.len() < self.sessions.most_with_file).then_some(file),
            socket,
            pool,
            min_version: too_narrow
                .map(|blueprint| blueprint.tp.version + 1)
                .max()
                .unwrap_or(0),
            grant,
            nested,
            seat,
            generation: Cell::new(0),
            pending: Cell::new(None),
            closed: Cell::new(false),
            watched: Cell::new(None),
            last_used: Cell::new(self.now),
            shells: RefCell::default(),
        });
        self.sessions.note_use(&session, self.now);
        self.sessions.open.insert(id, session.clone());
        // Its first request is about to come.
        self.watch(&session);
    }

    pub(super) fn on_doorbell(&mut self, uid: u32) {
        for _ in 0..RINGS_AT_ONCE {
            let Some(doorbell) = self.sessions.doorbells.get(&uid) else {
                return;
            };
            let mut id = [0; 8];
            match rustix::net::recv(&doorbell.ours, &mut id, RecvFlags::DONTWAIT) {
                Ok((0, _)) => return self.replace_doorbell(uid),
                Ok(_) => self.look_at(SessionId::from_le_bytes(id)),
                Err(_) => return,
            }
        }
    }

    /// The account has shut its doorbell. Its sessions move on, and get a new one.
    fn replace_doorbell(&mut self, uid: u32) {
        self.close_sessions(|_, session| session.seat.uid() == uid);
        if let Some(doorbell) = self.sessions.doorbells.remove(&uid) {
            self.poller.remove(&doorbell.ours);
        }
    }

    pub(super) fn look_at(&mut self, id: SessionId) {
        if let Some(session) = self.sessions.open.get(&id).cloned() {
            self.queue_request(&session);
        }
    }

    fn watch(&mut self, session: &Rc<Session>) {
        if session.watched.replace(Some(self.now)).is_none() {
            session.memory.gate().watch(true);
            self.sessions.watched.push(session.clone());
        }
    }

    pub(super) fn scan_watched_sessions(&mut self) {
        let mut index = 0;
        while let Some(session) = self.sessions.watched.get(index) {
            let stale = session.closed.get()
                || session
                    .watched
                    .get()
                    .is_none_or(|since| since + WATCH_TIME < self.now);
            if stale {
                let session = self.sessions.watched.swap_remove(index);
                self.unwatch(&session);
                continue;
            }
            if is_ours_to_queue(session.memory.gate().load()) {
                self.queue_request(&session.clone());
            }
            index += 1;
        }
    }

    /// Returns false if a request came in the meantime.
    fn unwatch(&mut self, session: &Rc<Session>) -> bool {
        session.watched.set(None);
        let posted = session
            .memory
            .gate()
            .watch(false)
            .is_some_and(is_ours_to_queue);
        if posted {
            self.queue_request(session);
        }
        !posted
    }

    /// Returns false if a request came in the meantime.
    pub(super) fn stop_watching_sessions(&mut self) -> bool {
        while let Some(session) = self.sessions.watched.pop() {
            if !self.unwatch(&session) {
                return false;
            }
        }
        true
    }

    fn queue_request(&mut self, session: &Rc<Session>) {
        if session.pending.get().is_some() && session.memory.gate().load().phase == Phase::Posted {
            // The last request has run, then, and the report of that is waiting.
            self.read_attended_reports();
            if session.pending.get().is_some()
                && session.memory.gate().load().phase == Phase::Posted
            {
                return self.close_session(session);
            }
        }
        let generation = session.next_generation();
        if session.closed.get()
            || session.pending.get().is_some()
            || !session.memory.gate().queue(generation)
        {
            return;
        }
        session.generation.set(generation);
        self.last_request += 1;
        let (id, user) = (self.last_request, session.grant.account.user.uid);
        session.pending.set(Some((id, self.now)));
        self.pending.insert(id, session.clone());
        self.watch(session);
        let Session {
            pool,
            min_version,
            nested,
            ..
        } = **session;
        self.policy.class(pool.tp.class).arrive(Request {
            id,
            user,
            pool,
            min_version,
            nested,
            arrived: self.now,
        });
    }

    pub(super) fn on_hang_up(&mut self, id: SessionId) {
        if let Some(session) = self.sessions.open.get(&id).cloned() {
            self.close_session(&session);
        }
    }

    /// A conversation under way finishes. A request that no shell has taken never runs here; if
    /// its caller is still there, it moves to a new session.
    pub(super) fn close_session(&mut self, session: &Rc<Session>) {
        if session.closed.replace(true) {
            return;
        }
        session.memory.gate().retire();
        session.wake_caller();
        self.sessions.open.remove(&session.id);
        self.poller.remove(&session.socket);
        if let Some(doorbell) = self.sessions.doorbells.get_mut(&session.seat.uid()) {
            doorbell.sessions -= 1;
        }
        self.sessions
            .next_sweep
            .get_or_insert(self.now + SWEEP_INTERVAL);
        if let Some((request, _)) = session.pending.get()
            && self.policy.class(session.pool.tp.class).withdraw(request)
        {
            self.forget_request(request);
        }
        for shell in session.shells.take() {
            self.detach(shell, session.id);
        }
    }

    pub(super) fn forget_request(&mut self, request: RequestId) -> Option<(Rc<Session>, Time)> {
        let session = self.pending.remove(&request)?;
        let (_, arrived) = session.pending.take()?;
        Some((session, arrived))
    }

    pub(super) fn close_sessions(&mut self, chosen: impl Fn(&Self, &Session) -> bool) {
        let sessions: Vec<_> = self
            .sessions
            .open
            .values()
            .filter(|session| chosen(self, session))
            .cloned()
            .collect();
        for session in sessions {
            self.close_session(&session);
        }
    }

    /// Makes room for many at once, since finding them takes a pass over all. False if none is idle.
    fn close_longest_idle(&mut self) -> bool {
        let mut sessions: Vec<_> = self.sessions.open.values().cloned().collect();
        sessions.sort_unstable_by_key(|session| session.last_used.get());
        let idle = sessions
            .iter()
            .filter(|session| session.memory.gate().retire_if_idle());
        idle.take(sessions.len() / 16 + 1)
            .map(|session| self.close_session(session))
            .count()
            > 0
    }

    pub(super) fn sweep_idle_sessions(&mut self) {
        let (mut heavy, mut recent) = (Vec::new(), false);
        for session in self.sessions.open.values() {
            match self.now.saturating_sub(session.last_used.get()) {
                idle if idle < SWEEP_INTERVAL => recent = true,
                _ if session.memory.has_grown() && session.memory.gate().retire_if_idle() => {
                    heavy.push(session.clone())
                }
                _ => {}
            }
        }
        self.sessions.discard_rings(&heavy);
        for session in heavy {
            self.close_session(&session);
        }
        self.sessions.doorbells.retain(|_, doorbell| {
            if doorbell.sessions == 0 {
                self.poller.remove(&doorbell.ours);
            }
            doorbell.sessions > 0
        });
        self.sessions.next_sweep = recent.then_some(self.now + SWEEP_INTERVAL);
    }
}
