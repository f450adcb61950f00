//! The tenants' GPU processes: how they are found, and what their end sets free.

use std::cell::LazyCell;
use std::collections::HashSet;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result};
use memwarden_protocol::kernel::process_owner;
use memwarden_protocol::page::{HOST, Slot};
use rustix::event::{Timespec, epoll};

use super::Node;
use super::host::PinWatch;
use super::records::Records;
use crate::ledger::{Gpu, Holding, Pid, TenantId};
use crate::sources::page::SharedPage;
use crate::tenants::cgroup::Cgroup;
use crate::tenants::process::{self, Handle, Identity};
use crate::tenants::{Extent, cgroup};

/// How many ended processes a report lists.
const MOST_DEPARTED: usize = 256;

#[derive(Default)]
pub struct Member {
    /// `None` once it has died.
    pub handle: Option<Handle>,
    pub command: Option<String>,
    /// Its pid in the host's namespace, once eBPF has told it.
    pub host_pid: Option<Pid>,
    pub page: Option<SharedPage>,
    pub had_preload: bool,
    /// It had the driver open before it was a tenant's.
    pub predates: bool,
    pub records: Records,
    pub watch: PinWatch,
    pub killed: bool,
    /// When the kernel last refused it, unless its preload has been told so.
    pub refused_at: Option<Instant>,
}

impl Node {
    pub(super) fn slot(&self, pid: Pid, gpu: Gpu) -> Option<&Slot> {
        let uuid = self.cards.get(gpu).map_or(HOST, |state| state.card.uuid);
        self.members.get(&pid)?.page.as_ref()?.slots().iter().find(|slot| slot.uuid() == uuid)
    }

    pub(super) fn members_in(&self, tenant: TenantId) -> impl Iterator<Item = &Member> {
        let pids = self.ledger.tenant(tenant).into_iter().flat_map(crate::ledger::Tenant::members);
        pids.filter_map(|pid| self.members.get(&pid))
    }

    /// The innermost tenant that a process is in, by what the kernel says of it now.
    pub(super) fn tenant_of(&self, pid: Pid) -> Option<TenantId> {
        let folder = (!self.by_cgroup.is_empty()).then(|| cgroup::folder_of(pid).ok()).flatten();
        let ancestors = LazyCell::new(|| process::ancestors(pid).collect::<HashSet<_>>());
        let by_tree = self.trees().filter(|(_, root)| ancestors.contains(root)).map(|(id, _)| id);
        let holders = by_tree.chain(folder.and_then(|folder| self.tenant_around(&folder)));
        holders.max_by_key(|id| self.ledger.chain(*id).count())
    }

    /// The tenants that are process trees, with their roots.
    pub(super) fn trees(&self) -> impl Iterator<Item = (TenantId, Identity)> {
        let has_trees = self.homes.len() > self.by_cgroup.len();
        let homes = self.homes.iter().take_while(move |_| has_trees);
        homes.filter_map(|(id, home)| match home.extent() {
            Extent::Tree(root) => Some((*id, *root)),
            Extent::Cgroup(_) => None,
        })
    }

    /// The innermost tenant that is this cgroup or one above it.
    pub(super) fn tenant_around(&self, folder: &Path) -> Option<TenantId> {
        let top = cgroup::top()?;
        let mut line = folder.ancestors().take_while(|above| above.starts_with(top));
        line.find_map(|above| self.tenant_with_cgroup(Cgroup::open(above.into()).ok()?.id))
    }

    /// Makes a process a member if it is in a tenant, and returns that. A member stays in its
    /// tenant wherever it moves. `told` is the tenant that eBPF named, for one that may be gone.
    pub(super) fn track(&mut self, pid: Pid, told: Option<TenantId>) -> Option<TenantId> {
        let known = self.ledger.process(pid).map(|process| (process.tenant, process.alive));
        if let Some((tenant, true)) = known {
            return Some(tenant);
        }
        // The handle comes first, so that what is then read of the pid is of the same process.
        let handle =
            Handle::open(pid).filter(|_| Identity::of(pid).is_some_and(Identity::is_alive));
        self.apply_rules_above(pid);
        let Some(tenant) =
            handle.as_ref().and_then(|_| self.tenant_of(pid)).or(told.filter(|_| known.is_none()))
        else {
            return known.map(|(tenant, _)| tenant);
        };
        if let Some(pidfd) = handle.as_ref().and_then(Handle::pidfd) {
            let watch = epoll::add(
                &self.deaths,
                pidfd,
                epoll::EventData::new_u64(pid.into()),
                epoll::EventFlags::IN,
            );
            if let Err(cause) = watch {
                tracing::error!(pid, "cannot watch a process: {cause}");
            }
        }
        self.ledger.add_process(pid, tenant);
        if handle.is_none() {
            self.ledger.end_leases(pid, false);
        }
        let is_adopting = self.homes.get(&tenant).is_some_and(|home| home.is_adopting);
        let predates = is_adopting
            && !self.is_known_to_kernel(pid)
            && told.is_none()
            && process::uses_driver(pid);
        self.members.insert(
            pid,
            Member { handle, command: process::command(pid), predates, ..Member::default() },
        );
        Some(tenant)
    }

    fn is_known_to_kernel(&self, pid: Pid) -> bool {
        let mut kernel = self.gates.kernel.iter();
        kernel.any(|kernel| self.gpus().any(|gpu| kernel.usage(process_owner(pid), gpu).peak > 0))
    }

    /// Finds the pages of a tenant's idle processes, which will not send them.
    pub(super) fn find_pages(&mut self, tenant: TenantId) {
        let pids = self.homes.get(&tenant).map(|home| home.extent().pids()).unwrap_or_default();
        for pid in pids.into_iter().filter(|pid| SharedPage::find(*pid).is_some()) {
            if self.track(pid, None).is_some() {
                let _ = self.attach_page(pid, None);
            }
        }
    }

    /// Takes a member's page: the one that it has sent, or else the one in its address space.
    pub(super) fn attach_page(&mut self, pid: Pid, file: Option<OwnedFd>) -> Result<()> {
        // A greeting can outlive its sender, and nothing would end that page's lease.
        if !self.ledger.process(pid).is_some_and(|process| process.alive) {
            return Ok(());
        }
        let before = self.members.get(&pid).and_then(|member| member.page.as_ref());
        let page = match file {
            Some(file) => SharedPage::map(file)?,
            None if before.is_some_and(|page| !page.is_dropped_by(pid)) => return Ok(()),
            None => SharedPage::find(pid).context("it has closed its page's descriptor")?,
        };
        if before.is_some_and(|before| before.inode != page.inode) {
            self.end_leases(pid, true);
        }
        let member = self.members.get_mut(&pid).context("it is no member")?;
        (member.page, member.had_preload, member.command) =
            (Some(page), true, process::command(pid));
        Ok(())
    }

    /// A page that its process has dropped would count for ever.
    pub(super) fn check_for_exec(&mut self, pid: Pid) {
        if self
            .members
            .get(&pid)
            .and_then(|member| member.page.as_ref())
            .is_some_and(|page| page.is_dropped_by(pid))
        {
            self.end_leases(pid, true);
        }
    }

    fn end_leases(&mut self, pid: Pid, alive: bool) {
        let Some(tenant) = self.ledger.process(pid).map(|process| process.tenant) else { return };
        // Its last high-water mark may be the tenant's peak.
        for gpu in self.gpus_of(tenant) {
            self.read_page(pid, gpu);
            self.ledger.settle(self.ledger.outermost(tenant), gpu);
        }
        self.ledger.end_leases(pid, alive);
        if let Some(member) = self.members.get_mut(&pid) {
            member.page = None;
            member.predates &= !alive;
            member.records.forget_live();
            member.watch = PinWatch::default();
            member.handle = member.handle.take().filter(|_| alive);
        }
        self.wants_reading = true;
    }

    /// The GPUs on which a tenant's processes have, or may have, anything. Pinned memory is one more.
    pub(super) fn gpus_of(&self, tenant: TenantId) -> Vec<Gpu> {
        let members =
            self.ledger.tenant(tenant).into_iter().flat_map(crate::ledger::Tenant::members);
        let mut gpus: Vec<_> = members.flat_map(|pid| self.parts(pid)).collect();
        gpus.sort_unstable();
        gpus.dedup();
        gpus
    }

    /// As [`Node::gpus_of`], for one process. A GPU may come twice.
    pub(super) fn parts(&self, pid: Pid) -> impl Iterator<Item = Gpu> {
        let held = self.ledger.process(pid).into_iter().flat_map(|p| p.holdings.keys().copied());
        let page = self.members.get(&pid).and_then(|member| member.page.as_ref());
        held.chain(
            page.into_iter().flat_map(SharedPage::slots).filter_map(|slot| self.gpu_in(slot)),
        )
    }

    pub(super) fn gpu_in(&self, slot: &Slot) -> Option<Gpu> {
        let wanted = slot.uuid();
        self.cards.iter().map(|state| state.card.uuid).chain([HOST]).position(|uuid| uuid == wanted)
    }

    pub(super) fn has_part(&self, pid: Pid, gpu: Gpu) -> bool {
        self.ledger.holding(pid, gpu).is_some() || self.slot(pid, gpu).is_some()
    }

    /// Notes the deaths that pidfds have announced.
    pub(super) fn reap(&mut self) {
        let mut events = Vec::with_capacity(64);
        while epoll::wait(
            &self.deaths,
            rustix::buffer::spare_capacity(&mut events),
            Some(&Timespec::default()),
        )
        .is_ok_and(|count| count > 0)
        {
            for event in events.drain(..) {
                self.end_leases(Pid::try_from(event.data.u64()).unwrap_or(0), false);
            }
        }
    }

    /// Notes the deaths that have to be looked for.
    pub(super) fn reap_without_pidfds(&mut self) {
        let is_dead = |member: &Member| matches!(member.handle, Some(Handle::Checked(identity)) if !identity.is_alive());
        let dead: Vec<_> = self
            .members
            .iter()
            .filter(|(_, member)| is_dead(member))
            .map(|(pid, _)| *pid)
            .collect();
        for pid in dead {
            self.end_leases(pid, false);
        }
    }

    /// Forgets the dead whose memory no witness sees any more.
    pub(super) fn bury(&mut self) {
        let is_empty = |holding: &Holding| holding.used() == 0;
        let is_gone = |pid: &Pid| {
            self.ledger.process(*pid).is_none_or(|p| !p.alive && p.holdings.values().all(is_empty))
        };
        for pid in self.members.keys().copied().filter(is_gone).collect::<Vec<_>>() {
            let process = self.describe_process(pid);
            let home =
                self.ledger.process(pid).and_then(|process| self.homes.get_mut(&process.tenant));
            if let Some((home, process)) = home.zip(process) {
                if home.departed.len() == MOST_DEPARTED {
                    home.departed.pop_front();
                }
                home.departed.push_back(process);
            }
            self.ledger.remove_process(pid);
            self.forget_member(pid);
        }
    }

    pub(super) fn forget_member(&mut self, pid: Pid) {
        self.members.remove(&pid);
        if let Some(kernel) = &mut self.gates.kernel {
            kernel.forget(process_owner(pid));
        }
    }
}
