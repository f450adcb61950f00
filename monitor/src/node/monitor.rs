//! The tasks that drive the node: the listeners, the NVML poll, the kernel's events, and chores.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use memwarden_protocol::{REFUSING_GATE_MARK, UNINSTALLED_MARK};
use tokio::io::unix::AsyncFd;
use tokio::sync::{Notify, Semaphore, mpsc, watch};
use tokio::task::{spawn_blocking, spawn_local};
use tokio::time::{sleep, timeout};

use super::Node;
use super::crowd::Crowd;
use super::enforce::DriverLimit;
use super::socket::{self, Listener};
use crate::config::Config;
use crate::gate::{Choice, Gate, Gates};
use crate::ledger::{Holding, TenantId};
use crate::run_dir::RunDir;
use crate::sources::driver::{Changed, Driver};
use crate::sources::kernel::Kernel;
use crate::sources::nvml::Nvml;
use crate::sources::unmaps::Unmap;
use crate::tenants::watch::Watch;

/// How long a refusal or a status waits for NVML.
const FRESH_WITHIN: Duration = Duration::from_millis(200);
/// How often NVML is read where it is the only witness behind the preload, and elsewhere.
const POLL_ALONE: Duration = Duration::from_millis(100);
const POLL_BESIDE_EBPF: Duration = Duration::from_millis(500);
/// Beside eBPF, once no card's use has moved in so many readings.
const POLL_QUIET: Duration = Duration::from_secs(4);
const QUIET_READINGS: u32 = 4;
/// And where the monitor has let go of it, or is waiting for a driver.
const POLL_IDLE: Duration = Duration::from_secs(1);
/// How long work for all tenants keeps a request waiting.
const TURN: Duration = Duration::from_micros(500);
const CHORES_EVERY: Duration = Duration::from_secs(1);
/// In rounds of chores.
const TIDY_EVERY: u64 = 10;
const SAMPLE_EVERY: Duration = Duration::from_secs(10);
const COLLECT_EVERY: Duration = Duration::from_secs(30);

pub struct Options {
    /// The caller has claimed it.
    pub run_dir: RunDir,
    pub gate: Choice,
    /// The node's monitor has a config. It saves its state and pins its gate, so that both outlive it.
    pub lasting: Option<Config>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    Stopped,
    /// A new monitor must take over, from the saved state.
    DriverChanged,
}

pub struct Monitor {
    node: RefCell<Node>,
    reading_wanted: Notify,
    readings_started: Cell<u64>,
    readings_done: watch::Sender<u64>,
    ending: watch::Sender<Option<Ending>>,
    /// Tenants read the events' files one at a time, and so the files on their host memory.
    pub(super) history_turns: Semaphore,
    pub(super) host_turns: Semaphore,
}

impl Monitor {
    /// Runs a monitor on this thread, until `body` returns. It is serving when `body` starts.
    pub fn run<T>(options: Options, body: impl AsyncFnOnce(&Self) -> Result<T>) -> Result<T> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let outcome = tokio::task::LocalSet::new().block_on(&runtime, async {
            let monitor = Box::pin(Self::start(options)).await?;
            let outcome = body(&monitor).await;
            monitor.with(Node::save);
            outcome
        });
        // A call into NVML may never return.
        runtime.shutdown_background();
        outcome
    }

    async fn start(Options { run_dir, gate, lasting: config }: Options) -> Result<Rc<Self>> {
        let lasting = config.is_some();
        let root = config.as_ref().and_then(|config| config.driver_root.as_deref());
        let (driver, cause) = Driver::open(root, lasting);
        let nvml = driver.nvml().ok_or(cause.unwrap_or_default());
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

        let (unmapped, unmaps) = mpsc::channel(256);
        let mut node = Node::new(run_dir.clone(), nvml, gates, unmapped)?;
        if let Some(config) = &config {
            node.watch = Some(Watch::new().context("cannot watch for new cgroups")?);
            node.restore()?;
            node.set_rules(config.rules.clone())?;
            node.find_processes();
        }
        let cgroups = node.watch.as_ref().map(|watch| watch.descriptor().try_clone_to_owned());
        let events = node.gates.kernel.as_ref().map(Kernel::events_descriptor);
        let announcers: Vec<_> = events
            .into_iter()
            .chain([node.deaths.as_fd()])
            .map(|fd| fd.try_clone_to_owned())
            .collect();
        let monitor = Rc::new(Self {
            node: RefCell::new(node),
            reading_wanted: Notify::new(),
            readings_started: Cell::new(0),
            readings_done: watch::Sender::new(0),
            ending: watch::Sender::new(None),
            history_turns: Semaphore::new(1),
            host_turns: Semaphore::new(1),
        });
        spawn_local(monitor.clone().poll(driver));
        if let Some(config) = &config {
            monitor.reading_within(Duration::from_secs(2)).await;
            monitor.with(Node::resume);
            monitor.with(|node| node.configure_mode(config.mode))?;
        }
        monitor.with(|node| node.gates.kernel.as_ref().map(Kernel::pulse));
        for announcer in announcers {
            spawn_local(monitor.clone().watch(socket::register(announcer?)?, Node::catch_up));
        }
        if let Some(cgroups) = cgroups {
            spawn_local(monitor.clone().watch(socket::register(cgroups?)?, Node::look_for_cgroups));
        }
        spawn_local(monitor.clone().take_unmaps(unmaps));
        spawn_local(monitor.clone().do_chores());
        spawn_local(monitor.clone().sample_hosts(if lasting {
            SAMPLE_EVERY
        } else {
            CHORES_EVERY
        }));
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

    /// Does `work` for each of many tenants, and lets requests in between.
    pub(super) async fn in_turns(
        &self,
        tenants: Vec<TenantId>,
        mut work: impl FnMut(&mut Node, TenantId),
    ) {
        let mut since = Instant::now();
        for id in tenants {
            if since.elapsed() > TURN {
                tokio::task::yield_now().await;
                since = Instant::now();
            }
            self.with(|node| work(node, id));
        }
    }

    /// The node's gate, and why it is not stronger.
    pub fn describe(&self) -> (Gate, Vec<String>) {
        self.with(|node| (node.own_gate(), node.notes()))
    }

    /// Takes up a reloaded config.
    pub async fn configure(&self, config: &Config) -> Result<()> {
        self.fresh_reading().await;
        self.with(|node| {
            node.set_rules(config.rules.clone())?;
            node.configure_mode(config.mode)
        })?;
        self.reach_driver().await;
        Ok(())
    }

    pub(super) fn end_with(&self, ending: Ending) {
        self.ending.send_replace(Some(ending));
    }

    /// Returns when the monitor is to end.
    pub async fn ended(&self) -> Ending {
        let mut ending = self.ending.subscribe();
        let found = ending.wait_for(Option::is_some).await;
        found.ok().and_then(|ending| *ending).unwrap_or(Ending::Stopped)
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

    /// How long until NVML is read unasked, if at all.
    fn poll_interval(&self) -> Option<Duration> {
        self.with(|node| {
            let alone = node.homes.keys().any(|id| !node.is_observed(*id));
            match (node.holds_nvml, alone) {
                (true, true) => Some(POLL_ALONE),
                (true, false) if node.quiet_readings >= QUIET_READINGS => Some(POLL_QUIET),
                (true, false) => Some(POLL_BESIDE_EBPF),
                (false, _) => (!node.homes.is_empty() || node.driver.is_err()).then_some(POLL_IDLE),
            }
        })
    }

    async fn poll(self: Rc<Self>, mut driver: Driver) {
        loop {
            let interval = self.poll_interval();
            let wanted =
                timeout(interval.unwrap_or(POLL_IDLE), self.reading_wanted.notified()).await;
            if wanted.is_err() && interval.is_none() {
                continue;
            }
            self.readings_started.update(|started| started + 1);
            let (marks, limits) =
                self.with(|node| (node.start_reading(), node.pending_driver_limits()));
            let in_use = !limits.is_empty() || self.with(|node| !node.members.is_empty());
            let work = move || {
                let mut outcomes = Vec::new();
                let readings = driver.read(in_use, |nvml: &Nvml| {
                    let set = |limit: DriverLimit| {
                        (nvml.set_limit(limit.gpu, &limit.cgroup, limit.bytes), limit)
                    };
                    outcomes.extend(limits.into_iter().map(set));
                });
                (driver, outcomes, readings)
            };
            let Ok((back, outcomes, readings)) = spawn_blocking(work).await else { return };
            let readings = match readings {
                Ok(readings) => readings,
                Err(Changed) => return self.end_with(Ending::DriverChanged),
            };
            driver = back;
            let (cards, tenants) = self.with(|node| {
                node.holds_nvml = driver.nvml().is_some();
                for (outcome, limit) in outcomes {
                    node.note_driver_limit(&limit, outcome);
                }
                (node.take_cards(&readings), node.outermost_tenants())
            });
            self.in_turns(tenants, |node, id| node.take_tenant(&marks, id, &cards)).await;
            self.with(|node| node.finish_reading(&marks));
            self.readings_done.send_replace(self.readings_started.get());
        }
    }

    /// `announcer` is the ring of events, the epoll of pidfds or the watch on cgroups.
    async fn watch(self: Rc<Self>, announcer: AsyncFd<OwnedFd>, take_in: fn(&mut Node)) {
        while let Ok(mut ready) = announcer.readable().await {
            ready.clear_ready();
            self.with(take_in);
            tokio::task::yield_now().await;
        }
    }

    async fn accept(self: Rc<Self>, listener: Listener, is_control: bool) {
        let crowd = Crowd::default();
        loop {
            match listener.accept().await {
                Ok((socket, peer)) => {
                    spawn_local(self.clone().admit(crowd.clone(), socket, peer, is_control));
                    tokio::task::yield_now().await;
                }
                Err(cause) => {
                    tracing::error!("cannot accept a connection: {cause}");
                    sleep(CHORES_EVERY).await;
                }
            }
        }
    }

    async fn take_unmaps(self: Rc<Self>, mut unmaps: mpsc::Receiver<Unmap>) {
        while let Some(unmap) = unmaps.recv().await {
            self.with(|node| node.take_unmap(&unmap));
        }
    }

    async fn do_chores(self: Rc<Self>) {
        for round in 0_u64.. {
            sleep(CHORES_EVERY).await;
            self.with(|node| {
                node.catch_up();
                node.retire_tenants();
                node.gates.kernel.as_mut().map(Kernel::do_chores);
                if round % TIDY_EVERY == 0 { node.save() } else { node.save_counts() }
            });
            if round % TIDY_EVERY == 0 {
                // SAFETY: it takes a number. glibc would keep what a start or a scrape has freed.
                unsafe { libc::malloc_trim(0) };
            }
        }
    }

    async fn collect(self: Rc<Self>) {
        let Some(mut collector) = self.with(|node| node.gates.kernel.as_mut()?.collector.take())
        else {
            return;
        };
        // At once after a restart, or monitors that keep failing would let the maps fill up.
        if self.with(|node| node.homes.is_empty()) {
            sleep(COLLECT_EVERY).await;
        }
        loop {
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
            sleep(COLLECT_EVERY).await;
        }
    }
}
