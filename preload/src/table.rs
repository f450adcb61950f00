//! A hash table of what the process holds, in memory of its own. Zeroed memory is an empty table.
//!
//! It probes linearly and closes gaps on removal, so its speed does not decay with use.

use zerocopy::FromZeros;

use crate::sys::Mapped;

/// What a key names. Keys of different kinds never collide.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromZeros)]
#[repr(u8)]
pub enum Kind {
    #[default]
    Vacant = 0,
    /// By address. `link` is its context, or its pool.
    Buffer,
    /// A 2 MiB block that buffers cover in part, by number. `references` counts them, and the
    /// rest is as in the first.
    Block,
    /// By handle. `link` is its context.
    Array,
    /// As `Array`.
    Mipmap,
    /// Host memory that the driver allocated, by address. `link` is its context.
    Pinned,
    /// As `Pinned`, for memory that the program brought.
    Registered,
    /// A context that is not a primary one, by handle.
    Context,
    /// Memory from `cuMemCreate`, by handle. `references` counts its handles and mappings.
    Physical,
    /// A mapping by `cuMemMap`, by address. `link` is the handle, if the memory is ours.
    Mapping,
    /// A graph's need on one GPU: `bytes` at its peak, and `link` at its end. `references` says
    /// whether it has run.
    Graph,
    /// By handle. `class` is that of its buffers, and `references` counts the `Pooled` ones.
    Pool,
}

/// How memory is counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromZeros)]
#[repr(u8)]
pub enum Class {
    #[default]
    Plain = 0,
    Managed,
    /// Within a pool that is charged as a whole.
    Pooled,
}

#[derive(Clone, Copy, Debug, Default, FromZeros)]
pub struct Entry {
    pub key: u64,
    /// What the program asked for.
    pub bytes: u64,
    pub link: u64,
    pub references: u32,
    pub kind: Kind,
    pub class: Class,
    /// The slot that it is charged to.
    pub gpu: u8,
    /// The slot of the context that it goes with, plus one. Zero if it outlives contexts.
    pub home: u8,
}

impl Entry {
    pub fn new(kind: Kind, key: u64, bytes: u64) -> Self {
        Self { key, bytes, kind, ..Self::default() }
    }
}

#[derive(Default)]
pub struct Table {
    /// Empty, or a power of two long and at most half full.
    entries: Mapped<Entry>,
    count: usize,
}

impl Table {
    #[expect(clippy::inline_always, reason = "it is hot, and the library is compiled for size")]
    #[inline(always)]
    fn home(&self, kind: Kind, key: u64) -> usize {
        let mixed = (key ^ key >> 21 ^ (kind as u64) << 58).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        (mixed >> 32) as usize & self.mask()
    }

    fn mask(&self) -> usize {
        self.entries.len().wrapping_sub(1)
    }

    /// Where the key is, or else where it would go.
    fn probe(&self, kind: Kind, key: u64) -> usize {
        let mut index = self.home(kind, key);
        while self
            .entries
            .get(index)
            .is_some_and(|e| e.kind != Kind::Vacant && (e.kind, e.key) != (kind, key))
        {
            index = (index + 1) & self.mask();
        }
        index
    }

    pub fn get(&mut self, kind: Kind, key: u64) -> Option<&mut Entry> {
        let index = self.probe(kind, key);
        self.entries.get_mut(index).filter(|entry| entry.kind != Kind::Vacant)
    }

    /// A copy of an entry, and its place until the table next changes.
    pub fn find(&self, kind: Kind, key: u64) -> Option<(usize, Entry)> {
        let place = self.probe(kind, key);
        Some((place, *self.entries.get(place).filter(|entry| entry.kind != Kind::Vacant)?))
    }

    /// Where a key goes, unless it is there already.
    pub fn vacancy(&mut self, kind: Kind, key: u64) -> Option<usize> {
        let place = self.make_room().then(|| self.probe(kind, key))?;
        (self.entries.get(place)?.kind == Kind::Vacant).then_some(place)
    }

    /// Makes sure that the next few insertions succeed. False if the host is out of memory.
    pub fn make_room(&mut self) -> bool {
        (self.count + 4) * 2 <= self.entries.len() || self.grow()
    }

    #[cold]
    fn grow(&mut self) -> bool {
        let Some(entries) = Mapped::zeroed((self.entries.len() * 2).max(128)) else { return false };
        let old = core::mem::replace(self, Self { entries, count: 0 });
        for entry in old.entries.iter().filter(|entry| entry.kind != Kind::Vacant) {
            self.put(entry);
        }
        true
    }

    /// Stores an entry, after [`Table::make_room`], in place of any with its key.
    pub fn put(&mut self, entry: &Entry) {
        self.fill(self.probe(entry.kind, entry.key), entry);
    }

    pub fn fill(&mut self, place: usize, entry: &Entry) {
        if let Some(place) = self.entries.get_mut(place) {
            self.count += usize::from(place.kind == Kind::Vacant);
            *place = *entry;
        }
    }

    /// [`Table::make_room`], then [`Table::put`].
    pub fn insert(&mut self, entry: &Entry) -> bool {
        self.make_room() && {
            self.put(entry);
            true
        }
    }

    pub fn remove(&mut self, kind: Kind, key: u64) -> Option<Entry> {
        let (place, removed) = self.find(kind, key)?;
        self.vacate(place);
        Some(removed)
    }

    pub fn vacate(&mut self, mut gap: usize) {
        let mut index = gap;
        loop {
            index = (index + 1) & self.mask();
            let Some(&next) = self.entries.get(index).filter(|entry| entry.kind != Kind::Vacant)
            else {
                break;
            };
            let distance = |from: usize| index.wrapping_sub(from) & self.mask();
            if distance(self.home(next.kind, next.key)) >= distance(gap) {
                self.entries.get_mut(gap).map(|entry| *entry = next);
                gap = index;
            }
        }
        self.entries.get_mut(gap).map(|entry| entry.kind = Kind::Vacant);
        self.count -= 1;
    }

    /// Every place, vacant or not.
    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    #[test]
    fn it_agrees_with_a_plain_map() {
        let (mut table, mut plain) = (Table::default(), HashMap::new());
        let mut seed = 1_u64;
        for step in 0..100_000 {
            seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            let kind = if seed >> 63 == 0 { Kind::Buffer } else { Kind::Block };
            let key = (seed >> 33) % 3000 * 512;
            if seed >> 60 & 3 == 1 {
                assert_eq!(
                    table.remove(kind, key).map(|e| e.bytes),
                    plain.remove(&(kind as u8, key))
                );
            } else {
                assert_eq!(
                    table.get(kind, key).map(|e| e.bytes),
                    plain.insert((kind as u8, key), step)
                );
                assert!(table.insert(&Entry::new(kind, key, step)));
            }
        }
        assert_eq!(table.count, plain.len());
    }
}
