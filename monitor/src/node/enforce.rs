//! Holds the ceilings: tells the gates where they are, and acts on breaches.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;
use memwarden_protocol::kernel::{Bound, Event, process_owner};
use memwarden_protocol::{MIB, RUN_DIR_VARIABLE};
use rustix::process::Signal;

use super::Node;
use crate::gate::Gate;
use crate::ledger::{Breach, CONTEXT_ALLOWANCE_BYTES, Gpu, Policy, Shortfall, TenantId};
use crate::views::event::Kind;
use crate::views::text::bytes;

/// How far a backstop stands behind a gate that refuses. A tenant may fill that gate's ceiling
/// exactly, and the backstop's witness also counts rounding and the driver's inner buffers.
const BACKSTOP_MARGIN_BYTES: u64 = 256 * MIB;

/// A cgroup limit that the driver is to be given.
pub struct DriverLimit {
    tenant: TenantId,
    pub gpu: Gpu,
    pub cgroup: PathBuf,
    pub bytes: Option<u64>,
}

impl Node {
    fn policy(&self, tenant: TenantId, gpu: Gpu) -> Policy {
        let only_reports = self.cards.get(gpu).is_none_or(super::CardState::only_reports);
        self.ledger
            .tenant(tenant)
            .filter(|_| !only_reports)
            .map_or(Policy::Report, |tenant| tenant.policy)
    }

    /// Writes the ceilings and the admitted bytes that have changed to the kernel.
    pub(super) fn publish_bounds(&mut self, outermost: TenantId, gpu: Gpu) {
        if self.recovering || self.gates.kernel.is_none() || gpu == self.host() {
            return;
        }
        // Here `signal` lets a process past a gate that refuses, since a context's size is unknown.
        let admitted = self.ledger.holdings(outermost, gpu).map(|(pid, holding)| {
            let signal = holding.is_making_context().into();
            (process_owner(pid), Bound { bytes: holding.admitted(), signal })
        });
        let ceilings =
            self.ledger.family(outermost).into_iter().filter_map(|id| self.kernel_ceiling(id, gpu));
        let bounds: Vec<_> = admitted.chain(ceilings).collect();
        if let Err(cause) = self.write_bounds(gpu, bounds) {
            self.notice(outermost, &format!("{cause:#}"), false);
        }
    }

    pub(super) fn write_bounds(
        &mut self,
        gpu: Gpu,
        bounds: impl IntoIterator<Item = (u64, Bound)>,
    ) -> Result<()> {
        let Some(kernel) = &mut self.gates.kernel else { return Ok(()) };
        bounds.into_iter().try_for_each(|(owner, bound)| kernel.set_bound(owner, gpu, bound))
    }

    pub(super) fn kernel_ceiling(&self, tenant: TenantId, gpu: Gpu) -> Option<(u64, Bound)> {
        let margin = if self.gate(tenant, gpu) == Gate::Driver { BACKSTOP_MARGIN_BYTES } else { 0 };
        let signal = match self.policy(tenant, gpu) {
            Policy::Kill => libc::SIGKILL,
            Policy::Freeze => libc::SIGSTOP,
            Policy::Report => 0,
        };
        // A bound that an earlier limit or monitor has left must not stay.
        let ceiling = self.ledger.tenant(tenant)?.ceiling(gpu).unwrap_or(u64::MAX);
        let bytes = ceiling.saturating_add(margin);
        Some((self.cgroup_id(tenant)?, Bound { bytes, signal: signal.unsigned_abs().into() }))
    }

    /// The limits that the driver's gate does not have yet.
    pub(super) fn pending_driver_limits(&self) -> Vec<DriverLimit> {
        let gpus: Vec<_> =
            self.gpus().filter(|gpu| self.gates.driver.get(*gpu) == Some(&true)).collect();
        let pending = |(tenant, gpu): (TenantId, Gpu)| {
            let home = self.homes.get(&tenant).filter(|_| !self.recovering)?;
            let ceiling = self
                .ledger
                .tenant(tenant)?
                .ceiling(gpu)
                .filter(|_| self.policy(tenant, gpu) != Policy::Report);
            let context = if self.ledger.is_making_first_context(tenant, gpu) {
                CONTEXT_ALLOWANCE_BYTES
            } else {
                0
            };
            let bytes = ceiling.map(|ceiling| ceiling.saturating_add(context));
            let cgroup = home.extent().cgroup().filter(|_| {
                home.driver_limits.get(&gpu).is_none_or(|(given, _)| *given != bytes)
            })?;
            Some(DriverLimit { tenant, gpu, cgroup: cgroup.folder.clone(), bytes })
        };
        gpus.iter()
            .flat_map(|gpu| self.homes.keys().map(|tenant| (*tenant, *gpu)))
            .filter_map(pending)
            .collect()
    }

    pub(super) fn note_driver_limit(&mut self, limit: &DriverLimit, outcome: Result<()>) {
        let Some(home) = self.homes.get_mut(&limit.tenant) else { return };
        home.driver_limits.insert(limit.gpu, (limit.bytes, outcome.is_ok()));
        if let Err(cause) = outcome {
            home.papers.weakness = Some(format!("the driver does not take its limit: {cause:#}"));
        }
        self.publish_bounds(self.ledger.outermost(limit.tenant), limit.gpu);
    }

    pub(super) fn judge_reading(&mut self, outermost: TenantId, gpu: Gpu) {
        let refuses = |id: &TenantId| {
            self.gate(*id, gpu).refuses() && self.policy(*id, gpu) != Policy::Report
        };
        let behind_gates: Vec<_> =
            self.ledger.family(outermost).into_iter().filter(refuses).collect();
        let margin = |id| if behind_gates.contains(&id) { BACKSTOP_MARGIN_BYTES } else { 0 };
        for breach in self.ledger.judge_reading(outermost, gpu, margin) {
            if !self.recovering {
                self.act_on(breach, "NVML");
            }
        }
    }

    /// The kernel has signalled the caller already.
    pub(super) fn kernel_breach(&mut self, event: &Event, gpu: Gpu) {
        self.ledger.note_kernel_breach(event.pid, gpu);
        if let Some(tenant) = self.tenant_with_cgroup(event.breached) {
            self.track(event.caller, Some(tenant));
            self.act_on(
                Breach { tenant, gpu, pid: event.caller, grown: event.bytes, total: event.total },
                "eBPF",
            );
        }
    }

    pub(super) fn kernel_refusal(&mut self, event: &Event, tenant: TenantId, gpu: Gpu) {
        self.members
            .entry(event.caller)
            .and_modify(|member| member.refused_at = Some(Instant::now()));
        let full = self.tenant_with_cgroup(event.breached);
        if let Some((full, limit)) =
            full.and_then(|id| Some((id, self.ledger.tenant(id)?.ceiling(gpu)?)))
        {
            let shortfall = Shortfall { tenant: full, limit, used: event.total };
            self.count_refusal(
                tenant,
                event.caller,
                gpu,
                &bytes(event.bytes),
                shortfall,
                "ceiling",
            );
        }
    }

    fn act_on(&mut self, Breach { tenant, gpu, pid, grown, total }: Breach, witness: &str) {
        let policy = self.policy(tenant, gpu);
        let Some(terms) = self.ledger.tenant(tenant) else { return };
        // Two witnesses may tell of one breach.
        let is_killed = self.members.get(&pid).is_some_and(|member| member.killed);
        if (policy == Policy::Kill && is_killed) || (policy == Policy::Freeze && terms.frozen) {
            return;
        }
        let (ceiling, name) = (bytes(terms.ceiling(gpu).unwrap_or(0)), terms.name.clone());
        let limit = bytes(terms.budgets.get(gpu).and_then(|budget| budget.limit).unwrap_or(0));
        let outcome = match policy {
            Policy::Kill => self.kill(pid).map(|()| "killed it".to_owned()),
            Policy::Freeze => self.set_frozen(tenant, true).map(|()| {
                let folder = self.run_dir.path().display();
                format!("froze the tenant; to thaw it: {RUN_DIR_VARIABLE}={folder} memwarden limit {name:?} --gpu-memory SIZE")
            }),
            Policy::Report => Ok("only reporting it".to_owned()),
        };
        if let Some(budget) = self.ledger.budget_mut(tenant, gpu) {
            budget.breaches += 1;
        }
        let kind = match policy {
            Policy::Kill if outcome.is_ok() => Kind::Killed,
            Policy::Freeze if outcome.is_ok() => Kind::Frozen,
            _ => Kind::Breached,
        };
        let outcome = outcome.unwrap_or_else(|cause| format!("could not stop it: {cause:#}"));
        let (who, grown, total) = (self.who(pid, tenant), bytes(grown), bytes(total));
        let line = format!(
            "breach: {who} took {grown} on GPU {gpu} without asking, seen by {witness}, which makes {total} \
             against a limit of {limit} and a ceiling of {ceiling}; {outcome}"
        );
        self.tell(tenant, kind, (Some(pid), gpu), line);
        if policy == Policy::Report { self.save_soon() } else { self.save() }
    }

    fn kill(&mut self, pid: crate::ledger::Pid) -> Result<()> {
        let Some(member) = self.members.get_mut(&pid) else { return Ok(()) };
        member.handle.as_ref().map(|handle| handle.signal(Signal::KILL)).transpose()?;
        member.killed = true;
        Ok(())
    }

    pub(super) fn set_frozen(&mut self, tenant: TenantId, frozen: bool) -> Result<()> {
        if let Some(home) = self.homes.get(&tenant) {
            home.extent().set_frozen(frozen)?;
        }
        if let Some(tenant) = self.ledger.tenant_mut(tenant) {
            tenant.frozen = frozen;
        }
        Ok(())
    }
}
