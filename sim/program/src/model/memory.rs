//! Memory: how a request is rounded, who is charged, and when it returns to the card.

use std::collections::BTreeMap;

use memwarden_sim_wire::{
    Limit, MAX_TRANSFER_BYTES, Object,
    abi::{class, status},
};

use super::{Driver, Gpu, Status, contents::Contents};

const BIG_PAGE: u64 = 64 << 10;
const HUGE_PAGE: u64 = 2 << 20;
const VIRTUAL_ONLY_FLAGS: u32 = 0x2648_0400;
const NO_LIMIT: Limit = Limit { soft_bytes: 0, hard_bytes: u64::MAX };

pub(super) type MemoryId = u64;

/// The fields that both allocation routes share. [`Self::grant`] turns a request into its reply.
#[derive(Clone, Copy)]
pub struct Demand {
    pub owner: u32,
    pub flags: u32,
    pub attr: u32,
    pub attr2: u32,
    pub size: u64,
    pub va_space: u32,
    pub internal_flags: u32,
}

/// What a memory object takes.
pub struct Backing {
    pub bytes: u64,
    /// The size before rounding, which is what cgroups are charged.
    pub requested_bytes: u64,
    /// The caller's cgroup and its ancestors.
    pub cgroups: Vec<u64>,
}

impl Backing {
    pub fn uncharged(bytes: u64) -> Self {
        Self { bytes, requested_bytes: bytes, cgroups: Vec::new() }
    }
}

impl Demand {
    pub fn asks_for_video(&self) -> bool {
        self.attr & (3 << 25) == 0
    }

    /// Checks and rounds the request. Gives the bytes it takes, which may be more than it reports.
    pub fn grant(&mut self, class: u32) -> Result<u64, Status> {
        let video = class == class::VIDEO_MEMORY;
        let misplaced =
            !self.asks_for_video() || self.flags & VIRTUAL_ONLY_FLAGS != 0 || self.va_space != 0;
        if self.size == 0 || self.internal_flags != 0 || (video && misplaced) {
            return Err(status::INVALID_ARGUMENT);
        }
        if matches!(self.owner, 0 | u32::MAX | 0xdeaf_0000..=0xdeaf_000f) {
            return Err(status::INVALID_OWNER);
        }
        let kind = match (self.attr >> 23) & 3 {
            0 if !video => 1,
            0 if self.size >= HUGE_PAGE => 3,
            0 => 2,
            kind => kind,
        };
        let huge_kind = ((self.attr2 >> 20) & 3).max(1);
        let page = match (kind, huge_kind) {
            (1, _) => 4 << 10,
            (2, _) => BIG_PAGE,
            (_, 2) if (self.attr >> 23) & 3 == 3 => 512 << 20,
            (_, 3) if (self.attr >> 23) & 3 == 3 => 256 << 30,
            _ => HUGE_PAGE,
        };
        let round = |page| self.size.checked_next_multiple_of(page).ok_or(status::NO_MEMORY);
        let (reported, taken) =
            (round(page)?, round(if video { page.max(BIG_PAGE) } else { page })?);
        self.size = reported;
        self.attr |= kind << 23;
        if video {
            // Contiguous, cached by the GPU, and without zero-bandwidth clear.
            self.attr = self.attr & !(3 << 27) | 2 << 27;
            self.attr2 = self.attr2 & !0xf | 5 | if kind == 3 { huge_kind << 20 } else { 0 };
        }
        Ok(taken)
    }
}

pub(super) struct Memory {
    /// `None` for memory that is not on a card.
    pub gpu: Option<usize>,
    is_pinned: bool,
    pub backing: Backing,
    owner: u32,
    references: u64,
    contents: Contents,
}

fn credit<K: Ord>(totals: &mut BTreeMap<K, u64>, key: &K, bytes: u64) {
    match totals.get_mut(key) {
        Some(total) if *total > bytes => *total -= bytes,
        _ => drop(totals.remove(key)),
    }
}

impl Driver {
    /// Takes memory, with one reference.
    pub(super) fn take(
        &mut self,
        (class, gpu): (u32, Option<usize>),
        owner: u32,
        backing: Backing,
    ) -> Result<MemoryId, Status> {
        let gpu = gpu.filter(|_| class == class::VIDEO_MEMORY);
        let is_pinned = matches!(class, class::SYSTEM_MEMORY | class::PINNED_MEMORY);
        if is_pinned {
            let total = self.pinned.entry(owner).or_default();
            *total = total.checked_add(backing.bytes).ok_or(status::NO_MEMORY)?;
        }
        if let Some(index) = gpu {
            for &cgroup in &backing.cgroups {
                let (limit, charged) = self.limit(index, cgroup)?;
                if charged.saturating_add(backing.requested_bytes) > limit.hard_bytes {
                    return Err(status::HARD_LIMIT_EXCEEDED);
                }
            }
            if backing.bytes > self.free_bytes(index) {
                return Err(status::NO_MEMORY);
            }
            let gpu = &mut self.gpus[index];
            gpu.used_bytes += backing.bytes;
            gpu.peak_bytes = gpu.peak_bytes.max(gpu.used_bytes);
            *gpu.by_process.entry(owner).or_default() += backing.bytes;
            for &cgroup in &backing.cgroups {
                *gpu.by_cgroup.entry(cgroup).or_default() += backing.requested_bytes;
            }
        }
        self.memory_made += 1;
        let memory =
            Memory { gpu, is_pinned, backing, owner, references: 1, contents: Contents::default() };
        self.memory.insert(self.memory_made, memory);
        Ok(self.memory_made)
    }

    pub(super) fn hold(&mut self, id: MemoryId) {
        self.memory.entry(id).and_modify(|memory| memory.references += 1);
    }

    /// Drops a reference. The memory returns to its card with the last one.
    pub(super) fn let_go(&mut self, id: MemoryId) {
        let Some(memory) = self.memory.get_mut(&id) else { return };
        memory.references -= 1;
        if memory.references == 0 && memory.is_pinned {
            credit(&mut self.pinned, &memory.owner, memory.backing.bytes);
        }
        if memory.references == 0
            && let Some(Memory { gpu: Some(gpu), backing, owner, .. }) = self.memory.remove(&id)
        {
            let gpu = &mut self.gpus[gpu];
            gpu.used_bytes -= backing.bytes;
            credit(&mut gpu.by_process, &owner, backing.bytes);
            for cgroup in &backing.cgroups {
                credit(&mut gpu.by_cgroup, cgroup, backing.requested_bytes);
            }
        }
    }

    /// A cgroup's limit and the bytes charged to it.
    pub fn limit(&self, gpu: usize, cgroup: u64) -> Result<(Limit, u64), Status> {
        let gpu = self.gpus.get(gpu).ok_or(status::INVALID_ARGUMENT)?;
        let limit = gpu.limits.get(&cgroup).copied().unwrap_or(NO_LIMIT);
        Ok((limit, gpu.by_cgroup.get(&cgroup).copied().unwrap_or(0)))
    }

    pub fn set_limit(&mut self, gpu: usize, cgroup: u64, limit: Limit) -> Result<(), Status> {
        let fits = |gpu: &&mut Gpu| {
            limit.hard_bytes == NO_LIMIT.hard_bytes || limit.hard_bytes <= gpu.card.total_bytes
        };
        let gpu =
            self.gpus.get_mut(gpu).filter(fits).filter(|_| limit.soft_bytes <= limit.hard_bytes);
        gpu.ok_or(status::INVALID_ARGUMENT)?.limits.insert(cgroup, limit);
        Ok(())
    }

    /// An object's size and class.
    pub fn inspect(&self, object: Object) -> Result<(u64, u32), Status> {
        let (class, id) = self.memory_of(object)?;
        Ok((self.memory[&id].backing.bytes, class))
    }

    /// An object's contents, if the span lies inside it.
    fn contents(
        &mut self,
        object: Object,
        offset: u64,
        length: u64,
    ) -> Result<&mut Contents, Status> {
        let (_, id) = self.memory_of(object)?;
        let end = offset.checked_add(length).ok_or(status::INVALID_ARGUMENT)?;
        let memory = self.memory.get_mut(&id).filter(|memory| end <= memory.backing.bytes);
        Ok(&mut memory.ok_or(status::INVALID_ARGUMENT)?.contents)
    }

    pub fn read(&mut self, object: Object, offset: u64, length: u64) -> Result<Vec<u8>, Status> {
        if length > MAX_TRANSFER_BYTES {
            return Err(status::INVALID_ARGUMENT);
        }
        Ok(self.contents(object, offset, length)?.read(offset, length))
    }

    pub fn write(&mut self, object: Object, offset: u64, bytes: Vec<u8>) -> Result<(), Status> {
        self.contents(object, offset, bytes.len() as u64)?.write(offset, bytes);
        Ok(())
    }

    pub fn fill(
        &mut self,
        object: Object,
        offset: u64,
        length: u64,
        pattern: u32,
    ) -> Result<(), Status> {
        self.contents(object, offset, length)?.fill(offset, length, pattern);
        Ok(())
    }
}
