//! What admission, the dispatcher and the supervisor share of a diversion: one user's requests for
//! one TP, served by a process that the user has started.

use std::os::fd::OwnedFd;
use std::time::Duration;

use multitrans_protocol::link::Schedule;
use tokio::sync::{Mutex, mpsc, watch};

use crate::connections::ConnectionPermit;

/// Added to the TP's name in bills, logs and the audit trail, so that a developer's process is never
/// taken for the installed program. No profile's name has a space.
pub const NAME_SUFFIX: &str = " (dev)";
/// How many processes may wait to become the shell.
const MAX_CANDIDATES: usize = 4;
/// How long the dispatcher gets to remove the shell of a process that has ended.
const REMOVAL_WAIT: Duration = Duration::from_secs(2);

/// A process that asks to be the shell.
pub struct Candidate {
    pub connection: OwnedFd,
    pub pid: u32,
    pub _permit: ConnectionPermit,
}

#[derive(Debug, Default)]
struct State {
    has_ended: bool,
    /// The processes that the dispatcher holds as shells.
    pids: Vec<u32>,
    has_served: bool,
}

#[derive(Debug)]
pub struct Diversion {
    /// The schedule type that the process is told.
    pub schedule: Schedule,
    offers: mpsc::Sender<Candidate>,
    candidates: Mutex<mpsc::Receiver<Candidate>>,
    state: watch::Sender<State>,
}

impl Diversion {
    pub fn new(schedule: Schedule) -> Self {
        let (offers, candidates) = mpsc::channel(MAX_CANDIDATES);
        Self {
            schedule,
            offers,
            candidates: Mutex::new(candidates),
            state: watch::Sender::default(),
        }
    }

    /// Returns false if too many wait already.
    pub fn offer(&self, candidate: Candidate) -> bool {
        self.offers.try_send(candidate).is_ok()
    }

    /// Returns `None` once the diversion has ended.
    pub async fn next_candidate(&self) -> Option<Candidate> {
        tokio::select! {
            biased;
            () = self.ended() => None,
            candidate = async { self.candidates.lock().await.recv().await } => candidate,
        }
    }

    pub fn end(&self) {
        self.state.send_modify(|state| state.has_ended = true);
    }

    pub async fn ended(&self) {
        let _ = (self.state.subscribe().wait_for(|state| state.has_ended)).await;
    }

    pub fn shell_added(&self, pid: u32) {
        self.state.send_modify(|state| state.pids.push(pid));
    }

    pub fn shell_removed(&self, pid: u32, has_served: bool) {
        self.state.send_modify(|state| {
            if let Some(index) = state.pids.iter().position(|&known| known == pid) {
                state.pids.remove(index);
            }
            state.has_served |= has_served;
        });
    }

    pub fn has_shell(&self, pid: u32) -> bool {
        self.state.borrow().pids.contains(&pid)
    }

    /// Whether a shell has taken a request since this was last asked. Ask when its process has ended.
    pub async fn take_has_served(&self) -> bool {
        let mut state = self.state.subscribe();
        let removed = state.wait_for(|state| state.pids.is_empty());
        let _ = tokio::time::timeout(REMOVAL_WAIT, removed).await;
        let mut has_served = false;
        (self.state).send_modify(|state| has_served = std::mem::take(&mut state.has_served));
        has_served
    }
}
