//! Gives waiting requests to shells, in turn by user, and finds shells for those left over.

use std::time::Duration;

use super::class::{Class, TpState};
use super::shell::{Offer, Phase, Shell};
use super::{Action, Kind, Pool, Request, ShellId, Time};

/// How much work, by the TP's recent pace, may be lined up behind a running conversation. It keeps
/// a quick shell busy between the dispatcher's turns; the order is settled only this far ahead.
const LOOK_AHEAD: Duration = Duration::from_micros(200);
pub const MOST_LINED_UP: usize = 32;
/// How many of one user's quick requests go together, to save identity switches.
const MOST_IN_A_TURN: usize = 8;
/// An offer that has waited this long behind other work is taken back.
pub const STALL: Duration = Duration::from_millis(1);
/// A request waits out a back-off this short, and is refused at once by a longer one.
const TOLERABLE_BACKOFF: Duration = Duration::from_secs(1);
/// A shell that takes longer than this to exit is no longer counted on to make room.
const PROMPT_EXIT: Duration = Duration::from_secs(1);

/// What earlier users in one walk of the queue have laid claim to.
#[derive(Default)]
struct Claims {
    /// Shells that are starting or ending.
    shells: Vec<ShellId>,
    /// Someone needs a busy shell to fall idle, so nothing more is lined up.
    next_idle_shell: bool,
    /// Someone has found no place in these pools, so later users can't lengthen their turns there.
    pools: Vec<Pool>,
}

impl TpState {
    /// How many requests may wait for one shell.
    pub(super) fn look_ahead(&self) -> usize {
        how_many_fit(self.pace)
    }

    /// How many users those may belong to. Where switches are slow, each shell keeps to a few.
    pub(super) fn users_ahead(&self) -> usize {
        how_many_fit(self.switch_time).max(1)
    }
}

fn how_many_fit(each: Duration) -> usize {
    let count = LOOK_AHEAD.as_nanos() as u64 / (each.as_nanos() as u64).max(1);
    (count as usize).min(MOST_LINED_UP)
}

impl Class {
    pub(super) fn place_requests(&mut self, now: Time) {
        let mut claims = Claims::default();
        self.crowded_out = None;
        let mut waiter = 0;
        while let Some(lanes) = self
            .queue
            .waiters()
            .get(waiter)
            .map(|waiter| waiter.lanes.len())
        {
            // A user who is served goes to the back, and the next one takes this index.
            if !(0..lanes).any(|lane| self.offer_from(waiter, lane, &claims, now)) {
                self.provide_for(waiter, &mut claims, now);
                waiter += 1;
            }
        }
        self.backlog_since = (!self.queue.is_empty()).then(|| self.backlog_since.unwrap_or(now));
        self.refuse_during_backoff(now);
    }

    fn offer_from(&mut self, waiter: usize, lane: usize, claims: &Claims, now: Time) -> bool {
        let first = self.queue.waiters()[waiter].lanes[lane][0];
        let Some(state) = self.tps.get(&first.pool.tp) else {
            return false;
        };
        let (look_ahead, most_users) = (state.look_ahead(), state.users_ahead());
        let is_claimed = claims.next_idle_shell || claims.pools.contains(&first.pool);
        let most_lined_up = match is_claimed || self.stopping {
            true => 0,
            false => look_ahead,
        };
        let has_room = |shell: &Shell| {
            let moving = shell.phase == Phase::Ready || now.saturating_sub(shell.since) < STALL;
            shell.phase != Phase::Starting
                && moving
                && shell.offers.len() < most_lined_up
                && shell.turns_with(first.user) <= most_users
        };
        let open = |shell: &Shell| shell.fits(&first) && (shell.is_idle() || has_room(shell));
        if !self.shells.iter().any(open) || self.is_held(&first, now) {
            return false;
        }
        let at_cap = self.shells_left_for(&first) == 0;
        let choices = self
            .shells
            .iter_mut()
            .filter(|shell| open(shell) && (!at_cap || shell.works_for(first.user)));
        // The one used last is warm, and leaves the others idle for long enough to end.
        let Some(shell) = choices.max_by_key(|shell| {
            let same_user = shell.final_user() == Some(first.user);
            (
                // Then a switch takes longer than the wait in a line.
                same_user && most_users == 1,
                shell.is_idle(),
                !shell.outdated,
                same_user,
                MOST_LINED_UP - shell.offers.len().min(MOST_LINED_UP),
                shell.since,
            )
        }) else {
            return false;
        };
        let mut taken = 0;
        self.queue.serve(waiter, lane, |request| {
            let accept =
                taken == 0 || (taken < MOST_IN_A_TURN && shell.fits(request) && has_room(shell));
            if accept {
                taken += 1;
                shell.offers.push_back(Offer {
                    request: *request,
                    at: now,
                    recalling: false,
                });
                self.actions.push(Action::Offer {
                    shell: shell.id,
                    request: request.id,
                });
            }
            accept
        })
    }

    /// Whether shells have died under this user so often that the request must wait.
    fn is_held(&mut self, request: &Request, now: Time) -> bool {
        let until = self
            .strikes
            .get(&(request.pool.tp, request.user))
            .map(|penalty| penalty.until);
        until.is_some_and(|until| !self.is_due(until, now))
    }

    fn shells_left_for(&self, request: &Request) -> usize {
        let occupied = self
            .shells
            .iter()
            .filter(|shell| shell.works_for(request.user))
            .count();
        (self.running_cap() + usize::from(request.nested)).saturating_sub(occupied)
    }

    /// How long a request waits for a busy shell before its response goal counts as at risk.
    fn patience(&self) -> Duration {
        self.settings.response_goal / 4
    }

    fn provide_for(&mut self, waiter: usize, claims: &mut Claims, now: Time) {
        let mut promised = 0;
        for lane in 0..self.queue.waiters()[waiter].lanes.len() {
            let lane = &self.queue.waiters()[waiter].lanes[lane];
            let (first, waiting) = (lane[0], lane.len());
            if self.is_held(&first, now) {
                continue;
            }
            let left = self.shells_left_for(&first);
            if left > 0 && !claims.pools.contains(&first.pool) {
                claims.pools.push(first.pool);
            }
            let wanted = waiting.min(left.saturating_sub(promised));
            promised += (0..wanted)
                .take_while(|_| self.provide_shell(&first, claims, now))
                .count();
        }
    }

    /// Sees to it that one more shell is on its way for `request`, if that is called for.
    fn provide_shell(&mut self, request: &Request, claims: &mut Claims, now: Time) -> bool {
        let Some(state) = self.tps.get(&request.pool.tp) else {
            return false;
        };
        let (kind, last_ready) = (state.tp.kind, state.last_ready);
        let fitting = || self.shells.iter().filter(|shell| shell.fits(request));
        let starting = || fitting().filter(|shell| shell.phase == Phase::Starting);
        if let Some(shell) = starting().find(|shell| !claims.shells.contains(&shell.id)) {
            claims.shells.push(shell.id);
            return true;
        }
        let (has, serving) = (fitting().count(), fitting().count() - starting().count());
        if matches!(kind, Kind::Shared | Kind::PerUser) && has > 0 {
            // Until one shell has started, nobody knows how long a start takes or how many it needs.
            let at_risk = self.backlog_since.unwrap_or(now).max(last_ready) + self.patience();
            // While requests keep finishing, a few more shells may do, so their number only doubles.
            let finished = fitting().filter_map(|shell| shell.finished).max();
            let may_grow = match finished.filter(|_| has >= 2 * serving) {
                Some(finished) => at_risk.max(finished + self.patience()),
                None => at_risk,
            };
            if serving == 0 || !self.is_due(may_grow, now) {
                return false;
            }
        }
        if !self.may_start(request.pool, now) {
            return false;
        }
        let shell = match self.has_room() {
            true => self.start_shell(request.pool, Some(request), now),
            false => self.make_room(request, has, claims, now),
        };
        claims.shells.extend(shell);
        shell.is_some()
    }

    /// Returns a shell that is ending, whose place `request` will get. Its pool `has` shells.
    fn make_room(
        &mut self,
        request: &Request,
        has: usize,
        claims: &mut Claims,
        now: Time,
    ) -> Option<ShellId> {
        let leaving = self
            .shells
            .iter()
            .filter(|shell| shell.run().is_none() && !claims.shells.contains(&shell.id));
        let leaving = leaving
            .filter_map(|shell| Some((shell.ending?.max(shell.since), shell.id)))
            .max();
        if let Some((since, shell)) = leaving
            && !self.is_due(since + PROMPT_EXIT, now)
        {
            return Some(shell);
        }
        let patience = self.patience();
        let overdue = self.is_due(request.arrived + patience, now);
        let mut victim: Option<(Time, ShellId)> = None;
        for shell in self
            .shells
            .iter()
            .filter(|shell| shell.is_live() && !shell.fits(request))
        {
            if !shell.is_idle() && (claims.next_idle_shell || !overdue) {
                continue;
            }
            let in_demand = !shell.is_idle() || self.queue.has_demand_for(shell.pool);
            let gives_way = match in_demand {
                false => overdue || now.saturating_sub(shell.since) >= patience,
                // It has served, and its pool would still be no worse off than ours.
                true => {
                    overdue && shell.served > 0 && (has == 0 || self.pool_size(shell) > has + 1)
                }
            };
            if gives_way && shell.is_idle() {
                victim = victim.into_iter().chain([(shell.since, shell.id)]).min();
            } else if gives_way {
                claims.next_idle_shell = true;
            }
        }
        let victim = victim.map(|(_, id)| id);
        match victim {
            Some(id) => self.end_shells(now, |shell| shell.id == id),
            None => self.crowded_out = self.crowded_out.or(Some(request.user)),
        }
        victim
    }

    fn pool_size(&self, of: &Shell) -> usize {
        self.shells
            .iter()
            .filter(|shell| shell.pool == of.pool && shell.is_live())
            .count()
    }

    fn refuse_during_backoff(&mut self, now: Time) {
        if self.queue.is_empty() {
            return;
        }
        let long = self
            .backoffs
            .iter()
            .filter(|(_, backoff)| backoff.penalty.until > now + TOLERABLE_BACKOFF);
        let long: Vec<_> = long
            .filter_map(|(&pool, backoff)| Some((pool, backoff.error.clone()?)))
            .collect();
        for (pool, error) in long {
            self.refuse_unservable(pool, &error);
        }
    }
}
