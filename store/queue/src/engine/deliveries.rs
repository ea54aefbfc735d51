//! Delivers requests to TPs, and records how each delivery ends.

use std::sync::{Arc, LazyLock, OnceLock};

use multitrans_profiles::{Profile, QueuePolicy};
use multitrans_protocol::{Error, ErrorKind};
use multitrans_queue_protocol::commit::Cause;
use multitrans_queue_protocol::{Owner, RequestId};

use super::change::Change;
use super::{Effect, Engine, EngineResult, QueueSessionId};
use crate::catalog::Recipient;
use crate::coordinator::RequestTag;
use crate::store::{Holder, Record, StoreResult};

/// Each delivery takes a thread.
const MAX_DELIVERIES: usize = 512;

static DELIVERY: LazyLock<Holder> = LazyLock::new(|| "a delivery in progress".into());

/// A request for the service to deliver, in a conversation with its TP.
pub struct DeliveryJob {
    /// A random token that is new for each attempt. It lets the TP's transaction consume the
    /// request.
    pub token: u128,
    pub owner: Owner,
    pub tp: String,
    pub data: Vec<u8>,
    /// The service sets this before the conversation starts, since finding the profile may need the
    /// directory.
    pub profile: Arc<OnceLock<Arc<Profile>>>,
}

/// One attempt at a request. It lasts until both its conversation and its transaction have ended,
/// in either order.
pub struct Delivery {
    pub request: RequestId,
    pub tag: Option<RequestTag>,
    pub started_ms: u64,
    /// How many tries just before this one have lost a conflict.
    pub conflicts: u32,
    subqueue: (String, u32),
    profile: Arc<OnceLock<Arc<Profile>>>,
    conversation: Option<DeliveryOutcome>,
    progress: Progress,
    /// The session that began its last transaction.
    session: Option<QueueSessionId>,
}

/// What the TP's transactions have done with the request.
enum Progress {
    Untouched,
    InTransaction,
    BackedOut {
        reason: String,
        cause: Cause,
    },
    /// `finishing` stays true until the resources have been told of the commit too.
    Consumed {
        finishing: bool,
        reply_length: Option<usize>,
    },
}

impl Delivery {
    pub fn tp(&self) -> &str {
        &self.subqueue.0
    }

    pub fn policy(&self) -> Option<&QueuePolicy> {
        self.profile.get().map(|profile| &profile.queue)
    }
}

pub fn withdrawn() -> Error {
    ErrorKind::RolledBack
        .because("the delivery of this request has been withdrawn, so its work must not commit")
}

impl Engine {
    /// Starts no more deliveries. Returns how many are under way.
    pub fn stop_delivering(&mut self) -> usize {
        self.delivering = false;
        self.deliveries.len()
    }

    pub(super) fn room_for_deliveries(&self) -> usize {
        match self.delivering {
            true => MAX_DELIVERIES.saturating_sub(self.deliveries.len()),
            false => 0,
        }
    }

    pub(super) fn start_deliveries(&mut self) -> StoreResult<()> {
        let catalog = self.requests.catalog.clone();
        let shells = |tp: &str| match catalog.recipients.get(tp) {
            Some(Recipient::Shells(max_shells)) => (*max_shells).min(MAX_DELIVERIES as u32 / 4),
            Some(Recipient::Consumers(_)) | None => 0,
        };
        self.repeat_conflicted()?;
        while self.room_for_deliveries() > 0 {
            let Some(record) = self.requests.claim(&DELIVERY, shells)? else {
                return Ok(());
            };
            (self.requests.subqueues).started(&record.info.tp, record.info.owner.uid);
            let conflicts = self.earlier_conflicts.remove(&record.info.id);
            self.deliver(record, conflicts.unwrap_or(0));
        }
        self.requests.refill()
    }

    /// Starts one try at a request that is held, and counted in its subqueue.
    pub(super) fn deliver(&mut self, Record { info, data, .. }: Record, conflicts: u32) {
        let token = u128::from_ne_bytes(crate::random());
        let delivery = Delivery {
            request: info.id,
            tag: RequestTag::of(&info),
            started_ms: self.now(),
            conflicts,
            subqueue: (info.tp.clone(), info.owner.uid),
            profile: Arc::default(),
            conversation: None,
            progress: Progress::Untouched,
            session: None,
        };
        let job = DeliveryJob {
            token,
            owner: info.owner,
            tp: info.tp,
            data: data.unwrap_or_default(),
            profile: delivery.profile.clone(),
        };
        self.deliveries.insert(token, delivery);
        self.requests.effects.push(Effect::Deliver(Box::new(job)));
    }

    pub(super) fn stop_counting(&mut self, delivery: &Delivery, outage: bool) {
        let (tp, uid) = &delivery.subqueue;
        (self.requests.subqueues).stopped(tp, *uid, outage, self.requests.now);
    }

    /// Frees the chosen requests, unchanged. Nothing that their TPs go on to do can commit.
    pub(super) fn withdraw_deliveries(
        &mut self,
        chosen: impl Fn(RequestId) -> bool,
    ) -> StoreResult<()> {
        let mut withdrawn = self.take_conflicted(usize::MAX, |it| chosen(it.delivery.request));
        withdrawn.extend(
            self.deliveries
                .extract_if(|_, it| chosen(it.request))
                .map(|(_, it)| it),
        );
        for delivery in withdrawn {
            self.stop_counting(&delivery, false);
            self.requests.release(delivery.request)?;
        }
        Ok(())
    }

    /// Records the end of a delivery's conversation. A token from before the store was last opened
    /// is unknown, and changes nothing.
    pub fn conversation_ended(&mut self, token: u128, ending: DeliveryOutcome) -> EngineResult<()> {
        if let Some(delivery) = self.deliveries.get_mut(&token) {
            delivery.conversation = Some(ending);
        }
        Ok(self.conclude_delivery(token)?)
    }

    /// Returns the request that the transaction will consume, unless an earlier one has.
    pub(super) fn join_delivery(
        &mut self,
        token: u128,
        session: QueueSessionId,
    ) -> EngineResult<Option<RequestId>> {
        let delivery = self.deliveries.get_mut(&token).ok_or_else(withdrawn)?;
        match delivery.progress {
            Progress::Consumed { .. } => Ok(None),
            Progress::InTransaction => Err(ErrorKind::State
                .because("the request is in another transaction")
                .into()),
            Progress::Untouched | Progress::BackedOut { .. } => {
                (delivery.progress, delivery.session) = (Progress::InTransaction, Some(session));
                Ok(Some(delivery.request))
            }
        }
    }

    /// Marks the delivery's request as done, as part of a commit.
    pub(super) fn consume_delivery(
        &mut self,
        token: u128,
        reply: Option<Vec<u8>>,
    ) -> EngineResult<()> {
        let delivery = self.deliveries.get_mut(&token).ok_or_else(withdrawn)?;
        let reply = match &delivery.conversation {
            None => reply,
            Some(DeliveryOutcome::Replied(sent)) => reply.or_else(|| Some(sent.clone())),
            Some(_) => return Err(withdrawn().into()),
        };
        let reply_length = reply.as_ref().map(Vec::len);
        let policy = delivery.policy().ok_or_else(withdrawn)?;
        let mut change = Change::of(self.requests.read(delivery.request)?).succeeded(reply, policy);
        delivery.progress = Progress::Consumed {
            finishing: true,
            reply_length,
        };
        Ok(self.requests.write(&mut change)?)
    }

    /// Records the end of the delivery's transaction, and why it did not commit, if it did not.
    pub(super) fn leave_delivery(
        &mut self,
        token: u128,
        failure: Option<(String, Cause)>,
    ) -> StoreResult<()> {
        let delivery = self.deliveries.get_mut(&token);
        match (delivery.map(|delivery| &mut delivery.progress), failure) {
            (Some(Progress::Consumed { finishing, .. }), _) => *finishing = false,
            (Some(progress), Some((reason, cause))) => {
                *progress = Progress::BackedOut { reason, cause }
            }
            (Some(progress), None) => *progress = Progress::Untouched,
            (None, _) => {}
        }
        self.conclude_delivery(token)
    }

    fn note_outage(&mut self, delivery: &Delivery, is_outage: bool) {
        let tp = delivery.tp();
        if !is_outage {
            self.outages.remove(tp);
        } else if self.outages.insert(tp.to_owned()) {
            tracing::warn!(tp, "durable requests wait for a database");
        }
    }

    /// Corrects the cause for which the session's last transaction was backed out.
    pub(super) fn excuse_delivery(&mut self, session: QueueSessionId, excuse: Cause) {
        for delivery in self
            .deliveries
            .values_mut()
            .filter(|it| it.session == Some(session))
        {
            if let Progress::BackedOut { cause, .. } = &mut delivery.progress {
                *cause = excuse;
            }
        }
    }

    fn conclude_delivery(&mut self, token: u128) -> StoreResult<()> {
        let std::collections::hash_map::Entry::Occupied(entry) = self.deliveries.entry(token)
        else {
            return Ok(());
        };
        let busy = matches!(
            entry.get().progress,
            Progress::InTransaction
                | Progress::Consumed {
                    finishing: true,
                    ..
                }
        );
        if busy || entry.get().conversation.is_none() {
            return Ok(());
        }
        let mut delivery = entry.remove();
        let ending = match (&delivery.progress, delivery.conversation.take()) {
            (
                Progress::BackedOut {
                    reason,
                    cause: Cause::Conflict,
                },
                _,
            ) => {
                let reason = reason.clone();
                return self.retry_after_conflict(delivery, &reason);
            }
            (
                Progress::BackedOut {
                    reason,
                    cause: Cause::Outage,
                },
                _,
            ) => DeliveryOutcome::NotRun(reason.clone()),
            // The transaction may have ended only because the scheduler is stopping.
            (Progress::BackedOut { .. }, Some(ending @ DeliveryOutcome::NotRun(_))) => ending,
            // A TP often abends with the error of its commit, which should not be shown twice.
            (Progress::BackedOut { reason, .. }, Some(DeliveryOutcome::Failed(also)))
                if !also.ends_with(reason) =>
            {
                DeliveryOutcome::Failed(format!("{reason}; {also}"))
            }
            (Progress::BackedOut { reason, .. }, _) => DeliveryOutcome::Failed(reason.clone()),
            (_, ending) => ending.expect("checked above"),
        };
        let has_not_run = matches!(ending, DeliveryOutcome::NotRun(_));
        self.stop_counting(&delivery, has_not_run);
        if has_not_run {
            self.keep_conflicts(&delivery);
        }
        self.note_outage(
            &delivery,
            matches!(
                delivery.progress,
                Progress::BackedOut {
                    cause: Cause::Outage,
                    ..
                }
            ),
        );
        // What the TP sent before its commit belongs to the reply too.
        if let Progress::Consumed {
            reply_length: Some(stored),
            ..
        } = delivery.progress
            && !matches!(&ending, DeliveryOutcome::Replied(whole) if whole.len() > stored)
        {
            return self.requests.release(delivery.request);
        }
        let mut change = Change::of(self.requests.read(delivery.request)?);
        let consumed = matches!(delivery.progress, Progress::Consumed { .. });
        let change = match (ending, delivery.policy()) {
            (DeliveryOutcome::Replied(reply), _) if consumed => {
                change.after.reply = Some(reply);
                change
            }
            (
                DeliveryOutcome::Failed(reason)
                | DeliveryOutcome::NotRun(reason)
                | DeliveryOutcome::Refused(reason),
                _,
            ) if consumed => change.with_error(&format!("after the commit: {reason}")),
            (DeliveryOutcome::Replied(reply), Some(policy)) => {
                change.succeeded(Some(reply), policy)
            }
            (DeliveryOutcome::Failed(reason), Some(policy)) => {
                change.failed(&reason, policy, self.now())
            }
            (DeliveryOutcome::Refused(reason), _) => change.dead(&reason),
            // The request keeps its due time, and so its place and its age.
            (DeliveryOutcome::NotRun(reason) | DeliveryOutcome::Failed(reason), _) => {
                change.with_error(&reason)
            }
            (DeliveryOutcome::Replied(_), None) => {
                unreachable!("a job has its profile before it is delivered")
            }
        };
        self.requests.apply(change)
    }
}

/// How the conversation that carried a request ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DeliveryOutcome {
    Replied(Vec<u8>),
    Failed(String),
    /// The TP never got the request, for a reason that may be temporary.
    NotRun(String),
    /// The submitter may no longer call the TP.
    Refused(String),
}
