//! A tenant's life: its enrolment, changes of its limit, and its end.

use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use memwarden_protocol::kernel::MAX_NESTING;

use super::home::{Origin, Papers};
use super::socket::Peer;
use super::{Home, Node};
use crate::api::Enrolment;
use crate::gate::Gate;
use crate::ledger::{Budget, Gpu, Tenant, TenantId};
use crate::limits::{self, Limit};
use crate::sources::nvml::Card;
use crate::tenants::Extent;
use crate::tenants::cgroup::{self, Cgroup};
use crate::tenants::memory::{self, Controller};
use crate::tenants::process::Identity;
use crate::views::document::Mode;

/// A namespace, a pod and a container, each of the longest that Kubernetes allows, fit.
const LONGEST_NAME: usize = 400;
const MOST_TENANTS: usize = 4096;
/// For `run`s of one user other than the monitor's own, and within one tenant.
const MOST_TENANTS_EACH: usize = 512;
/// How long an ended tenant waits for its last scrape.
const ENDED_KEPT_FOR: Duration = Duration::from_mins(5);

impl Node {
    /// The GPUs, for one who wants a limit on them.
    fn limitable_cards(&self) -> Result<Vec<Card>> {
        let hint = "To try memwarden without a GPU, run it under the simulator: memwarden-sim -- memwarden run ...";
        match &self.driver {
            Err(cause) => {
                bail!("a GPU limit needs NVIDIA's driver, and none was found ({cause}). {hint}")
            }
            Ok(_) if self.cards.is_empty() => bail!("NVIDIA's driver sees no GPU. {hint}"),
            Ok(_) => Ok(self.plain_cards()),
        }
    }

    pub(super) fn owned_by(&self, peer: Peer) -> Option<TenantId> {
        let is_owner = |home: &Home| {
            home.papers.owner.is_some_and(|owner| owner.pid == peer.pid && owner.is_alive())
        };
        self.homes.iter().find(|(_, home)| is_owner(home)).map(|(id, _)| *id)
    }

    /// The new tenant lies within the caller's own, so it can only narrow a limit.
    pub(super) fn enrol(&mut self, peer: Peer, enrolment: &Enrolment) -> Result<TenantId> {
        ensure!(self.owned_by(peer).is_none(), "this process has a tenant already");
        let owner = Identity::of(peer.pid).context("the monitor cannot see this process")?;
        self.apply_rules_above(peer.pid);
        let parent = self.tenant_of(peer.pid);
        self.check_share(peer, parent)?;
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
        ensure!(
            self.homes.values().all(|home| *home.extent() != extent),
            "that is a tenant already"
        );
        let name = self.free_name(&enrolment.name, enrolment.name_is_chosen)?;
        let budgets = Budget::each(limits, enrolment.pinned_limit);
        let mut tenant = Tenant::new(name, parent, enrolment.policy, enrolment.grace, budgets);
        tenant.audited = self.mode.now == Mode::Audit;
        let compute_limit = enrolment.environment.compute_limit();
        let papers = Papers {
            owner: Some(owner),
            user: Some(peer.uid),
            weakness,
            watches_pinned: enrolment.watches_pinned,
            memory: controllers(peer, &extent),
            wants_compute_limit: compute_limit.is_some(),
            ..Papers::new(Origin::Run, extent)
        };
        let id = self.add_tenant(tenant, Home::new(papers))?;
        if self.mode.now == Mode::Audit {
            self.notice(
                id,
                "the monitor is in audit mode: limits are reported, not enforced",
                true,
            );
        }
        if let Some(name) = compute_limit {
            self.notice(
                id,
                &format!("{name} is not enforced: memwarden limits memory, not compute"),
                true,
            );
        }
        self.copy_terms(id);
        self.save();
        Ok(id)
    }

    /// Nobody may use up the node's room for tenants.
    fn check_share(&self, peer: Peer, parent: Option<TenantId>) -> Result<()> {
        let top = parent.map(|parent| self.ledger.outermost(parent));
        let is_kin = |(id, home): &(&TenantId, &Home)| match top {
            Some(top) => self.ledger.outermost(**id) == top,
            None => home.papers.user == Some(peer.uid) && !peer.is_owner(),
        };
        ensure!(
            self.homes.iter().filter(is_kin).count() < MOST_TENANTS_EACH,
            "one user or tenant may have at most {MOST_TENANTS_EACH} tenants"
        );
        Ok(())
    }

    pub(super) fn free_name(&self, name: &str, is_chosen: bool) -> Result<String> {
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

    pub(super) fn add_tenant(&mut self, tenant: Tenant, home: Home) -> Result<TenantId> {
        ensure!(self.homes.len() < MOST_TENANTS, "the node has {MOST_TENANTS} tenants already");
        let id = self.ledger.add_tenant(tenant);
        self.log(id, "enrolled", false);
        self.by_cgroup.extend(home.extent().cgroup().map(|cgroup| (cgroup.id, id)));
        self.homes.insert(id, home);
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
        let weakness = self.homes.get(&id).and_then(|home| home.papers.weakness.clone());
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
        let changes: Vec<_> =
            resolved.into_iter().enumerate().filter(|(_, limit)| limit.is_some()).collect();
        ensure!(
            may_raise || !tenant.is_raised_by(&changes),
            "only the monitor's owner can raise a limit, and not from inside a tenant"
        );
        let outcome = self.change_limits(id, &changes, may_raise);
        self.save();
        outcome
    }

    /// A higher limit also thaws the tenant. The caller saves the state.
    pub(super) fn change_limits(
        &mut self,
        id: TenantId,
        changes: &[(Gpu, Option<u64>)],
        trusted: bool,
    ) -> Result<()> {
        let thaws = self.ledger.tenant(id).is_some_and(|t| t.frozen && t.is_raised_by(changes));
        for (gpu, limit) in changes.iter().copied() {
            self.sync(id, gpu, true);
            self.ledger.set_limit(id, gpu, limit, trusted);
        }
        self.enrol_in_kernel(id)?;
        if thaws {
            self.set_frozen(id, false).context("cannot thaw the tenant")?;
        }
        self.copy_terms(id);
        Ok(())
    }

    /// Removes the tenants whose time is over. See [`Origin`].
    pub(super) fn retire_tenants(&mut self) {
        let is_over = |id: TenantId, home: &Home| {
            if home.is_dismissed {
                return home.driver_limits.values().all(|(bytes, _)| bytes.is_none());
            }
            let mut members = self.ledger.tenant(id).into_iter().flat_map(Tenant::members);
            // A GPU process that lives is cheaper to know of than anything in a file.
            if members.any(|pid| self.ledger.process(pid).is_some_and(|process| process.alive)) {
                return false;
            }
            let is_in_use = home.extent().cgroup().is_some_and(|cgroup| match home.papers.origin {
                Origin::Rule => cgroup.exists(),
                Origin::Run | Origin::Container => cgroup.is_populated(),
            });
            !is_in_use && !home.papers.owner.is_some_and(Identity::is_alive)
        };
        let over: Vec<_> =
            self.homes.iter().filter(|(id, home)| is_over(**id, home)).map(|(id, _)| *id).collect();
        for id in over {
            self.keep_last_figures(id);
            let own = self.homes.get(&id).filter(|home| home.papers.origin == Origin::Run);
            if let Some(cgroup) = own.and_then(|home| home.extent().cgroup()).filter(|c| c.exists())
            {
                let _ = cgroup.remove();
            }
            for controller in own.iter().flat_map(|home| &home.papers.memory) {
                if let Controller::V1(folder) = controller {
                    let _ = std::fs::remove_dir(folder);
                }
            }
            self.remove_tenant(id);
        }
        self.ended.retain(|(at, _)| at.elapsed() < ENDED_KEPT_FOR);
        self.unruly.retain(|cgroup, _| cgroup.exists());
    }

    fn keep_last_figures(&mut self, id: TenantId) {
        let Some(mut last) = self.describe_tenant(id, false) else { return };
        (last.ended, last.processes) = (true, Vec::new());
        (last.host_bytes, last.pinned_bytes) = (Some(0), Some(0));
        last.pinned_observed_bytes = None;
        for gpu in &mut last.gpus {
            (gpu.used_bytes, gpu.reported_bytes, gpu.managed_bytes) = (Some(0), 0, 0);
            gpu.observed_bytes = None;
        }
        self.ended.retain(|(_, earlier)| earlier.name != last.name);
        if self.ended.len() == MOST_TENANTS {
            self.ended.pop_front();
        }
        self.ended.push_back((Instant::now(), last));
    }

    /// Sets a living tenant free. It ends once no gate holds a limit for it.
    pub(super) fn dismiss(&mut self, id: TenantId) -> Result<()> {
        let unlimited: Vec<_> = (0..=self.host()).map(|gpu| (gpu, None)).collect();
        self.homes.entry(id).and_modify(|home| home.is_dismissed = true);
        self.change_limits(id, &unlimited, true)
    }

    fn remove_tenant(&mut self, id: TenantId) {
        self.log(id, "ended", false);
        self.forget_terms(id);
        if let Some(cgroup) = self.cgroup_id(id) {
            self.by_cgroup.remove(&cgroup);
            self.gates.kernel.as_mut().map(|kernel| kernel.forget(cgroup));
        }
        self.homes.remove(&id);
        for pid in self.ledger.remove_tenant(id) {
            self.forget_member(pid);
        }
        self.save_soon();
    }
}

/// Where `run` puts a limit on host memory, if it is given one.
fn controllers(peer: Peer, extent: &Extent) -> Vec<Controller> {
    let folder = extent.cgroup().map(|cgroup| &cgroup.folder);
    let by_pid = format!("{}{}", cgroup::RUN_PREFIX, peer.pid);
    let leaf = folder.and_then(|folder| folder.file_name()).unwrap_or(by_pid.as_ref());
    let in_v1 = memory::v1_folder_of(peer.pid).map(|parent| Controller::V1(parent.join(leaf)));
    in_v1.into_iter().chain(folder.cloned().map(Controller::V2)).collect()
}

/// A client's words choose only among the empty cgroups that it has made below its own.
fn own_cgroup(peer: Peer, leaf: &str) -> Result<Cgroup> {
    ensure!(
        leaf.starts_with(cgroup::RUN_PREFIX) && !leaf.contains('/'),
        "{leaf:?} is not a cgroup of memwarden run"
    );
    let folder = cgroup::folder_of(peer.pid)?.join(leaf);
    cgroup::check_depth(&folder)?;
    let status = std::fs::metadata(&folder)
        .with_context(|| format!("cannot find the cgroup {}", folder.display()))?;
    ensure!(status.uid() == peer.uid, "the cgroup {leaf} is another user's");
    let cgroup = Cgroup::open(folder)?;
    ensure!(!cgroup.is_populated(), "the cgroup {leaf} is in use");
    Ok(cgroup)
}
