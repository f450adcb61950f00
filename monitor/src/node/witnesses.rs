//! Brings the three witnesses' figures into the ledger.

use std::sync::atomic::Ordering::{Release, SeqCst};

use anyhow::Result;
use foldhash::HashMap;
use memwarden_protocol::kernel::{Event, process_owner};
use memwarden_protocol::overhead::Mark;
use memwarden_protocol::page::Slot;

use super::Node;
use crate::ledger::{Gpu, Holding, Pid, TenantId};
use crate::sources::kernel::{Activity, Kernel};
use crate::sources::numbering::Numbering;
use crate::sources::nvml::Reading;
use crate::sources::page;
use crate::tenants::{cgroup, process};
use crate::views::document::Other;

/// NVML's bytes by local pid, where it gives them.
pub type Figures = HashMap<Pid, Option<u64>>;

/// How things stood when NVML was asked.
pub struct Marks {
    /// Each page's mark, and its inode, since a page can be replaced meanwhile.
    pages: HashMap<(Pid, Gpu), (Mark, Option<u64>)>,
    adopting: Vec<TenantId>,
}

impl Node {
    fn members_of(&self, tenant: TenantId) -> Vec<Pid> {
        self.ledger.tenant(tenant).map(|tenant| tenant.members().collect()).unwrap_or_default()
    }

    fn mark(&self, pid: Pid, gpu: Gpu) -> Mark {
        self.slot(pid, gpu).map(Slot::mark).unwrap_or_default()
    }

    /// Returns `begun`, which is read last.
    pub(super) fn read_page(&mut self, pid: Pid, gpu: Gpu) -> u64 {
        self.take_burst(pid);
        let Some(slot) = self.slot(pid, gpu) else { return 0 };
        let (report, begun) = (page::report(slot), slot.begun.load(SeqCst));
        if let Some(holding) = self.ledger.holding_mut(pid, gpu) {
            holding.take_report(report);
        }
        begun
    }

    fn read_instant_witnesses(&mut self, outermost: TenantId, gpu: Gpu) {
        for pid in self.members_of(outermost) {
            if !self.has_part(pid, gpu) {
                continue;
            }
            let mark = self.mark(pid, gpu);
            let is_observed = self.observes(pid) && gpu != self.host();
            let kernel = self.gates.kernel.as_ref().filter(|_| is_observed);
            let observed = kernel.map(|kernel| kernel.usage(process_owner(pid), gpu).bytes);
            let begun = self.read_page(pid, gpu);
            if let Some((holding, observed)) = self.ledger.holding_mut(pid, gpu).zip(observed) {
                holding.take_observed(mark, observed, begun);
            }
        }
    }

    /// Reads the pages and eBPF, which never wait, for all that shares a limit with `tenant`. With
    /// `revoke`, or where memory has grown outside the leases, the unspent ones are taken back.
    pub(super) fn sync(&mut self, tenant: TenantId, gpu: Gpu, revoke: bool) {
        let outermost = self.ledger.outermost(tenant);
        if !revoke {
            self.read_instant_witnesses(outermost, gpu);
        }
        self.conclude(outermost, gpu, revoke);
    }

    fn conclude(&mut self, outermost: TenantId, gpu: Gpu, revoke: bool) {
        if revoke || self.ledger.is_overcommitted(outermost, gpu) {
            for slot in self.members_of(outermost).into_iter().filter_map(|pid| self.slot(pid, gpu))
            {
                slot.lease.revoke();
            }
            self.read_instant_witnesses(outermost, gpu);
        }
        self.settle(outermost, gpu);
    }

    pub(super) fn settle(&mut self, tenant: TenantId, gpu: Gpu) {
        let outermost = self.ledger.outermost(tenant);
        self.ledger.settle(outermost, gpu);
        for (pid, _) in self.ledger.holdings(outermost, gpu) {
            self.slot(pid, gpu).map(|slot| slot.answer_stands.store(0, Release));
        }
        for id in self.ledger.family(outermost) {
            let peak = self
                .gates
                .kernel
                .as_ref()
                .zip(self.cgroup_id(id).filter(|_| gpu != self.host()))
                .map(|(kernel, id)| kernel.usage(id, gpu).peak);
            if let Some((budget, peak)) = self.ledger.budget_mut(id, gpu).zip(peak) {
                budget.peak = budget.peak.max(peak);
            }
            self.audit(id, gpu);
        }
        self.publish_bounds(outermost, gpu);
    }

    /// Takes in what the kernel and the pidfds have announced.
    pub(super) fn catch_up(&mut self) {
        let mut touched = Vec::new();
        // The bound keeps a flood from starving the clients.
        for _ in 0..8192 {
            let Some(event) = self.gates.kernel.as_mut().and_then(Kernel::next_event) else {
                break;
            };
            touched.extend(self.take_event(&event));
        }
        self.reap();
        touched.sort_unstable();
        touched.dedup();
        for (tenant, gpu) in touched {
            self.sync(tenant, gpu, false);
        }
    }

    fn take_event(&mut self, event: &Event) -> Option<(TenantId, Gpu)> {
        let told = self.tenant_with_cgroup(event.tenant)?;
        let tenant = self.track(event.pid, Some(told))?;
        if event.kind == Event::OPENED {
            self.wants_reading |= !self.holds_nvml;
        }
        if let Some(member) = self.members.get_mut(&event.caller) {
            member.host_pid = Pid::try_from(event.host_caller).ok();
        }
        let gpu = self
            .gates
            .kernel
            .as_ref()?
            .gpu(event.instance)
            .filter(|_| event.kind != Event::OPENED)?;
        self.ledger.holding_mut(event.pid, gpu);
        match event.kind {
            Event::BREACHED => self.kernel_breach(event, gpu),
            Event::REFUSED => self.kernel_refusal(event, tenant, gpu),
            _ => {}
        }
        Some((self.ledger.outermost(tenant), gpu))
    }

    /// Whether eBPF counts a process's memory. It misses one that opened the driver before it was
    /// a tenant's.
    pub(super) fn observes(&self, pid: Pid) -> bool {
        self.members.get(&pid).is_some_and(|member| !member.predates)
            && self.ledger.process(pid).is_some_and(|process| self.is_observed(process.tenant))
    }

    fn page_inode(&self, pid: Pid) -> Option<u64> {
        self.members.get(&pid)?.page.as_ref().map(|page| page.inode)
    }

    /// Call it just before NVML is asked.
    pub(super) fn start_reading(&mut self) -> Marks {
        self.catch_up();
        self.reap_without_pidfds();
        self.wants_reading = false;
        let adopting = self.homes.iter().filter(|(_, home)| home.is_adopting);
        let mut marks =
            Marks { pages: HashMap::default(), adopting: adopting.map(|(id, _)| *id).collect() };
        for pid in self.members.keys().copied().collect::<Vec<_>>() {
            self.set_burst_open(pid, false);
            for gpu in self.parts(pid).filter(|gpu| *gpu != self.host()).collect::<Vec<_>>() {
                marks.pages.insert((pid, gpu), (self.mark(pid, gpu), self.page_inode(pid)));
                self.ledger.holding_mut(pid, gpu).map(Holding::start_reading);
            }
        }
        marks
    }

    /// NVML has answered. The result is for [`Node::take_tenant`], with each outermost tenant.
    pub(super) fn take_cards(&mut self, readings: &[Result<Reading>]) -> Vec<Figures> {
        self.catch_up();
        self.quiet_readings = self.quiet_readings.saturating_add(1);
        let by_host: HashMap<_, _> = self
            .members
            .iter()
            .filter_map(|(pid, member)| Some((member.host_pid?, *pid)))
            .collect();
        let take = |(gpu, reading)| self.take_card(gpu, reading, &by_host);
        readings.iter().enumerate().map(take).collect()
    }

    pub(super) fn take_tenant(&mut self, marks: &Marks, outermost: TenantId, cards: &[Figures]) {
        for gpu in self.gpus_of(outermost) {
            if let Some(figures) = cards.get(gpu) {
                self.take_figures(marks, outermost, gpu, figures);
            }
        }
    }

    pub(super) fn finish_reading(&mut self, marks: &Marks) {
        if self.cards.iter().all(|card| card.trouble.is_none()) {
            for id in &marks.adopting {
                self.homes.entry(*id).and_modify(|home| home.is_adopting = false);
            }
        }
        self.bury();
    }

    fn take_card(
        &mut self,
        gpu: Gpu,
        reading: &Result<Reading>,
        by_host: &HashMap<Pid, Pid>,
    ) -> Figures {
        let figures = reading.as_ref().map(|reading| self.local_figures(gpu, reading, by_host));
        let Some(card) = self.cards.get_mut(gpu) else { return Figures::default() };
        let used_bytes = reading.as_ref().ok().map(|reading| reading.used_bytes);
        if std::mem::replace(&mut card.used_bytes, used_bytes) != used_bytes {
            self.quiet_readings = 0;
        }
        card.trouble = match reading {
            Err(cause) => Some(format!("NVML fails on GPU {gpu}: {cause:#}")),
            Ok(reading)
                if self.numbering == Numbering::Unknown && !reading.processes.is_empty() =>
            {
                Some(format!("NVML's pids on GPU {gpu} match no process in this pid namespace"))
            }
            Ok(_) => None,
        };
        figures.unwrap_or_default()
    }

    fn take_figures(&mut self, marks: &Marks, outermost: TenantId, gpu: Gpu, figures: &Figures) {
        let unlisted = self.cards.get(gpu).filter(|card| card.trouble.is_none()).map(|_| 0);
        self.read_instant_witnesses(outermost, gpu);
        for pid in self.members_of(outermost) {
            let is_named = self.numbering != Numbering::Host
                || self.members.get(&pid).is_some_and(|member| member.host_pid.is_some());
            let figure = figures.get(&pid).copied().unwrap_or(unlisted.filter(|_| is_named));
            self.take_figure(marks, pid, gpu, figure);
        }
        for id in self.ledger.family(outermost) {
            if self.homes.get(&id).is_some_and(|home| home.is_adopting) {
                self.ledger.spare(id, gpu);
            }
        }
        self.conclude(outermost, gpu, false);
        self.judge_reading(outermost, gpu);
    }

    /// NVML's figures by local pid. A process that it shows in a tenant becomes a member.
    fn local_figures(
        &mut self,
        gpu: Gpu,
        reading: &Reading,
        by_host: &HashMap<Pid, Pid>,
    ) -> Figures {
        let listed: Vec<_> = reading.processes.keys().copied().collect();
        self.numbering.learn(&listed, by_host, process::uses_driver);
        let local = |(pid, bytes): (&Pid, &Option<u64>)| {
            Some((self.numbering.local(*pid, by_host)?, *bytes))
        };
        let figures: Figures = reading.processes.iter().filter_map(local).collect();
        let mut others = Vec::new();
        for (pid, used_bytes) in
            figures.iter().map(|(pid, bytes)| (*pid, *bytes)).filter(|(pid, _)| *pid != 0)
        {
            if self.track(pid, None).is_some() {
                self.ledger.holding_mut(pid, gpu);
            } else {
                let (command, cgroup) = (process::command(pid), cgroup::path_of(pid).ok());
                others.push(Other { pid, command, cgroup, gpu, used_bytes });
            }
        }
        others.sort_by_key(|other| other.pid);
        if let Some(card) = self.cards.get_mut(gpu) {
            // Only outside the tenants, whose processes could take this name to escape their policy.
            let mut commands = others.iter().filter_map(|other| other.command.as_deref());
            card.has_mps = commands.any(|name| name.starts_with("nvidia-cuda-mps"));
            card.others = others;
        }
        figures
    }

    fn take_figure(&mut self, marks: &Marks, pid: Pid, gpu: Gpu, figure: Option<u64>) {
        if !self.has_part(pid, gpu) {
            return;
        }
        // A page that came after the mark started from zero. For one that went, the figure is old.
        let (mark, inode) = marks.pages.get(&(pid, gpu)).copied().unwrap_or_default();
        if inode.is_some() && inode != self.page_inode(pid) {
            return;
        }
        let activity = match self.slot(pid, gpu) {
            Some(slot) if slot.begun.load(SeqCst) == mark.ended => Activity::Quiet,
            Some(_) => Activity::Moving,
            None => Activity::Unknown,
        };
        if let Some((kernel, figure)) = self.gates.kernel.as_mut().zip(figure) {
            let is_alive = self.ledger.process(pid).is_some_and(|process| process.alive);
            kernel.cross_check(pid, gpu, is_alive.then_some(activity), figure);
        }
        let begun = self.read_page(pid, gpu);
        match (self.ledger.holding_mut(pid, gpu), figure) {
            (Some(holding), Some(figure)) => holding.take_driver(mark, figure, begun),
            (Some(holding), None) => holding.leave_out_driver(),
            (None, _) => {}
        }
    }

    /// The last step before a refusal: drops whatever is not certainly still held.
    pub(super) fn drop_stale_figures(&mut self, tenant: TenantId, gpu: Gpu, nvml_answered: bool) {
        let outermost = self.ledger.outermost(tenant);
        let suspects =
            self.ledger.holdings(outermost, gpu).filter(|(_, holding)| holding.claims_too_much());
        for pid in suspects.map(|(pid, _)| pid).collect::<Vec<_>>() {
            self.check_for_exec(pid);
        }
        // What has died or dropped its page since NVML was asked is stale too.
        for pid in self.members_of(outermost) {
            if self
                .ledger
                .holding(pid, gpu)
                .is_some_and(|holding| !nvml_answered || holding.awaits_reading())
            {
                self.ledger.holding_mut(pid, gpu).map(Holding::leave_out_driver);
            }
        }
    }
}
