//! Conversation IDs. None is used twice, so a stale one finds nothing.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use crate::conversation::Conversation;
use crate::failure::{Result, claim, code, fail, lock};

pub type Id = u64;

const MOST_CONVERSATIONS: usize = 65_536;

struct Slot {
    conversation: Mutex<Conversation>,
    cancelled: Arc<AtomicBool>,
    /// It was begun for a shell's caller, and must not outlast their request.
    is_for_request: bool,
}

struct Table {
    slots: BTreeMap<Id, Arc<Slot>>,
    added: u64,
    in_request: bool,
}

static TABLE: Mutex<Table> = Mutex::new(Table {
    slots: BTreeMap::new(),
    added: 0,
    in_request: false,
});

pub fn add(conversation: Conversation) -> Result<Id> {
    let mut table = lock(&TABLE);
    if table.slots.len() >= MOST_CONVERSATIONS {
        let text = format!("a process has at most {MOST_CONVERSATIONS} conversations; end some");
        return fail(code::PRODUCT_SPECIFIC_ERROR, text);
    }
    table.added += 1;
    // Printable, since programs show IDs and copy them as strings.
    let digit = |place| b'0' + ((table.added >> (6 * (7 - place))) & 63) as u8;
    let id = Id::from_ne_bytes(std::array::from_fn(digit));
    let slot = Slot {
        cancelled: conversation.cancelled.clone(),
        conversation: Mutex::new(conversation),
        is_for_request: table.in_request,
    };
    table.slots.insert(id, Arc::new(slot));
    Ok(id)
}

fn unknown<T>() -> Result<T> {
    fail(
        code::PARAMETER_CHECK,
        "no conversation has this ID; it may be over",
    )
}

/// Runs one call. A conversation that it ends loses its ID.
pub fn with<T>(id: Id, call: impl FnOnce(&mut Conversation) -> Result<T>) -> Result<T> {
    let slot = lock(&TABLE).slots.get(&id).cloned();
    let slot = slot.map_or_else(unknown, Ok)?;
    let mut conversation = claim(&slot.conversation, code::OPERATION_NOT_ACCEPTED)?;
    let result = call(&mut conversation);
    if conversation.is_over() {
        lock(&TABLE).slots.remove(&id);
    }
    result
}

/// Also ends a call in which another thread waits.
pub fn cancel(id: Id) -> Result {
    let slot = lock(&TABLE).slots.remove(&id);
    slot.map_or_else(unknown, Ok)?
        .end("the partner cancelled the conversation");
    Ok(())
}

pub fn begin_request() {
    lock(&TABLE).in_request = true;
}

/// Abends the request's own conversation, and those that the shell allocated as its caller.
pub fn end_request() {
    let mut table = lock(&TABLE);
    table.in_request = false;
    let left = table.slots.extract_if(.., |_, slot| slot.is_for_request);
    let left: Vec<_> = left.collect();
    drop(table);
    for (_, slot) in left {
        slot.end("the TP left the conversation open");
    }
}

impl Slot {
    fn end(&self, reason: &str) {
        self.cancelled.store(true, Ordering::Relaxed);
        lock(&self.conversation).abend(reason);
    }
}
