//! What the node keeps for a tenant beside the ledger's figures.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::notices::Notices;
use crate::ledger::{Budget, Gpu};
use crate::tenants::Extent;
use crate::tenants::memory::{Controller, Figures};
use crate::tenants::process::Identity;
use crate::views::document::{self, Pod};

/// Who made a tenant, which decides when it ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Origin {
    /// It lasts while its owner lives or it has processes. Its cgroup is ours to remove.
    Run,
    /// It lasts while it has processes.
    Container,
    /// It lasts while its cgroup exists and a rule matches that.
    Rule,
}

/// The part that is saved, in this form.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Papers {
    pub origin: Origin,
    pub extent: Extent,
    pub since: jiff::Timestamp,
    /// The `memwarden run` that made it.
    pub owner: Option<Identity>,
    pub user: Option<u32>,
    pub pod: Option<Pod>,
    /// Why its gate is weaker than the node's.
    pub weakness: Option<String>,
    /// What else status says of it.
    pub notes: Vec<String>,
    pub wants_compute_limit: bool,
    /// It started in audit mode with no preload, so it stays audited.
    pub only_observed: bool,
    pub watches_pinned: bool,
    /// Where the kernel may count its host memory.
    pub memory: Vec<Controller>,
}

impl Papers {
    pub fn new(origin: Origin, extent: Extent) -> Self {
        Self {
            origin,
            extent,
            since: jiff::Timestamp::now(),
            owner: None,
            user: None,
            pod: None,
            weakness: None,
            notes: Vec::new(),
            wants_compute_limit: false,
            only_observed: false,
            watches_pinned: false,
            memory: Vec::new(),
        }
    }
}

pub struct Home {
    pub papers: Papers,
    /// It may have held memory before it was a tenant, and NVML is yet to say how much.
    pub is_adopting: bool,
    /// No rule matches it any more.
    pub is_dismissed: bool,
    /// For each GPU, the last limit that the driver was given, and whether it took it.
    pub driver_limits: HashMap<Gpu, (Option<u64>, bool)>,
    /// By UUID, its budgets on GPUs that the driver does not show just now.
    pub absent_gpus: BTreeMap<String, Budget>,
    pub host: Option<Figures>,
    pub host_peak: u64,
    /// Each thread that reads a userfaultfd for it holds a copy.
    pub readers: Arc<()>,
    pub notices: Notices,
    /// The last processes to have ended, for the report.
    pub departed: VecDeque<document::Process>,
}

impl Home {
    pub fn new(papers: Papers) -> Self {
        Self {
            papers,
            is_adopting: false,
            is_dismissed: false,
            driver_limits: HashMap::new(),
            absent_gpus: BTreeMap::new(),
            host: None,
            host_peak: 0,
            readers: Arc::default(),
            notices: Notices::default(),
            departed: VecDeque::new(),
        }
    }

    pub const fn extent(&self) -> &Extent {
        &self.papers.extent
    }
}
