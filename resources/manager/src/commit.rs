//! Two-phase commit, as run by the process that did the work. This module does no I/O itself.
//!
//! Only the scheduler's store decides that a transaction commits. Its recovery finishes whatever is
//! left unfinished here.

use multitrans_protocol::{Error, ErrorKind};
use multitrans_queue_protocol::commit::{Cause, CommitReport};
use multitrans_queue_protocol::{Fault, FaultKind, PreparedBranch, XaCode, Xid};

use crate::{ResourceManager, Vote};

/// A resource's part in the transaction.
pub struct Branch<'a> {
    pub resource: &'a str,
    /// The server's name, from [`ResourceManager::connect`].
    pub server: &'a str,
    pub xid: Xid,
    pub manager: &'a mut dyn ResourceManager,
}

/// Backs out branches that have not been asked to prepare.
pub fn back_out(branches: &mut [Branch<'_>], why: Error) -> CommitReport {
    let mut report = CommitReport {
        error: Some(why),
        ..CommitReport::default()
    };
    undo(&mut report, branches, &[]);
    report
}

/// Commits all branches or none. `decide` has the store write its commit record to disk.
///
/// `queue_has_work` makes the queue a participant, which rules out the one-phase short cut.
pub fn commit(
    branches: &mut [Branch<'_>],
    queue_has_work: bool,
    decide: impl FnOnce(Vec<PreparedBranch>) -> Result<(), Error>,
) -> CommitReport {
    let mut votes = Vec::new();
    let report = run_phases(branches, &mut votes, queue_has_work, decide);
    let committed =
        (report.error.as_ref()).is_none_or(|error| error.kind() == ErrorKind::HeuristicOutcome);
    let voters = branches.iter_mut().zip(votes);
    for (branch, _) in voters.filter(|(_, vote)| *vote == Vote::ReadOnly) {
        branch.manager.release(committed);
    }
    report
}

fn run_phases(
    branches: &mut [Branch<'_>],
    votes: &mut Vec<Vote>,
    queue_has_work: bool,
    decide: impl FnOnce(Vec<PreparedBranch>) -> Result<(), Error>,
) -> CommitReport {
    let mut prepared = Vec::new();
    let count = branches.len();
    for (index, branch) in branches.iter_mut().enumerate() {
        let is_alone = index + 1 == count && prepared.is_empty() && !queue_has_work;
        if is_alone && branch.manager.can_commit_in_one_phase() {
            return commit_in_one_phase(branch);
        }
        match branch.manager.prepare(&branch.xid) {
            Ok(vote) => {
                votes.push(vote);
                if let Vote::Prepared { receipt } = vote {
                    let (resource, server) = (branch.resource.into(), branch.server.into());
                    prepared.push(PreparedBranch {
                        resource,
                        server,
                        receipt,
                    });
                }
            }
            Err(fault) => {
                let mut report = voted_against(branch.resource, &fault);
                undo(&mut report, branches, votes);
                return report;
            }
        }
    }
    let mut report = CommitReport::default();
    let decision = decide(prepared);
    if let Err(refusal) = &decision
        && refusal.kind() != ErrorKind::OutcomeUnknown
    {
        report.error = Some(ErrorKind::RolledBack.because(refusal.detail()));
        undo(&mut report, branches, votes);
        return report;
    }
    let voters = branches.iter_mut().zip(votes);
    for (branch, _) in voters.filter(|(_, vote)| **vote != Vote::ReadOnly) {
        match decision {
            Ok(()) => commit_prepared(branch, &mut report),
            Err(_) => abandon(&mut report, branch),
        }
    }
    report.error = report.error.or(decision.err());
    report
}

fn commit_prepared(branch: &mut Branch<'_>, report: &mut CommitReport) {
    let Err(fault) = branch.manager.commit(&branch.xid) else {
        return;
    };
    abandon(report, branch);
    match fault.kind {
        kind if kind.may_have_lost_branch() => report.suspect.push(branch.resource.to_owned()),
        FaultKind::Heuristic(code) if code != XaCode::HEURCOM => {
            report.error = Some(heuristic_error(branch, &fault))
        }
        _ => {}
    }
}

fn commit_in_one_phase(branch: &mut Branch<'_>) -> CommitReport {
    let Err(fault) = branch.manager.commit_one_phase(&branch.xid) else {
        return CommitReport::default();
    };
    let mut report = voted_against(branch.resource, &fault);
    match fault.kind {
        FaultKind::Refused | FaultKind::Conflict => {
            undo(&mut report, std::slice::from_mut(branch), &[]);
            return report;
        }
        FaultKind::Heuristic(XaCode::HEURCOM) => report.error = None,
        FaultKind::Heuristic(_) => report.error = Some(heuristic_error(branch, &fault)),
        FaultKind::Unreachable | FaultKind::UnknownBranch | FaultKind::Other => {
            let message = format!("{} may or may not have committed: {fault}", branch.resource);
            report.error = Some(ErrorKind::OutcomeUnknown.because(message));
        }
    }
    abandon(&mut report, branch);
    report
}

fn heuristic_error(branch: &Branch<'_>, fault: &Fault) -> Error {
    ErrorKind::HeuristicOutcome.because(format!(
        "the transaction committed, but {} ended its part on its own ({fault}); see `multitrans xa list`",
        branch.resource
    ))
}

/// A session that holds a prepared branch is closed, never reset: MariaDB would lose the branch.
fn abandon(report: &mut CommitReport, branch: &mut Branch<'_>) {
    branch.manager.disconnect();
    report.unsettled.push(branch.resource.to_owned());
}

fn undo(report: &mut CommitReport, branches: &mut [Branch<'_>], votes: &[Vote]) {
    for (index, branch) in branches.iter_mut().enumerate() {
        let undone = match votes.get(index) {
            Some(Vote::ReadOnly) => continue,
            Some(Vote::Prepared { .. }) => branch.manager.rollback(&branch.xid),
            None => branch.manager.abort(&branch.xid),
        };
        let Err(fault) = undone else {
            continue;
        };
        // If the answer to a prepare was lost, a branch that is unknown now may still appear.
        if !matches!(fault.kind, FaultKind::Refused | FaultKind::Conflict) {
            abandon(report, branch);
        }
        add_cause(report, branch.resource, &fault);
    }
}

/// An outage outweighs a conflict, and that a fault of the request's.
fn add_cause(report: &mut CommitReport, resource: &str, fault: &Fault) {
    let cause = Cause::from(fault.kind);
    if cause == Cause::Outage || report.cause == Cause::Request {
        report.cause = cause;
    }
    if let Some(error) = &mut report.error
        && !error.detail().contains(&fault.message)
    {
        // The TP may have kept its own error from the caller, who is not shown a DETAIL.
        let separator = if cause == Cause::Request {
            "\nDETAIL:"
        } else {
            ";"
        };
        let detail = format!("{}{separator} {resource}: {fault}", error.detail());
        *error = error.kind().because(detail);
    }
}

fn voted_against(resource: &str, fault: &Fault) -> CommitReport {
    let message = format!("the transaction was backed out: {resource}: {fault}");
    CommitReport {
        error: Some(ErrorKind::RolledBack.because(message)),
        cause: fault.kind.into(),
        ..CommitReport::default()
    }
}
