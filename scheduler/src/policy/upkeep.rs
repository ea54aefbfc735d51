//! Keeps a class's set of shells right: shrinks, recycles, rolls and refills it.

use std::time::Duration;

use multitrans_protocol::link::Leave;
use rustc_hash::FxHashMap;

use super::class::{Class, TpState};
use super::placement::MOST_LINED_UP;
use super::shell::{Phase, Shell};
use super::{Action, Kind, Pool, Time};

/// A launcher is cheap to start again.
const LAUNCHER_IDLE_TIMEOUT: Duration = Duration::from_secs(2);

impl Class {
    pub(super) fn retire_shells(&mut self, now: Time) {
        let mut live = self.shells.iter().filter(|shell| shell.is_live()).count();
        for index in 0..self.shells.len() {
            if self.shells[index].is_live() && self.should_end(index, live, now) {
                let id = self.shells[index].id;
                self.end_shells(now, |shell| shell.id == id);
                live -= 1;
            }
        }
    }

    fn should_end(&mut self, index: usize, live: usize, now: Time) -> bool {
        let shell = &self.shells[index];
        let (kind, idle, since) = (shell.tp.kind, shell.is_idle(), shell.since);
        // One that outlives its age while it starts still serves once.
        if let Some(expires) = shell.expires.filter(|_| {
            shell.phase != Phase::Starting && (kind == Kind::Shared || shell.served > 0)
        }) && self.is_due(expires, now)
        {
            self.shells[index].outdated = true;
        }
        let shell = &self.shells[index];
        let unwanted = || shell.offers.is_empty() && !self.queue.has_demand_for(shell.pool);
        if shell.served >= shell.quota
            || (shell.outdated && kind != Kind::Shared)
            || ((self.stopping || self.draining || kind == Kind::OneShot) && unwanted())
            || (idle && live > self.settings.max as usize)
        {
            return true;
        }
        let timeout = match kind {
            Kind::Launcher => self.settings.shell_idle_timeout.min(LAUNCHER_IDLE_TIMEOUT),
            Kind::Shared | Kind::PerUser | Kind::OneShot => self.settings.shell_idle_timeout,
        };
        idle && (live > self.settings.min as usize || kind != Kind::Shared)
            && self.is_due(since + timeout, now)
    }

    /// Its replacement is ready, or needs its place.
    pub(super) fn end_one_outdated(&mut self, pool: Pool, now: Time) {
        let outdated = self
            .shells
            .iter()
            .filter(|shell| shell.pool == pool && shell.outdated);
        if let Some(id) = outdated
            .max_by_key(|shell| shell.is_idle())
            .map(|shell| shell.id)
        {
            self.end_shells(now, |shell| shell.id == id);
        }
    }

    pub(super) fn replenish(&mut self, now: Time) {
        if !self.stopping && !self.draining {
            self.roll(now);
            self.fill_to_min(now);
        }
    }

    /// Replaces each pool's outdated shells one by one, starting the new one first if there is room.
    fn roll(&mut self, now: Time) {
        for index in 0..self.shells.len() {
            let Shell {
                pool,
                outdated: true,
                ..
            } = self.shells[index]
            else {
                continue;
            };
            let in_pool = || self.shells.iter().filter(|shell| shell.pool == pool);
            if in_pool().any(|shell| shell.phase == Phase::Starting) || !self.may_start(pool, now) {
                continue;
            }
            let leaving = |shell: &Shell| !shell.is_live() && shell.run().is_none();
            if self.has_room() {
                self.start_shell(pool, None, now);
            } else if !self
                .shells
                .iter()
                .any(|shell| leaving(shell) || (shell.pool == pool && !shell.is_live()))
            {
                self.end_one_outdated(pool, now);
            }
        }
    }

    fn fill_to_min(&mut self, now: Time) {
        while self.has_room()
            && self.shells.iter().filter(|shell| shell.is_live()).count()
                < self.settings.min as usize
        {
            let shared = self
                .tps
                .values()
                .filter(|state| state.tp.kind == Kind::Shared);
            let mut pools: Vec<Pool> = shared
                .map(|state| Pool {
                    tp: state.tp.id,
                    owner: None,
                })
                .collect();
            pools.retain(|&pool| self.may_start(pool, now));
            let size = |pool: &Pool| {
                self.shells
                    .iter()
                    .filter(|shell| shell.pool == *pool)
                    .count()
            };
            let Some(smallest) = pools.into_iter().min_by_key(size) else {
                return;
            };
            self.start_shell(smallest, None, now);
        }
    }

    /// A shell may take its last callers' next requests by itself only while nobody else waits.
    pub(super) fn grant_follow_ons(&mut self) {
        let open = self.queue.is_empty() && !self.draining && !self.stopping;
        let cap = self.running_cap();
        // An idle shell that may follow on counts as its last user's, or they could exceed the cap.
        let mut occupied = FxHashMap::default();
        let mut occupy = |user| {
            *occupied
                .entry(user)
                .and_modify(|count| *count += 1)
                .or_insert(1)
        };
        let tight = open && self.shells.len() > cap;
        for shell in self.shells.iter().filter(|_| tight) {
            shell
                .offers
                .back()
                .map(|offer| offer.request.user)
                .or(shell.run().map(|run| run.user))
                .map(&mut occupy);
        }
        for shell in &mut self.shells {
            let over_cap = tight
                && shell.run().is_none()
                && shell.offers.is_empty()
                && shell.last_user.is_some_and(|user| occupy(user) > cap);
            let state = self.tps.get(&shell.pool.tp);
            let quick = state.map_or(0, TpState::look_ahead);
            // Whom a shell follows on for must be known, if that could put them over the cap.
            let sessions = if tight && shell.pool.owner.is_none() {
                1
            } else {
                quick.max(1)
            };
            let leave = match open && shell.is_live() && shell.offers.len() <= sessions && !over_cap
            {
                true => Leave {
                    // Offers that are made before its follow-ons are heard of must still fit.
                    conversations: shell.quota.saturating_sub(MOST_LINED_UP as u64),
                    sessions: sessions as u64,
                    users: state.map_or(1, TpState::users_ahead) as u64,
                },
                false => Leave::default(),
            };
            if std::mem::replace(&mut shell.leave, leave) != leave {
                let shell = shell.id;
                self.actions.push(Action::Allow { shell, leave });
            }
        }
    }
}
