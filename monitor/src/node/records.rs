//! A process's large allocations, as its preload has told them. They explain, and decide nothing.

use std::collections::BTreeMap;

use crate::ledger::Gpu;

/// How many different sizes are kept for one process. The smallest make room.
const MOST_SIZES: usize = 64;

#[derive(Debug, Default)]
pub struct Records {
    pub allocations: u64,
    pub frees: u64,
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
    }

    pub fn largest(&self, gpu: Gpu) -> impl Iterator<Item = u64> {
        let on_gpu = self.live.iter().rev().filter(move |((_, place), _)| *place == gpu);
        on_gpu.flat_map(|((bytes, _), count)| std::iter::repeat_n(*bytes, *count))
    }
}
