//! Runs calls on the engine one at a time, and syncs once for all that arrived together.
//!
//! There is no writer thread. Whoever finds nobody queued behind them commits for the group, so a
//! lone caller pays for no hand-over, and callers that arrive during a sync share the next.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, OnceLock};
use std::time::{Duration, Instant, SystemTime};

use multitrans_protocol::syncpoint::{Error, ErrorKind};

use super::{UNPOISONED, lock};
use crate::catalog::{Catalog, millis};
use crate::engine::{Effect, Engine, Outcome, Trouble};
use crate::store::{Location, StoreError};

/// The most calls that share one sync.
const LARGEST_GROUP: usize = 256;
const REOPEN_DELAY: Duration = Duration::from_secs(1);

type Synced = Arc<OnceLock<Result<(), Error>>>;

pub struct GroupCommit {
    pub location: Location,
    catalog: Mutex<Arc<Catalog>>,
    state: Mutex<State>,
    queued: AtomicUsize,
    alarm: Mutex<Option<Instant>>,
    alarm_moved: Condvar,
}

#[derive(Default)]
struct State {
    running: Option<Running>,
    /// Why the store is closed, and when to try again, if ever.
    stopped: Option<(String, Option<Instant>)>,
    group: Synced,
    group_size: usize,
}

/// The engine's time is the time of day at its start, and then never jumps.
struct Running {
    engine: Engine,
    origin: (Instant, u64),
}

/// A result that may rest on changes that are not on disk yet.
#[must_use]
pub struct Pending<T> {
    pub unsynced: Result<T, Error>,
    group: Option<Synced>,
}

impl<T> Pending<T> {
    pub fn synced(self) -> Result<T, Error> {
        self.group
            .map_or(Ok(()), |group| group.wait().clone())
            .and(self.unsynced)
    }
}

impl GroupCommit {
    pub fn new(location: Location, catalog: Arc<Catalog>) -> Self {
        Self {
            location,
            catalog: Mutex::new(catalog),
            state: Mutex::default(),
            queued: AtomicUsize::new(0),
            alarm: Mutex::new(None),
            alarm_moved: Condvar::new(),
        }
    }

    pub fn catalog(&self) -> Arc<Catalog> {
        lock(&self.catalog).clone()
    }

    /// For engines to come. The running one must be told too.
    pub fn set_catalog(&self, catalog: Arc<Catalog>) {
        *lock(&self.catalog) = catalog;
    }

    /// Also returns the effects of the group, if this call was the one to commit it.
    pub fn run<T>(
        &self,
        call: impl FnOnce(&mut Engine) -> Outcome<T>,
    ) -> (Pending<T>, Vec<Effect>) {
        self.queued.fetch_add(1, Ordering::SeqCst);
        let mut state = lock(&self.state);
        let result = self.apply(&mut state, call);
        state.group_size += 1;
        let last = self.queued.fetch_sub(1, Ordering::SeqCst) == 1;
        let Some(running) = &mut state.running else {
            return (
                Pending {
                    unsynced: result,
                    group: None,
                },
                Vec::new(),
            );
        };
        let group = running.engine.has_changes().then(|| state.group.clone());
        let pending = Pending {
            unsynced: result,
            group,
        };
        if !last && state.group_size < LARGEST_GROUP {
            return (pending, Vec::new());
        }
        let Running { engine, origin } = state.running.as_mut().expect("checked above");
        match engine.commit() {
            Ok(effects) => {
                if let Some(deadline) = engine.next_deadline() {
                    self.wake_by(
                        origin.0 + Duration::from_millis(deadline.saturating_sub(origin.1)),
                    );
                }
                state.group_size = 0;
                let group = std::mem::take(&mut state.group);
                drop(state);
                group.get_or_init(|| Ok(()));
                (pending, effects)
            }
            Err(error) => {
                self.stop(&mut state, &error);
                (pending, Vec::new())
            }
        }
    }

    /// Returns when the engine has something to do of its own accord.
    pub fn await_alarm(&self) {
        let mut alarm = lock(&self.alarm);
        loop {
            let left = alarm.map_or(Duration::MAX, |at| {
                at.saturating_duration_since(Instant::now())
            });
            if left.is_zero() {
                *alarm = None;
                return;
            }
            (alarm, _) = self
                .alarm_moved
                .wait_timeout(alarm, left)
                .expect(UNPOISONED);
        }
    }

    fn wake_by(&self, time: Instant) {
        let mut alarm = lock(&self.alarm);
        if alarm.is_none_or(|set| time < set) {
            *alarm = Some(time);
            self.alarm_moved.notify_one();
        }
    }

    fn apply<T>(
        &self,
        state: &mut State,
        call: impl FnOnce(&mut Engine) -> Outcome<T>,
    ) -> Result<T, Error> {
        let Running { engine, origin } = self.running(state)?;
        let now = origin.1 + millis(origin.0.elapsed());
        if let Err(error) = engine.advance(now) {
            self.stop(state, &error);
            return Err(ErrorKind::Unavailable.because(error.to_string()));
        }
        call(engine).map_err(|trouble| match trouble {
            Trouble::Refused(refusal) => refusal,
            Trouble::Store(error) => self.stop(state, &error),
        })
    }

    fn running<'a>(&self, state: &'a mut State) -> Result<&'a mut Running, Error> {
        let may_open = state
            .stopped
            .as_ref()
            .is_none_or(|(_, retry)| retry.is_some_and(|at| at <= Instant::now()));
        if state.running.is_none() && may_open {
            let now = millis(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
            let started = Instant::now();
            match self
                .location
                .open()
                .and_then(|store| Engine::open(store, self.catalog(), now))
            {
                Ok(engine) => {
                    if state.stopped.take().is_some() {
                        tracing::info!("the queue's store is back");
                    }
                    state.running = Some(Running {
                        origin: (started, engine.now()),
                        engine,
                    });
                }
                Err(error) => drop(self.stop(state, &error)),
            }
        }
        let State {
            running, stopped, ..
        } = state;
        running.as_mut().ok_or_else(|| {
            let (reason, retry) = stopped
                .as_ref()
                .expect("a store that did not open has a reason");
            retry.inspect(|at| self.wake_by(*at));
            ErrorKind::Unavailable.because(reason)
        })
    }

    /// After a failed write nobody knows what the disk holds, so all in memory is thrown away.
    fn stop(&self, state: &mut State, error: &StoreError) -> Error {
        let reason = error.to_string();
        if state
            .stopped
            .as_ref()
            .is_none_or(|(last, _)| *last != reason)
        {
            tracing::error!("{reason}");
        }
        let retry = matches!(error, StoreError::Failed(_)).then(|| Instant::now() + REOPEN_DELAY);
        retry.inspect(|at| self.wake_by(*at));
        let unknown = ErrorKind::OutcomeUnknown.because(format!(
            "{reason}; this call may or may not have taken effect"
        ));
        state.group.get_or_init(|| Err(unknown.clone()));
        *state = State {
            stopped: Some((reason, retry)),
            ..State::default()
        };
        unknown
    }
}
