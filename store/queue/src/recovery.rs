//! One pass of recovery over one resource. It does no I/O of its own.
//!
//! It takes a branch for committed only on the word of a writable server: the answer to a commit,
//! or a look-up. Absence counts only with a server that offers no look-up, is the very one that
//! prepared the branch, and has given no cause for doubt.

use std::collections::HashSet;

use multitrans_queue_protocol::recovery::{RecoveryAnswer, RecoveryCall};
use multitrans_queue_protocol::{Fate, Fault, FaultKind, XaCode, Xid};

use crate::coordinator::{Finding, Part, Resolution, UNPROVEN};

/// The coordinator, behind its store. Each call returns once what it saw or did is on disk.
pub trait Log {
    /// See [`crate::coordinator::Coordinator::expected`].
    fn expected(&mut self) -> Result<[Vec<Part>; 2], Fault>;
    fn resolutions(&mut self, listed: &[Xid]) -> Result<Vec<Resolution>, Fault>;
    fn record(&mut self, finding: Finding) -> Result<(), Fault>;
}

/// Settles our own branches. An error means that the pass should soon be repeated.
pub fn pass(
    resource: &str,
    mut ask: impl FnMut(RecoveryCall) -> Result<RecoveryAnswer, Fault>,
    log: &mut impl Log,
) -> Result<(), Fault> {
    let RecoveryAnswer::Server(server) = ask(RecoveryCall::Connect)? else {
        return Err(unexpected());
    };
    let mut pass = Pass {
        resource,
        server: &server,
        ask,
        log,
    };
    // This must come before the scan. A branch that is prepared after the scan is missing from it,
    // and would be taken for done.
    let [awaited, confirmed] = pass.log.expected()?;
    let listed = pass.scan()?;
    let settled = pass.settle_all(&listed);

    let own: HashSet<&[u8]> =
        (listed.iter().filter(|xid| pass.is_own(xid)).map(Xid::gtrid)).collect();
    let is_gone = |part: &Part| part.server == server && !own.contains(part.transaction.as_bytes());
    pass.account_for(awaited.into_iter().filter(is_gone))?;
    pass.look_for_losses(confirmed.into_iter().filter(is_gone))?;
    settled
}

struct Pass<'a, A, L> {
    resource: &'a str,
    server: &'a str,
    ask: A,
    log: &'a mut L,
}

impl<A: FnMut(RecoveryCall) -> Result<RecoveryAnswer, Fault>, L: Log> Pass<'_, A, L> {
    /// A server also lists the branches of other resources on it.
    fn is_own(&self, xid: &Xid) -> bool {
        xid.bqual() == self.resource.as_bytes()
    }

    fn scan(&mut self) -> Result<Vec<Xid>, Fault> {
        match (self.ask)(RecoveryCall::Scan)? {
            RecoveryAnswer::Branches(listed) => Ok(listed),
            _ => Err(unexpected()),
        }
    }

    fn fate(&mut self, part: &Part) -> Result<Option<Fate>, Fault> {
        let answer = part
            .receipt
            .map(|receipt| (self.ask)(RecoveryCall::Fate(receipt)));
        match answer.transpose()? {
            None => Ok(None),
            Some(RecoveryAnswer::Fate(fate)) => Ok(Some(fate)),
            Some(_) => Err(unexpected()),
        }
    }

    fn settle_all(&mut self, listed: &[Xid]) -> Result<(), Fault> {
        let (mut committed, mut failed) = (Vec::new(), Vec::new());
        for (xid, resolution) in listed.iter().zip(self.log.resolutions(listed)?) {
            match self.settle(xid, resolution) {
                Ok(true) if self.is_own(xid) => committed.push(gtrid(xid)),
                Ok(_) => {}
                Err(fault) => failed.push((xid, fault)),
            }
        }
        self.log.record(Finding::Committed(committed))?;
        if failed.is_empty() {
            return Ok(());
        }
        // Under load, a shell often ends a branch between the scan and our own attempt.
        let left = self.scan()?;
        let failure = failed.into_iter().find(|(xid, _)| left.contains(xid));
        failure.map_or(Ok(()), |(_, fault)| Err(fault))
    }

    /// Returns whether the branch has now committed.
    fn settle(&mut self, xid: &Xid, resolution: Resolution) -> Result<bool, Fault> {
        let (call, agreeing, decision) = match resolution {
            Resolution::Leave | Resolution::AskOperator => return Ok(false),
            Resolution::Commit => (RecoveryCall::Commit(xid.clone()), XaCode::HEURCOM, "commit"),
            Resolution::Rollback => (
                RecoveryCall::Rollback(xid.clone()),
                XaCode::HEURRB,
                "roll back",
            ),
        };
        let commits = resolution == Resolution::Commit;
        let Err(fault) = (self.ask)(call) else {
            tracing::info!(resource = self.resource, %xid, decision, "recovery settled a branch");
            return Ok(commits);
        };
        match fault.kind {
            FaultKind::Heuristic(code) => {
                if code != agreeing {
                    self.damaged(
                        gtrid(xid),
                        &format!("answered {code} to the decision to {decision}"),
                    )?;
                }
                (self.ask)(RecoveryCall::Forget(xid.clone()))?;
                return Ok(commits && code == agreeing);
            }
            // The branch's own shell may be ending it at this moment.
            FaultKind::UnknownBranch => {}
            kind if commits && self.is_own(xid) && kind.may_have_lost_branch() => {
                let (transaction, server) = (gtrid(xid), self.server.to_owned());
                self.log.record(Finding::Suspect {
                    transaction,
                    server,
                })?
            }
            _ => {}
        }
        Err(fault)
    }

    /// Finds out what became of decided branches that their server no longer lists.
    fn account_for(&mut self, parts: impl Iterator<Item = Part>) -> Result<(), Fault> {
        let (mut committed, mut gone) = (Vec::new(), Vec::new());
        for part in parts {
            match self.fate(&part)? {
                None => gone.push(part.transaction),
                Some(Fate::Committed(_)) => committed.push(part.transaction),
                Some(Fate::Unproven) => self.damaged(part.transaction, &format!("{UNPROVEN}, and so may have lost its branch"))?,
                // A pooler has passed the scan to another server.
                Some(Fate::Prepared) => {}
                Some(Fate::Undone) => self.damaged(
                    part.transaction,
                    "has lost a branch that was to commit, in a failover, a restore or a rollback by hand",
                )?,
                Some(Fate::Unknown) => self.damaged(part.transaction, "no longer remembers whether it committed its branch")?,
            }
        }
        self.log.record(Finding::Committed(committed))?;
        self.log.record(Finding::Gone(gone))
    }

    fn look_for_losses(&mut self, confirmed: impl Iterator<Item = Part>) -> Result<(), Fault> {
        let (mut lost, mut unproven, mut kept, mut start) =
            (Vec::new(), Vec::new(), Vec::new(), None);
        for part in confirmed {
            match self.fate(&part)? {
                Some(Fate::Undone) => lost.push(part.transaction),
                Some(Fate::Unproven) => unproven.push(part.transaction),
                Some(Fate::Committed(server))
                    if part.receipt.is_some_and(|it| it.server != server) =>
                {
                    start = Some(server);
                    kept.push(part.transaction);
                }
                _ => {}
            }
        }
        for (transactions, is_certain) in [(lost, true), (unproven, false)] {
            if !transactions.is_empty() {
                self.log.record(Finding::Lost {
                    transactions,
                    is_certain,
                })?;
            }
        }
        start.map_or(Ok(()), |server| {
            self.log.record(Finding::Kept(kept, server))
        })
    }

    fn damaged(&mut self, transaction: String, what: &str) -> Result<(), Fault> {
        let what = what.to_owned();
        self.log.record(Finding::Damaged { transaction, what })
    }
}

fn gtrid(xid: &Xid) -> String {
    String::from_utf8_lossy(xid.gtrid()).into_owned()
}

fn unexpected() -> Fault {
    FaultKind::Other.because("the recovery helper gave an unexpected answer")
}
