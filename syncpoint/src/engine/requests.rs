//! The stored requests, with who holds them, who waits for them and what each user has stored.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::sync::mpsc::SyncSender;

use multitrans_protocol::syncpoint::{
    Contents, ErrorKind, Filter, MAX_KEY, Owner, RequestId, RequestInfo, RequestState,
};
use serde::{Deserialize, Serialize};

use super::change::{Change, Work};
use super::lanes::Lanes;
use super::{Effect, Outcome, SessionId};
use crate::catalog::{Catalog, millis};
use crate::store::{Inventory, Record, Store, StoreError, Stored};

/// Ids are reserved on disk in blocks, so a restart leaves a gap.
const ID_BLOCK: u64 = 1000;
/// What the open transactions and branches of one user may hold, in bytes.
const MAX_STAGED_BYTES: u64 = 256 << 20;
const EXPIRY_BATCH: usize = 500;
const EXPIRY_GAP_MS: u64 = 1000;

/// Who has a request, so that nobody else can.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Holder {
    Delivery,
    /// Reads as a noun phrase, such as "XA branch 1:a:b of appserver".
    Named(Arc<str>),
}

impl fmt::Display for Holder {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Delivery => formatter.write_str("a delivery in progress"),
            Self::Named(name) => formatter.write_str(name),
        }
    }
}

pub type Waiter = SyncSender<Option<Contents>>;

pub struct Requests {
    pub store: Box<dyn Store>,
    pub catalog: Arc<Catalog>,
    pub now: u64,
    pub effects: Vec<Effect>,
    pub lanes: Lanes,
    held: HashMap<RequestId, Holder>,
    /// The keys of puts that have not committed, by TP, uid and key.
    staged_keys: HashMap<(String, u32, String), (RequestId, u64)>,
    staged_bytes: HashMap<u32, u64>,
    usage: HashMap<u32, u64>,
    waiters: HashMap<RequestId, Vec<(SessionId, Waiter)>>,
    free_ids: std::ops::Range<RequestId>,
    /// No later than when the oldest request that can expire ended.
    oldest_end: Option<u64>,
}

/// What a put comes to.
pub enum Put {
    New(Box<Change>),
    Repeated(RequestId),
}

impl Requests {
    pub fn new(
        store: Box<dyn Store>,
        inventory: &Inventory,
        catalog: Arc<Catalog>,
        now: u64,
    ) -> Self {
        let mut lanes = Lanes::default();
        for (tp, uid) in &inventory.lanes {
            lanes.discover(tp, *uid);
        }
        Self {
            store,
            catalog,
            now,
            effects: Vec::new(),
            lanes,
            held: HashMap::new(),
            staged_keys: HashMap::new(),
            staged_bytes: HashMap::new(),
            usage: inventory.usage.iter().copied().collect(),
            waiters: HashMap::new(),
            free_ids: 0..0,
            oldest_end: Some(0),
        }
    }

    /// Plans a put, for the holder `by` if it is part of a transaction.
    pub fn plan_put(
        &mut self,
        owner: Owner,
        tp: String,
        key: Option<String>,
        data: Vec<u8>,
        by: Option<&Holder>,
    ) -> Outcome<Put> {
        // Only a keyed request is ever compared.
        let digest = key
            .as_ref()
            .map_or(0, |_| twox_hash::XxHash64::oneshot(0, &data));
        if let Some(key) = &key
            && let Some(id) = self.earlier_put(&owner, &tp, key, digest, by)?
        {
            return Ok(Put::Repeated(id));
        }
        let charged = |totals: &HashMap<u32, u64>| totals.get(&owner.uid).copied().unwrap_or(0);
        let (stored, limit) = (
            charged(&self.usage) + charged(&self.staged_bytes),
            self.catalog.queue.max_bytes_per_user,
        );
        if stored + data.len() as u64 > limit {
            return Err(ErrorKind::Limit.because(format!(
                "{} has {stored} bytes in the queue, and max_bytes_per_user is {limit}; remove old \
                 results with `multitrans queue purge --state done`, or raise the limit",
                owner.name
            )).into());
        }
        if self.free_ids.is_empty() {
            let first = self.store.reserve_ids(ID_BLOCK)?;
            self.free_ids = first..first + ID_BLOCK;
        }
        let info = RequestInfo {
            id: self.free_ids.next().expect("just reserved"),
            tp,
            owner,
            key,
            state: RequestState::Waiting,
            failures: 0,
            submitted_ms: self.now,
            due_ms: self.now,
            error: None,
            holder: None,
        };
        let after = Record {
            info,
            digest,
            data: Some(data),
            reply: None,
        };
        Ok(Put::New(Box::new(Change { replaces: 0, after })))
    }

    fn earlier_put(
        &mut self,
        owner: &Owner,
        tp: &str,
        key: &str,
        digest: u64,
        by: Option<&Holder>,
    ) -> Outcome<Option<RequestId>> {
        if !(1..=MAX_KEY).contains(&key.len()) {
            return Err(ErrorKind::Invalid
                .because(format!("a key has 1 to {MAX_KEY} bytes"))
                .into());
        }
        let (id, same) = if let Some(&(id, staged)) =
            self.staged_keys.get(&(tp.into(), owner.uid, key.into()))
        {
            if self.held.get(&id) != by {
                self.require_free(id)?;
            }
            (id, staged == digest)
        } else if let Some(id) = self.store.find_key(tp, owner.uid, key)? {
            let earlier = self.read(id)?;
            (id, earlier.digest == digest && earlier.info.owner == *owner)
        } else {
            return Ok(None);
        };
        if !same {
            let message = format!(
                "request {id} has this key and other data; give each request a key of its own"
            );
            return Err(ErrorKind::Invalid.because(message).into());
        }
        Ok(Some(id))
    }

    /// Reads a request that the engine knows to be there.
    pub fn read(&mut self, id: RequestId) -> Stored<Record> {
        let lost =
            || StoreError::Damaged(format!("request {id} has vanished from the queue's store"));
        self.store.read(id)?.ok_or_else(lost)
    }

    /// Shows a held request as held.
    pub fn describe(&self, info: &mut RequestInfo) {
        if let Some(holder) = self.held.get(&info.id) {
            (info.state, info.holder) = (RequestState::Held, Some(holder.to_string()));
        }
    }

    pub fn page(
        &mut self,
        filter: &Filter,
        after: RequestId,
    ) -> Stored<(Vec<RequestInfo>, Option<RequestId>)> {
        let stored = filter.state.map(|state| {
            if state == RequestState::Held {
                RequestState::Waiting
            } else {
                state
            }
        });
        let (mut page, next) = self.store.page(
            &Filter {
                state: stored,
                ..filter.clone()
            },
            after,
        )?;
        page.iter_mut().for_each(|info| self.describe(info));
        page.retain(|info| filter.state.is_none_or(|state| state == info.state));
        Ok((page, next))
    }

    pub fn require_free(&self, id: RequestId) -> Outcome<()> {
        match self.held.get(&id) {
            Some(holder) => Err(ErrorKind::Held
                .because(format!("request {id} is held by {holder}"))
                .into()),
            None => Ok(()),
        }
    }

    pub fn refill(&mut self) -> Stored<()> {
        self.lanes
            .refill(&mut *self.store, |id| self.held.contains_key(&id))
    }

    /// Holds and returns the request whose turn it is. See [`Lanes::next`].
    pub fn claim(
        &mut self,
        holder: Holder,
        shells: impl Fn(&str) -> u32,
    ) -> Stored<Option<Record>> {
        self.refill()?;
        let Some(id) = self.lanes.next(self.now, shells) else {
            return Ok(None);
        };
        self.held.insert(id, holder);
        self.read(id).map(Some)
    }

    /// Writes a change, and leaves the request held.
    pub fn write(&mut self, change: &mut Change) -> Stored<()> {
        let record = &mut change.after;
        if record.info.state.is_final() {
            record.info.due_ms = self.now;
            self.oldest_end = self.oldest_end.or(Some(self.now));
        }
        let usage = self.usage.entry(record.info.owner.uid).or_default();
        *usage = (*usage + record.footprint()).saturating_sub(change.replaces);
        self.store.write(record)
    }

    /// Writes a change, and frees the request.
    pub fn apply(&mut self, mut change: Change) -> Stored<()> {
        self.write(&mut change)?;
        self.free(Contents {
            info: change.after.info,
            bytes: change.after.reply,
        });
        Ok(())
    }

    /// Frees a request as it is stored.
    pub fn release(&mut self, id: RequestId) -> Stored<()> {
        match self.store.outcome(id)? {
            Some(outcome) => self.free(outcome),
            None => drop(self.held.remove(&id)),
        }
        Ok(())
    }

    fn free(&mut self, outcome: Contents) {
        let info = &outcome.info;
        self.held.remove(&info.id);
        if info.state == RequestState::Waiting {
            return self.lanes.offer(info);
        }
        if info.state == RequestState::Dead {
            let (id, tp, user, reason) = (info.id, &info.tp, &info.owner.name, &info.error);
            tracing::warn!(id, tp, user, ?reason, "a durable request is dead");
        }
        for (_, waiter) in self.waiters.remove(&info.id).into_iter().flatten() {
            self.effects
                .push(Effect::Wake(waiter, Some(outcome.clone())));
        }
    }

    /// Deletes a free request.
    pub fn remove(&mut self, id: RequestId) -> Stored<()> {
        if let Some((uid, footprint)) = self.store.remove(id)? {
            let usage = self.usage.entry(uid).or_default();
            *usage = usage.saturating_sub(footprint);
        }
        let waiters = self.waiters.remove(&id).into_iter().flatten();
        self.effects
            .extend(waiters.map(|(_, waiter)| Effect::Wake(waiter, None)));
        Ok(())
    }

    pub fn add_waiter(&mut self, id: RequestId, session: SessionId, waiter: Waiter) {
        self.waiters.entry(id).or_default().push((session, waiter));
    }

    pub fn remove_waiter(&mut self, id: RequestId, session: SessionId) {
        if let Some(waiters) = self.waiters.get_mut(&id) {
            waiters.retain(|(waiting, _)| *waiting != session);
            if waiters.is_empty() {
                self.waiters.remove(&id);
            }
        }
    }

    /// Adds a change to `work`, in the place of any earlier one of the same request.
    pub fn stage(&mut self, work: &mut Work, holder: &Holder, change: Change) -> Outcome<()> {
        let (record, most) = (&change.after, self.catalog.queue.max_branch_operations);
        if work.operations >= most {
            let message = format!(
                "{holder} has its {most} operations; commit it, or raise max_branch_operations"
            );
            return Err(ErrorKind::Limit.because(message).into());
        }
        if self.staged_bytes.get(&record.info.owner.uid).unwrap_or(&0) + record.footprint()
            > MAX_STAGED_BYTES
        {
            let message = format!(
                "the open transactions for {} hold {} MiB; end some first",
                record.info.owner.name,
                MAX_STAGED_BYTES >> 20
            );
            return Err(ErrorKind::Limit.because(message).into());
        }
        work.operations += 1;
        if let Some(earlier) = work.changes.get(&record.info.id) {
            self.unstage(earlier);
        }
        self.restage(holder, &change);
        work.changes.insert(record.info.id, change);
        Ok(())
    }

    /// Holds the request and the key of a staged change.
    pub fn restage(&mut self, holder: &Holder, change: &Change) {
        let Record { info, digest, .. } = &change.after;
        self.held.insert(info.id, holder.clone());
        *self.staged_bytes.entry(info.owner.uid).or_default() += change.after.footprint();
        if let Some(key) = staged_key(change) {
            self.staged_keys.insert(key, (info.id, *digest));
        }
    }

    fn unstage(&mut self, change: &Change) {
        *self
            .staged_bytes
            .entry(change.after.info.owner.uid)
            .or_default() -= change.after.footprint();
        if let Some(key) = staged_key(change) {
            self.staged_keys.remove(&key);
        }
    }

    /// Commits or discards `work`, and frees all that it held.
    pub fn conclude(&mut self, work: Work, commit: bool) -> Stored<()> {
        for (id, change) in work.changes {
            self.unstage(&change);
            if commit {
                self.apply(change)?
            } else {
                self.release(id)?
            }
        }
        Ok(())
    }

    /// Deletes some of the results that are past their time.
    pub fn expire(&mut self) -> Stored<()> {
        if self.next_expiry().is_none_or(|at| at > self.now) {
            return Ok(());
        }
        let cut_off = self
            .now
            .saturating_sub(millis(self.catalog.queue.keep_results));
        let ended = self.store.ended(EXPIRY_BATCH)?;
        self.oldest_end = ended.get(EXPIRY_BATCH - 1).map(|(at, _)| *at);
        for (at, id) in ended.into_iter().rev() {
            if at > cut_off || self.held.contains_key(&id) {
                self.oldest_end = Some(at.max(cut_off));
            } else {
                self.remove(id)?;
            }
        }
        Ok(())
    }

    pub fn next_expiry(&self) -> Option<u64> {
        self.oldest_end
            .map(|at| at + millis(self.catalog.queue.keep_results) + EXPIRY_GAP_MS)
    }
}

fn staged_key(change: &Change) -> Option<(String, u32, String)> {
    let info = &change.after.info;
    let key = info.key.clone().filter(|_| change.replaces == 0)?;
    Some((info.tp.clone(), info.owner.uid, key))
}
