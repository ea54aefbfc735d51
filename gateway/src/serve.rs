//! The gateway's life: binding, giving up root, accepting, reloading and stopping.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use multitrans_profiles::{Address, Config};
use multitrans_sdk::{Allocate, Client};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::{JoinSet, LocalSet};

use crate::clients::Clients;
use crate::conversations::{Call, Conversations};
use crate::listen::Listener;
use crate::monitor::{self, Counters, Observer};
use crate::rules::Rules;
use crate::{account, http, partner};

const KEPT_SESSIONS: usize = 1024;
/// Its socket, its session's two, and a spool.
const FILES_PER_CONNECTION: usize = 4;
const SPARE_FILES: usize = 64;
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
const DRAIN_POLL: Duration = Duration::from_millis(20);

/// What all connections share.
pub struct Gateway {
    rules: RefCell<Rc<Rules>>,
    conversations: Conversations,
    /// As many connections as the limit on open files has room for.
    affordable: usize,
    pub clients: Rc<Clients>,
    pub observer: Observer,
    pub counters: Counters,
    pub spooled: Rc<std::cell::Cell<u64>>,
}

#[derive(Clone, Copy, Debug)]
enum Service {
    Http,
    Https,
    Partners,
    Metrics,
    AgentCheck,
}

impl Gateway {
    pub fn rules(&self) -> Rc<Rules> {
        self.rules.borrow().clone()
    }

    pub fn most_connections(&self) -> usize {
        (self.rules.borrow().settings.max_connections as usize).min(self.affordable)
    }

    pub async fn allocate(&self, allocate: Allocate) -> multitrans_sdk::Result<Call> {
        let share = self.most_connections() / 4;
        self.conversations.allocate(allocate, share).await
    }
}

/// Runs a gateway until SIGTERM or SIGINT. SIGHUP has it take a new configuration from `load`.
pub fn serve(
    config: Config,
    load: impl Fn() -> Result<Config> + Send + Sync + 'static,
) -> Result<()> {
    let user = account::choose(config.gateway.run_as.as_deref())?;
    ensure!(
        addresses(&config).next().is_some(),
        "there is nowhere to listen: give --http ADDRESS, or an address under [gateway]"
    );
    let files = account::raise_file_limit()?;
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let listeners: Vec<_> = {
        let _inside = runtime.enter();
        addresses(&config)
            .map(|(service, address)| Ok((service, Listener::bind(address)?)))
            .collect::<Result<_>>()?
    };
    account::confine(user.as_ref())?;

    let kept = KEPT_SESSIONS.min(files / 8);
    let gateway = Rc::new(Gateway {
        conversations: Conversations::new(Client::keeping(&config.socket, kept)),
        affordable: (files.saturating_sub(SPARE_FILES + 2 * kept) / FILES_PER_CONNECTION).max(4),
        clients: Rc::default(),
        observer: Observer::new(&config.socket),
        counters: Counters::default(),
        spooled: Rc::default(),
        rules: RefCell::new(Rc::new(Rules::new(config.clone())?)),
    });
    if gateway.affordable < config.gateway.max_connections as usize {
        tracing::warn!(
            "{files} open files leave room for only {} connections; raise `ulimit -Hn`",
            gateway.affordable
        );
    }
    let result =
        LocalSet::new().block_on(&runtime, run(gateway, listeners, config, Arc::new(load)));
    runtime.shutdown_background();
    result
}

fn addresses(config: &Config) -> impl Iterator<Item = (Service, &Address)> {
    let settings = &config.gateway;
    [
        (Service::Http, &settings.http),
        (Service::Https, &settings.https),
        (Service::Partners, &settings.partners),
        (Service::Metrics, &settings.metrics),
        (Service::AgentCheck, &settings.agent_check),
    ]
    .into_iter()
    .filter_map(|(service, address)| Some((service, address.as_ref()?)))
}

async fn run(
    gateway: Rc<Gateway>,
    listeners: Vec<(Service, (Listener, Address))>,
    config: Config,
    load: Arc<impl Fn() -> Result<Config> + Send + Sync + 'static>,
) -> Result<()> {
    let mut hang_up = signal(SignalKind::hangup())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut acceptors = JoinSet::new();
    for (service, (listener, address)) in listeners {
        tracing::info!("{} listens on {address}", service.key());
        acceptors.spawn_local(accept(gateway.clone(), service, listener));
    }
    tokio::task::spawn_local(sweep(gateway.clone()));
    loop {
        tokio::select! {
            _ = hang_up.recv() => reload(&gateway, config.clone(), load.clone()).await?,
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
        }
    }

    acceptors.shutdown().await;
    gateway.clients.dismiss_all();
    tracing::info!("stopping, once the requests in hand are answered");
    let deadline = Instant::now() + config.drain_timeout;
    while gateway.clients.count() > 0 && Instant::now() < deadline {
        tokio::select! {
            () = tokio::time::sleep(DRAIN_POLL) => {}
            _ = interrupt.recv() => break,
        }
    }
    Ok(())
}

async fn reload(
    gateway: &Gateway,
    first: Config,
    load: Arc<impl Fn() -> Result<Config> + Send + Sync + 'static>,
) -> Result<()> {
    let loading = tokio::task::spawn_blocking(move || {
        let config = load()?;
        let fixed = |config: &Config| {
            let listeners = addresses(config).map(|(service, at)| (service.key(), at.clone()));
            let account = config.gateway.run_as.clone();
            (
                listeners.collect::<Vec<_>>(),
                account,
                config.socket.clone(),
            )
        };
        ensure!(
            fixed(&config) == fixed(&first),
            "a change to an address, to `socket` or to `run_as` needs a restart"
        );
        Rules::new(config)
    });
    match loading.await? {
        Ok(rules) => {
            gateway.rules.replace(Rc::new(rules));
            tracing::info!("reloaded");
        }
        Err(error) => tracing::error!("the old configuration stays in force: {error:#}"),
    }
    Ok(())
}

async fn sweep(gateway: Rc<Gateway>) {
    loop {
        let timeout = gateway.rules().settings.client_timeout;
        gateway.clients.drop_idle(timeout);
        tokio::time::sleep((timeout / 8).min(Duration::from_secs(10))).await;
    }
}

async fn accept(gateway: Rc<Gateway>, service: Service, listener: Listener) {
    loop {
        let (stream, peer) = match listener.accept().await {
            Ok(accepted) => accepted,
            Err(error) => {
                tracing::warn!("{} can't accept a connection: {error}", service.key());
                tokio::time::sleep(ACCEPT_PAUSE).await;
                continue;
            }
        };
        let (clients, most) = (&gateway.clients, gateway.most_connections());
        let crowded = clients.count() >= most;
        let gateway = gateway.clone();
        match service {
            Service::Http => clients.admit(most, |watch| http::serve(gateway, stream, peer, watch)),
            Service::Https => {
                clients.admit(most, |watch| http::serve_tls(gateway, stream, peer, watch));
            }
            Service::Partners => {
                clients.admit(most, |watch| partner::serve(gateway, stream, peer, watch));
            }
            Service::Metrics => clients.admit(most, |watch| monitor::serve(gateway, stream, watch)),
            Service::AgentCheck => clients.admit(most, |_| monitor::answer_agent(gateway, stream)),
        }
        if crowded {
            // Lets the connection that made way close its descriptors.
            tokio::task::yield_now().await;
        }
    }
}

impl Service {
    fn key(self) -> &'static str {
        match self {
            Self::Http => "http",
            Self::Https => "https",
            Self::Partners => "partners",
            Self::Metrics => "metrics",
            Self::AgentCheck => "agent_check",
        }
    }
}
