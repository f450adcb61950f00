//! A tenant's host memory: what the kernel charges it, what it has pinned, and the watch on that.

use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use memwarden_protocol::message::{Kind, Reply, Request};

use super::home::{Home, Origin};
use super::{Monitor, Node};
use crate::ledger::{Holding, Pid, Pins, TenantId};
use crate::sources::unmaps::{Reader, Unmap};
use crate::tenants::memory::Figures;
use crate::tenants::process::Forest;
use crate::views::event;
use crate::views::text::bytes;

/// For each outermost tenant.
const MOST_READERS: usize = 512;

#[derive(Default)]
pub struct PinWatch {
    reader: Option<Reader>,
    pins: Pins,
    /// Why some of its ranges are not watched.
    pub trouble: Option<String>,
}

impl Monitor {
    /// Reads the files on another thread.
    pub(super) async fn measure_hosts(&self, tenants: &[TenantId]) {
        let sources: Vec<_> = self.with(|node| {
            let papers = tenants.iter().filter_map(|id| Some((*id, &node.homes.get(id)?.papers)));
            papers.map(|(id, papers)| (id, papers.memory.clone(), papers.extent.clone())).collect()
        });
        let measure = move || -> Vec<_> {
            let forest = Forest::default();
            let found =
                |(id, memory, extent): (_, Vec<_>, _)| (id, Figures::of(&memory, &extent, &forest));
            sources.into_iter().map(found).collect()
        };
        for (id, found) in tokio::task::spawn_blocking(measure).await.unwrap_or_default() {
            self.with(|node| {
                node.homes.entry(id).and_modify(|home| {
                    home.host_peak = home.host_peak.max(found.peak.unwrap_or(found.used));
                    home.host = Some(found);
                });
            });
        }
    }

    /// For the peaks of commands, which may never be asked for their status.
    pub(super) async fn sample_hosts(self: Rc<Self>, every: Duration) {
        let is_sampled = |home: &Home| {
            home.papers.origin == Origin::Run && home.host.is_none_or(|found| found.peak.is_none())
        };
        loop {
            tokio::time::sleep(every).await;
            let sampled: Vec<_> = self.with(|node| {
                node.homes.iter().filter(|(_, home)| is_sampled(home)).map(|(id, _)| *id).collect()
            });
            self.measure_hosts(&sampled).await;
        }
    }
}

impl Node {
    fn is_watched(&self, tenant: TenantId) -> bool {
        self.ledger.chain(tenant).any(|(id, _)| self.homes[&id].papers.watches_pinned)
    }

    /// What each reply tells a process of its pinned memory.
    pub(super) fn pinned_flags(&self, pid: Pid) -> u64 {
        let Some(process) = self.ledger.process(pid) else { return 0 };
        let is_limited = self.ledger.view(pid, self.host(), None).limit.is_some();
        (u64::from(is_limited) * Reply::LIMITS_PINNED)
            | (u64::from(self.is_watched(process.tenant)) * Reply::WATCHES_PINNED)
    }

    /// False if the message is not about the watch.
    pub(super) fn take_watch_message(
        &mut self,
        pid: Pid,
        message: &Request,
        file: Option<OwnedFd>,
    ) -> bool {
        if !(Kind::WATCHING.0..=Kind::UNMAPPED.0).contains(&message.kind.0) {
            return false;
        }
        let tenant = self.ledger.process(pid).map(|process| process.tenant);
        let Some(tenant) = tenant.filter(|tenant| self.is_watched(*tenant)) else { return true };
        if let Err(cause) = self.change_watch(pid, tenant, message, file) {
            let line = format!("{} runs unwatched: {cause:#}", self.who(pid, tenant));
            let watch = self.members.get_mut(&pid).map(|member| &mut member.watch);
            if watch.is_some_and(|watch| watch.trouble.replace(line.clone()).is_none()) {
                self.notice(tenant, &line, false);
            }
        }
        true
    }

    fn change_watch(
        &mut self,
        pid: Pid,
        tenant: TenantId,
        message: &Request,
        file: Option<OwnedFd>,
    ) -> Result<()> {
        let watch = &mut self.members.get_mut(&pid).context("it has ended")?.watch;
        let (Request { address, bytes, .. }, now) = (*message, Instant::now());
        match message.kind {
            Kind::WATCHING => {
                *watch = PinWatch::default();
                let ticket = self.homes[&self.ledger.outermost(tenant)].readers.clone();
                ensure!(
                    Arc::strong_count(&ticket) <= MOST_READERS + 1,
                    "its tenant has {MOST_READERS} watched processes"
                );
                // With no descriptor, the cause follows in a message of its own.
                let start = |file| Reader::start(pid, file, self.unmaps.clone(), ticket);
                watch.reader = file.map(start).transpose()?;
            }
            Kind::REGISTERED => {
                ensure!(watch.pins.register(address, bytes, now), "it has too many ranges");
            }
            Kind::UNREGISTERED => watch.pins.unregister(address, now),
            Kind::UNWATCHED => anyhow::bail!(why_unwatched(bytes)),
            _ => self.take_unmap(&Unmap {
                pid,
                range: address..address.saturating_add(bytes),
                at: now,
            }),
        }
        Ok(())
    }

    pub(super) fn take_unmap(&mut self, Unmap { pid, range, at }: &Unmap) {
        let found = self.members.get_mut(pid).zip(self.ledger.process(*pid));
        let Some((member, tenant)) = found.map(|(member, process)| (member, process.tenant)) else {
            return;
        };
        for lost in member.watch.pins.unmap(range, *at) {
            let line = format!(
                "pinned but unmapped: {} unmapped, moved or discarded memory in {:#x}..{:#x} ({}) while that was still registered",
                self.who(*pid, tenant),
                lost.start,
                lost.end,
                bytes(lost.end - lost.start),
            );
            self.tell(tenant, event::Kind::PinnedButUnmapped, (Some(*pid), self.host()), line);
        }
    }

    /// What a tenant has pinned, unless a process of it has no preload to say.
    pub(super) fn pinned_bytes(&self, id: TenantId) -> Option<u64> {
        let is_reported =
            self.members_in(id).all(|member| member.page.is_some() || member.handle.is_none());
        is_reported.then(|| self.ledger.sum(id, self.host(), Holding::used))
    }

    /// What eBPF has seen the driver pin for a tenant, with or without the preload.
    pub(super) fn pinned_observed_bytes(&self, id: TenantId) -> Option<u64> {
        let sees_all = self.ledger.tenant(id)?.members().all(|pid| self.observes(pid));
        let (kernel, cgroup) = self.gates.kernel.as_ref().zip(self.cgroup_id(id))?;
        sees_all.then(|| kernel.pinned(cgroup).bytes)
    }

    pub(super) fn pinned_unmapped_bytes(&self, id: TenantId) -> Option<u64> {
        let add = |sum: u64, watch: &PinWatch| {
            watch.trouble.is_none().then(|| sum.saturating_add(watch.pins.lost_bytes()))
        };
        self.members_in(id)
            .map(|member| &member.watch)
            .try_fold(0, add)
            .filter(|_| self.is_watched(id))
    }
}

fn why_unwatched(errno: u64) -> String {
    let errno = i32::try_from(errno).unwrap_or(libc::EINVAL);
    let meaning = match errno {
        libc::EPERM | libc::ENOSYS => "userfaultfd is forbidden here, by seccomp perhaps",
        libc::EBUSY => "another userfaultfd watches that memory",
        _ => "the kernel cannot watch that memory",
    };
    format!("{meaning} ({})", std::io::Error::from_raw_os_error(errno))
}
