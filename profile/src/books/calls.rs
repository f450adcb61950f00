//! What each system call does to an address space.

use std::ops::Range;

use memwarden_profile_ebpf::register::{R10, RDI, RDX, RSI};
use memwarden_profile_ebpf::{Event, PAGE, call};

use super::space::{Lifted, Owner, Space};
use super::{Measure, Tallies};

/// No process has an address above this.
const ADDRESS_LIMIT: u64 = 1 << 57;

/// The pages that hold a range, or none if the kernel would refuse it.
fn pages(start: u64, length: u64) -> Range<u64> {
    match start.checked_add(length) {
        Some(end @ ..ADDRESS_LIMIT) if length > 0 => {
            start - start % PAGE..end.next_multiple_of(PAGE)
        }
        _ => 0..0,
    }
}

const fn has(flags: u64, bits: i32) -> bool {
    flags & bits.cast_unsigned() as u64 != 0
}

pub struct Call<'a> {
    pub event: &'a Event,
    pub space: &'a mut Space,
    pub tallies: &'a mut Tallies,
}

impl Call<'_> {
    fn arguments(&self) -> [u64; 4] {
        [RDI, RSI, RDX, R10].map(|register| self.event.registers[register])
    }

    /// Returns what an `mremap` is about to move.
    pub fn enter(self) -> Option<Lifted> {
        const DISCARDS: [i32; 3] =
            [libc::MADV_DONTNEED, libc::MADV_DONTNEED_LOCKED, libc::MADV_REMOVE];
        let [start, length, advice, _] = self.arguments();
        let range = Some(pages(start, length)).filter(|range| range.start == start)?;
        match self.event.values[0] {
            call::MREMAP => return Some(self.space.unmap(self.tallies, &range)),
            call::MUNMAP => _ = self.space.unmap(self.tallies, &range),
            _ if DISCARDS.into_iter().any(|discard| advice.try_into() == Ok(discard)) => {
                self.space.discard(self.tallies, range);
            }
            _ => {}
        }
        None
    }

    /// `stack` unwinds the caller's, which is worth doing only if memory has grown.
    pub fn finish(mut self, lifted: Option<Lifted>, mut stack: impl FnMut() -> usize) {
        let ([number, result, ..], [start, length, third, flags]) =
            (self.event.values, self.arguments());
        match number {
            call::MREMAP => self.remapped(lifted, stack),
            _ if result >= ADDRESS_LIMIT => {}
            call::MMAP => {
                self.mapped(pages(result, length), has(third, libc::PROT_WRITE), flags, stack);
            }
            call::BRK => self.moved_heap_end(result.next_multiple_of(PAGE), stack),
            call::MPROTECT => {
                let writer = has(third, libc::PROT_WRITE).then(stack);
                self.space.protect(self.tallies, pages(start, length), writer);
            }
            call::MLOCK2 if third & u64::from(libc::MLOCK_ONFAULT) != 0 => {}
            // What is left are the calls that fill a range with no fault.
            _ => self.space.populate(self.tallies, pages(start, length), stack()),
        }
    }

    fn grow(&mut self, range: Range<u64>, stack: usize) {
        self.space.set(self.tallies, Measure::Mapped, range, Owner { stack, weight: 1 });
    }

    fn mapped(
        &mut self,
        range: Range<u64>,
        is_writable: bool,
        flags: u64,
        stack: impl FnOnce() -> usize,
    ) {
        self.space.unmap(self.tallies, &range);
        if !has(flags, libc::MAP_ANONYMOUS) {
            return;
        }
        if !is_writable {
            return self.space.set(
                self.tallies,
                Measure::Mapped,
                range,
                Owner { stack: 0, weight: 0 },
            );
        }
        let stack = stack();
        self.grow(range.clone(), stack);
        if has(flags, libc::MAP_POPULATE | libc::MAP_LOCKED) {
            self.space.populate(self.tallies, range, stack);
        }
    }

    fn moved_heap_end(&mut self, end: u64, stack: impl FnOnce() -> usize) {
        match self.space.heap_end.replace(end) {
            Some(old) if old < end => self.grow(old..end, stack()),
            Some(old) => _ = self.space.unmap(self.tallies, &(end..old)),
            None => {}
        }
    }

    /// What moves keeps its owners. Only the new tail is the caller's.
    fn remapped(&mut self, lifted: Option<Lifted>, stack: impl FnOnce() -> usize) {
        let ([start, old_length, new_length, _], result) = (self.arguments(), self.event.values[1]);
        let (old, has_failed) = (pages(start, old_length), result >= ADDRESS_LIMIT);
        let new = if has_failed { old.clone() } else { pages(result, new_length) };
        let Some(lifted) = lifted else { return };
        self.space.put(self.tallies, lifted, start, &new);
        let tail = new.start + (old.end - old.start)..new.end;
        if !tail.is_empty() && self.space.is_mapped(tail.start.saturating_sub(1)) {
            self.grow(tail, stack());
        }
    }
}
