//! Who holds what, and what may still be granted. It does no I/O: sources tell it figures, and it
//! answers with decisions that the node carries out.
//!
//! Figures come from clients, so every sum here saturates.
#![forbid(unsafe_code)]

mod admission;
mod breach;
mod holding;
mod pins;
mod tenant;

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

pub use admission::Shortfall;
pub use breach::Breach;
pub use holding::{CONTEXT_ALLOWANCE_BYTES, Holding, Report};
pub use pins::Pins;
pub use tenant::{Budget, Policy, Tenant};

/// A pid in the monitor's namespace.
pub type Pid = u32;
/// An index in NVML's order. The one after the last GPU stands for pinned host memory.
pub type Gpu = usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TenantId(u64);

#[derive(Debug)]
pub struct Process {
    /// Its innermost tenant.
    pub tenant: TenantId,
    /// A dead process stays for as long as a witness sees its memory.
    pub alive: bool,
    pub holdings: BTreeMap<Gpu, Holding>,
}

#[derive(Debug, Default)]
pub struct Ledger {
    tenants: BTreeMap<TenantId, Tenant>,
    processes: foldhash::HashMap<Pid, Process>,
    last_id: u64,
}

impl Ledger {
    pub fn add_tenant(&mut self, tenant: Tenant) -> TenantId {
        self.last_id += 1;
        let id = TenantId(self.last_id);
        self.tenants.insert(id, tenant);
        id
    }

    /// Moves into a new tenant those of its siblings, and of its parent's own processes, that turn
    /// out to lie within it.
    pub fn enclose(
        &mut self,
        id: TenantId,
        has_tenant: impl Fn(TenantId) -> bool,
        has_process: impl Fn(Pid) -> bool,
    ) {
        let Some(parent) = self.tenant(id).map(|tenant| tenant.parent) else { return };
        let mut members = Vec::new();
        for (other, tenant) in &mut self.tenants {
            if *other != id && tenant.parent == parent && has_tenant(*other) {
                tenant.parent = Some(id);
                members.extend(tenant.members());
            }
        }
        for (pid, process) in &mut self.processes {
            if Some(process.tenant) == parent && has_process(*pid) {
                process.tenant = id;
                members.push(*pid);
            }
        }
        self.tenants.entry(id).and_modify(|tenant| tenant.members.extend(members));
    }

    /// Its processes pass to the enclosing tenant, or are forgotten and returned.
    pub fn remove_tenant(&mut self, id: TenantId) -> Vec<Pid> {
        let Some(Tenant { parent, members, .. }) = self.tenants.remove(&id) else {
            return Vec::new();
        };
        for child in self.tenants.values_mut().filter(|child| child.parent == Some(id)) {
            child.parent = parent;
        }
        let mut forgotten = Vec::new();
        for pid in members {
            match (self.processes.get_mut(&pid).filter(|process| process.tenant == id), parent) {
                (Some(process), Some(parent)) => process.tenant = parent,
                (Some(_), None) => forgotten.extend(self.processes.remove(&pid).map(|_| pid)),
                (None, _) => {}
            }
        }
        forgotten
    }

    /// In the order of their making.
    pub fn tenants(&self) -> impl Iterator<Item = (TenantId, &Tenant)> {
        self.tenants.iter().map(|(id, tenant)| (*id, tenant))
    }

    pub fn tenant(&self, id: TenantId) -> Option<&Tenant> {
        self.tenants.get(&id)
    }

    pub fn tenant_mut(&mut self, id: TenantId) -> Option<&mut Tenant> {
        self.tenants.get_mut(&id)
    }

    pub fn named(&self, name: &str) -> Option<TenantId> {
        self.tenants().find(|(_, tenant)| tenant.name == name).map(|(id, _)| id)
    }

    /// A tenant and those that enclose it, from the inside out.
    pub fn chain(&self, id: TenantId) -> impl Iterator<Item = (TenantId, &Tenant)> {
        let entry = |id| self.tenant(id).map(|tenant| (id, tenant));
        std::iter::successors(entry(id), move |(_, tenant)| entry(tenant.parent?))
    }

    /// Each tenant, before those within it.
    pub fn outside_in(&self) -> Vec<TenantId> {
        let mut ids: Vec<_> = self.tenants.keys().copied().collect();
        ids.sort_by_cached_key(|id| self.chain(*id).count());
        ids
    }

    /// A tenant counts as within itself.
    pub fn is_within(&self, id: TenantId, outer: TenantId) -> bool {
        self.chain(id).any(|(above, _)| above == outer)
    }

    pub fn outermost(&self, id: TenantId) -> TenantId {
        self.chain(id).last().map_or(id, |(id, _)| id)
    }

    fn chain_ids(&self, id: TenantId) -> Vec<TenantId> {
        self.chain(id).map(|(id, _)| id).collect()
    }

    pub fn budget_mut(&mut self, id: TenantId, gpu: Gpu) -> Option<&mut Budget> {
        self.tenant_mut(id)?.budgets.get_mut(gpu)
    }

    pub fn count_refusal(&mut self, id: TenantId, gpu: Gpu) {
        if let Some(budget) = self.budget_mut(id, gpu) {
            budget.refusals += 1;
        }
    }

    pub fn add_process(&mut self, pid: Pid, tenant: TenantId) {
        self.remove_process(pid);
        for id in self.chain_ids(tenant) {
            self.tenants.entry(id).and_modify(|tenant| _ = tenant.members.insert(pid));
        }
        self.processes.insert(pid, Process { tenant, alive: true, holdings: BTreeMap::new() });
    }

    pub fn remove_process(&mut self, pid: Pid) {
        let Some(process) = self.processes.remove(&pid) else { return };
        for id in self.chain_ids(process.tenant) {
            self.tenants.entry(id).and_modify(|tenant| _ = tenant.members.remove(&pid));
        }
    }

    pub fn process(&self, pid: Pid) -> Option<&Process> {
        self.processes.get(&pid)
    }

    /// The process has died, or has replaced its program. Its leases are void.
    pub fn end_leases(&mut self, pid: Pid, alive: bool) {
        if let Some(process) = self.processes.get_mut(&pid) {
            process.alive = alive;
            process.holdings.values_mut().for_each(Holding::end_lease);
        }
    }

    pub fn holding(&self, pid: Pid, gpu: Gpu) -> Option<&Holding> {
        self.process(pid)?.holdings.get(&gpu)
    }

    /// Made on first use.
    pub fn holding_mut(&mut self, pid: Pid, gpu: Gpu) -> Option<&mut Holding> {
        Some(self.processes.get_mut(&pid)?.holdings.entry(gpu).or_default())
    }

    /// What a tenant's processes, and those of the tenants within it, have on a GPU.
    pub fn holdings(&self, id: TenantId, gpu: Gpu) -> impl Iterator<Item = (Pid, &Holding)> {
        let members = self.tenant(id).into_iter().flat_map(|tenant| &tenant.members);
        members.filter_map(move |pid| Some((*pid, self.holding(*pid, gpu)?)))
    }

    pub fn sum(&self, id: TenantId, gpu: Gpu, figure: impl Fn(&Holding) -> u64) -> u64 {
        total(self.holdings(id, gpu).map(|(_, holding)| figure(holding)))
    }

    /// Changes each of [`Ledger::holdings`].
    pub fn update(&mut self, id: TenantId, gpu: Gpu, mut change: impl FnMut(&mut Holding)) {
        for pid in self.tenants.get(&id).into_iter().flat_map(|tenant| &tenant.members) {
            if let Some(holding) =
                self.processes.get_mut(pid).and_then(|p| p.holdings.get_mut(&gpu))
            {
                change(holding);
            }
        }
    }

    /// A tenant and those within it that have a process.
    pub fn family(&self, id: TenantId) -> Vec<TenantId> {
        let members = self.tenant(id).into_iter().flat_map(|tenant| &tenant.members);
        let mut homes: Vec<_> =
            members.filter_map(|pid| Some(self.process(*pid)?.tenant)).collect();
        homes.dedup();
        let around = homes.into_iter().flat_map(|home| self.chain(home));
        let mut family: Vec<_> = around.map(|(id, _)| id).chain([id]).collect();
        family.sort_unstable();
        family.dedup();
        family
    }

    /// Draws the consequences of new figures for an outermost tenant: peaks, ceilings that fall
    /// with use, and what each process is admitted.
    pub fn settle(&mut self, outermost: TenantId, gpu: Gpu) {
        for id in self.family(outermost) {
            // At its own crest, each process had beside it at least the others' troughs.
            let troughs = self.sum(id, gpu, |holding| holding.trough);
            let at_crest = |(_, h): (Pid, &Holding)| {
                troughs.saturating_add(h.crest.saturating_sub(h.trough)).max(h.first_crest)
            };
            let crest = self.holdings(id, gpu).map(at_crest).max().unwrap_or(0);
            let (sure, used) = (self.sum(id, gpu, Holding::sure), self.sum(id, gpu, Holding::used));
            if let Some(budget) = self.budget_mut(id, gpu) {
                budget.peak = budget.peak.max(crest).max(sure);
                budget.floor = budget.floor.min(used);
            }
        }
        self.update(outermost, gpu, Holding::start_swing);
        self.admit_what_fits(outermost, gpu);
    }
}

fn total(figures: impl Iterator<Item = u64>) -> u64 {
    figures.fold(0, u64::saturating_add)
}
