//! Decides whether a request fits under every limit that encloses its process.

use std::collections::HashMap;

use memwarden_protocol::{BLOCK_BYTES, MIB};

use super::holding::Creating;
use super::{Gpu, Holding, Ledger, Pid, TenantId, total};

/// The most lease that is granted beyond a request.
const SPARE_LEASE_BYTES: u64 = 64 * MIB;

/// The limit that a request does not fit under.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shortfall {
    pub tenant: TenantId,
    pub limit: u64,
    /// In use or in flight, without the request.
    pub used: u64,
}

/// What a process is shown of its GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct View {
    pub limit: Option<u64>,
    pub used: u64,
}

impl Ledger {
    /// Every limit on a process, from the inside out. `own_limit` is from its environment.
    fn limits(
        &self,
        pid: Pid,
        gpu: Gpu,
        own_limit: Option<u64>,
    ) -> impl Iterator<Item = (TenantId, u64)> {
        let chain = self.process(pid).into_iter().flat_map(|process| self.chain(process.tenant));
        chain.enumerate().filter_map(move |(depth, (id, tenant))| {
            let budget = tenant.enforced(gpu)?;
            let own = own_limit
                .filter(|own| depth == 0 && budget.first_limit.is_none_or(|first| *own < first));
            Some((id, budget.limit.into_iter().chain(own).min()?))
        })
    }

    pub fn view(&self, pid: Pid, gpu: Gpu, own_limit: Option<u64>) -> View {
        let limits = || self.limits(pid, gpu, own_limit);
        let free = limits()
            .map(|(id, limit)| limit.saturating_sub(self.sum(id, gpu, Holding::used)))
            .min();
        let limit = limits().map(|(_, limit)| limit).min();
        View { limit, used: limit.zip(free).map_or(0, |(limit, free)| limit - free) }
    }

    /// The least room left under `limits` when each holding counts as `cost` says.
    fn room(
        &self,
        gpu: Gpu,
        limits: impl Iterator<Item = (TenantId, u64)>,
        cost: impl Fn(Pid, &Holding) -> u64,
        asked: u64,
    ) -> Result<u64, Shortfall> {
        let mut room = u64::MAX;
        for (tenant, limit) in limits {
            let after = total(self.holdings(tenant, gpu).map(|(pid, holding)| cost(pid, holding)));
            let shortfall = Shortfall { tenant, limit, used: after.saturating_sub(asked) };
            room = room.min(limit.checked_sub(after).ok_or(shortfall)?);
        }
        Ok(room)
    }

    /// How much lease to grant a process that is in debt: its debt, and some to spare.
    pub fn lease(&self, pid: Pid, gpu: Gpu, own_limit: Option<u64>) -> Result<u64, Shortfall> {
        let debt = self.holding(pid, gpu).map_or(0, Holding::debt);
        if debt == 0 {
            return Ok(0);
        }
        let cost =
            |other, holding: &Holding| holding.commitment(if other == pid { debt } else { 0 });
        let room = self.room(gpu, self.limits(pid, gpu, own_limit), cost, debt)?;
        Ok(debt + (room / 4).min(SPARE_LEASE_BYTES) / BLOCK_BYTES * BLOCK_BYTES)
    }

    /// Whether a tenant is yet to get its first context. One that is past its ceiling is not, or a
    /// client could claim a first context again and again.
    fn lacks_context(&self, id: TenantId, gpu: Gpu, counts: impl Fn(&Holding) -> bool) -> bool {
        let ceiling = self.tenant(id).and_then(|tenant| tenant.ceiling(gpu));
        self.holdings(id, gpu).all(|(_, holding)| !counts(holding))
            && ceiling
                .is_none_or(|ceiling| self.sum(id, gpu, Holding::settled_commitment) <= ceiling)
    }

    /// Whether a tenant's first context is in the making, which no gate may refuse.
    pub fn is_making_first_context(&self, id: TenantId, gpu: Gpu) -> bool {
        self.holdings(id, gpu).any(|(_, holding)| holding.creating.is_some())
            && self.lacks_context(id, gpu, |holding| holding.has_context)
    }

    /// Reserves the size of the last context. Nobody waits for another's context to be measured.
    pub fn begin_context(
        &mut self,
        pid: Pid,
        gpu: Gpu,
        own_limit: Option<u64>,
    ) -> Result<(), Shortfall> {
        if let Some(holding) = self.holding_mut(pid, gpu) {
            holding.limit_creating(holding.page().making.saturating_sub(1));
        }
        let home = self.process(pid).and_then(|process| self.tenant(process.tenant));
        let bytes = home
            .and_then(|tenant| tenant.budgets.get(gpu))
            .map_or(0, |budget| budget.context_bytes);
        let counts = |holding: &Holding| holding.has_context || holding.creating.is_some();
        let limits = self
            .limits(pid, gpu, own_limit)
            .filter(|(id, _)| !self.lacks_context(*id, gpu, counts));
        let cost =
            |other, holding: &Holding| holding.commitment(if other == pid { bytes } else { 0 });
        self.room(gpu, limits, cost, bytes)?;
        if let Some(holding) = self.holding_mut(pid, gpu) {
            let base = holding.overhead();
            let creating = holding.creating.get_or_insert(Creating { count: 0, base, reserved: 0 });
            creating.count += 1;
            creating.reserved = creating.reserved.saturating_add(bytes);
        }
        Ok(())
    }

    /// The context exists and has been measured. If it does not fit, the process will destroy it
    /// and then call for [`Ledger::end_context`]. On failure this also gives the size.
    pub fn keep_context(
        &mut self,
        pid: Pid,
        gpu: Gpu,
        own_limit: Option<u64>,
    ) -> Result<(), (Shortfall, u64)> {
        let (Some(process), Some(holding)) = (self.process(pid), self.holding(pid, gpu)) else {
            return Ok(());
        };
        // With no record of its start, the monitor has restarted since, and the context stands.
        let Some(creating) = holding.creating else { return Ok(()) };
        let (home, bytes) = (process.tenant, holding.overhead().saturating_sub(creating.base));
        let is_first = |id: &TenantId| self.lacks_context(*id, gpu, |holding| holding.has_context);
        let firsts: Vec<_> = self.chain_ids(home).into_iter().filter(is_first).collect();
        let limits = self.limits(pid, gpu, own_limit).filter(|(id, _)| !firsts.contains(id));
        let cost = |other, h: &Holding| {
            if other == pid { h.commitment(0) } else { h.settled_commitment() }
        };
        let outcome = self.room(gpu, limits.filter(|_| bytes > creating.reserved), cost, bytes);
        if let Some(budget) =
            self.budget_mut(home, gpu).filter(|_| creating.count == 1 && bytes != 0)
        {
            budget.context_bytes = bytes;
        }
        outcome.map_err(|shortfall| (shortfall, bytes))?;

        self.end_context(pid, gpu);
        if let Some(holding) = self.holding_mut(pid, gpu) {
            holding.has_context = true;
            holding.admit(holding.admitted.saturating_add(bytes));
        }
        for id in firsts {
            self.rest_ceiling_on_use(id, gpu);
        }
        Ok(())
    }

    pub fn end_context(&mut self, pid: Pid, gpu: Gpu) {
        let Some(holding) = self.holding_mut(pid, gpu) else { return };
        holding.creating =
            holding.creating.filter(|creating| creating.count > 1).map(|creating| Creating {
                count: creating.count - 1,
                base: creating.base.max(holding.overhead()),
                reserved: creating.reserved - creating.reserved / creating.count,
            });
    }

    /// Lowering a limit kills no one: the ceiling stays above the use of this moment.
    /// Unless it is `trusted`, a change cannot raise the ceiling, or a tenant could climb by
    /// filling its grace and setting its limit again.
    pub fn set_limit(&mut self, id: TenantId, gpu: Gpu, limit: Option<u64>, trusted: bool) {
        let Some(budget) = self.budget_mut(id, gpu) else { return };
        let before = std::mem::replace(&mut budget.limit, limit)
            .filter(|_| !trusted)
            .map(|limit| limit.max(budget.floor));
        self.rest_ceiling_on_use(id, gpu);
        if let Some((budget, before)) = self.budget_mut(id, gpu).zip(before) {
            budget.floor = budget.floor.min(before);
        }
    }

    /// What a tenant held before it became one is no breach, whatever its limit.
    pub fn spare(&mut self, id: TenantId, gpu: Gpu) {
        self.rest_ceiling_on_use(id, gpu);
        self.update(id, gpu, |holding| holding.judged = holding.judged.max(holding.used()));
    }

    /// An audited tenant's use and limit, if it has just passed that.
    pub fn audit(&mut self, id: TenantId, gpu: Gpu) -> Option<(u64, u64)> {
        self.tenant(id).filter(|tenant| tenant.audited)?;
        let used = self.sum(id, gpu, Holding::used);
        let budget = self.budget_mut(id, gpu)?;
        let limit = budget.limit?;
        // A peak may have come and gone between two looks.
        let highest = if budget.would_refuse == 0 { used.max(budget.peak) } else { used };
        let was_over = std::mem::replace(&mut budget.is_over, used > limit);
        (highest > limit && !was_over).then(|| {
            budget.would_refuse += 1;
            (highest, limit)
        })
    }

    fn rest_ceiling_on_use(&mut self, id: TenantId, gpu: Gpu) {
        let used = self.sum(id, gpu, Holding::used);
        if let Some(budget) = self.budget_mut(id, gpu) {
            budget.floor = if budget.limit.is_some_and(|limit| used > limit) { used } else { 0 };
        }
    }

    /// While its tenants are within their limits, all that a process holds and may spend is
    /// admitted. Otherwise that can only fall, so nothing written in a page can raise it.
    pub(super) fn admit_what_fits(&mut self, outermost: TenantId, gpu: Gpu) {
        let within = |id| {
            let limit = self.tenant(id).and_then(|tenant| tenant.enforced(gpu)?.limit);
            (id, limit.is_none_or(|limit| self.sum(id, gpu, Holding::settled_commitment) <= limit))
        };
        let within: HashMap<_, _> = self.family(outermost).into_iter().map(within).collect();
        let fits = |pid| {
            self.process(pid).is_some_and(|p| self.chain(p.tenant).all(|(id, _)| within[&id]))
        };
        let verdicts: Vec<_> =
            self.holdings(outermost, gpu).map(|(pid, _)| (pid, fits(pid))).collect();
        for (pid, fits) in verdicts {
            if let Some(holding) = self.holding_mut(pid, gpu) {
                let commitment = holding.settled_commitment();
                holding.admit(if fits { commitment } else { commitment.min(holding.admitted) });
            }
        }
    }

    /// After a restart: what processes hold now was admitted by the monitor before.
    pub fn admit_all(&mut self) {
        for holding in self.processes.values_mut().flat_map(|process| process.holdings.values_mut())
        {
            holding.admit(holding.commitment(0));
        }
    }

    /// Whether leases must be taken back, because memory has grown outside them.
    pub fn is_overcommitted(&self, outermost: TenantId, gpu: Gpu) -> bool {
        self.family(outermost).into_iter().any(|id| {
            let limit = self.tenant(id).and_then(|tenant| tenant.enforced(gpu)?.limit);
            limit.is_some_and(|limit| self.sum(id, gpu, |holding| holding.commitment(0)) > limit)
        })
    }
}
