//! Counts each account's connections, so that no account can use up the scheduler's descriptors.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use tokio::sync::{Mutex as Turn, OwnedMutexGuard};

use crate::policy::Uid;

/// How many connections an account has, and the turn that they share.
type Taken = (u32, Arc<Turn<()>>);

#[derive(Clone, Default)]
pub struct Seats(Arc<Mutex<HashMap<Uid, Taken>>>);

/// One connection's place in its account's count.
pub struct Seat {
    seats: Seats,
    uid: Uid,
    turn: Arc<Turn<()>>,
}

impl Seats {
    pub fn take(&self, uid: Uid, most: u32) -> Option<Seat> {
        let mut counts = self.0.lock().expect("no panic under this lock");
        let (count, turn) = counts.entry(uid).or_default();
        (*count < most).then(|| {
            *count += 1;
            Seat {
                seats: self.clone(),
                uid,
                turn: turn.clone(),
            }
        })
    }
}

impl Seat {
    pub fn uid(&self) -> Uid {
        self.uid
    }

    /// Waits until no other connection of the account has this.
    pub async fn take_turn(&self) -> OwnedMutexGuard<()> {
        self.turn.clone().lock_owned().await
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut counts = self.seats.0.lock().expect("no panic under this lock");
        match counts.get_mut(&self.uid) {
            Some((count, _)) if *count > 1 => *count -= 1,
            _ => drop(counts.remove(&self.uid)),
        }
    }
}
