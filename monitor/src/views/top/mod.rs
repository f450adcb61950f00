//! The document as `memwarden top` shows it, with what is kept between readings.

mod gauges;
mod screen;

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use super::document::{Budget, Document, Tenant};
use crate::ledger::Gpu;

/// More than the widest terminal shows.
const READINGS_KEPT: usize = 300;

/// A tenant on a GPU or, with no name, the whole GPU.
type Key = (Option<String>, Gpu);
/// The latest is last. Unknown stays unknown.
type History = VecDeque<Option<u64>>;

#[derive(Clone, Copy)]
enum Order {
    Use,
    ShareOfLimit,
    Name,
}

pub struct Top {
    document: Document,
    read_at: Instant,
    /// Why the last reading failed.
    trouble: Option<String>,
    histories: BTreeMap<Key, History>,
    order: Order,
    /// By name, so that it stays with its tenant as rows move.
    selected: Option<Key>,
}

/// One row of the tenants' table.
#[derive(Clone, Copy)]
struct Entry<'a> {
    tenant: &'a Tenant,
    gpu: &'a Budget,
}

impl Entry<'_> {
    fn key(self) -> Key {
        (Some(self.tenant.name.clone()), self.gpu.index)
    }
}

impl Top {
    pub fn new(document: Document) -> Self {
        let mut top = Self {
            document,
            read_at: Instant::now(),
            trouble: None,
            histories: BTreeMap::new(),
            order: Order::Use,
            selected: None,
        };
        top.extend_histories();
        top
    }

    pub fn update(&mut self, reading: anyhow::Result<Document>) {
        self.trouble = reading.as_ref().err().map(|cause| format!("{cause:#}"));
        if let Ok(document) = reading {
            (self.document, self.read_at) = (document, Instant::now());
        }
        self.extend_histories();
    }

    fn extend_histories(&mut self) {
        let cards = self.document.cards.iter().map(|card| ((None, card.index), card.used_bytes));
        let tenants = self.entries().into_iter().map(|entry| (entry.key(), entry.gpu.used_bytes));
        let figures: Vec<_> = cards.chain(tenants).collect();
        let mut old = std::mem::take(&mut self.histories);
        for (key, bytes) in figures {
            let mut history = old.remove(&key).unwrap_or_default();
            history.push_back(bytes.filter(|_| self.trouble.is_none()));
            history.drain(..history.len().saturating_sub(READINGS_KEPT));
            self.histories.insert(key, history);
        }
    }

    /// Each tenant on the GPUs that it has tried to use. One that has tried none gets one row.
    fn entries(&self) -> Vec<Entry<'_>> {
        let mut entries = Vec::new();
        for tenant in &self.document.tenants {
            let before = entries.len();
            let tried = tenant.gpus.iter().filter(|gpu| gpu.peak_bytes > 0 || gpu.refusals > 0);
            entries.extend(tried.map(|gpu| Entry { tenant, gpu }));
            if entries.len() == before {
                let limited = tenant.gpus.iter().find(|gpu| gpu.limit_bytes.is_some());
                entries.extend(limited.or(tenant.gpus.first()).map(|gpu| Entry { tenant, gpu }));
            }
        }
        entries.sort_by_key(|Entry { tenant, gpu }| {
            let weight = match self.order {
                Order::Use => gpu.used_bytes,
                Order::ShareOfLimit => (gpu.used_bytes.zip(gpu.limit_bytes))
                    .map(|(used, limit)| gauges::share(used, limit, 1000) as u64),
                Order::Name => None,
            };
            (Reverse(weight), &tenant.name, gpu.index)
        });
        entries
    }

    fn position(&self, entries: &[Entry<'_>]) -> usize {
        entries.iter().position(|entry| Some(entry.key()) == self.selected).unwrap_or(0)
    }

    pub fn move_by(&mut self, rows: isize) {
        let entries = self.entries();
        let wanted = self.position(&entries).saturating_add_signed(rows);
        self.selected = entries.get(wanted).or(entries.last()).map(|entry| entry.key());
    }

    pub fn next_order(&mut self) {
        self.order = match self.order {
            Order::Use => Order::ShareOfLimit,
            Order::ShareOfLimit => Order::Name,
            Order::Name => Order::Use,
        };
    }
}
