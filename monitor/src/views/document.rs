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
    /// What a new container or a rule's new tenant gets, unless its namespace says otherwise.
    pub mode: Mode,
    /// Each way in which the monitor is weaker than it could be, with the cause.
    pub notes: Vec<String>,
    pub driver_version: Option<String>,
    /// How often the eBPF program has missed something, by cause.
    pub gaps: Option<BTreeMap<String, u64>>,
    pub cards: Vec<Card>,
    pub tenants: Vec<Tenant>,
    pub others: Vec<Other>,
}

/// A GPU process that is in no tenant, and so has no limit.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Other {
    pub pid: Pid,
    pub command: Option<String>,
    pub cgroup: Option<String>,
    pub gpu: Gpu,
    pub used_bytes: Option<u64>,
}

/// An audited tenant gets no preload, no refusal and no signal. What would have happened is counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Mode {
    Audit,
    #[default]
    Enforce,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pod {
    pub namespace: String,
    pub name: String,
    pub container: String,
    pub uid: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Card {
    pub index: Gpu,
    pub uuid: String,
    pub name: Option<String>,
    pub total_bytes: u64,
    pub used_bytes: Option<u64>,
    /// The part of that which no tenant holds.
    pub unowned_bytes: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Tenant {
    pub name: String,
    pub parent: Option<String>,
    pub pod: Option<Pod>,
    pub mode: Mode,
    /// Only a scrape is shown a tenant that has ended, once, so that its last figures are not lost.
    pub ended: bool,
    /// Whether it asks for a compute limit, which memwarden does not enforce.
    pub wants_compute_limit: bool,
    pub on_breach: Policy,
    pub frozen: bool,
    pub breaches: u64,
    pub pinned_bytes: Option<u64>,
    /// What eBPF has seen the driver pin, which includes the contexts' own buffers.
    pub pinned_observed_bytes: Option<u64>,
    pub pinned_limit_bytes: Option<u64>,
    #[serde(default)]
    pub pinned_peak_bytes: u64,
    #[serde(default)]
    pub pinned_refusals: u64,
    /// Page-locked buffers that were unmapped while registered. Unknown unless they are watched.
    pub pinned_unmapped_bytes: Option<u64>,
    pub host_bytes: Option<u64>,
    pub host_peak_bytes: Option<u64>,
    pub host_limit_bytes: Option<u64>,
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
    /// How often an audited tenant has grown past its limit.
    pub would_refuse: u64,
}

impl Budget {
    /// A scrape has only these, or a pod on one of eight GPUs would cost eight times the series.
    pub const fn is_of_note(&self) -> bool {
        self.limit_bytes.is_some() || self.peak_bytes > 0 || self.refusals > 0 || self.breaches > 0
    }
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
