//! A process's large allocations, as its preload has told them. They explain, and decide nothing.

use std::collections::BTreeMap;

use memwarden_protocol::message::{Kind, Request};

use super::Node;
use crate::ledger::{Gpu, Pid};

/// How many different sizes are kept for one process. The smallest make room.
const MOST_SIZES: usize = 64;

#[derive(Debug, Default)]
pub struct Records {
    pub allocations: u64,
    pub frees: u64,
    /// How far the page's burst has been read.
    pub seen: u64,
    live: BTreeMap<(u64, Gpu), usize>,
}

impl Records {
    pub fn allocated(&mut self, gpu: Gpu, bytes: u64) {
        self.allocations = self.allocations.saturating_add(1);
        let count = self.live.entry((bytes, gpu)).or_default();
        *count = count.saturating_add(1);
        if self.live.len() > MOST_SIZES {
            self.live.pop_first();
        }
    }

    pub fn freed(&mut self, gpu: Gpu, bytes: u64) {
        self.frees = self.frees.saturating_add(1);
        if let Some(count @ 2..) = self.live.remove(&(bytes, gpu)) {
            self.live.insert((bytes, gpu), count - 1);
        }
    }

    /// The program that made them is gone.
    pub fn forget_live(&mut self) {
        self.live.clear();
        self.seen = 0;
    }

    pub fn largest(&self, gpu: Gpu) -> impl Iterator<Item = u64> {
        let on_gpu = self.live.iter().rev().filter(move |((_, place), _)| *place == gpu);
        on_gpu.flat_map(|((bytes, _), count)| std::iter::repeat_n(*bytes, *count))
    }
}

impl Node {
    /// Takes a record from the socket, and lets those that follow it wait in the page.
    pub(super) fn take_record(&mut self, pid: Pid, record: &Request) {
        self.take_burst(pid);
        self.note_record(pid, record);
        self.set_burst_open(pid, true);
    }

    pub(super) fn set_burst_open(&self, pid: Pid, is_open: bool) {
        let page = self.members.get(&pid).and_then(|member| member.page.as_ref());
        page.map(|page| page.burst().set_open(is_open));
    }

    pub(super) fn take_burst(&mut self, pid: Pid) {
        let mut records = Vec::new();
        if let Some(member) = self.members.get_mut(&pid)
            && let Some(page) = &member.page
        {
            page.burst().drain(&mut member.records.seen, |record| records.push(*record));
        }
        for record in &records {
            self.note_record(pid, record);
        }
    }

    fn note_record(&mut self, pid: Pid, record: &Request) {
        let Some(((gpu, _), member)) = self.locate(pid, record).zip(self.members.get_mut(&pid))
        else {
            return;
        };
        match record.kind {
            Kind::ALLOCATED => member.records.allocated(gpu, record.bytes),
            Kind::FREED => member.records.freed(gpu, record.bytes),
            _ => {}
        }
    }
}
