//! Counts each account's connections, so that no account can use up the scheduler's descriptors.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use crate::policy::Uid;

#[derive(Clone, Default)]
pub struct Seats(Arc<Mutex<HashMap<Uid, u32>>>);

/// One connection's place in its account's count.
pub struct Seat {
    seats: Seats,
    uid: Uid,
}

impl Seats {
    pub fn take(&self, uid: Uid, most: u32) -> Option<Seat> {
        let mut counts = self.0.lock().expect("no panic under this lock");
        let count = counts.entry(uid).or_default();
        (*count < most).then(|| {
            *count += 1;
            Seat {
                seats: self.clone(),
                uid,
            }
        })
    }
}

impl Seat {
    pub fn uid(&self) -> Uid {
        self.uid
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut counts = self.seats.0.lock().expect("no panic under this lock");
        match counts.get_mut(&self.uid) {
            Some(count) if *count > 1 => *count -= 1,
            _ => drop(counts.remove(&self.uid)),
        }
    }
}
