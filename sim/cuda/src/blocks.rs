//! Packs small buffers into 2 MiB blocks.
//!
//! Taking and giving cost constant time and never touch the heap, and so make no system call. Each
//! block is a row of pieces with boundary tags. Free pieces are on one list for each length, and a
//! bitmap finds the shortest that fits.

use std::collections::HashMap;

use memwarden_sim_wire::abi::{index, saturate};

use crate::{ALIGNMENT, PAGE};

/// The largest buffer that shares a block.
pub const SMALL: u64 = PAGE / 2;

const UNITS: u32 = 4096;
const NONE: u32 = u32::MAX;

/// Describes the piece that starts at a unit. A piece is named by its block's slot times [`UNITS`],
/// plus that unit.
#[derive(Clone, Copy, Default)]
struct Tag {
    units: u16,
    /// The length of the piece before this one; 0 for the first.
    before: u16,
    /// The buffer's size in bytes; 0 if no buffer starts here.
    requested: u32,
    next: u32,
    previous: u32,
}

pub struct Blocks {
    /// Each slot holds a block's address and its tags.
    slots: Vec<(u64, Vec<Tag>)>,
    vacant: Vec<u32>,
    by_address: HashMap<u64, u32>,
    /// The first free piece of each length in units.
    heads: Vec<u32>,
    lengths: [u64; UNITS as usize / 64 + 1],
}

impl Default for Blocks {
    fn default() -> Self {
        Self {
            slots: Vec::new(),
            vacant: Vec::new(),
            by_address: HashMap::new(),
            heads: vec![NONE; UNITS as usize + 1],
            lengths: [0; _],
        }
    }
}

impl Blocks {
    fn tag(&mut self, piece: u32) -> &mut Tag {
        &mut self.slots[(piece / UNITS) as usize].1[(piece % UNITS) as usize]
    }

    fn units(&mut self, piece: u32) -> u32 {
        self.tag(piece).units.into()
    }

    /// The piece that follows in the same block.
    fn after(&mut self, piece: u32) -> Option<u32> {
        Some(piece + self.units(piece)).filter(|next| !next.is_multiple_of(UNITS))
    }

    fn resize(&mut self, piece: u32, units: u32) {
        let units = u16::try_from(units).unwrap_or(u16::MAX);
        self.tag(piece).units = units;
        if let Some(next) = self.after(piece) {
            self.tag(next).before = units;
        }
    }

    fn link(&mut self, piece: u32) {
        let units = self.units(piece) as usize;
        let next = std::mem::replace(&mut self.heads[units], piece);
        (self.tag(piece).next, self.tag(piece).previous) = (next, NONE);
        if next != NONE {
            self.tag(next).previous = piece;
        }
        self.lengths[units / 64] |= 1 << (units % 64);
    }

    fn unlink(&mut self, piece: u32) {
        let Tag { units, next, previous, .. } = *self.tag(piece);
        let units = usize::from(units);
        if next != NONE {
            self.tag(next).previous = previous;
        }
        match previous {
            NONE => self.heads[units] = next,
            _ => self.tag(previous).next = next,
        }
        if self.heads[units] == NONE {
            self.lengths[units / 64] &= !(1 << (units % 64));
        }
    }

    pub fn add_block(&mut self, address: u64) {
        let slot = self.vacant.pop().unwrap_or_else(|| {
            self.slots.push((0, Vec::new()));
            saturate(self.slots.len() - 1)
        });
        self.slots[slot as usize] = (address, vec![Tag::default(); UNITS as usize]);
        self.by_address.insert(address, slot);
        self.resize(slot * UNITS, UNITS);
        self.link(slot * UNITS);
    }

    /// Places a buffer of 1 to [`SMALL`] bytes, if a block has room.
    pub fn take(&mut self, bytes: u64) -> Option<u64> {
        let wanted = saturate(bytes.div_ceil(ALIGNMENT));
        let found = (wanted / 64..=UNITS / 64).find_map(|word| {
            let bits = self.lengths[word as usize] & u64::MAX << wanted.saturating_sub(word * 64);
            (bits != 0).then(|| word * 64 + bits.trailing_zeros())
        })?;
        let piece = self.heads[found as usize];
        self.unlink(piece);
        if found > wanted {
            self.resize(piece, wanted);
            self.resize(piece + wanted, found - wanted);
            self.link(piece + wanted);
        }
        self.tag(piece).requested = saturate(bytes);
        Some(self.slots[(piece / UNITS) as usize].0 + u64::from(piece % UNITS) * ALIGNMENT)
    }

    /// Frees the buffer that starts at `address`, if there is one. Tells whether it was its block's
    /// last, in which case the block is forgotten.
    pub fn give(&mut self, address: u64) -> Option<bool> {
        let block = address - address % PAGE;
        let slot = *self.by_address.get(&block).filter(|_| address.is_multiple_of(ALIGNMENT))?;
        let mut piece = slot * UNITS + saturate(address % PAGE / ALIGNMENT);
        if std::mem::take(&mut self.tag(piece).requested) == 0 {
            return None;
        }
        let mut units = self.units(piece);
        if let Some(next) = self.after(piece).filter(|&next| self.tag(next).requested == 0) {
            self.unlink(next);
            units += self.units(next);
        }
        let before = u32::from(self.tag(piece).before);
        if before != 0 && self.tag(piece - before).requested == 0 {
            piece -= before;
            self.unlink(piece);
            units += before;
        }
        if units == UNITS {
            self.by_address.remove(&block);
            self.slots[slot as usize].1 = Vec::new();
            self.vacant.push(slot);
        } else {
            self.resize(piece, units);
            self.link(piece);
        }
        Some(units == UNITS)
    }

    /// The address and the size of the buffer that holds `address`.
    pub fn find(&self, address: u64) -> Option<(u64, u64)> {
        let (block, tags) =
            &self.slots[*self.by_address.get(&(address - address % PAGE))? as usize];
        let unit = tags[..=index(address % PAGE / ALIGNMENT)]
            .iter()
            .rposition(|tag| tag.requested != 0)?;
        let (start, bytes) = (block + unit as u64 * ALIGNMENT, u64::from(tags[unit].requested));
        (address < start + bytes).then_some((start, bytes))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buffers_never_overlap_and_each_block_goes_with_its_last() {
        let (mut blocks, mut live) = (Blocks::default(), Vec::<(u64, u64)>::new());
        let (mut random, mut added, mut dropped) = (1u64, 0, 0);
        for step in 0..20_000 {
            random = random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            if step < 10_000 && (random >> 60 < 9 || live.is_empty()) {
                let bytes = 1 + (random >> 20) % (SMALL >> (step % 12));
                let address = blocks.take(bytes).unwrap_or_else(|| {
                    added += 1;
                    blocks.add_block(added * PAGE);
                    blocks.take(bytes).unwrap()
                });
                assert_eq!(address / PAGE, (address + bytes - 1) / PAGE);
                assert!(
                    live.iter()
                        .all(|&(start, size)| address + bytes <= start || start + size <= address)
                );
                assert_eq!(blocks.find(address + bytes - 1), Some((address, bytes)));
                live.push((address, bytes));
            } else if !live.is_empty() {
                let (address, _) = live.swap_remove(index(random >> 32) % live.len());
                let last = live.iter().all(|other| other.0 / PAGE != address / PAGE);
                assert_eq!(blocks.give(address), Some(last));
                assert_eq!(blocks.give(address), None);
                dropped += u64::from(last);
            }
        }
        assert!(added > 10);
        assert_eq!(dropped, added);
    }
}
