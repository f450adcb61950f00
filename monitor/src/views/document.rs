//! The document of `status --json` and `--report`. Fields may be added, and never change their
//! meaning. Unknown is `null`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::gate::Gate;
use crate::ledger::{Gpu, Pid, Policy};

pub const VERSION: u32 = 1;

#[derive(Debug, Serialize, Deserialize)]
pub struct Document {
    pub version: u32,
    /// The weakest in use.
    pub gate: Gate,
    /// Each way in which the monitor is weaker than it could be, with the cause.
    pub notes: Vec<String>,
    pub driver_version: Option<String>,
    /// How often the eBPF program has missed something, by cause.
    pub gaps: Option<BTreeMap<String, u64>>,
    pub cards: Vec<Card>,
    pub tenants: Vec<Tenant>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Card {
    pub index: Gpu,
    pub uuid: String,
    pub total_bytes: u64,
    pub used_bytes: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Tenant {
    pub name: String,
    pub parent: Option<String>,
    pub on_breach: Policy,
    pub frozen: bool,
    pub breaches: u64,
    pub pinned_bytes: Option<u64>,
    pub gpus: Vec<Budget>,
    pub processes: Vec<Process>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Budget {
    pub index: Gpu,
    pub uuid: String,
    pub gate: Gate,
    pub limit_bytes: Option<u64>,
    pub ceiling_bytes: Option<u64>,
    pub used_bytes: Option<u64>,
    pub peak_bytes: u64,
    pub reported_bytes: u64,
    pub observed_bytes: Option<u64>,
    pub driver_bytes: Option<u64>,
    pub managed_bytes: u64,
    pub refusals: u64,
    pub breaches: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    pub pid: Pid,
    pub command: Option<String>,
    pub preloaded: bool,
    pub used_bytes: u64,
    /// Records of 2 MiB or more that this monitor has had from its preload.
    pub large_allocations: u64,
    pub large_frees: u64,
}

impl Document {
    pub fn to_json(&self) -> serde_json::Result<String> {
        serde_json::to_string_pretty(self).map(|json| json + "\n")
    }
}
