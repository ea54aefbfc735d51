//! What the coordinator keeps in the store. A change here needs a new `FORMAT` there.

use multitrans_queue_protocol::{BranchReceipt, PreparedBranch, ServerStart};
use serde::{Deserialize, Serialize};

use super::outcomes::{Range, RangeKey};

const OUTCOMES: &str = "outcomes/";
const CONFIRMED: &str = "confirmed/";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Record {
    /// Stored under the transaction's name.
    Decision(Decision),
    Outcomes(Range),
    /// The last branches that one resource has committed.
    Confirmed(Vec<Part>),
}

/// A commit record. It must be on disk before anyone hears of it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Decision {
    pub at_ms: u64,
    /// The branches that have not confirmed their commit.
    pub branches: Vec<PreparedBranch>,
    /// The resources whose answer to the commit suggests that they have lost their branch.
    pub suspect: Vec<String>,
}

impl Decision {
    pub(super) fn of(branches: Vec<PreparedBranch>, at_ms: u64) -> Self {
        let suspect = Vec::new();
        Self {
            at_ms,
            branches,
            suspect,
        }
    }

    pub(super) fn awaits(&self, resource: &str) -> bool {
        self.branches
            .iter()
            .any(|branch| branch.resource == resource)
    }
}

/// One resource's part of a committed transaction.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Part {
    pub transaction: String,
    pub server: String,
    pub receipt: Option<BranchReceipt>,
}

/// A [`Decision`] as format 1 has it: each branch is a resource, a server and the server's number
/// for it.
#[derive(Serialize, Deserialize)]
pub struct DecisionOfFormat1(u64, Vec<(String, String, Option<u64>)>);

impl From<DecisionOfFormat1> for Record {
    fn from(DecisionOfFormat1(at_ms, branches): DecisionOfFormat1) -> Self {
        let branch = |(resource, server, number): (_, _, Option<u64>)| PreparedBranch {
            resource,
            server,
            receipt: number.map(|transaction| BranchReceipt {
                transaction,
                position: 0,
                server: ServerStart::default(),
            }),
        };
        Self::Decision(Decision::of(
            branches.into_iter().map(branch).collect(),
            at_ms,
        ))
    }
}

/// Whether the record of this name is about finished transactions, and so holds nothing in doubt.
pub fn is_history(name: &str) -> bool {
    name.starts_with(OUTCOMES) || name.starts_with(CONFIRMED)
}

pub(super) fn range_name((run, first): &RangeKey) -> String {
    format!("{OUTCOMES}{run}/{first}")
}

pub(super) fn range_key(name: &str) -> Option<RangeKey> {
    let (run, first) = name.strip_prefix(OUTCOMES)?.split_once('/')?;
    Some((run.to_owned(), first.parse().ok()?))
}

pub(super) fn confirmed_name(resource: &str) -> String {
    format!("{CONFIRMED}{resource}")
}
