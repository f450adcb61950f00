//! One address space: which stack owns each page, each mapping and each object on the GPU.

use std::collections::HashMap;
use std::ops::Range;

use super::{Measure, Ranges, Tallies};

#[derive(Clone, Copy)]
pub struct Owner {
    pub stack: usize,
    /// How many times its bytes count: more than once for a sample, and never for a reservation.
    pub weight: u64,
}

type Pieces = Vec<(Range<u64>, Owner)>;

/// The resident pages and the mappings of a range that `mremap` is moving.
pub struct Lifted([Pieces; 2]);

const HOST: [Measure; 2] = [Measure::Resident, Measure::Mapped];

struct GpuObject {
    parent: u64,
    stack: usize,
    bytes: u64,
}

#[derive(Default)]
pub struct Space {
    /// In the order of [`HOST`]. Only anonymous mappings are here.
    host: [Ranges<Owner>; 2],
    /// By client and handle.
    gpu: HashMap<(u64, u64), GpuObject>,
    pub heap_end: Option<u64>,
    pub threads: usize,
    /// The space that it was forked from.
    pub parent: Option<u64>,
}

fn refund(tallies: &mut Tallies, measure: Measure, pieces: Pieces, is_exit: bool) {
    for (range, Owner { stack, weight }) in pieces {
        tallies[measure as usize].remove(stack, (range.end - range.start) * weight, is_exit);
    }
}

impl Space {
    /// What a fork child starts with. It owns none of its parent's memory.
    pub fn fork(&self, number: u64) -> Self {
        Self { heap_end: self.heap_end, parent: Some(number), ..Self::default() }
    }

    pub fn set(
        &mut self,
        tallies: &mut Tallies,
        measure: Measure,
        range: Range<u64>,
        owner: Owner,
    ) {
        let bytes = range.end.saturating_sub(range.start) * owner.weight;
        refund(tallies, measure, self.host[measure as usize].replace(range, owner), false);
        tallies[measure as usize].add(owner.stack, bytes);
    }

    pub fn is_mapped(&self, address: u64) -> bool {
        self.host[Measure::Mapped as usize].get(address).is_some_and(|owner| owner.weight > 0)
    }

    /// Makes a whole range resident. Pages that were already keep their owners.
    pub fn populate(&mut self, tallies: &mut Tallies, range: Range<u64>, stack: usize) {
        let before = self.host[Measure::Resident as usize].take(range.clone());
        refund(tallies, Measure::Resident, before.clone(), false);
        // A sample stands for a block of pages, so it becomes that block.
        let blocks = before.into_iter().map(|(piece, owner)| {
            let block = (piece.end - piece.start) * owner.weight;
            let start =
                if owner.weight > 1 { piece.start - piece.start % block } else { piece.start };
            (start.max(range.start)..(start + block).min(range.end), owner.stack)
        });
        for (piece, stack) in [(range.clone(), stack)].into_iter().chain(blocks) {
            self.set(tallies, Measure::Resident, piece, Owner { stack, weight: 1 });
        }
    }

    /// Anonymous memory counts as mapped while it is writable, for the stack that made it so.
    pub fn protect(&mut self, tallies: &mut Tallies, range: Range<u64>, writer: Option<usize>) {
        let before = self.host[Measure::Mapped as usize].take(range);
        refund(tallies, Measure::Mapped, before.clone(), false);
        for (piece, old) in before {
            let owner = match writer {
                Some(stack) if old.weight == 0 => Owner { stack, weight: 1 },
                Some(_) => old,
                None => Owner { weight: 0, ..old },
            };
            self.set(tallies, Measure::Mapped, piece, owner);
        }
    }

    pub fn discard(&mut self, tallies: &mut Tallies, range: Range<u64>) {
        refund(
            tallies,
            Measure::Resident,
            self.host[Measure::Resident as usize].take(range),
            false,
        );
    }

    /// Takes out all that a range holds.
    pub fn unmap(&mut self, tallies: &mut Tallies, range: &Range<u64>) -> Lifted {
        Lifted(HOST.map(|measure| {
            let pieces = self.host[measure as usize].take(range.clone());
            refund(tallies, measure, pieces.clone(), false);
            pieces
        }))
    }

    /// Puts back at `to` what was lifted from the address `from`, as far as it fits.
    pub fn put(&mut self, tallies: &mut Tallies, lifted: Lifted, from: u64, to: &Range<u64>) {
        self.unmap(tallies, to);
        let moved = |address: u64| (address - from).saturating_add(to.start).min(to.end);
        for (measure, pieces) in HOST.into_iter().zip(lifted.0) {
            for (piece, owner) in pieces {
                self.set(tallies, measure, moved(piece.start)..moved(piece.end), owner);
            }
        }
    }

    pub fn make_gpu_object(&mut self, tallies: &mut Tallies, values: [u64; 4], stack: usize) {
        let [client, parent, handle, bytes] = values;
        if let Some(old) = self.gpu.insert((client, handle), GpuObject { parent, stack, bytes }) {
            tallies[Measure::Gpu as usize].remove(old.stack, old.bytes, false);
        }
        tallies[Measure::Gpu as usize].add(stack, bytes);
    }

    /// Frees all below it too. Memory has nothing below it, which spares most frees the search.
    pub fn free_gpu_object(&mut self, tallies: &mut Tallies, client: u64, handle: u64) {
        let freed = self.gpu.remove(&(client, handle));
        if let Some(memory) = freed.filter(|object| object.bytes > 0) {
            return tallies[Measure::Gpu as usize].remove(memory.stack, memory.bytes, false);
        }
        let below = self.gpu.iter().filter(|((owner, _), object)| {
            *owner == client && (handle == client || object.parent == handle)
        });
        for child in below.map(|((_, child), _)| *child).collect::<Vec<_>>() {
            self.free_gpu_object(tallies, client, child);
        }
    }

    /// What a process holds at its exit is part of the end. What `exec` throws away is not.
    pub fn close(mut self, tallies: &mut Tallies, is_exit: bool) {
        for measure in HOST {
            refund(tallies, measure, self.host[measure as usize].take(0..u64::MAX), is_exit);
        }
        for object in self.gpu.into_values() {
            tallies[Measure::Gpu as usize].remove(object.stack, object.bytes, is_exit);
        }
    }
}
