//! A tenant's life: its enrolment, changes of its limit, and its end.

use std::collections::{HashMap, VecDeque};
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result, bail, ensure};
use memwarden_protocol::kernel::{MAX_CGROUP_DEPTH, MAX_NESTING};

use super::notices::Notices;
use super::socket::Peer;
use super::{Home, Node};
use crate::api::Enrolment;
use crate::gate::Gate;
use crate::ledger::{Budget, Tenant, TenantId};
use crate::limits::{self, Limit};
use crate::sources::nvml::Card;
use crate::tenants::Extent;
use crate::tenants::cgroup::{self, Cgroup};
use crate::tenants::process::Identity;

const LONGEST_NAME: usize = 253;

impl Node {
    /// The GPUs, for one who wants a limit on them.
    fn limitable_cards(&self) -> Result<Vec<Card>> {
        let hint = "To try memwarden without a GPU, run it under the simulator: memwarden-sim -- memwarden run ...";
        match &self.driver {
            Err(cause) => {
                bail!("a GPU limit needs NVIDIA's driver, and none was found ({cause}). {hint}")
            }
            Ok(_) if self.cards.is_empty() => bail!("NVIDIA's driver sees no GPU. {hint}"),
            Ok(_) => Ok(self.cards.iter().map(|state| state.card.clone()).collect()),
        }
    }

    pub(super) fn owned_by(&self, peer: Peer) -> Option<TenantId> {
        let is_owner =
            |home: &Home| home.owner.is_some_and(|owner| owner.pid == peer.pid && owner.is_alive());
        self.homes.iter().find(|(_, home)| is_owner(home)).map(|(id, _)| *id)
    }

    /// The new tenant lies within the caller's own, so it can only narrow a limit.
    pub(super) fn enrol(&mut self, peer: Peer, enrolment: &Enrolment) -> Result<TenantId> {
        ensure!(self.owned_by(peer).is_none(), "this process has a tenant already");
        let owner = Identity::of(peer.pid).context("the monitor cannot see this process")?;
        let parent = self.tenant_of(peer.pid);
        let depth = parent.map_or(0, |parent| self.ledger.chain(parent).count());
        ensure!(depth < MAX_NESTING, "tenants nest at most {MAX_NESTING} deep");

        let limits = if !enrolment.limits.is_empty() {
            limits::resolve(&enrolment.limits, &self.limitable_cards()?)?
        } else if enrolment.environment.limits()?.any() {
            enrolment.environment.resolve(&self.limitable_cards()?)?
        } else {
            vec![None; self.cards.len()]
        };
        let (extent, weakness) = match &enrolment.cgroup {
            Ok(leaf) => (Extent::Cgroup(own_cgroup(peer, leaf)?), None),
            Err(cause) => (
                Extent::Tree(owner),
                Some(format!("it is a process tree, which only NVML can follow, because {cause}")),
            ),
        };
        ensure!(self.homes.values().all(|home| home.extent != extent), "that is a tenant already");
        let name = self.free_name(&enrolment.name, enrolment.name_is_chosen)?;
        let budgets = limits.into_iter().map(Budget::new).collect();
        let tenant = Tenant::new(name, parent, enrolment.policy, enrolment.grace, budgets);
        let id = self.add_tenant(tenant, extent, Some(owner), weakness)?;
        if let Some(name) = enrolment.environment.compute_limit() {
            self.notice(
                id,
                &format!("{name} is not enforced: memwarden limits memory, not compute"),
                true,
            );
        }
        self.save_terms(id);
        Ok(id)
    }

    fn free_name(&self, name: &str, is_chosen: bool) -> Result<String> {
        ensure!(
            (1..=LONGEST_NAME).contains(&name.len()),
            "a tenant's name has 1 to {LONGEST_NAME} bytes"
        );
        ensure!(
            !is_chosen || self.ledger.named(name).is_none(),
            "there is a tenant named {name:?} already"
        );
        let mut names = std::iter::once(name.to_owned())
            .chain((2..=u32::MAX).map(|number| format!("{name}-{number}")));
        names.find(|name| self.ledger.named(name).is_none()).context("no name is free")
    }

    pub(super) fn add_tenant(
        &mut self,
        tenant: Tenant,
        extent: Extent,
        owner: Option<Identity>,
        weakness: Option<String>,
    ) -> Result<TenantId> {
        tracing::info!(tenant = ?tenant.name, "enrolled");
        let id = self.ledger.add_tenant(tenant);
        let (driver_limits, notices, departed) =
            (HashMap::new(), Notices::default(), VecDeque::new());
        self.homes.insert(id, Home { extent, owner, weakness, driver_limits, notices, departed });
        let outcome = self.enrol_in_kernel(id);
        if outcome.is_err() {
            self.remove_tenant(id);
        }
        outcome.map(|()| id)
    }

    fn enrol_in_kernel(&mut self, id: TenantId) -> Result<()> {
        for gpu in self.gpus().filter(|_| !self.recovering).collect::<Vec<_>>() {
            self.write_bounds(gpu, self.kernel_ceiling(id, gpu))?;
        }
        let cgroup = self.cgroup_id(id);
        self.gates
            .kernel
            .as_mut()
            .zip(cgroup)
            .map_or(Ok(()), |(kernel, cgroup)| kernel.enrol(cgroup))
    }

    /// Checks a new tenant's gate against the one that its owner insists on, and returns what the
    /// owner should be warned of.
    pub(super) fn confirm_gate(
        &mut self,
        id: TenantId,
        wanted: Option<Gate>,
    ) -> Result<Vec<String>> {
        let Some(gate) = self.gpus().map(|gpu| self.gate(id, gpu)).min() else {
            return Ok(Vec::new());
        };
        let weakness = self.homes.get(&id).and_then(|home| home.weakness.clone());
        if let Some(wanted) = wanted.filter(|wanted| *wanted != gate) {
            self.remove_tenant(id);
            let cause = weakness.unwrap_or_else(|| {
                format!("the monitor in {} uses {gate}", self.run_dir.path().display())
            });
            bail!("the tenant cannot have the {wanted} gate: {cause}");
        }
        let no_ebpf = self
            .gates
            .passed_over
            .iter()
            .find(|(passed, _)| *passed == Gate::Trace)
            .map(|(_, cause)| cause.clone());
        let cause = no_ebpf.or(weakness).filter(|_| gate == Gate::Poll && wanted.is_none());
        let warning = |cause| {
            format!(
                "weaker mode: the poll gate, which finds a breach only at the next poll ({cause})"
            )
        };
        Ok(cause.map(warning).into_iter().collect())
    }

    /// `may_raise` is for the control socket's owner alone.
    pub(super) fn set_limits(
        &mut self,
        id: TenantId,
        limits: &[Limit],
        may_raise: bool,
    ) -> Result<()> {
        let resolved = limits::resolve(limits, &self.limitable_cards()?)?;
        let tenant = self.ledger.tenant(id).context("the tenant has ended")?;
        let changes: Vec<_> = resolved
            .into_iter()
            .enumerate()
            .filter_map(|(gpu, limit)| Some((gpu, limit?)))
            .collect();
        let is_raised = changes
            .iter()
            .any(|(gpu, limit)| tenant.budgets[*gpu].limit.is_some_and(|before| *limit > before));
        ensure!(
            may_raise || !is_raised,
            "only the monitor's owner can raise a limit, and not from inside a tenant"
        );
        let thaws = is_raised && tenant.frozen;
        for (gpu, limit) in changes {
            self.sync(id, gpu, true);
            self.ledger.set_limit(id, gpu, limit, may_raise);
            self.write_bounds(gpu, self.kernel_ceiling(id, gpu))?;
        }
        if thaws {
            self.set_frozen(id, false).context("cannot thaw the tenant")?;
        }
        self.save_terms(id);
        Ok(())
    }

    /// Removes the tenants that have neither an owner nor a process.
    pub(super) fn retire_tenants(&mut self) {
        let is_over = |id: TenantId, home: &Home| {
            let is_empty = match &home.extent {
                Extent::Cgroup(cgroup) => !cgroup.is_populated(),
                Extent::Tree(_) => {
                    self.ledger.tenant(id).is_none_or(|tenant| tenant.members().next().is_none())
                }
            };
            is_empty && !home.owner.is_some_and(Identity::is_alive)
        };
        let over: Vec<_> =
            self.homes.iter().filter(|(id, home)| is_over(**id, home)).map(|(id, _)| *id).collect();
        for id in over {
            if let Some(cgroup) = self
                .homes
                .get(&id)
                .and_then(|home| home.extent.cgroup())
                .filter(|cgroup| cgroup.exists())
            {
                let _ = cgroup.remove();
            }
            self.remove_tenant(id);
        }
    }

    fn remove_tenant(&mut self, id: TenantId) {
        tracing::info!(tenant = ?self.ledger.tenant(id).map_or("", |tenant| &tenant.name), "ended");
        let cgroup = self.cgroup_id(id);
        if let Some((kernel, cgroup)) = self.gates.kernel.as_mut().zip(cgroup) {
            kernel.forget(cgroup);
        }
        self.homes.remove(&id);
        for pid in self.ledger.remove_tenant(id) {
            self.forget_member(pid);
        }
        self.save();
    }
}

/// A client's words choose only among the empty cgroups that it has made below its own.
fn own_cgroup(peer: Peer, leaf: &str) -> Result<Cgroup> {
    ensure!(
        leaf.starts_with(cgroup::RUN_PREFIX) && !leaf.contains('/'),
        "{leaf:?} is not a cgroup of memwarden run"
    );
    let folder = cgroup::folder_of(peer.pid)?.join(leaf);
    let depth = cgroup::top()
        .and_then(|top| folder.strip_prefix(top).ok())
        .map_or(0, |below| below.iter().count());
    ensure!(
        depth <= MAX_CGROUP_DEPTH as usize,
        "the cgroup lies deeper than {MAX_CGROUP_DEPTH} levels"
    );
    let status = std::fs::metadata(&folder)
        .with_context(|| format!("cannot find the cgroup {}", folder.display()))?;
    ensure!(status.uid() == peer.uid, "the cgroup {leaf} is another user's");
    let cgroup = Cgroup::open(folder)?;
    ensure!(!cgroup.is_populated(), "the cgroup {leaf} is in use");
    Ok(cgroup)
}
