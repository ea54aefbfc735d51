//! The control thread: start-up, signals and the end.

mod access;
mod audit;
mod caps;
mod connection;
mod diversions;
mod handshakes;
mod listener;
mod lock;
mod operate;
mod reload;
mod state_dir;
mod store_queries;
mod watchdog;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use crate::source::Source;
use anyhow::{Context, anyhow, bail};
use multitrans_profiles::{Connection, Settings};
use multitrans_store_protocol::Start;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;
use tokio::time::timeout;

use self::handshakes::Handshakes;
use self::listener::Listener;
use crate::admission::{Admission, Replace};
use crate::blocking;
use crate::connections::Connections;
use crate::directory::{own_account, root_account};
use crate::dispatcher::{self, Handle, Message};
use crate::programs::Programs;
use crate::store::{self, Epoch, Starter, Store};
use crate::supervisor::{self, Cgroups, Supervisor};

/// How long killed shells get to disappear.
const KILL_WAIT: Duration = Duration::from_secs(5);
/// How long the store gets to record the last deliveries. One that hangs must not keep us from ending.
const STORE_DRAIN_WAIT: Duration = Duration::from_secs(10);
/// The pause after a failed accept, which is for want of descriptors or memory.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

struct Server {
    source: Source,
    admission: Arc<Admission>,
    dispatcher: Handle,
    supervisor: Arc<Supervisor>,
    programs: Arc<Programs>,
    store: Arc<Store>,
    /// The setting `store` as it was at the start, since a change takes a restart.
    shared_store: Option<Connection>,
    connections: Connections,
    handshakes: Handshakes,
    started: Instant,
    stopping: AtomicBool,
    /// Held from reading the files to applying them, so that an older reading never wins.
    reloading: tokio::sync::Mutex<()>,
}

/// Runs the scheduler until SIGTERM or SIGINT. `settings` are what `source` has given.
pub fn serve(source: Source, settings: Settings) -> anyhow::Result<()> {
    multitrans_process::heap::limit_retention();
    multitrans_daemon::abort_on_panic();
    blocking::start_reserve()?;
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    runtime.block_on(run(source, settings))
}

async fn run(source: Source, settings: Settings) -> anyhow::Result<()> {
    let (mut terminate, mut interrupt) = (
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
    );
    let mut hang_up = signal(SignalKind::hangup())?;
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o077));
    let open_files = getrlimit(Resource::Nofile);
    setrlimit(
        Resource::Nofile,
        Rlimit {
            current: open_files.maximum,
            ..open_files
        },
    )?;

    let listener = Listener::open(&settings.config.socket)?;
    let _lock = state_dir::claim(&settings.config.state_dir)?;
    let server = tokio::select! {
        started = Server::start(source, &settings, &listener, open_files) => started?,
        _ = terminate.recv() => return Ok(()),
        _ = interrupt.recv() => return Ok(()),
    };
    let loaded = server.apply(settings, Replace::All).await;
    if !loaded.problems.is_empty() && !server.admission.has_working_profile() {
        server.supervisor.clean_up();
        bail!("no profile can serve; correct the mistakes above");
    }
    if let Some(own) = &server.admission.only_user {
        tracing::info!(
            "started without root: serving only {0}, and every TP runs as {0}",
            own.user.name
        );
    }
    tracing::info!(socket = %listener.path().display(), profiles = loaded.profiles, "ready");
    server.audit_run("start", "local");
    let _ = sd_notify::notify(&[NotifyState::Ready]);

    let refresher = tokio::spawn(server.clone().refresh_periodically());
    loop {
        tokio::select! {
            accepted = listener.accept() => match accepted {
                Ok(stream) => server.accept(stream),
                Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
            },
            _ = hang_up.recv() => {
                let server = server.clone();
                tokio::spawn(async move {
                    let reloaded = server.reload(Replace::All).await;
                    server.audit_hang_up(&reloaded.inspect_err(|error| tracing::error!("{error}")));
                });
            }
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
        }
    }
    refresher.abort();
    drop(listener);
    server
        .stop(async {
            tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
        })
        .await
}

impl Server {
    /// Starts the store and the dispatcher. They know no TP until [`Self::apply`].
    /// `open_files` is the limit that the scheduler was started with.
    async fn start(
        source: Source,
        settings: &Settings,
        listener: &Listener,
        open_files: Rlimit,
    ) -> anyhow::Result<Arc<Self>> {
        let config = &settings.config;
        let only_user = match own_account().context("can't look up this user")? {
            None if source.is_for_developer() => {
                Some(root_account()?.context("root has no account")?)
            }
            own => own,
        };
        let shell_oom_score = supervisor::protect_from_oom_killer();
        let (programs, epoch) = (Arc::new(Programs::open()), Arc::new(Epoch::new()?));
        // This may move the scheduler to a cgroup of its own, and the store must follow it there.
        let cgroups = (!source.is_for_developer()).then(|| {
            Cgroups::claim(&config.state_dir).inspect_err(|error| {
                tracing::info!("no cgroup is delegated ({error}); using process groups and rlimits")
            })
        });
        let supervisor = Arc::new(Supervisor::new(
            listener.path().to_owned(),
            cgroups.and_then(Result::ok),
            open_files,
            programs.clone(),
            shell_oom_score,
        ));
        let start_store = async {
            let (store_listener, socket) = state_dir::private_socket(&config.state_dir)
                .with_context(|| {
                    format!("can't make a socket in {}", config.state_dir.display())
                })?;
            let start = Start {
                account: only_user
                    .is_none()
                    .then(|| store::choose_account(&config.state_dir))
                    .transpose()?,
                state_dir: config.state_dir.clone(),
                log_format: config.log_format,
                shared_store: config.queue.store.is_some(),
            };
            let starter = Starter {
                programs: programs.clone(),
                start,
                socket,
                epoch: epoch.clone(),
            };
            anyhow::Ok((store_listener, Store::start(starter).await?))
        };
        let (store_listener, (store, progress)) =
            start_store.await.inspect_err(|_| supervisor.clean_up())?;
        let dispatcher = dispatcher::start(
            supervisor.clone(),
            store.ledger.clone(),
            progress.last_conversation,
        )?;
        watchdog::start(dispatcher.clone())?;
        let descriptors = open_files
            .maximum
            .map_or(usize::MAX, |files| files as usize);
        let server = Arc::new(Self {
            source,
            admission: Admission::new(config, only_user, dispatcher.clone(), epoch),
            dispatcher,
            supervisor,
            programs,
            store,
            shared_store: config.queue.store.clone(),
            connections: Connections::new(descriptors),
            handshakes: Handshakes::new(descriptors),
            started: Instant::now(),
            stopping: AtomicBool::new(false),
            reloading: Default::default(),
        });
        tokio::spawn(server.clone().answer_store(store_listener));
        Ok(server)
    }

    /// Asks the directory again, and has later processes run under PAM's rules as they are now.
    async fn refresh(&self) {
        self.admission.refresh().await;
        let _reloading = self.reloading.lock().await;
        self.configure_supervisor(&self.admission.config()).await;
    }

    async fn refresh_periodically(self: Arc<Self>) {
        loop {
            tokio::time::sleep(self.admission.config().directory_refresh).await;
            self.refresh().await;
            multitrans_process::heap::trim();
            let store = self.store.clone();
            tokio::spawn(async move { store.trim().await });
        }
    }

    /// Drains, until the work is done, the time is up or `hurry` comes. Fails if bills or audit
    /// entries are lost.
    async fn stop(&self, hurry: impl Future<Output = ()>) -> anyhow::Result<()> {
        tracing::info!("stopping: finishing accepted work");
        self.audit_run("stop", "signal");
        let _ = sd_notify::notify(&[NotifyState::Stopping]);
        // The store must know before a delivery is cut short, or it would count that as a failure.
        let _ = timeout(KILL_WAIT, self.store.stop_delivering()).await;
        self.stopping.store(true, Ordering::Relaxed);
        let (done, mut drained) = oneshot::channel();
        self.dispatcher.send(Message::Stop(done));
        self.admission.end_diversions();
        let finished = tokio::select! {
            _ = &mut drained => true,
            () = hurry => false,
            () = tokio::time::sleep(self.admission.config().drain_timeout) => false,
        };
        if !finished {
            tracing::warn!("ending the work that is left");
            self.dispatcher.send(Message::Abort);
            let _ = timeout(KILL_WAIT, drained).await;
        }
        let _ = timeout(STORE_DRAIN_WAIT, self.store.drain()).await;
        let _ = self.dispatcher.ask(Message::FlushToLedger).await;
        let closed = self.store.close().await;
        let _ = timeout(KILL_WAIT, self.supervisor.close_pam_sessions()).await;
        self.supervisor.clean_up();
        tracing::info!("stopped");
        closed.map_err(|loss| anyhow!(loss))
    }
}
