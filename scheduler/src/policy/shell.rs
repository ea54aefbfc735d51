//! What the policy knows of one shell.

use std::collections::VecDeque;
use std::time::Duration;

use multitrans_protocol::link::Leave;

use super::enforcement::CLEAN_UP_TIME;
use super::{Kind, Pool, Request, RequestId, ShellId, Time, Tp, Uid};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Starting,
    /// Waiting for work.
    Ready,
    /// Doing work of its own.
    Away,
    Running(Run),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    pub request: RequestId,
    pub user: Uid,
    /// Since when the shell has been waiting for the caller.
    pub silent_since: Option<Time>,
    pub interrupted_at: Option<Time>,
    /// The shell's CPU time when it was first measured during this run.
    pub cpu_base: Option<Duration>,
}

#[derive(Debug)]
pub struct Offer {
    pub request: Request,
    pub at: Time,
    pub recalling: bool,
}

#[derive(Debug)]
pub struct Shell {
    pub id: ShellId,
    pub pool: Pool,
    /// The TP as it was when the shell started.
    pub tp: Tp,
    pub phase: Phase,
    /// When the phase began.
    pub since: Time,
    pub born: Time,
    pub offers: VecDeque<Offer>,
    pub last_user: Option<Uid>,
    pub served: u64,
    /// How many conversations it may serve in all.
    pub quota: u64,
    pub expires: Option<Time>,
    pub leave: Leave,
    /// It serves on until a replacement is ready.
    pub outdated: bool,
    /// When it was told to end.
    pub ending: Option<Time>,
    /// When it last finished a conversation.
    pub finished: Option<Time>,
    /// When it last took on the identity of `last_user`.
    pub exposed: Option<Time>,
    pub killed: bool,
    pub unreachable: bool,
    /// When it was last measured, and how many conversations it had served then.
    pub measured: (Time, u64),
}

impl Shell {
    pub fn new(id: ShellId, pool: Pool, tp: &Tp, now: Time) -> Self {
        // Up to a tenth early, so that shells which start together do not end together.
        let jitter = (id.0.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as u32 % 101;
        let quota = match (tp.kind, tp.recycle.conversations) {
            (Kind::OneShot, _) => 1,
            (_, Some(count)) => count - (u128::from(count) * u128::from(jitter) / 1000) as u64,
            (_, None) => u64::MAX,
        };
        Self {
            id,
            pool,
            tp: tp.clone(),
            phase: Phase::Starting,
            since: now,
            born: now,
            offers: VecDeque::new(),
            last_user: None,
            served: 0,
            quota,
            expires: tp.recycle.age.map(|age| now + age - age / 1000 * jitter),
            leave: Leave::default(),
            outdated: false,
            ending: None,
            finished: None,
            exposed: None,
            killed: false,
            unreachable: false,
            measured: (now, 0),
        }
    }

    pub fn enter(&mut self, phase: Phase, now: Time) {
        if self.run().is_some() {
            self.finished = Some(now);
        }
        (self.phase, self.since) = (phase, now);
    }

    pub fn run(&self) -> Option<&Run> {
        match &self.phase {
            Phase::Running(run) => Some(run),
            Phase::Starting | Phase::Ready | Phase::Away => None,
        }
    }

    pub fn run_mut(&mut self) -> Option<&mut Run> {
        match &mut self.phase {
            Phase::Running(run) => Some(run),
            Phase::Starting | Phase::Ready | Phase::Away => None,
        }
    }

    pub fn is_live(&self) -> bool {
        self.ending.is_none()
    }

    /// It was told to end long ago, and no honest shell would begin more work.
    pub fn has_overstayed(&self, now: Time) -> bool {
        self.ending
            .is_some_and(|ending| ending + CLEAN_UP_TIME < now)
    }

    pub fn is_idle(&self) -> bool {
        self.phase == Phase::Ready && self.offers.is_empty() && self.is_live()
    }

    /// Whether it can serve `request`, now or when it is free.
    pub fn fits(&self, request: &Request) -> bool {
        self.pool == request.pool
            && self.is_live()
            && !self.unreachable
            && self.tp.version >= request.min_version
            && self.served + (self.offers.len() as u64) < self.quota
    }

    pub fn works_for(&self, user: Uid) -> bool {
        // A user can make their own shell claim to be busy.
        let is_kept_busy = self.pool.owner.is_some() && self.phase == Phase::Away && self.is_live();
        (is_kept_busy && self.last_user == Some(user))
            || self.run().is_some_and(|run| run.user == user)
            || self.offers.iter().any(|offer| offer.request.user == user)
    }

    /// Whose identity it will have after its offers.
    pub fn final_user(&self) -> Option<Uid> {
        let last_offer = self.offers.back();
        last_offer
            .map(|offer| offer.request.user)
            .or(self.last_user)
    }

    /// How many users' turns would be under way or lined up, with a further request of `user`.
    pub fn turns_with(&self, user: Uid) -> usize {
        let lined_up = self.offers.iter().map(|offer| offer.request.user);
        let users = self.run().map(|run| run.user).into_iter().chain(lined_up);
        let mut last = None;
        (users.chain([user]))
            .filter(|&user| last.replace(user) != Some(user))
            .count()
    }

    pub fn take_offer(&mut self, request: RequestId) -> Option<Request> {
        let index = self
            .offers
            .iter()
            .position(|offer| offer.request.id == request)?;
        self.offers.remove(index).map(|offer| offer.request)
    }
}
