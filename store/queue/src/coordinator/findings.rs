//! What recovery reports of a resource, and what follows from it.

use multitrans_queue_protocol::{PreparedBranch, ServerStart};

use super::records::confirmed_name;
use super::{Coordinator, Decision, Record, Write};

pub const UNPROVEN: &str =
    "has been restored, promoted or through a crash, and restarted before recovery could check it";

/// What a pass of recovery has learned about transactions at its resource.
#[derive(Clone, Debug, PartialEq)]
pub enum Finding {
    Committed(Vec<String>),
    /// The server that prepared these branches no longer lists them, and has no way to say why.
    Gone(Vec<String>),
    /// The server's answer to the commit suggests that it has lost the branch.
    Suspect {
        transaction: String,
        server: String,
    },
    /// The resource went against the decision, or may have.
    Damaged {
        transaction: String,
        what: String,
    },
    /// The resource had confirmed these commits, and no longer has them, or can't show that it has.
    Lost {
        transactions: Vec<String>,
        is_certain: bool,
    },
    /// The resource had confirmed these commits before its present start, and still has them.
    Kept(Vec<String>, ServerStart),
}

/// What to tell the operator. `what` goes on from the resource's name.
pub struct Damage {
    pub transactions: Vec<String>,
    pub what: String,
}

impl Coordinator {
    /// Returns the damage to put on record, and what to write along with it.
    pub fn record(
        &mut self,
        resource: &str,
        finding: Finding,
        now: u64,
    ) -> (Vec<Damage>, Vec<Write>) {
        let (there, mut damage) = (|name: &str| name == resource, Vec::new());
        let mut give_up = |coordinator: &mut Self, transaction: String, what: String| {
            coordinator.stop_awaiting(&transaction, there);
            let transactions = vec![transaction];
            damage.push(Damage { transactions, what });
        };
        match finding {
            Finding::Committed(names) => {
                let mut writes = Vec::new();
                for name in names {
                    self.confirm(&name, there);
                    // Another host must not find a suspect branch gone, and take that for damage.
                    let suspect = self
                        .decisions
                        .get(&name)
                        .filter(|it| !it.suspect.is_empty());
                    writes.extend(
                        suspect.map(|it| (name.clone(), Some(Record::Decision(it.clone())))),
                    );
                }
                return (damage, writes);
            }
            Finding::Kept(transactions, server) => {
                let record = confirmed_name(resource);
                let parts = self.confirmed.entry(record.clone()).or_default().iter_mut();
                let kept = parts.filter(|part| transactions.contains(&part.transaction));
                kept.flat_map(|part| &mut part.receipt)
                    .for_each(|receipt| receipt.server = server);
                self.changed_confirmed.insert(record);
                return (damage, self.flush(now));
            }
            Finding::Gone(names) => {
                for name in names {
                    let is_suspect = |decision: &Decision| {
                        decision.suspect.iter().any(|name| there(name)) && decision.awaits(resource)
                    };
                    match self.decisions.get(&name).is_some_and(is_suspect) {
                        true => give_up(
                            self,
                            name,
                            "failed to commit its branch, and no longer has it".into(),
                        ),
                        false => self.confirm(&name, there),
                    }
                }
            }
            Finding::Suspect {
                transaction,
                server,
            } => {
                // A branch that has come back is no longer awaited.
                let decision = self
                    .decisions
                    .entry(transaction.clone())
                    .or_insert(Decision::of(Vec::new(), now));
                if !decision.awaits(resource) {
                    let (resource, receipt) = (resource.to_owned(), None);
                    decision.branches.push(PreparedBranch {
                        resource,
                        server,
                        receipt,
                    });
                    decision.suspect.retain(|name| !there(name));
                }
                return (damage, Vec::from_iter(self.suspect(&transaction, resource)));
            }
            Finding::Damaged { transaction, what } => give_up(self, transaction, what),
            Finding::Lost {
                transactions,
                is_certain,
            } => {
                let record = confirmed_name(resource);
                let parts = self.confirmed.entry(record.clone()).or_default();
                parts.retain(|part| !transactions.contains(&part.transaction));
                self.changed_confirmed.insert(record);
                let what = match is_certain {
                    true => format!(
                        "has lost commits that it had confirmed, in a failover or a restore: at least {}",
                        transactions.len()
                    ),
                    false => format!("{UNPROVEN}, and so may have lost its last commits"),
                };
                damage.push(Damage { transactions, what });
            }
        }
        // Otherwise a restart would find the same damage again, after the operator has forgotten it.
        let writes = if damage.is_empty() {
            Vec::new()
        } else {
            self.flush(now)
        };
        (damage, writes)
    }
}
