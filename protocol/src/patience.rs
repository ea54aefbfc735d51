//! Waits actively for a few microseconds, but only while that pays.
//!
//! Sleeping and waking cost more than a whole conversation, so a short active wait is a large
//! gain between busy partners. It is a loss when the answer comes late, and a far larger one when
//! yielding hands the core to a stranger for a whole time slice. Both are noticed and remembered.

use std::time::Duration;

use multitrans_os::clock;

/// The longest active wait.
const BUDGET: Duration = Duration::from_micros(50);
/// A wait this long is past what cooperating processes cause each other: a stranger had the core.
const LOST_SLICE: Duration = Duration::from_micros(1000);
/// How many yields a wait may make whatever they take, since others did useful work meanwhile.
const FREE_YIELDS: u32 = 4;
/// After lost slices, the share of time that may go to finding out whether yielding pays again.
const PROBE_SHARE: u32 = 200;
const LONGEST_ABSTENTION: Duration = Duration::from_secs(1);
const MOST_SKIPS: u32 = 256;

#[derive(Debug, Default)]
pub struct Patience {
    /// How many coming waits go straight to sleep, and how many will after the next miss.
    skips: u32,
    next_skips: u32,
    /// Time lost to strangers, less what successful waits have gained.
    debt: Duration,
    abstain_until: Duration,
}

impl Patience {
    /// Polls `ready`. Returns false when the caller should go to sleep instead.
    #[inline]
    pub fn wait(&mut self, mut ready: impl FnMut() -> bool) -> bool {
        if self.skips > 0 {
            self.skips -= 1;
            return ready();
        }
        let start = clock::now();
        if start < self.abstain_until {
            return ready();
        }
        let (mut now, mut yields) = (start, 0);
        while now - start < BUDGET || yields < FREE_YIELDS {
            if ready() {
                self.next_skips = 0;
                self.debt = self.debt.saturating_sub(BUDGET / 5);
                return true;
            }
            std::thread::yield_now();
            yields += 1;
            let before = std::mem::replace(&mut now, clock::now());
            if now - before > LOST_SLICE {
                self.note_lost_slice(now, now - before);
                return ready();
            }
        }
        self.skips = self.next_skips;
        self.next_skips = (self.next_skips * 2 + 1).min(MOST_SKIPS);
        ready()
    }

    /// One lost slice is forgiven: any host has its hiccups.
    fn note_lost_slice(&mut self, now: Duration, lost: Duration) {
        let lost = lost.min(LONGEST_ABSTENTION / PROBE_SHARE);
        self.abstain_until = now + (self.debt * PROBE_SHARE / 8).min(LONGEST_ABSTENTION);
        self.debt = (self.debt + lost).min(LONGEST_ABSTENTION * 8 / PROBE_SHARE);
    }
}
