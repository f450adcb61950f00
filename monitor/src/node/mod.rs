//! The running monitor: the ledger with its sources and its means of enforcement.
//!
//! [`Node`] is all of its state, and its methods never wait. [`Monitor`] runs the tasks around it,
//! on one thread, and only they await: a client's packet, NVML's answer, a timer.

mod adopt;
mod crowd;
mod describe;
mod documents;
mod enforce;
mod enrol;
mod grants;
mod home;
mod host;
mod identify;
mod members;
mod mode;
mod monitor;
mod notices;
mod pulse;
mod records;
mod requests;
mod sessions;
mod socket;
mod state;
mod witnesses;

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use anyhow::Result;
use foldhash::{HashMap, HashMapExt};
use rustix::event::epoll;
use tokio::sync::mpsc;

use self::home::Home;
use self::members::Member;
use self::mode::Modes;
pub use self::monitor::{Ending, Monitor, Options};
use self::notices::Pace;
use self::state::Store;
pub use self::state::saved_extents;
use crate::gate::{Gate, Gates};
use crate::journal::Journal;
use crate::ledger::{Gpu, Ledger, Pid, TenantId};
use crate::rules::Rule;
use crate::run_dir::RunDir;
use crate::sources::numbering::Numbering;
use crate::sources::nvml::{Card, Nvml};
use crate::sources::unmaps::Unmap;
use crate::tenants::cgroup::Cgroup;
use crate::tenants::watch::Watch;
use crate::views::document;

struct Node {
    ledger: Ledger,
    run_dir: RunDir,
    /// The driver's version, or why there is no driver.
    driver: Result<String, String>,
    cards: Vec<CardState>,
    gates: Gates,
    numbering: Numbering,
    homes: HashMap<TenantId, Home>,
    /// The tenants that are cgroups, by the cgroups' ids.
    by_cgroup: HashMap<u64, TenantId>,
    /// The last figures of tenants that have ended since the last scrape, and when they did.
    ended: VecDeque<(Instant, document::Tenant)>,
    mode: Modes,
    rules: Vec<Rule>,
    /// Tells of new cgroups. Only the node's monitor has one.
    watch: Option<Watch>,
    /// The cgroups that a rule matches and that could not be made tenants, with the cause.
    unruly: HashMap<Cgroup, String>,
    journal: Journal,
    /// How many events the journal has had no room for, since it last had.
    lost_events: u64,
    log_pace: Pace,
    pulse: pulse::Pulse,
    unmaps: mpsc::Sender<Unmap>,
    members: HashMap<Pid, Member>,
    /// An epoll of the members' pidfds.
    deaths: OwnedFd,
    /// `None` for a private monitor, which leaves nothing behind.
    store: Option<Store>,
    /// After a restart, nothing is judged or told to the kernel until every witness was heard.
    recovering: bool,
    /// Something has happened that NVML should be asked about at once.
    wants_reading: bool,
    holds_nvml: bool,
    /// How many readings in a row have found each card's use unchanged.
    quiet_readings: u32,
}

struct CardState {
    card: Card,
    /// What everyone holds, at the last reading.
    used_bytes: Option<u64>,
    /// Why NVML's figures for processes are unknown just now.
    trouble: Option<String>,
    has_mps: bool,
    others: Vec<document::Other>,
}

impl CardState {
    /// Under MIG and MPS the figures have not been checked on hardware, so nobody is punished.
    const fn only_reports(&self) -> bool {
        self.card.has_mig || self.has_mps
    }
}

impl Node {
    fn new(
        run_dir: RunDir,
        nvml: Result<&Nvml, String>,
        gates: Gates,
        unmaps: mpsc::Sender<Unmap>,
    ) -> Result<Self> {
        let cards = nvml.iter().flat_map(|nvml| &nvml.cards).cloned();
        Ok(Self {
            ledger: Ledger::default(),
            journal: Journal::start(run_dir.events_link())?,
            run_dir,
            cards: cards
                .map(|card| CardState {
                    card,
                    used_bytes: None,
                    trouble: None,
                    has_mps: false,
                    others: Vec::new(),
                })
                .collect(),
            driver: nvml.map(|nvml| nvml.version.clone()),
            gates,
            numbering: Numbering::at_start(),
            homes: HashMap::new(),
            by_cgroup: HashMap::new(),
            ended: VecDeque::new(),
            mode: Modes::default(),
            rules: Vec::new(),
            watch: None,
            unruly: HashMap::new(),
            lost_events: 0,
            unmaps,
            log_pace: Pace::new(200, Duration::from_millis(100)),
            pulse: pulse::Pulse::default(),
            members: HashMap::new(),
            deaths: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            store: None,
            recovering: false,
            wants_reading: false,
            holds_nvml: true,
            quiet_readings: 0,
        })
    }

    fn gpus(&self) -> std::ops::Range<Gpu> {
        0..self.cards.len()
    }

    /// The ledger's number for pinned host memory.
    fn host(&self) -> Gpu {
        self.cards.len()
    }

    fn plain_cards(&self) -> Vec<Card> {
        self.cards.iter().map(|state| state.card.clone()).collect()
    }

    fn tenant_with_cgroup(&self, cgroup: u64) -> Option<TenantId> {
        self.by_cgroup.get(&cgroup).copied()
    }

    fn outermost_tenants(&self) -> Vec<TenantId> {
        self.ledger
            .tenants()
            .filter(|(_, tenant)| tenant.parent.is_none())
            .map(|(id, _)| id)
            .collect()
    }

    fn cgroup_id(&self, tenant: TenantId) -> Option<u64> {
        self.homes.get(&tenant)?.extent().cgroup().map(|cgroup| cgroup.id)
    }

    fn kernel_gate(&self) -> Gate {
        self.gates.kernel.as_ref().map_or(Gate::Poll, |kernel| kernel.gate)
    }

    /// The gate that a new tenant with a cgroup gets.
    fn own_gate(&self) -> Gate {
        if self.gates.driver_has_all() { Gate::Driver } else { self.kernel_gate() }
    }

    /// Whether eBPF counts a tenant's memory, which it does under any enclosing cgroup tenant.
    fn is_observed(&self, tenant: TenantId) -> bool {
        self.gates.kernel.is_some()
            && self.ledger.chain(tenant).any(|(id, _)| self.cgroup_id(id).is_some())
    }

    fn gate(&self, tenant: TenantId, gpu: Gpu) -> Gate {
        let Some(home) = self.homes.get(&tenant).filter(|home| home.extent().cgroup().is_some())
        else {
            return Gate::Poll;
        };
        if home.driver_limits.get(&gpu).is_some_and(|(_, taken)| *taken) {
            Gate::Driver
        } else {
            self.kernel_gate()
        }
    }
}
