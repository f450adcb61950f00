//! The `observed` witness and the kernel's gates: the eBPF program, through its maps.

pub mod attach;
mod collect;
mod hooks;
mod offsets;
pub mod pins;
mod repair;
mod suspects;
mod sys;
mod trials;

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use aya::maps::{Array, MapData, RingBuf};
use aya::{Btf, Ebpf, EbpfLoader};
use memwarden_nvidia_abi::KNOWN_VERSIONS;
use memwarden_protocol::kernel::{
    self, Bound, Config, Event, HOST_INSTANCE, Scope, Usage, counter,
};
use zerocopy::FromBytes;

pub use self::collect::Collector;
use self::hooks::Hooks;
use self::repair::Repairs;
pub use self::suspects::Activity;
use super::device::{self, Control};
use super::nvml::{Card, Nvml};
use crate::gate::Gate;
use crate::ledger::Gpu;

static OBJECT: &[u8] = aya::include_bytes_aligned!("../../../../monitor-ebpf/memwarden.bpf.o");

const PINNED_MAPS: [&str; 10] = [
    "CONFIG", "COUNTERS", "EVENTS", "TENANTS", "BOUNDS", "USAGE", "PAYERS", "OBJECTS", "MEMORY",
    "RESERVED",
];

/// Stands for the device instance of a GPU that has none.
const NO_INSTANCE: u32 = u32::MAX;

/// Makes a type of the protocol acceptable to aya.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Plain<T>(T);

// SAFETY: `FromBytes` says that every bit pattern is valid.
unsafe impl<T: FromBytes + Copy + 'static> aya::Pod for Plain<T> {}

type Table<K, V> = aya::maps::HashMap<MapData, Plain<K>, Plain<V>>;

/// The program with its maps, before any hook is attached.
pub struct Loaded {
    ebpf: Ebpf,
    btf: Btf,
    control: Control,
    config: Config,
    /// The device instance of each GPU.
    instances: Vec<u32>,
    pins: Option<PathBuf>,
}

impl Loaded {
    /// With `pins`, the maps are those of the monitor before, and outlive this one.
    pub fn new(nvml: &Nvml, pins: Option<&Path>) -> Result<Self> {
        let (first, last, version) = (KNOWN_VERSIONS.start(), KNOWN_VERSIONS.end(), &nvml.version);
        let driver_major = nvml.major_version().filter(|major| KNOWN_VERSIONS.contains(major));
        let driver_major = driver_major.with_context(|| {
            format!("the ioctl layouts of driver {version} are unknown (known: {first} to {last})")
        })?;
        let control_identity = device::identity(device::CONTROL)?;
        attach::check_permission()?;
        let control = Control::open()?;
        let attached = control.instances().context("cannot learn the GPUs' device instances")?;
        let instance = |card: &Card| {
            let found = attached.iter().find(|(_, uuid)| **uuid == card.uuid);
            found.map(|(instance, _)| *instance).or(card.is_lost.then_some(NO_INSTANCE))
        };
        let instances = nvml.cards.iter().map(instance).collect::<Option<_>>();
        let instances = instances.context("NVML has a GPU that the driver does not list")?;
        let config = Config {
            control: control_identity,
            uvm: device::identity(device::UVM).unwrap_or_default(),
            offsets: offsets::read().context("cannot read the kernel's BTF")?,
            pid_namespace: super::numbering::namespace()
                .context("cannot find the pid namespace")?,
            driver_major,
        };

        let btf = Btf::from_sys_fs()?;
        let mut loader = EbpfLoader::new();
        for (name, pins) in pins.iter().flat_map(|pins| PINNED_MAPS.map(|name| (name, pins))) {
            loader.map_pin_path(name, pins.join(name));
        }
        let mut ebpf = loader.load(OBJECT).context("cannot load the eBPF object")?;
        let mut configs =
            Array::<_, Plain<Config>>::try_from(ebpf.map_mut("CONFIG").context("no CONFIG map")?)?;
        let before = configs.get(&0, 0)?.0.pid_namespace;
        ensure!(
            [0, config.pid_namespace].contains(&before),
            "the pinned maps are of another pid namespace; run `memwarden uninstall` first"
        );
        configs.set(0, Plain(config), 0)?;
        Ok(Self { ebpf, btf, control, config, instances, pins: pins.map(Path::to_owned) })
    }

    /// Keeps the hooks of a gate that [`Loaded::attach`] has proved.
    pub fn start(mut self, gate: Gate, hooks: Hooks) -> Result<Kernel> {
        let repair = self.load("repair", "")?;
        let mut take =
            |name: &str| self.ebpf.take_map(name).with_context(|| format!("no {name} map"));
        let mut kernel = Kernel {
            gate,
            hooks,
            repairs: Repairs::new(repair, take("RESERVED")?.try_into()?),
            config: self.config,
            instances: self.instances,
            configs: take("CONFIG")?.try_into()?,
            counters: take("COUNTERS")?.try_into()?,
            events: take("EVENTS")?.try_into()?,
            tenants: take("TENANTS")?.try_into()?,
            bounds: take("BOUNDS")?.try_into()?,
            usage: take("USAGE")?.try_into()?,
            collector: Some(Collector::new(take("OBJECTS")?, take("MEMORY")?, take("PAYERS")?)?),
            written: HashMap::new(),
        };
        if let Some(pins) = self.pins {
            kernel.hooks.pin_in(pins)?;
        }
        Ok(kernel)
    }
}

/// The running program. An `owner` is a cgroup id or a `process_owner`.
pub struct Kernel {
    pub gate: Gate,
    hooks: Hooks,
    repairs: Repairs,
    config: Config,
    instances: Vec<u32>,
    configs: Array<MapData, Plain<Config>>,
    counters: Array<MapData, u64>,
    events: RingBuf<MapData>,
    tenants: Table<u64, u64>,
    bounds: Table<Scope, Bound>,
    usage: Table<Scope, Usage>,
    /// Taken by whoever runs it, which is slow.
    pub collector: Option<Collector>,
    written: HashMap<Scope, Bound>,
}

impl Kernel {
    fn scope(&self, owner: u64, gpu: Gpu) -> Scope {
        Scope { owner, instance: self.instances.get(gpu).copied().unwrap_or(NO_INSTANCE).into() }
    }

    pub fn gpu(&self, instance: u32) -> Option<Gpu> {
        self.instances.iter().position(|found| *found == instance)
    }

    pub fn usage(&self, owner: u64, gpu: Gpu) -> Usage {
        self.usage_in(self.scope(owner, gpu))
    }

    /// The page-locked host memory that the driver holds for an owner, that of contexts included.
    pub fn pinned(&self, owner: u64) -> Usage {
        self.usage_in(Scope { owner, instance: HOST_INSTANCE })
    }

    fn usage_in(&self, scope: Scope) -> Usage {
        let usage = self.usage.get(&Plain(scope), 0).map(|found| found.0).unwrap_or_default();
        // A process that was forgotten while it held memory may give back more than it took since.
        if usage.bytes.cast_signed() < 0 { Usage::default() } else { usage }
    }

    /// Every owner that has a figure.
    pub fn owners(&self) -> Vec<u64> {
        self.usage.keys().flatten().map(|scope| scope.0.owner).collect()
    }

    pub fn tenants(&self) -> Vec<u64> {
        self.tenants.keys().flatten().map(|cgroup| cgroup.0).collect()
    }

    pub fn set_bound(&mut self, owner: u64, gpu: Gpu, mut bound: Bound) -> Result<()> {
        // The program compares signed numbers.
        bound.bytes = bound.bytes.min(i64::MAX.cast_unsigned());
        let scope = self.scope(owner, gpu);
        if self.written.get(&scope) != Some(&bound) {
            self.bounds
                .insert(Plain(scope), Plain(bound), 0)
                .context("cannot store a bound in the kernel")?;
            self.written.insert(scope, bound);
        }
        Ok(())
    }

    pub fn enrol(&mut self, cgroup: u64) -> Result<()> {
        self.hooks.attach()?;
        self.tenants
            .insert(Plain(cgroup), Plain(1), 0)
            .context("the kernel's table of tenants is full")
    }

    /// Removing what is not there is no error.
    pub fn forget(&mut self, owner: u64) {
        let _ = self.tenants.remove(&Plain(owner));
        let _ = self.usage.remove(&Plain(Scope { owner, instance: HOST_INSTANCE }));
        for gpu in 0..self.instances.len() {
            let scope = self.scope(owner, gpu);
            let _ = (self.bounds.remove(&Plain(scope)), self.usage.remove(&Plain(scope)));
            self.written.remove(&scope);
        }
    }

    /// Readable while there are events.
    pub fn events_descriptor(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }

    pub fn next_event(&mut self) -> Option<Event> {
        Event::read_from_prefix(&self.events.next()?).ok().map(|(event, _)| event)
    }

    /// How often the program has missed something, by cause.
    pub fn gaps(&self) -> impl Iterator<Item = (&'static str, u64)> {
        let count = |(index, cause): &(u32, &'static str)| {
            Some((*cause, self.counters.get(index, 0).ok()?))
        };
        counter::GAPS.iter().filter_map(count).chain([("skipped_run", self.hooks.skipped_runs())])
    }

    /// Tells the program that the monitor lives, and so that the admitted bytes are current.
    pub fn pulse(&self) {
        self.repairs.run(kernel::repair::PULSE, 0);
    }

    /// To be done about once a second.
    pub fn do_chores(&mut self) {
        // The first CUDA program on a node loads the UVM module, which may be after the monitor.
        if let Some(uvm) = device::identity(device::UVM).ok().filter(|uvm| *uvm != self.config.uvm)
        {
            let config = Config { uvm, ..self.config };
            if self.configs.set(0, Plain(config), 0).is_ok() {
                self.config = config;
            }
        }
        self.look_for_misses();
        if self.gate.refuses() {
            self.pulse();
        } else if self.hooks.are_attached() && self.tenants.keys().next().is_none() {
            // The `trace` gate slows every system call on the node, so it goes with the last tenant.
            if let Err(cause) = self.hooks.detach() {
                tracing::error!("cannot detach the trace gate: {cause:#}");
            }
            self.repairs.run(kernel::repair::EVERYTHING, 0);
        }
    }
}
