//! The global transactions that TPs run, with the scheduler as their manager.

use std::collections::HashMap;
use std::sync::Arc;

use multitrans_profiles::Profile;
use multitrans_protocol::{Error, ErrorKind};
use multitrans_queue_protocol::commit::{Cause, CommitReport};
use multitrans_queue_protocol::{Answer, PreparedBranch};

use super::change::Work;
use super::deliveries::withdrawn;
use super::staging::Unit;
use super::{Engine, EngineResult, QueueSessionId};
use crate::catalog::millis;
use crate::store::{Holder, StoreResult};

/// The longest name that a resource may give its server, in bytes.
const MAX_SERVER_NAME: usize = 1024;

pub struct Transaction {
    name: String,
    holder: Holder,
    profile: Arc<Profile>,
    pub deadline: u64,
    work: Work,
    /// The token of the delivery whose request it consumes.
    delivery: Option<u128>,
    decided: bool,
}

impl Transaction {
    pub fn unit(&mut self) -> Unit<'_> {
        Unit {
            work: &mut self.work,
            holder: &self.holder,
        }
    }
}

/// The session's transaction, if it can still take work.
pub fn open(
    transactions: &mut HashMap<QueueSessionId, Transaction>,
    session: QueueSessionId,
) -> Result<&mut Transaction, Error> {
    let open = transactions
        .get_mut(&session)
        .filter(|transaction| !transaction.decided);
    open.ok_or_else(|| ErrorKind::RolledBack.because(
        "the transaction was backed out: it outlasted `timeout` under [transaction] in the profile, or the queue's store failed",
    ))
}

impl Engine {
    /// `tag` is the conversation's: a delivery's token, or 0.
    pub fn begin(
        &mut self,
        session: QueueSessionId,
        profile: Arc<Profile>,
        tag: u128,
    ) -> EngineResult<Answer> {
        if self.transactions.contains_key(&session) {
            return Err(ErrorKind::State
                .because("a transaction is open already; end it first")
                .into());
        }
        let request = if tag == 0 {
            None
        } else {
            self.join_delivery(tag, session)?
        };
        let request_tag = request.and_then(|_| self.deliveries[&tag].tag);
        let name = (self.coordinator).begin(self.requests.store.commits(), request_tag);
        let (resources, timeout) = (
            profile.transactions.resources.keys(),
            profile.transactions.timeout,
        );
        let unreached = resources
            .filter(|name| self.is_unreached(name))
            .cloned()
            .collect();
        let transaction = Transaction {
            holder: format!("transaction {name} of {}", profile.name).into(),
            name: name.clone(),
            profile,
            deadline: self.now() + millis(timeout),
            work: Work::default(),
            delivery: request.map(|_| tag),
            decided: false,
        };
        self.transactions.insert(session, transaction);
        Ok(Answer::Begun {
            transaction: name,
            request,
            timeout,
            unreached,
        })
    }

    /// Fails if the session's transaction can no longer consume the request that it began with.
    pub(super) fn require_delivery(&mut self, session: QueueSessionId) -> EngineResult<()> {
        match open(&mut self.transactions, session)?.delivery {
            Some(token) if !self.deliveries.contains_key(&token) => Err(withdrawn().into()),
            _ => Ok(()),
        }
    }

    /// Consumes the request, makes the puts and records the commit, all in one store transaction.
    pub fn decide(
        &mut self,
        session: QueueSessionId,
        prepared: Vec<PreparedBranch>,
        reply: Option<Vec<u8>>,
    ) -> EngineResult<()> {
        let transaction = open(&mut self.transactions, session)?;
        let resources = &transaction.profile.transactions.resources;
        let allowed = |branch: &PreparedBranch| {
            resources.contains_key(&branch.resource) && branch.server.len() <= MAX_SERVER_NAME
        };
        if prepared.len() > resources.len() || !prepared.iter().all(allowed) {
            return Err(ErrorKind::NotAllowed
                .because("the transaction has a resource that its profile does not name")
                .into());
        }
        prepared.iter().for_each(|branch| self.note_server(branch));
        let transaction = open(&mut self.transactions, session)?;
        // A TP that has only read so far may yet do the request's work in its next transaction.
        let has_effect =
            !prepared.is_empty() || !transaction.work.changes.is_empty() || reply.is_some();
        if let Some(token) = transaction.delivery.filter(|_| has_effect) {
            self.consume_delivery(token, reply)?;
        }
        let transaction = open(&mut self.transactions, session)?;
        transaction.decided = true;
        self.requests
            .end_work(std::mem::take(&mut transaction.work), true)?;
        let writes = (self.coordinator).decide(&transaction.name, prepared, self.requests.now);
        Ok(self.write_for_coordinator(writes.expect("it is in flight while it is open"))?)
    }

    /// Ends the transaction as the TP's report says.
    pub fn finish(&mut self, session: QueueSessionId, report: &CommitReport) -> EngineResult<()> {
        report
            .unsettled
            .iter()
            .for_each(|resource| self.scan_soon(resource));
        let Some(transaction) = self.transactions.remove(&session) else {
            // Only the TP knows whether it was a database that kept it past its time-out.
            if report.cause != Cause::Request {
                self.excuse_delivery(session, report.cause);
            }
            return Ok(());
        };
        let writes = self.coordinator.finish(&transaction.name, report);
        self.write_for_coordinator(writes)?;
        let failure =
            (report.error.as_ref()).map(|error| (error.detail().to_owned(), report.cause));
        Ok(self.end_transaction(transaction, failure)?)
    }

    pub(super) fn time_out_transactions(&mut self) -> StoreResult<()> {
        let late = self
            .transactions
            .iter()
            .filter(|(_, transaction)| transaction.deadline <= self.requests.now);
        for session in late.map(|(session, _)| *session).collect::<Vec<_>>() {
            let mut resources = self.transactions[&session]
                .profile
                .transactions
                .resources
                .keys();
            let cause = match resources.any(|name| self.is_unreached(name)) {
                true => Cause::Conflict,
                false => Cause::Request,
            };
            self.abandon_transaction(session, "the transaction timed out", cause)?;
        }
        Ok(())
    }

    /// Leaves the session's transaction to recovery, whichever way it was decided.
    pub(super) fn abandon_transaction(
        &mut self,
        session: QueueSessionId,
        reason: &str,
        cause: Cause,
    ) -> StoreResult<()> {
        let Some(transaction) = self.transactions.remove(&session) else {
            return Ok(());
        };
        transaction
            .profile
            .transactions
            .resources
            .keys()
            .for_each(|resource| self.scan_soon(resource));
        self.coordinator.end(&transaction.name, |_| false);
        self.end_transaction(transaction, Some((reason.to_owned(), cause)))
    }

    fn end_transaction(
        &mut self,
        transaction: Transaction,
        failure: Option<(String, Cause)>,
    ) -> StoreResult<()> {
        self.requests.end_work(transaction.work, false)?;
        (transaction.delivery).map_or(Ok(()), |token| self.leave_delivery(token, failure))
    }
}
