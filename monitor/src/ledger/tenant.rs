//! A tenant's terms and its running counts.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::{Pid, TenantId};

/// What a breach earns.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Policy {
    /// Kill the process that grew
    #[default]
    Kill,
    /// Freeze the tenant until its limit is raised
    Freeze,
    /// Only count and log it; the gate refuses nothing
    Report,
}

#[derive(Debug)]
pub struct Tenant {
    pub name: String,
    pub parent: Option<TenantId>,
    pub policy: Policy,
    pub grace: u64,
    pub frozen: bool,
    /// Its limits are only compared with its use.
    pub audited: bool,
    /// One for each GPU, and a last one for pinned host memory.
    pub budgets: Vec<Budget>,
    /// Its processes, and those of the tenants within it.
    pub(super) members: BTreeSet<Pid>,
}

/// A tenant on one GPU. This is also its form in the state file.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Budget {
    pub limit: Option<u64>,
    /// The limit at enrolment. An environment's limit counts only if it is below this one, so that
    /// a tenant whose limit came from its environment can still have it raised.
    pub first_limit: Option<u64>,
    /// Use that was admitted although it is above the limit. The ceiling rests on it.
    pub floor: u64,
    pub peak: u64,
    pub refusals: u64,
    pub breaches: u64,
    /// How often it has passed the limit while audited, and whether it is past it now.
    pub would_refuse: u64,
    pub is_over: bool,
    /// The size of the last context that was measured.
    pub context_bytes: u64,
}

impl Budget {
    pub fn new(limit: Option<u64>) -> Self {
        Self { limit, first_limit: limit, ..Self::default() }
    }

    pub fn each(gpu_limits: Vec<Option<u64>>, pinned_limit: Option<u64>) -> Vec<Self> {
        gpu_limits.into_iter().chain([pinned_limit]).map(Self::new).collect()
    }
}

impl Tenant {
    pub fn new(
        name: String,
        parent: Option<TenantId>,
        policy: Policy,
        grace: u64,
        budgets: Vec<Budget>,
    ) -> Self {
        Self {
            name,
            parent,
            policy,
            grace,
            frozen: false,
            audited: false,
            budgets,
            members: BTreeSet::new(),
        }
    }

    pub fn members(&self) -> impl Iterator<Item = Pid> {
        self.members.iter().copied()
    }

    /// Whether any of these limits is above the present one. `None` is no limit.
    pub fn is_raised_by(&self, limits: &[(super::Gpu, Option<u64>)]) -> bool {
        limits.iter().any(|(gpu, limit)| {
            let before = self.budgets.get(*gpu).and_then(|budget| budget.limit);
            before.is_some_and(|before| limit.is_none_or(|limit| limit > before))
        })
    }

    /// Its budget, unless that is not enforced.
    pub(super) fn enforced(&self, gpu: super::Gpu) -> Option<&Budget> {
        self.budgets.get(gpu).filter(|_| !self.audited)
    }

    pub fn ceiling(&self, gpu: super::Gpu) -> Option<u64> {
        let budget = self.enforced(gpu)?;
        Some(budget.limit?.max(budget.floor).saturating_add(self.grace))
    }
}
