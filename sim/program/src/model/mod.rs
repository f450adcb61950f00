//! The driver's state: cards, open files, clients, objects and memory. It does no I/O.

#![forbid(unsafe_code)]

mod contents;
mod files;
mod mappings;
mod memory;
mod objects;

use std::collections::{BTreeMap, HashMap};

use memwarden_sim_wire::{
    GpuUse, Limit,
    abi::{pci_bus, uuid_text},
};

pub use files::FileId;
pub use memory::{Backing, Demand};
pub use objects::{Actor, Placement};

/// An `NV_STATUS` other than success.
pub type Status = u32;

/// What never changes about a GPU. Its index in the list of cards is its minor and its NVML index.
#[derive(Clone, Copy, Debug)]
pub struct Card {
    pub total_bytes: u64,
    /// The number by which a device object names the card.
    pub instance: u32,
    pub gpu_id: u32,
    pub uuid: [u8; 16],
}

impl Card {
    /// The UUID follows from the minor, so that it is the same in every run.
    pub fn new(minor: u32, instance: u32, total_bytes: u64) -> Self {
        let uuid = (u128::from(minor) + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835);
        Self { total_bytes, instance, gpu_id: pci_bus(minor) << 8, uuid: uuid.to_be_bytes() }
    }
}

struct Gpu {
    card: Card,
    used_bytes: u64,
    peak_bytes: u64,
    by_process: BTreeMap<u32, u64>,
    /// Requested bytes by cgroup id, each with everything below it.
    by_cgroup: BTreeMap<u64, u64>,
    limits: HashMap<u64, Limit>,
}

/// The whole driver.
#[derive(Default)]
pub struct Driver {
    gpus: Vec<Gpu>,
    files: HashMap<FileId, files::File>,
    clients: HashMap<u32, objects::Client>,
    memory: HashMap<memory::MemoryId, memory::Memory>,
    /// Page-locked host memory, by process.
    pinned: BTreeMap<u32, u64>,
    files_opened: u32,
    clients_made: u32,
    memory_made: u64,
}

impl Driver {
    pub fn new(cards: &[Card]) -> Self {
        let gpu = |&card| Gpu {
            card,
            used_bytes: 0,
            peak_bytes: 0,
            by_process: BTreeMap::new(),
            by_cgroup: BTreeMap::new(),
            limits: HashMap::new(),
        };
        Self { gpus: cards.iter().map(gpu).collect(), ..Self::default() }
    }

    pub fn free_bytes(&self, gpu: usize) -> u64 {
        self.gpus[gpu].card.total_bytes - self.gpus[gpu].used_bytes
    }

    pub fn pinned(&self) -> Vec<(u32, u64)> {
        self.pinned.iter().map(|(&pid, &bytes)| (pid, bytes)).collect()
    }

    /// The count for every card.
    pub fn usage(&self) -> Vec<GpuUse> {
        let usage = |gpu: &Gpu| GpuUse {
            uuid: uuid_text(gpu.card.uuid),
            total_bytes: gpu.card.total_bytes,
            used_bytes: gpu.used_bytes,
            peak_bytes: gpu.peak_bytes,
            processes: gpu.by_process.iter().map(|(&pid, &bytes)| (pid, bytes)).collect(),
        };
        self.gpus.iter().map(usage).collect()
    }
}
