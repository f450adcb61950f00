//! The tasks that drive the node: the listeners, the NVML poll, the kernel's events, and chores.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use memwarden_protocol::{REFUSING_GATE_MARK, UNINSTALLED_MARK};
use tokio::io::unix::AsyncFd;
use tokio::sync::{Notify, watch};
use tokio::task::{spawn_blocking, spawn_local};
use tokio::time::{sleep, timeout};

use super::Node;
use super::enforce::DriverLimit;
use super::socket::{self, Listener};
use crate::gate::{Choice, Gate, Gates};
use crate::ledger::Holding;
use crate::run_dir::RunDir;
use crate::sources::kernel::Kernel;
use crate::sources::nvml::Nvml;

/// How long a refusal or a status waits for NVML.
const FRESH_WITHIN: Duration = Duration::from_millis(200);
/// How often NVML is read where it is the only witness behind the preload, and elsewhere.
const POLL_ALONE: Duration = Duration::from_millis(100);
const POLL_BESIDE_EBPF: Duration = Duration::from_millis(500);
const CHORES_EVERY: Duration = Duration::from_secs(1);
const COLLECT_EVERY: Duration = Duration::from_secs(30);

pub struct Options {
    /// The caller has claimed it.
    pub run_dir: RunDir,
    pub gate: Choice,
    /// Whether the state is saved and the gate pinned, so that both outlive the monitor.
    pub lasting: bool,
}

pub struct Monitor {
    node: RefCell<Node>,
    nvml: Option<Arc<Nvml>>,
    reading_wanted: Notify,
    readings_started: Cell<u64>,
    readings_done: watch::Sender<u64>,
    stop: Notify,
}

impl Monitor {
    /// Runs a monitor on this thread, until `body` returns. It is serving when `body` starts.
    pub fn run<T>(options: Options, body: impl AsyncFnOnce(&Self) -> Result<T>) -> Result<T> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let outcome = tokio::task::LocalSet::new().block_on(&runtime, async {
            let monitor = Self::start(options).await?;
            let outcome = body(&monitor).await;
            monitor.with(Node::save);
            outcome
        });
        // A call into NVML may never return.
        runtime.shutdown_background();
        outcome
    }

    async fn start(Options { run_dir, gate, lasting }: Options) -> Result<Rc<Self>> {
        let nvml = Nvml::open().map(Arc::new).map_err(|cause| format!("{cause:#}"));
        let gates = match (&nvml, gate) {
            (Ok(nvml), _) => Gates::choose(nvml, gate, lasting.then_some(&run_dir))?,
            (Err(cause), Choice(Some(gate))) => {
                bail!("the {gate} gate needs NVIDIA's driver, or memwarden-sim: {cause}")
            }
            (Err(_), _) => Gates::default(),
        };
        let kernel_refuses = gates.unpinned.is_none()
            && gates.kernel.as_ref().is_some_and(|kernel| kernel.gate.refuses());
        run_dir
            .set_mark(REFUSING_GATE_MARK, lasting && (gates.driver_has_all() || kernel_refuses))?;
        run_dir.set_mark(UNINSTALLED_MARK, false)?;

        let mut node = Node::new(run_dir.clone(), nvml.as_deref().map_err(Clone::clone), gates)?;
        if lasting {
            node.restore()?;
        }
        let events = node.gates.kernel.as_ref().map(Kernel::events_descriptor);
        let announcers: Vec<_> = events
            .into_iter()
            .chain([node.deaths.as_fd()])
            .map(|fd| fd.try_clone_to_owned())
            .collect();
        let monitor = Rc::new(Self {
            node: RefCell::new(node),
            nvml: nvml.ok(),
            reading_wanted: Notify::new(),
            readings_started: Cell::new(0),
            readings_done: watch::Sender::new(0),
            stop: Notify::new(),
        });
        spawn_local(monitor.clone().poll());
        if lasting {
            monitor.reading_within(Duration::from_secs(2)).await;
            monitor.with(Node::resume);
        }
        for announcer in announcers {
            spawn_local(monitor.clone().watch(socket::register(announcer?)?));
        }
        spawn_local(monitor.clone().do_chores());
        spawn_local(monitor.clone().collect());
        spawn_local(
            monitor.clone().accept(Listener::bind(&run_dir.control_socket(), 0o600)?, true),
        );
        spawn_local(
            monitor.clone().accept(Listener::bind(&run_dir.client_socket(), 0o666)?, false),
        );
        Ok(monitor)
    }

    pub(super) fn with<R>(&self, work: impl FnOnce(&mut Node) -> R) -> R {
        let mut node = self.node.borrow_mut();
        let result = work(&mut node);
        if node.wants_reading {
            self.reading_wanted.notify_one();
        }
        result
    }

    /// The node's gate, and why it is not stronger.
    pub fn describe(&self) -> (Gate, Vec<String>) {
        self.with(|node| (node.own_gate(), node.notes()))
    }

    pub(super) fn stop(&self) {
        self.stop.notify_one();
    }

    /// Returns when the owner has asked the monitor to exit.
    pub async fn stopped(&self) {
        self.stop.notified().await;
    }

    /// Waits for a reading that starts after this call. False if NVML takes too long.
    pub(super) async fn fresh_reading(&self) -> bool {
        self.reading_within(FRESH_WITHIN).await
    }

    pub(super) async fn reading_within(&self, patience: Duration) -> bool {
        let (started, mut done) = (self.readings_started.get(), self.readings_done.subscribe());
        self.reading_wanted.notify_one();
        timeout(patience, done.wait_for(|done| *done > started)).await.is_ok()
    }

    async fn poll(self: Rc<Self>) {
        loop {
            let alone = self.with(|node| node.homes.keys().any(|id| !node.is_observed(*id)));
            let wanted = timeout(
                if alone { POLL_ALONE } else { POLL_BESIDE_EBPF },
                self.reading_wanted.notified(),
            )
            .await;
            if wanted.is_err() && self.with(|node| node.homes.is_empty()) {
                continue;
            }
            self.readings_started.update(|started| started + 1);
            let (marks, limits) =
                self.with(|node| (node.start_reading(), node.pending_driver_limits()));
            let nvml = self.nvml.clone();
            let work = move || {
                let Some(nvml) = nvml else { return (Vec::new(), Vec::new()) };
                let set = |limit: DriverLimit| {
                    (nvml.set_limit(limit.gpu, &limit.cgroup, limit.bytes), limit)
                };
                (
                    limits.into_iter().map(set).collect(),
                    (0..nvml.cards.len()).map(|gpu| nvml.read(gpu)).collect(),
                )
            };
            let (limits, readings) = spawn_blocking(work).await.unwrap_or_default();
            self.with(|node| {
                for (outcome, limit) in limits {
                    node.note_driver_limit(&limit, outcome);
                }
                node.finish_reading(&marks, readings);
            });
            self.readings_done.send_replace(self.readings_started.get());
        }
    }

    /// `announcer` is the ring of events or the epoll of pidfds.
    async fn watch(self: Rc<Self>, announcer: AsyncFd<OwnedFd>) {
        while let Ok(mut ready) = announcer.readable().await {
            ready.clear_ready();
            self.with(Node::catch_up);
            tokio::task::yield_now().await;
        }
    }

    async fn accept(self: Rc<Self>, listener: Listener, is_control: bool) {
        loop {
            match listener.accept().await {
                Ok((socket, peer)) => {
                    let monitor = self.clone();
                    spawn_local(async move { monitor.serve(socket, peer, is_control).await });
                }
                Err(cause) => {
                    tracing::error!("cannot accept a connection: {cause}");
                    sleep(CHORES_EVERY).await;
                }
            }
        }
    }

    async fn do_chores(self: Rc<Self>) {
        loop {
            sleep(CHORES_EVERY).await;
            self.with(|node| {
                node.catch_up();
                node.retire_tenants();
                node.gates.kernel.as_mut().map(Kernel::look_for_uvm);
                node.save();
            });
        }
    }

    async fn collect(self: Rc<Self>) {
        let Some(mut collector) = self.with(|node| node.gates.kernel.as_mut()?.collector.take())
        else {
            return;
        };
        loop {
            sleep(COLLECT_EVERY).await;
            let unsure: HashSet<_> = self.with(|node| {
                node.reconcile_with_kernel();
                let is_unsure = |holding: &Holding| {
                    holding.driver().is_none() || holding.driver() > holding.observed()
                };
                let pids = node.members.keys().copied();
                pids.filter(|pid| {
                    node.ledger.process(*pid).is_some_and(|p| p.holdings.values().any(is_unsure))
                })
                .collect()
            });
            let work = move || {
                collector.run(&unsure);
                collector
            };
            let Ok(back) = spawn_blocking(work).await else { return };
            collector = back;
        }
    }
}
