//! When recovery scans each resource, and whether it gets through.

use std::collections::HashMap;

use multitrans_protocol::ErrorKind;
use multitrans_queue_protocol::{PreparedBranch, ServerStart};

use super::{Effect, Engine, EngineResult, QueueSessionId, Waiter};
use crate::catalog::millis;

const MIN_GAP_MS: u64 = 100;
const GAP_AFTER_FAILURE_MS: u64 = 2000;
/// How long another host gets to record that it has committed a branch.
const OTHER_HOSTS_MS: u64 = 2000;

#[derive(Default)]
pub struct Scan {
    pub last_ms: u64,
    /// The gap grows from scan to scan. One scan is not enough, since a dead process's prepare can
    /// arrive after it.
    gap_ms: u64,
    running: bool,
    /// The scan under way has got the resource's list of branches.
    has_list: bool,
    /// The latest scan got that list. Until one does, the resource joins no transaction: nobody
    /// could end its branches, or would know of those that an earlier run has left.
    pub is_reached: bool,
    /// Why the last scan failed.
    pub failure: Option<String>,
    /// The start of the server on which a branch was last prepared.
    server: Option<ServerStart>,
    /// Since when each awaited branch has been missing from the scans.
    gone: HashMap<String, u64>,
    waiters: HashMap<QueueSessionId, Waiter>,
}

impl Scan {
    pub fn schedule_soon(&mut self) {
        self.gap_ms = MIN_GAP_MS;
    }

    pub fn due(&self) -> Option<u64> {
        (!self.running).then_some(self.last_ms + self.gap_ms)
    }

    fn wake(&mut self, effects: &mut Vec<Effect>) {
        effects.extend(
            self.waiters
                .drain()
                .map(|(_, waiter)| Effect::Wake(waiter, None)),
        );
    }
}

impl Engine {
    pub(super) fn scan_soon(&mut self, resource: &str) {
        if let Some(scan) = self.scans.get_mut(resource) {
            scan.schedule_soon();
        }
    }

    pub(super) fn scan_all_soon(&mut self) {
        self.scans.values_mut().for_each(Scan::schedule_soon);
    }

    /// A server that has been started anew may have lost commits, which a scan finds out.
    pub(super) fn note_server(&mut self, branch: &PreparedBranch) {
        if let (Some(scan), Some(receipt)) = (self.scans.get_mut(&branch.resource), branch.receipt)
            && scan
                .server
                .replace(receipt.server)
                .is_some_and(|last| last != receipt.server)
        {
            scan.schedule_soon();
        }
    }

    /// Keeps those of the missing branches that no other host can have only just committed.
    pub(super) fn retain_long_gone(&mut self, resource: &str, names: &mut Vec<String>) {
        let now = self.now();
        if let Some(scan) = self.scans.get_mut(resource).filter(|_| self.is_shared) {
            let since = |name: &String| {
                (
                    name.clone(),
                    scan.gone.get(name).map_or(now, |at| now.min(*at)),
                )
            };
            scan.gone = names.iter().map(since).collect();
            names.retain(|name| scan.gone[name] + OTHER_HOSTS_MS <= now);
            if names.len() < scan.gone.len() {
                scan.gap_ms = scan.gap_ms.min(OTHER_HOSTS_MS);
            }
        }
    }

    pub(super) fn start_scans(&mut self) {
        let longest = millis(self.requests.catalog.queue.recovery_interval);
        for (name, scan) in &mut self.scans {
            if scan.due().is_some_and(|at| at <= self.requests.now) {
                (scan.running, scan.gap_ms) = (true, (scan.gap_ms * 4).min(longest));
                self.requests.effects.push(Effect::Scan(name.clone()));
            }
        }
    }

    pub(super) fn scan_has_list(&mut self, resource: &str) {
        if let Some(scan) = self.scans.get_mut(resource) {
            (scan.has_list, scan.is_reached) = (true, true);
            scan.wake(&mut self.requests.effects);
        }
    }

    pub fn scan_ended(&mut self, resource: &str, failure: Option<String>) {
        let Some(scan) = self.scans.get_mut(resource) else {
            return;
        };
        (scan.running, scan.last_ms) = (false, self.requests.now);
        scan.is_reached = std::mem::take(&mut scan.has_list);
        scan.wake(&mut self.requests.effects);
        if let Some(reason) = &failure {
            scan.gap_ms = scan.gap_ms.min(GAP_AFTER_FAILURE_MS);
            if scan.failure != failure {
                tracing::warn!(resource, ?reason, "recovery is held up, and keeps trying");
            }
        } else if scan.failure.is_some() {
            tracing::info!(resource, "recovery has caught up");
        }
        scan.failure = failure;
    }

    pub(super) fn is_unreached(&self, resource: &str) -> bool {
        self.scans
            .get(resource)
            .is_some_and(|scan| !scan.is_reached)
    }

    /// Calls `waiter` once recovery has reached the resource, or has tried once more.
    pub fn await_scan(&mut self, session: QueueSessionId, resource: &str, waiter: Waiter) {
        match self.scans.get_mut(resource).filter(|scan| !scan.is_reached) {
            Some(scan) => {
                scan.schedule_soon();
                scan.waiters.insert(session, waiter);
            }
            None => self.requests.effects.push(Effect::Wake(waiter, None)),
        }
    }

    /// Says why the resource may not join the session's transaction, if it may not.
    pub fn admit_resource(&mut self, session: QueueSessionId, resource: &str) -> EngineResult<()> {
        if self.is_unreached(resource) {
            let failure = self.scans[resource].failure.as_deref();
            let message = format!(
                "recovery can't reach it: {}",
                failure.unwrap_or("no answer yet")
            );
            return Err(ErrorKind::TryLater.because(message).into());
        }
        self.require_delivery(session)
    }
}
