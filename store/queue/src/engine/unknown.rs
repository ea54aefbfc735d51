//! Prepared transactions whose outcome the store does not know, and the requests that they hold.
//!
//! Such a transaction may have consumed its request, so that is not delivered again until an
//! operator has chosen the outcome.

use std::collections::{BTreeMap, HashMap};

use multitrans_profiles::{OnSuccess, QueuePolicy};
use multitrans_queue_protocol::{RequestInfo, RequestState, Xid};

use super::change::Change;
use super::{Engine, EngineResult};
use crate::coordinator::{Name, Outcome, RequestTag, Resolution};
use crate::store::{Holder, StoreResult};

/// One resource's branch of such a transaction.
pub struct UnknownBranch {
    pub since_ms: u64,
    /// The request that it was for, as it stood at the last scan.
    pub request: Option<RequestInfo>,
}

impl Engine {
    /// Decides what to do with each listed branch. Resources can share a server, so each settles
    /// only its own branches, and those of resources that are no longer configured.
    pub fn resolutions(&mut self, resource: &str, listed: &[Xid]) -> StoreResult<Vec<Resolution>> {
        let known = self.unknown.remove(resource).unwrap_or_default();
        let (mut resolutions, mut unknown) =
            (self.coordinator.resolutions(listed), BTreeMap::new());
        for (xid, resolution) in listed.iter().zip(&mut resolutions) {
            let [name, bqual] = [xid.gtrid(), xid.bqual()].map(String::from_utf8_lossy);
            if bqual != resource && self.scans.contains_key(&*bqual) {
                *resolution = Resolution::Leave;
            } else if *resolution == Resolution::AskOperator {
                let since_ms = known.get(&*name).map_or_else(
                    || {
                        tracing::error!(resource, %xid, "the outcome of a prepared branch is unknown; see `multitrans xa list`");
                        self.now()
                    },
                    |branch| branch.since_ms,
                );
                let request = self.request_of(&name)?;
                unknown.insert(name.into_owned(), UnknownBranch { since_ms, request });
            }
        }
        self.unknown.insert(resource.to_owned(), unknown);
        self.update_unknown()?;
        self.scan_has_list(resource);
        Ok(resolutions)
    }

    pub(super) fn is_unknown(&self, name: &str) -> bool {
        self.unknown
            .values()
            .any(|branches| branches.contains_key(name))
    }

    /// Records the operator's choice. A commit completes the request.
    pub(super) fn settle_unknown(&mut self, name: &str, outcome: Outcome) -> EngineResult<()> {
        let waiting = |info: &RequestInfo| info.state == RequestState::Waiting;
        if let (Some(info), Outcome::Committed) = (self.request_of(name)?.filter(waiting), outcome)
        {
            self.requests.holds.require_no_other_holder(info.id)?;
            // The data stays, since it is all that is left to work out the lost puts from.
            let policy = QueuePolicy {
                on_success: OnSuccess::Keep,
                ..QueuePolicy::default()
            };
            let change = Change::of(self.requests.read(info.id)?).succeeded(None, &policy);
            self.requests.apply(change.with_error(
                "an operator committed its transaction, whose reply and puts were lost",
            ))?;
        }
        self.coordinator.settle(name, outcome, self.now());
        self.flush_coordinator()?;
        self.scan_all_soon();
        Ok(self.update_unknown()?)
    }

    /// Drops the branches that have an outcome by now, and holds the requests of the others.
    pub(super) fn update_unknown(&mut self) -> StoreResult<()> {
        let mut holders = HashMap::new();
        for branches in self.unknown.values_mut() {
            branches.retain(|name, _| self.coordinator.resolution(name) == Resolution::AskOperator);
            for (name, UnknownBranch { request, .. }) in branches {
                if let Some(info) = request.as_ref().filter(|info| !info.state.is_final()) {
                    let holder = format!("transaction {name}, whose outcome is unknown");
                    holders.insert(info.id, Holder::from(holder));
                }
            }
        }
        self.withdraw_deliveries(|id| holders.contains_key(&id))?;
        self.requests.set_in_doubt(holders)
    }

    fn request_of(&mut self, name: &str) -> StoreResult<Option<RequestInfo>> {
        let Some(tag) = Name::parse(name).and_then(|name| name.request) else {
            return Ok(None);
        };
        let info = self
            .requests
            .store
            .outcome(tag.id())?
            .map(|request| request.info);
        Ok(info.filter(|info| RequestTag::of(info) == Some(tag)))
    }
}
