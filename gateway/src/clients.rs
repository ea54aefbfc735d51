//! Keeps slow and silent clients from using the gateway up.
//!
//! A connection either waits for a TP, or keeps us waiting. The second kind is closed after
//! `client_timeout`; and when there is no room for a new connection, the one that has kept us
//! waiting longest makes way.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

use tokio::sync::Notify;
use tokio::task::AbortHandle;

/// One connection's standing.
pub struct Watch {
    waits_for_tp: Cell<u32>,
    since: Cell<Instant>,
    dismissal: Notify,
}

/// While it lives, the delay is not the client's doing.
pub struct Excuse<'a>(&'a Watch);

impl Watch {
    pub fn note_progress(&self) {
        self.since.set(Instant::now());
    }

    pub fn excuse(&self) -> Excuse<'_> {
        self.waits_for_tp.update(|count| count + 1);
        Excuse(self)
    }

    /// Resolves when the connection is to finish what it is doing, and then close.
    pub async fn dismissed(&self) {
        self.dismissal.notified().await;
    }

    fn idle_since(&self) -> Option<Instant> {
        (self.waits_for_tp.get() == 0).then(|| self.since.get())
    }
}

impl Drop for Excuse<'_> {
    fn drop(&mut self) {
        self.0.waits_for_tp.update(|count| count - 1);
        self.0.note_progress();
    }
}

struct Entry {
    watch: Rc<Watch>,
    task: AbortHandle,
}

#[derive(Default)]
pub struct Clients {
    open: RefCell<HashMap<u64, Entry>>,
    next_id: Cell<u64>,
    /// Connections closed for keeping us waiting.
    pub dropped: Cell<u64>,
}

impl Clients {
    /// Serves a connection in a task of its own, unless `most` others all wait for TPs.
    pub fn admit<F>(self: &Rc<Self>, most: usize, serve: impl FnOnce(Rc<Watch>) -> F)
    where
        F: Future<Output = ()> + 'static,
    {
        struct Leave(Rc<Clients>, u64);
        impl Drop for Leave {
            fn drop(&mut self) {
                self.0.open.borrow_mut().remove(&self.1);
            }
        }

        if self.count() >= most && !self.drop_idlest() {
            return;
        }
        let id = self.next_id.replace(self.next_id.get() + 1);
        let watch = Rc::new(Watch {
            waits_for_tp: Cell::new(0),
            since: Cell::new(Instant::now()),
            dismissal: Notify::new(),
        });
        let (leave, serving) = (Leave(self.clone(), id), Box::pin(serve(watch.clone())));
        let task = tokio::task::spawn_local(async move {
            let _leave = leave;
            serving.await;
        });
        let task = task.abort_handle();
        self.open.borrow_mut().insert(id, Entry { watch, task });
    }

    pub fn count(&self) -> usize {
        self.open.borrow().len()
    }

    pub fn dismiss_all(&self) {
        for entry in self.open.borrow().values() {
            entry.watch.dismissal.notify_one();
        }
    }

    pub fn drop_idle(&self, timeout: Duration) {
        let now = Instant::now();
        for (_, id) in self.idle().filter(|(since, _)| now - *since > timeout) {
            self.close(id);
        }
    }

    fn drop_idlest(&self) -> bool {
        self.idle().min().map(|(_, id)| self.close(id)).is_some()
    }

    fn idle(&self) -> impl Iterator<Item = (Instant, u64)> {
        let open = self.open.borrow();
        let idle = open
            .iter()
            .filter_map(|(id, entry)| Some((entry.watch.idle_since()?, *id)));
        idle.collect::<Vec<_>>().into_iter()
    }

    fn close(&self, id: u64) {
        let entry = self.open.borrow_mut().remove(&id);
        if let Some(entry) = entry {
            entry.task.abort();
            self.dropped.update(|count| count + 1);
        }
    }
}
