//! Runs calls on the engine one at a time, and syncs once for all that arrived together.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use multitrans_protocol::constants::LONG_SPIN;
use multitrans_protocol::{Error, ErrorKind};
use multitrans_sdk::internal::spin;
use tokio::runtime::Runtime;
use tokio::sync::{mpsc, oneshot};

use crate::catalog::{QueueCatalog, millis};
use crate::engine::{CLOCK_TOLERANCE_MS, Effect, Engine, EngineError, EngineResult};
use crate::store::{Location, StoreError, StoreResult};

/// At most this many calls share one sync.
const MAX_GROUP_CALLS: usize = 256;
/// Large answers wait in memory for the sync, and only so many can be read in this time.
const MAX_GROUP_TIME: Duration = Duration::from_millis(20);
const REOPEN_DELAY: Duration = Duration::from_secs(1);

type Call = Box<dyn FnOnce(&mut GroupCommit) + Send>;
/// A result that waits to hear whether its group has reached the disk.
type Unsynced = Box<dyn FnOnce(Result<(), Error>) + Send>;

/// Is told what is wrong with the queue or recovery, and `None` when nothing is any more.
pub type ProblemReporter = Box<dyn Fn(Option<&str>) + Send>;

/// When a call's result is passed on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ReplyWhen {
    Applied,
    /// All that the call did or saw is on disk.
    Synced,
}

/// How tasks and threads reach the engine.
#[derive(Clone)]
pub struct EngineHandle {
    calls: mpsc::UnboundedSender<Call>,
    catalog: Arc<Mutex<Arc<QueueCatalog>>>,
}

pub struct GroupCommit {
    location: Location,
    report_problem: ProblemReporter,
    catalog: Arc<Mutex<Arc<QueueCatalog>>>,
    calls: mpsc::UnboundedReceiver<Call>,
    running: Option<Running>,
    /// Why the store is closed, and when to try again, if ever.
    stopped: Option<(String, Option<Instant>)>,
    unsynced: Vec<Unsynced>,
    /// No engine starts a delivery any more.
    draining: bool,
    /// A call of this group has brought the engine up to date.
    has_advanced: bool,
}

struct Running {
    engine: Engine,
    /// The engine's time at one instant.
    origin: (Instant, u64),
    /// The engine's warning, as it was last reported.
    warning: Option<String>,
}

impl Running {
    fn advance(&mut self) -> StoreResult<()> {
        let now = || self.origin.1 + millis(self.origin.0.elapsed());
        self.engine.advance(now())?;
        // The wait for another host's commit may have been long, so the time is read anew.
        let (now, time_of_day) = (now(), self.engine.time_of_day());
        if now.abs_diff(time_of_day) > CLOCK_TOLERANCE_MS {
            self.origin = (Instant::now(), time_of_day);
            self.engine.advance(now)?;
            self.engine.set_clock(time_of_day)?;
        }
        Ok(())
    }
}

impl EngineHandle {
    pub fn catalog(&self) -> Arc<QueueCatalog> {
        self.catalog.lock().expect("a panic ends the store").clone()
    }

    pub fn configure(&self, catalog: Arc<QueueCatalog>) {
        *self.catalog.lock().expect("a panic ends the store") = catalog.clone();
        self.send(move |group| {
            if let Some(running) = &mut group.running {
                running.engine.configure(catalog);
            }
        });
    }

    pub fn stop_delivering(&self) {
        self.send(|group| group.draining = true);
    }

    fn send(&self, call: impl FnOnce(&mut GroupCommit) + Send + 'static) {
        let _ = self.calls.send(Box::new(call));
    }

    /// `then` runs on the engine's thread, and must not block.
    fn submit<T: Send + 'static>(
        &self,
        call: impl FnOnce(&mut Engine) -> EngineResult<T> + Send + 'static,
        when: ReplyWhen,
        then: impl FnOnce(Result<T, Error>) + Send + 'static,
    ) {
        self.send(move |group| {
            let result = group.apply(call);
            let has_changes = |running: &Running| running.engine.has_changes();
            if when == ReplyWhen::Synced && group.running.as_ref().is_some_and(has_changes) {
                group
                    .unsynced
                    .push(Box::new(|synced| then(synced.and(result))));
            } else {
                then(result);
            }
        });
    }

    fn start<T: Send + 'static>(
        &self,
        when: ReplyWhen,
        call: impl FnOnce(&mut Engine) -> EngineResult<T> + Send + 'static,
    ) -> oneshot::Receiver<Result<T, Error>> {
        let (sender, result) = oneshot::channel();
        self.submit(call, when, move |result| drop(sender.send(result)));
        result
    }

    pub async fn call_until<T: Send + 'static>(
        &self,
        when: ReplyWhen,
        call: impl FnOnce(&mut Engine) -> EngineResult<T> + Send + 'static,
    ) -> Result<T, Error> {
        self.start(when, call)
            .await
            .expect("the engine answers every call")
    }

    /// Returns once all that the call did or saw is on disk.
    pub async fn call<T: Send + 'static>(
        &self,
        call: impl FnOnce(&mut Engine) -> EngineResult<T> + Send + 'static,
    ) -> Result<T, Error> {
        self.call_until(ReplyWhen::Synced, call).await
    }

    /// [`Self::call`], for a thread other than the engine's.
    pub fn call_blocking<T: Send + 'static>(
        &self,
        call: impl FnOnce(&mut Engine) -> EngineResult<T> + Send + 'static,
    ) -> Result<T, Error> {
        self.start(ReplyWhen::Synced, call)
            .blocking_recv()
            .expect("the engine answers every call")
    }

    /// For a call that nobody waits on. If the store fails, the next engine starts without it.
    pub fn tell(&self, call: impl FnOnce(&mut Engine) -> EngineResult<()> + Send + 'static) {
        self.submit(call, ReplyWhen::Applied, drop);
    }
}

impl GroupCommit {
    /// It opens the store at the first call.
    pub fn new(location: Location, report_problem: ProblemReporter) -> (Self, EngineHandle) {
        let (sender, calls) = mpsc::unbounded_channel();
        let catalog = Arc::<Mutex<Arc<QueueCatalog>>>::default();
        let handle = EngineHandle {
            calls: sender,
            catalog: catalog.clone(),
        };
        let group = Self {
            location,
            report_problem,
            catalog,
            calls,
            running: None,
            stopped: None,
            unsynced: Vec::new(),
            draining: false,
            has_advanced: false,
        };
        (group, handle)
    }

    /// Waits for a call, or until the engine has something to do of its own accord.
    pub fn next_call(&mut self, runtime: &Runtime) -> Call {
        // Sessions first get to answer the last group, and to bring their calls for this one. A
        // lone caller or a quick TP is back sooner than this thread would wake from a sleep.
        spin(LONG_SPIN, || {
            poll_sessions(runtime);
            !self.calls.is_empty()
        });
        runtime.block_on(self.await_call())
    }

    async fn await_call(&mut self) -> Call {
        let call = match self.next_alarm() {
            Some(alarm) => tokio::time::timeout_at(alarm.into(), self.calls.recv())
                .await
                .ok()
                .flatten(),
            None => self.calls.recv().await,
        };
        call.unwrap_or_else(|| Box::new(|group| drop(group.apply(|_| Ok(())))))
    }

    fn next_alarm(&self) -> Option<Instant> {
        let Some(Running { engine, origin, .. }) = &self.running else {
            return self.stopped.as_ref()?.1;
        };
        Some(origin.0 + Duration::from_millis(engine.next_deadline()?.saturating_sub(origin.1)))
    }

    /// Runs `first` and the calls that wait behind it, and commits them. It blocks on the store.
    pub fn run(&mut self, first: Call, runtime: &Runtime, carry_out: impl Fn(Effect)) {
        let start = Instant::now();
        first(self);
        for _ in 1..MAX_GROUP_CALLS {
            let in_time = start.elapsed() < MAX_GROUP_TIME;
            let Some(call) = in_time
                .then(|| {
                    self.calls
                        .try_recv()
                        .or_else(|_| {
                            poll_sessions(runtime);
                            self.calls.try_recv()
                        })
                        .ok()
                })
                .flatten()
            else {
                break;
            };
            call(self);
        }
        let effects = self.commit().unwrap_or_else(|error| {
            self.stop(&error);
            Vec::new()
        });
        // Deliveries start first, since a caller that is told of its put goes on to wait for one.
        effects.into_iter().for_each(carry_out);
        self.unsynced.drain(..).for_each(|result| result(Ok(())));
    }

    fn commit(&mut self) -> StoreResult<Vec<Effect>> {
        let Some(running) = &mut self.running else {
            return Ok(Vec::new());
        };
        if self.draining {
            running.engine.stop_delivering();
        }
        // A shared store can be committed only in our turn, and this group may not have taken one.
        if !std::mem::take(&mut self.has_advanced) {
            running.advance()?;
        }
        let warning = running.engine.warning();
        if warning != running.warning {
            (self.report_problem)(warning.as_deref());
            running.warning = warning;
        }
        running.engine.commit()
    }

    fn apply<T>(&mut self, call: impl FnOnce(&mut Engine) -> EngineResult<T>) -> Result<T, Error> {
        self.has_advanced = true;
        let running = self.open()?;
        if let Err(error) = running.advance() {
            self.stop(&error);
            return Err(ErrorKind::TryLater.because(error));
        }
        call(&mut running.engine).map_err(|error| match error {
            EngineError::Refused(refusal) => refusal,
            EngineError::Store(error) => self.stop(&error),
        })
    }

    fn open(&mut self) -> Result<&mut Running, Error> {
        let is_due =
            |(_, retry): &(String, Option<Instant>)| retry.is_some_and(|at| at <= Instant::now());
        if self.running.is_none() && self.stopped.as_ref().is_none_or(is_due) {
            let catalog = self.catalog.lock().expect("a panic ends the store").clone();
            let opened = self.location.open().and_then(|store| {
                let origin = (Instant::now(), store.time_of_day());
                Ok((Engine::open(store, catalog, origin.1)?, origin))
            });
            match opened {
                Ok((engine, origin)) => {
                    if self.stopped.take().is_some() {
                        tracing::info!("the queue's store is back");
                        (self.report_problem)(None);
                    }
                    self.running = Some(Running {
                        engine,
                        origin,
                        warning: None,
                    });
                }
                Err(error) => drop(self.stop(&error)),
            }
        }
        self.running.as_mut().ok_or_else(|| {
            let (reason, _) = self
                .stopped
                .as_ref()
                .expect("a store that did not open has a reason");
            ErrorKind::TryLater.because(reason)
        })
    }

    /// After a failed write nobody knows what the disk holds, so all in memory is thrown away.
    fn stop(&mut self, error: &StoreError) -> Error {
        let reason = error.to_string();
        if self
            .stopped
            .as_ref()
            .is_none_or(|(last, _)| *last != reason)
        {
            tracing::error!("{reason}");
            (self.report_problem)(Some(&reason));
        }
        let retry = matches!(error, StoreError::Failed(_)).then(|| Instant::now() + REOPEN_DELAY);
        let unknown = ErrorKind::OutcomeUnknown.because(format!(
            "{reason}; this call may or may not have taken effect"
        ));
        for result in self.unsynced.drain(..) {
            result(Err(unknown.clone()));
        }
        (self.running, self.stopped) = (None, Some((reason, retry)));
        unknown
    }
}

/// Lets the sessions read what has arrived. At the first yield tokio asks which sockets are ready,
/// and at the second it runs their sessions.
fn poll_sessions(runtime: &Runtime) {
    runtime.block_on(async {
        tokio::task::yield_now().await;
        tokio::task::yield_now().await;
    });
}
