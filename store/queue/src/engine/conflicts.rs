//! Repeats a delivery whose transaction has lost a conflict.
//!
//! The request stays held meanwhile and keeps its place among those under way, so it is not
//! overtaken, and fewer compete with each round.

use multitrans_profiles::QueuePolicy;

use super::Engine;
use super::change::Change;
use super::deliveries::Delivery;
use crate::store::StoreResult;

/// A request fails for good after this many conflicts in a row.
pub const MAX_CONFLICTS: u32 = 100;
/// The wait is at most this many times the last attempt's duration. That leaves room for as many
/// rivals as a TP can have deliveries.
const MAX_BACKOFF_FACTOR: u64 = 256;
const MAX_BACKOFF_MS: u64 = 10_000;

/// A delivery between two tries.
pub struct Conflicted {
    pub retry_ms: u64,
    pub delivery: Delivery,
}

impl Engine {
    pub(super) fn retry_after_conflict(
        &mut self,
        mut delivery: Delivery,
        reason: &str,
    ) -> StoreResult<()> {
        delivery.conflicts += 1;
        if delivery.conflicts >= MAX_CONFLICTS {
            let policy = QueuePolicy {
                max_attempts: 1,
                ..delivery.policy().cloned().unwrap_or_default()
            };
            let reason = format!("it lost {MAX_CONFLICTS} conflicts in a row: {reason}");
            self.stop_counting(&delivery, false);
            let change = Change::of(self.requests.read(delivery.request)?);
            return self
                .requests
                .apply(change.failed(&reason, &policy, self.now()));
        }
        let took = self.now().saturating_sub(delivery.started_ms).max(1);
        let factor = 2u64
            .saturating_pow(delivery.conflicts)
            .min(MAX_BACKOFF_FACTOR);
        let wait = u64::from_ne_bytes(crate::random()) % (took * factor).min(MAX_BACKOFF_MS);
        let retry_ms = self.now() + 1 + wait;
        self.conflicted.push(Conflicted { retry_ms, delivery });
        Ok(())
    }

    pub(super) fn repeat_conflicted(&mut self) -> StoreResult<()> {
        let now = self.now();
        for due in Vec::from_iter(self.conflicted.extract_if(.., |it| it.retry_ms <= now)) {
            let record = self.requests.read(due.delivery.request)?;
            self.deliver(record, due.delivery.conflicts);
        }
        Ok(())
    }
}
