//! How a shell comes by its next request: an offer from the dispatcher, or a follow-on.
//!
//! A follow-on is the next request of the session just served. While nobody else waits, the
//! dispatcher lets the shell take it directly, which spares two trips through a third process.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use multitrans_os::socket;
use multitrans_protocol::bell::Mark;
use multitrans_protocol::control;
use multitrans_protocol::gate::{GateState, Generation, Phase, Standby};
use multitrans_protocol::link::{Attachment, MOST_PACKET, Order, Report, SessionId};
use multitrans_protocol::patience::Patience;
use multitrans_protocol::session::{SessionMemory, Side};
use rustix::event::{PollFd, PollFlags};

use crate::persona::{Persona, Wardrobe};
use crate::reporter::Reporter;
use crate::{ErrorKind, Result};

/// A session that the dispatcher has given this shell.
#[derive(Debug)]
pub struct Attached {
    pub id: SessionId,
    pub memory: Arc<SessionMemory>,
    pub socket: OwnedFd,
    /// `None` for requests without a user.
    pub persona: Option<Arc<Persona>>,
}

/// A request that this shell may try to take.
pub struct Candidate {
    pub session: Arc<Attached>,
    generation: Generation,
    pub follow_on: bool,
}

#[derive(Debug)]
pub struct Intake {
    sessions: HashMap<SessionId, Arc<Attached>>,
    /// Packets that were read on the way to a wake-up, ahead of their `Order::Attach`.
    arrived: VecDeque<(Attachment, Vec<OwnedFd>)>,
    packet: Vec<u8>,
    /// The session last served, for which the shell may be standing by.
    last: Option<(Arc<Attached>, Generation)>,
    patience: Patience,
    mark: Mark,
    pub must_end: bool,
}

impl Intake {
    pub fn new() -> Self {
        Self {
            sessions: HashMap::new(),
            arrived: VecDeque::new(),
            packet: vec![0; MOST_PACKET],
            last: None,
            patience: Patience::default(),
            mark: Mark::default(),
            must_end: false,
        }
    }

    /// Follows the dispatcher's orders up to the next request, if there is one. Does not wait.
    pub fn next(
        &mut self,
        reporter: &mut Reporter,
        wardrobe: &mut Wardrobe,
    ) -> Result<Option<Candidate>> {
        self.mark = reporter.link.own_bell().mark();
        while !self.must_end {
            match reporter.link.receive()? {
                Some(Order::Attach) => self.attach(reporter, wardrobe)?,
                Some(Order::Detach(id)) => {
                    self.sessions.remove(&id);
                    if self
                        .last
                        .as_ref()
                        .is_some_and(|(session, _)| session.id == id)
                    {
                        self.stand_down(reporter);
                    }
                    reporter.report(Report::Detached(id));
                }
                Some(Order::Offer(id, generation)) => {
                    self.stand_down(reporter);
                    let session = self.sessions.get(&id).cloned();
                    let session = session.ok_or_else(|| {
                        ErrorKind::Protocol.because("an offer of an unknown session")
                    })?;
                    return Ok(Some(Candidate {
                        session,
                        generation,
                        follow_on: false,
                    }));
                }
                Some(Order::End) => self.must_end = true,
                None => return Ok(self.follow_on(reporter)),
            }
        }
        Ok(None)
    }

    fn follow_on(&mut self, reporter: &mut Reporter) -> Option<Candidate> {
        let (session, generation) = self.last.as_ref()?;
        let gate = session.memory.gate().load();
        if !gate.is_kept_for(*generation) || !reporter.may_follow_on() {
            self.stand_down(reporter);
            return None;
        }
        (gate.phase == Phase::Posted).then(|| Candidate {
            session: session.clone(),
            generation: *generation,
            follow_on: true,
        })
    }

    /// False if the request has been withdrawn, or given to another shell.
    pub fn take(&mut self, candidate: &Candidate, reporter: &mut Reporter) -> bool {
        let Candidate {
            session,
            generation,
            follow_on,
        } = candidate;
        let gate = session.memory.gate();
        let before = if *follow_on {
            gate.follow_on(*generation)
        } else {
            gate.take(*generation)
        };
        match before {
            Some(GateState { wants_receipt, .. }) => {
                if wants_receipt && session.memory.bell(Side::Caller).ring() {
                    socket::wake(&session.socket);
                }
                self.last = Some((session.clone(), *generation));
            }
            None if *follow_on => self.stand_down(reporter),
            None => reporter.report(Report::Skipped(session.id)),
        }
        before.is_some()
    }

    /// Stops standing by. A request that was left for this shell goes to the dispatcher.
    pub fn stand_down(&mut self, reporter: &mut Reporter) {
        if let Some((session, generation)) = self.last.take()
            && let Some(before) = session.memory.gate().stand_by(generation, Standby::None)
            && before.phase == Phase::Posted
        {
            reporter.report(Report::PassedOn(session.id));
        }
    }

    /// Returns true if [`Self::next`] is worth calling again.
    pub fn wait_actively(&mut self, reporter: &Reporter) -> bool {
        let (bell, mark) = (reporter.link.own_bell(), self.mark);
        let gate = self.last.as_ref().map(|(session, _)| session.memory.gate());
        self.patience.wait(|| {
            bell.mark() != mark || gate.is_some_and(|gate| gate.load().phase == Phase::Posted)
        })
    }

    /// Sleeps until there may be work, `events` is readable, a signal comes or `timeout` passes.
    pub fn sleep(
        &mut self,
        reporter: &mut Reporter,
        events: Option<BorrowedFd<'_>>,
        timeout: Option<Duration>,
    ) -> Result<()> {
        let kept = self.set_standby(Standby::Asleep);
        let (mut ordered, mut called) = (false, false);
        if kept.is_none_or(|gate| gate.phase != Phase::Posted)
            && reporter.link.own_bell().arm(self.mark)
        {
            let link = reporter.socket.as_fd();
            let session = self
                .last
                .as_ref()
                .map(|(session, _)| session.socket.as_fd());
            let all = [Some(link), session, events];
            let mut descriptors: Vec<_> = all
                .into_iter()
                .flatten()
                .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN))
                .collect();
            socket::poll(&mut descriptors, timeout)?;
            ordered = !descriptors[0].revents().is_empty();
            called = session.is_some() && !descriptors[1].revents().is_empty();
            reporter.link.own_bell().disarm();
        }
        // Only while the gate says `Asleep` are the bytes on the socket sure to be ours.
        if let Some((session, _)) = self.last.as_ref().filter(|_| called) {
            socket::absorb_wakes(&session.socket);
        }
        let posted = self
            .set_standby(Standby::Awake)
            .is_some_and(|gate| gate.phase == Phase::Posted);
        if called && !posted {
            // The caller has hung up, or wakes us for nothing.
            self.stand_down(reporter);
        }
        if ordered {
            self.read_packet(reporter)?;
        }
        Ok(())
    }

    fn set_standby(&mut self, standby: Standby) -> Option<GateState> {
        let (session, generation) = self.last.as_ref()?;
        let before = session.memory.gate().stand_by(*generation, standby);
        if before.is_none() {
            self.last = None;
        }
        before
    }

    /// Returns false if none was waiting.
    fn read_packet(&mut self, reporter: &Reporter) -> Result<bool> {
        let mut descriptors = Vec::new();
        match socket::receive(&reporter.socket, &mut self.packet, &mut descriptors) {
            Ok(0) => self.must_end = true,
            Ok(1) => {}
            Ok(length) => self
                .arrived
                .push_back((control::decode(&self.packet[..length])?, descriptors)),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(false),
            Err(error) => return Err(error.into()),
        }
        Ok(!self.must_end)
    }

    fn attach(&mut self, reporter: &Reporter, wardrobe: &mut Wardrobe) -> Result<()> {
        while self.arrived.is_empty() && self.read_packet(reporter)? {}
        let missing = || ErrorKind::Protocol.because("a session did not arrive");
        let (Attachment { session: id, user }, descriptors) =
            self.arrived.pop_front().ok_or_else(missing)?;
        let [memory, socket] = <[OwnedFd; 2]>::try_from(descriptors).map_err(|_| missing())?;
        let memory = Arc::new(SessionMemory::map(memory.as_fd())?);
        let persona = user.map(|user| wardrobe.prepare(user));
        self.sessions.insert(
            id,
            Arc::new(Attached {
                id,
                memory,
                socket,
                persona,
            }),
        );
        Ok(())
    }
}
