//! The sessions that a shell stands by for, and whose requests it takes without an offer.
//!
//! That spares two trips through the dispatcher, which allows it only while nobody waits in the
//! queue, and for no more sessions than the shell can serve in a moment. A caller who is kept
//! waiting all the same tells the dispatcher.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use multitrans_os::socket;
use multitrans_protocol::gate::{Generation, Phase, Standby};
use multitrans_protocol::link::{Leave, Report, SessionId};

use crate::intake::Attached;
use crate::reporter::Reporter;

#[derive(Debug)]
struct Regular {
    session: Arc<Attached>,
    /// Its uid and its session's id.
    place: (Option<u32>, SessionId),
    generation: Generation,
    /// Higher for one that was served later.
    served: u64,
    /// Its caller has no other way to reach the dispatcher, so it must not wait behind another.
    announced: bool,
    /// It has woken the shell for nothing since it was served.
    cried_wolf: bool,
}

#[derive(Debug, Default)]
pub struct Regulars {
    /// By uid, so that a round takes one switch of identity for each user.
    list: Vec<Regular>,
    /// Where the round goes on.
    next: usize,
    served: u64,
}

impl Regulars {
    /// The next session, in turn, that has a request.
    pub fn posted(&mut self) -> Option<(Arc<Attached>, Generation)> {
        for _ in 0..self.list.len() {
            let index = self.next % self.list.len();
            let regular = &self.list[index];
            let gate = regular.session.memory.gate().load();
            if !gate.is_kept_for(regular.generation) {
                self.list.remove(index);
                self.next = index;
                continue;
            }
            self.next = index + 1;
            if gate.phase == Phase::Posted {
                return Some((regular.session.clone(), regular.generation));
            }
        }
        None
    }

    pub fn is_empty(&self) -> bool {
        self.list.is_empty()
    }

    pub fn any_posted(&self) -> bool {
        let is_posted = |one: &Regular| one.session.memory.gate().load().phase == Phase::Posted;
        self.list.iter().any(is_posted)
    }

    /// The shell has taken a request of `session`.
    pub fn serve(&mut self, session: &Arc<Attached>, generation: Generation, to: &mut Reporter) {
        self.served += 1;
        let place = (
            session.persona.as_ref().map(|persona| persona.user.uid),
            session.id,
        );
        let regular = Regular {
            session: session.clone(),
            place,
            generation,
            served: self.served,
            announced: false,
            cried_wolf: false,
        };
        match self.list.binary_search_by_key(&place, |other| other.place) {
            Ok(index) => self.list[index] = regular,
            Err(index) => self.list.insert(index, regular),
        }
        self.release_if(to, |other| other.announced);
        while self.list.len() > 1 && self.exceeds(to.link.leave()) {
            let oldest = self.list.iter().map(|other| other.served).min();
            self.release_if(to, |other| Some(other.served) == oldest);
        }
    }

    fn exceeds(&self, leave: Leave) -> bool {
        let users = self.list.chunk_by(|a, b| a.place.0 == b.place.0);
        self.list.len() as u64 > leave.sessions || users.count() as u64 > leave.users
    }

    pub fn release(&mut self, session: SessionId, to: &mut Reporter) {
        self.release_if(to, |regular| regular.session.id == session);
    }

    pub fn release_all(&mut self, to: &mut Reporter) {
        self.release_if(to, |_| true);
    }

    /// A request that was left for this shell goes to the dispatcher.
    fn release_if(&mut self, to: &mut Reporter, chosen: impl Fn(&Regular) -> bool) {
        for regular in self.list.extract_if(.., |regular| chosen(regular)) {
            let gate = regular.session.memory.gate();
            let before = gate.stand_by(regular.generation, Standby::None);
            if before.is_some_and(|gate| gate.phase == Phase::Posted) {
                to.report(Report::PassedOn(regular.session.id));
            }
        }
    }

    /// Has callers wake the shell from now on. False if one has a request already.
    pub fn doze(&mut self) -> bool {
        let mut quiet = true;
        self.list.retain(|regular| {
            let gate = regular.session.memory.gate();
            let before = gate.stand_by(regular.generation, Standby::Asleep);
            quiet &= before.is_none_or(|gate| gate.phase != Phase::Posted);
            before.is_some()
        });
        quiet
    }

    pub fn sockets(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        (self.list.iter()).map(|regular| regular.session.socket.as_fd())
    }

    /// Undoes [`Self::doze`]. `called` says which of [`Self::sockets`] were readable.
    pub fn rise(&mut self, called: &[bool], to: &mut Reporter) {
        let mut nuisances = Vec::new();
        for (index, regular) in self.list.iter_mut().enumerate() {
            let called = called.get(index) == Some(&true);
            // Only while the gate says `Asleep` are the bytes on the socket sure to be ours.
            if called {
                socket::absorb_wakes(&regular.session.socket);
            }
            let gate = regular.session.memory.gate();
            let before = gate.stand_by(regular.generation, Standby::Awake);
            match before.filter(|gate| gate.phase == Phase::Posted) {
                Some(gate) => regular.announced = gate.announced,
                // The first may be a wake-up that came late. After that the caller has hung up.
                None if called && std::mem::replace(&mut regular.cried_wolf, true) => {
                    nuisances.push(regular.session.id);
                }
                None => {}
            }
        }
        self.release_if(to, |regular| nuisances.contains(&regular.session.id));
    }
}
