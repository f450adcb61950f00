//! Joins the container runtimes and Kubernetes to the monitor, as a client of its control socket.

use std::collections::BTreeMap;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use memwarden_pods::events::{Incident, Limiter};
use memwarden_pods::{Card, Config, Monitor, Node, Supply, Tenant, nri};
use memwarden_protocol::uuid::Uuid;
use tokio::sync::watch;

use crate::api::{Answer, Binding, Connection, Request};
use crate::library;
use crate::run_dir::RunDir;
use crate::views::document::{Mode, Pod};
use crate::views::event::{Event, Filter, Kind};

type Configs = watch::Receiver<Config>;

const RECONNECT_AFTER: Duration = Duration::from_millis(250);

const NO_RUNTIME: &str = "new containers get no limit";
const NO_EVENTS: &str = "no Kubernetes Events are written";

/// What does not work at present, and why.
static TROUBLES: Mutex<BTreeMap<&str, String>> = Mutex::new(BTreeMap::new());

#[derive(clap::Args)]
pub struct HookOptions {}

struct Client {
    run_dir: RunDir,
    /// `serve`'s. A hook has none.
    config: Option<Configs>,
}

impl Client {
    fn connect(&self) -> Result<Connection> {
        let socket = self.run_dir.control_socket();
        Connection::open(&socket).with_context(|| {
            format!("cannot reach `memwarden serve` at {}, as its owner must", socket.display())
        })
    }
}

impl Monitor for Client {
    fn node(&self) -> Result<Node> {
        let document = self.connect()?.document(&Request::Node)?;
        let cards = document.cards.iter().map(|card| Card {
            uuid: Uuid::parse(card.uuid.as_bytes()).unwrap_or_default(),
            total_bytes: card.total_bytes,
        });
        Ok(Node { enforces: document.mode == Mode::Enforce, cards: cards.collect() })
    }

    fn bind(&self, tenant: Tenant) -> Result<()> {
        let binding =
            Binding {
                name: tenant.name,
                pod: tenant.pod.map(|memwarden_pods::Pod { namespace, name, container, uid }| {
                    Pod { namespace, name, container, uid }
                }),
                cgroup: tenant.cgroup,
                limits: tenant.limits,
                pinned_limit: tenant.pinned_limit,
                mode: if tenant.is_enforced { Mode::Enforce } else { Mode::Audit },
                wants_compute_limit: tenant.wants_compute_limit,
                notes: tenant.notes,
            };
        self.connect()?.order(&Request::Bind(binding)).map(drop)
    }

    fn supply(&self) -> Result<Supply> {
        let folder: Option<PathBuf> =
            self.config.as_ref().map(|config| config.borrow().library_folder.clone());
        let library = folder.map_or_else(library::install, |folder| {
            // The parent is made apart, because the folder's own mode must not follow the umask.
            let _ = folder.parent().map(std::fs::create_dir_all);
            library::install_in(&folder).with_context(|| {
                format!(
                    "cannot put the preload in {}; library_folder names another",
                    folder.display()
                )
            })
        })?;
        Ok(Supply { library, clients: self.run_dir.clients() })
    }
}

/// Each way in which containers are served less well than the config asks.
pub fn notes() -> Vec<String> {
    let troubles = TROUBLES.lock().unwrap_or_else(PoisonError::into_inner);
    troubles.iter().map(|(effect, cause)| format!("{effect}: {cause}")).collect()
}

/// A trouble is logged when it begins, and not each time that it is met.
fn record(effect: &'static str, outcome: Result<()>) {
    let mut troubles = TROUBLES.lock().unwrap_or_else(PoisonError::into_inner);
    match outcome.map_err(|cause| format!("{cause:#}")) {
        Ok(()) => drop(troubles.remove(effect)),
        Err(cause) if troubles.insert(effect, cause.clone()).is_none() => {
            tracing::warn!(?cause, "{effect}");
        }
        Err(_) => {}
    }
}

/// Starts the NRI plugin and the writer of Events, each on a thread of its own. They stay idle
/// until `config` asks for them. It changes when the file is reloaded.
pub fn spawn(config: Configs, run_dir: &RunDir) -> Result<()> {
    let start = |name: &str, effect, job: fn(&Client, &Configs) -> Result<()>, config: Configs| {
        let client = Client { run_dir: run_dir.clone(), config: Some(config.clone()) };
        std::thread::Builder::new().name(name.into()).spawn(move || {
            loop {
                record(effect, job(&client, &config));
                std::thread::sleep(RECONNECT_AFTER);
            }
        })
    };
    start("nri", NO_RUNTIME, be_plugin, config.clone())?;
    start("kubernetes", NO_EVENTS, write_events, config)?;
    Ok(())
}

fn be_plugin(client: &Client, config: &Configs) -> Result<()> {
    let Some(path) = config.borrow().nri_socket.clone() else { return Ok(()) };
    // The runtime's clock runs from the connection on, so the monitor must answer by then.
    client.node()?;
    let failed = || format!("NRI at {}", path.display());
    let socket = UnixStream::connect(&path).with_context(failed)?;
    let ready = || {
        record(NO_RUNTIME, Ok(()));
        tracing::info!(socket = %path.display(), "joined the container runtime");
    };
    nri::serve(socket, client, || config.borrow().clone(), ready).with_context(failed)
}

fn write_events(client: &Client, config: &Configs) -> Result<()> {
    let account = || {
        let config = config.borrow();
        config.kubernetes_events.then(|| config.service_account.clone())
    };
    if account().is_none() {
        return Ok(());
    }
    let (mut monitor, mut limiter) = (client.connect()?, Limiter::default());
    let filter = Filter { since: Some(jiff::Timestamp::now()), ..Filter::default() };
    monitor.send(&Request::Events { filter, follow: true })?;
    loop {
        let (answer, Some(account)) = (monitor.wait()?, account()) else { return Ok(()) };
        if let Answer::Event(event) = answer
            && let Some(incident) = incident(event)
            && let Some(held) = limiter.admit(&incident, Instant::now())
        {
            record(NO_EVENTS, incident.post(held, &account));
        }
    }
}

fn incident(event: Event) -> Option<Incident> {
    let reason = match event.kind {
        Kind::Refused => "GPUMemoryRefused",
        Kind::CardFull => "GPUMemoryCardFull",
        Kind::Killed => "GPUMemoryKilled",
        Kind::Frozen => "GPUMemoryFrozen",
        Kind::Breached => "GPUMemoryBreached",
        Kind::WouldRefuse => "GPUMemoryOverLimit",
        _ => return None,
    };
    let Pod { namespace, name, container, uid } = event.pod?;
    let pod = memwarden_pods::Pod { namespace, name, container, uid };
    Some(Incident { pod, reason, message: event.message, time: event.time })
}

pub fn hook(_: &HookOptions) -> Result<()> {
    let client = Client { run_dir: RunDir::from_environment(), config: None };
    memwarden_pods::hook::run(std::io::stdin().lock(), &client)
}
