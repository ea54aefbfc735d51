//! Presumed abort, as a state machine without I/O or a clock.
//!
//! A transaction is in flight from `begin` to `end`, and only then can it be decided. Recovery
//! never touches one in flight. So a commit, a time-out and a scan can't disagree.

use std::collections::{BTreeMap, HashMap, HashSet};

use multitrans_protocol::syncpoint::{PreparedBranch, Xid};
use serde::{Deserialize, Serialize};

/// A commit record. It must be on disk before anyone hears of it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Decision {
    pub at_ms: u64,
    /// The branches that have not confirmed their commit.
    pub branches: Vec<PreparedBranch>,
}

/// What recovery does with a branch that a resource lists.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// It is another manager's, or still in flight.
    Leave,
    Commit,
    Rollback,
    /// It began after the backup that this store came from, so its record may be lost.
    AskOperator,
}

pub struct Coordinator {
    /// Starts the name of each of our transactions.
    prefix: String,
    run: String,
    complete_runs: HashSet<String>,
    begun: u64,
    in_flight: HashSet<String>,
    decisions: BTreeMap<String, Decision>,
    ordered: HashMap<String, Verdict>,
}

impl Coordinator {
    pub fn new(
        store_id: &str,
        run: String,
        complete_runs: impl IntoIterator<Item = String>,
        decisions: BTreeMap<String, Decision>,
    ) -> Self {
        Self {
            prefix: format!("mt-{store_id}-"),
            run,
            complete_runs: complete_runs.into_iter().collect(),
            begun: 0,
            in_flight: HashSet::new(),
            decisions,
            ordered: HashMap::new(),
        }
    }

    /// Returns a gtrid that was never used before.
    pub fn begin(&mut self) -> String {
        self.begun += 1;
        let name = format!("{}{}-{:012x}", self.prefix, self.run, self.begun);
        self.in_flight.insert(name.clone());
        name
    }

    /// Decides to commit, and returns the record to write. Refuses a transaction that has ended.
    pub fn decide(&mut self, name: &str, decision: Decision) -> Option<&Decision> {
        let in_flight = self.in_flight.contains(name);
        in_flight.then(|| &*self.decisions.entry(name.to_owned()).or_insert(decision))
    }

    /// Hands the transaction over to recovery. Returns whether its record can be erased.
    pub fn end(&mut self, name: &str, committed: impl Fn(&str) -> bool) -> bool {
        self.in_flight.remove(name);
        self.confirm(name, committed)
    }

    /// Notes which resources have committed. Returns whether the record can be erased.
    pub fn confirm(&mut self, name: &str, committed: impl Fn(&str) -> bool) -> bool {
        let Some(decision) = self.decisions.get_mut(name) else {
            return false;
        };
        decision
            .branches
            .retain(|branch| !committed(&branch.resource));
        decision.branches.is_empty() && self.decisions.remove(name).is_some()
    }

    /// The commit records that are left to recovery.
    pub fn unfinished(&self) -> impl Iterator<Item = (&String, &Decision)> {
        self.decisions
            .iter()
            .filter(|(name, _)| !self.in_flight.contains(*name))
    }

    /// The branches there whose absence from a scan that starts later means "done".
    pub fn awaited(&self, resource: &str, server: &str) -> Vec<(String, Option<u64>)> {
        let there =
            |branch: &&PreparedBranch| branch.resource == resource && branch.server == server;
        self.unfinished()
            .filter_map(|(name, decision)| {
                Some((name.clone(), decision.branches.iter().find(there)?.receipt))
            })
            .collect()
    }

    pub fn verdict(&self, xid: &Xid) -> Verdict {
        let name = String::from_utf8_lossy(xid.gtrid());
        let Some((run, _)) = name
            .strip_prefix(&self.prefix)
            .and_then(|rest| rest.split_once('-'))
        else {
            return Verdict::Leave;
        };
        if self.in_flight.contains(&*name) {
            Verdict::Leave
        } else if self.decisions.contains_key(&*name) {
            Verdict::Commit
        } else if self.complete_runs.contains(run) {
            Verdict::Rollback
        } else {
            self.ordered
                .get(&*name)
                .copied()
                .unwrap_or(Verdict::AskOperator)
        }
    }

    /// The operator's answer to [`Verdict::AskOperator`].
    pub fn order(&mut self, name: String, verdict: Verdict) {
        self.ordered.insert(name, verdict);
    }
}
