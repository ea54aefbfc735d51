//! Counts each account's connections and has them take turns, so that no account can use up the
//! scheduler's descriptors or its time.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use tokio::sync::{Mutex as Turn, OwnedMutexGuard};

use crate::policy::Uid;

/// How many connections an account has, and the turns that they share.
type Taken = (u32, Turns);

#[derive(Clone, Default)]
struct Turns {
    operating: Arc<Turn<()>>,
    opening: Arc<Turn<()>>,
}

#[derive(Clone, Default)]
pub struct Seats(Arc<Mutex<HashMap<Uid, Taken>>>);

/// One connection's place in its account's count.
pub struct Seat {
    seats: Seats,
    uid: Uid,
    turns: Turns,
}

impl Seats {
    pub fn take(&self, uid: Uid, most: u32) -> Option<Seat> {
        let mut counts = self.0.lock().expect("no panic under this lock");
        let (count, turns) = counts.entry(uid).or_default();
        (*count < most).then(|| {
            *count += 1;
            Seat {
                seats: self.clone(),
                uid,
                turns: turns.clone(),
            }
        })
    }
}

impl Seat {
    pub fn uid(&self) -> Uid {
        self.uid
    }

    /// Waits until no other connection of the account is running a command.
    pub async fn turn_to_operate(&self) -> OwnedMutexGuard<()> {
        self.turns.operating.clone().lock_owned().await
    }

    /// Waits until the dispatcher has no other session of the account to open.
    pub async fn turn_to_open(&self) -> OwnedMutexGuard<()> {
        self.turns.opening.clone().lock_owned().await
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
