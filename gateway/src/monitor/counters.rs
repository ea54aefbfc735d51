//! What the gateway itself counts. No label comes from a client, so their number is bounded.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io;
use std::time::{Duration, Instant};

use hyper::StatusCode;

use crate::listen::Peer;

/// Anyone can fail a handshake, and must not be able to fill the log that way.
const LOG_PAUSE: Duration = Duration::from_secs(1);

type Tally<K> = RefCell<BTreeMap<K, u64>>;

#[derive(Default)]
pub struct Counters {
    pub(super) responses: Tally<u16>,
    pub(super) errors: Tally<&'static str>,
    pub(super) partner_conversations: Tally<&'static str>,
    pub(super) failed_handshakes: Cell<u64>,
    last_logged: Cell<Option<Instant>>,
}

fn count<K: Ord>(tally: &Tally<K>, key: K) {
    *tally.borrow_mut().entry(key).or_default() += 1;
}

impl Counters {
    pub fn note_response(&self, status: StatusCode) {
        count(&self.responses, status.as_u16());
    }

    pub fn note_error(&self, reason: &'static str) {
        count(&self.errors, reason);
    }

    pub fn note_partner_conversation(&self, reason: &'static str) {
        count(&self.partner_conversations, reason);
    }

    pub fn note_failed_handshake(&self, peer: Peer, error: &io::Error) {
        // A balancer's check connects, and leaves without a word.
        if matches!(
            error.kind(),
            io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset
        ) {
            return;
        }
        self.failed_handshakes.update(|count| count + 1);
        if self
            .last_logged
            .get()
            .is_none_or(|at| at.elapsed() > LOG_PAUSE)
        {
            self.last_logged.set(Some(Instant::now()));
            tracing::warn!("refused a TLS connection from {peer}: {error}");
        }
    }
}
