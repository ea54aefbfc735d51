//! Waits actively for a few microseconds, but only while that pays.
//!
//! Sleeping and waking cost more than a whole conversation, so a short active wait is a large
//! gain between busy partners. It is a loss when the answer comes late, and a far larger one when
//! yielding hands the core to a stranger for a whole time slice. Both are noticed and remembered.

use std::time::Duration;

use multitrans_os::clock;

/// The longest active wait.
const BUDGET: Duration = Duration::from_micros(50);
/// How many yields a wait may make whatever they take, since others did useful work meanwhile.
const FREE_YIELDS: u32 = 8;
const MOST_SKIPS: u32 = 64;
/// How long a process that is never out of work keeps the core from its partners.
const TURN: Duration = Duration::from_micros(100);

/// A yield this long is past what cooperating processes cause each other: a stranger had the core.
const LOST_SLICE: Duration = Duration::from_millis(1);
/// Any host has its hiccups. This much lost time is forgiven, and an eighth of the time between.
const FORGIVEN: Duration = Duration::from_millis(8);
const FORGIVEN_SHARE: u32 = 8;
const FIRST_ABSTENTION: Duration = Duration::from_millis(50);
const LONGEST_ABSTENTION: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub struct Patience {
    /// How many coming waits go straight to sleep, and how many will after the next miss.
    skips: u32,
    next_skips: u32,
    last_wait: Duration,
    /// Time lost to strangers, less what has been forgiven.
    debt: Duration,
    abstention: Duration,
    abstain_until: Duration,
}

impl Patience {
    /// Polls `ready`. Returns false when the caller should go to sleep instead.
    #[inline]
    pub fn wait(&mut self, mut ready: impl FnMut() -> bool) -> bool {
        let start = clock::now();
        self.last_wait = start;
        if self.skips > 0 || start < self.abstain_until {
            self.skips = self.skips.saturating_sub(1);
            return ready();
        }
        let mut yields = 0;
        while self.last_wait - start < BUDGET || yields < FREE_YIELDS {
            if ready() {
                self.next_skips = 0;
                return true;
            }
            yields += 1;
            if !self.give_way() {
                return ready();
            }
        }
        self.skips = self.next_skips;
        self.next_skips = (self.next_skips * 2 + 1).min(MOST_SKIPS);
        ready()
    }

    /// Between pieces of work. Without this, partners on the same core would take us for a stranger.
    #[inline]
    pub fn share_core(&mut self, now: Duration) {
        if now > self.last_wait + TURN && now >= self.abstain_until {
            self.last_wait = now;
            self.give_way();
        }
    }

    /// Yields. False if a stranger had the core.
    #[inline]
    fn give_way(&mut self) -> bool {
        std::thread::yield_now();
        let before = std::mem::replace(&mut self.last_wait, clock::now());
        let is_lost = self.last_wait - before > LOST_SLICE;
        if is_lost {
            self.note_lost_slice(before, self.last_wait);
        }
        !is_lost
    }

    #[cold]
    fn note_lost_slice(&mut self, from: Duration, to: Duration) {
        let calm = from.saturating_sub(self.abstain_until);
        self.debt = self.debt.saturating_sub(calm / FORGIVEN_SHARE);
        if self.debt.is_zero() {
            self.abstention = Duration::ZERO;
        }
        self.debt += (to - from).min(FORGIVEN / 2);
        self.abstain_until = to;
        if self.debt > FORGIVEN {
            self.debt = FORGIVEN;
            self.abstention = (self.abstention * 4).clamp(FIRST_ABSTENTION, LONGEST_ABSTENTION);
            self.abstain_until += self.abstention;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share of ten seconds that is lost, if a stranger takes 4 ms after each `calm` of yielding.
    fn lost_and_abstained(calm: Duration) -> (f64, f64) {
        let (slice, end) = (Duration::from_millis(4), Duration::from_secs(10));
        let mut patience = Patience::default();
        let [mut now, mut lost, mut abstained] = [Duration::ZERO; 3];
        while now < end {
            patience.note_lost_slice(now + calm, now + calm + slice);
            lost += slice;
            abstained += patience.abstain_until - (now + calm + slice);
            now = patience.abstain_until;
        }
        (lost.div_duration_f64(now), abstained.div_duration_f64(now))
    }

    #[test]
    fn busy_neighbours_cost_little_and_hiccups_change_nothing() {
        assert!(lost_and_abstained(Duration::from_millis(1)).0 < 0.01);
        assert_eq!(lost_and_abstained(Duration::from_millis(50)).1, 0.0);
    }
}
