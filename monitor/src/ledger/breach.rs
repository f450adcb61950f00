//! Finds breaches in NVML's figures. That is the `poll` gate, and the backstop of every other.

use super::{Gpu, Holding, Ledger, Pid, TenantId};

/// Growth past a ceiling that no one admitted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Breach {
    /// Whose ceiling it was.
    pub tenant: TenantId,
    pub gpu: Gpu,
    /// The process that grew.
    pub pid: Pid,
    pub grown: u64,
    /// What the tenant holds.
    pub total: u64,
}

impl Ledger {
    /// Call it once after each reading, for an outermost tenant. Where several processes grew, it
    /// names the largest offenders only, as many as it takes to get under the ceiling.
    ///
    /// Each ceiling is raised by the `margin` for its tenant.
    pub fn judge_reading(
        &mut self,
        outermost: TenantId,
        gpu: Gpu,
        margin: impl Fn(TenantId) -> u64,
    ) -> Vec<Breach> {
        // What has died during the reading may still have the figure of the one before.
        let figure = |h: &Holding| h.driver().filter(|_| !h.awaits_reading()).unwrap_or(0);
        let mut breaches: Vec<Breach> = Vec::new();
        for tenant in self.family(outermost).into_iter().rev() {
            let total = self.sum(tenant, gpu, figure);
            let with_managed = total.saturating_add(self.sum(tenant, gpu, Holding::managed));
            if let Some(budget) = self.budget_mut(tenant, gpu) {
                budget.peak = budget.peak.max(with_managed);
            }
            let Some(ceiling) = self.tenant(tenant).and_then(|tenant| tenant.ceiling(gpu)) else {
                continue;
            };
            let mut excess = total.saturating_sub(margin(tenant)).saturating_sub(ceiling);

            let growth = |h: &Holding| figure(h).saturating_sub(h.admitted_high.max(h.judged));
            let mut grown: Vec<_> =
                self.holdings(tenant, gpu).map(|(pid, h)| (growth(h), pid)).collect();
            grown.sort_unstable_by(|a, b| b.cmp(a));
            for (grown, pid) in grown.into_iter().filter(|(grown, _)| *grown > 0) {
                if excess > 0 {
                    breaches.push(Breach { tenant, gpu, pid, grown, total });
                }
                excess = excess.saturating_sub(grown);
            }
        }
        self.update(outermost, gpu, |holding| {
            holding.judged = holding.driver().unwrap_or(holding.judged);
        });
        breaches
    }

    /// The kernel has acted on this process, so the next reading must not count that again.
    pub fn note_kernel_breach(&mut self, pid: Pid, gpu: Gpu) {
        if let Some(holding) = self.holding_mut(pid, gpu) {
            holding.judged = u64::MAX;
        }
    }
}
