//! How a shell comes by its next request: an offer from the dispatcher, or a follow-on, which is
//! the next request of one of its [`Regulars`].

use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use multitrans_os::private::PrivateFd;
use multitrans_os::socket;
use multitrans_protocol::bell::Mark;
use multitrans_protocol::control;
use multitrans_protocol::gate::{GateState, Generation};
use multitrans_protocol::link::{Attachment, MOST_PACKET, Order, Report, SessionId};
use multitrans_protocol::patience::Patience;
use multitrans_protocol::session::{SessionMemory, Side};
use rustix::event::{PollFd, PollFlags};

use crate::persona::{Persona, Wardrobe};
use crate::regulars::Regulars;
use crate::reporter::Reporter;
use crate::{ErrorKind, Result};

/// A session that the dispatcher has given this shell.
#[derive(Debug)]
pub struct Attached {
    pub id: SessionId,
    pub memory: Arc<SessionMemory>,
    pub socket: PrivateFd,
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
    arrived: VecDeque<(Attachment, Vec<PrivateFd>)>,
    packet: Vec<u8>,
    regulars: Regulars,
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
            regulars: Regulars::default(),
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
                    self.regulars.release(id, reporter);
                    reporter.report(Report::Detached(id));
                }
                Some(Order::Offer(id, generation)) => {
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
        if !reporter.may_follow_on() {
            self.stand_down(reporter);
        }
        let (session, generation) = self.regulars.posted()?;
        Some(Candidate {
            session,
            generation,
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
                self.regulars.serve(session, *generation, reporter);
            }
            None if *follow_on => self.regulars.release(session.id, reporter),
            None => reporter.report(Report::Skipped(session.id)),
        }
        before.is_some()
    }

    /// Whether any caller may send its next request straight here.
    pub fn stands_by(&self) -> bool {
        !self.regulars.is_empty()
    }

    /// Stops standing by for any session.
    pub fn stand_down(&mut self, reporter: &mut Reporter) {
        self.regulars.release_all(reporter);
    }

    pub fn share_core(&mut self, now: Duration) {
        self.patience.share_core(now);
    }

    /// Returns true if [`Self::next`] is worth calling again.
    pub fn wait_actively(&mut self, reporter: &Reporter) -> bool {
        let (bell, mark) = (reporter.link.own_bell(), self.mark);
        self.patience
            .wait(|| bell.mark() != mark || self.regulars.any_posted())
    }

    /// Sleeps until there may be work, `events` is readable, a signal comes or `timeout` passes.
    pub fn sleep(
        &mut self,
        reporter: &mut Reporter,
        events: Option<BorrowedFd<'_>>,
        timeout: Option<Duration>,
    ) -> Result<()> {
        let mut readable = Vec::new();
        if self.regulars.doze() && reporter.link.own_bell().arm(self.mark) {
            let all = [reporter.socket.as_fd()].into_iter();
            let all = all.chain(self.regulars.sockets()).chain(events);
            let mut descriptors =
                Vec::from_iter(all.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)));
            socket::poll(&mut descriptors, timeout)?;
            readable.extend(descriptors.iter().map(|fd| !fd.revents().is_empty()));
            reporter.link.own_bell().disarm();
        }
        let (&ordered, called) = readable.split_first().unwrap_or((&false, &[]));
        self.regulars.rise(called, reporter);
        if ordered {
            self.read_packet(reporter)?;
        }
        Ok(())
    }

    /// Returns false if none was waiting.
    fn read_packet(&mut self, reporter: &Reporter) -> Result<bool> {
        let mut descriptors = Vec::new();
        match socket::receive(&reporter.socket, &mut self.packet, &mut descriptors) {
            Ok(0) => self.must_end = true,
            Ok(1) => {}
            Ok(length) => {
                let descriptors = descriptors.into_iter().map(PrivateFd::from).collect();
                let attachment = control::decode(&self.packet[..length])?;
                self.arrived.push_back((attachment, descriptors));
            }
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
        let [memory, socket] = <[PrivateFd; 2]>::try_from(descriptors).map_err(|_| missing())?;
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
