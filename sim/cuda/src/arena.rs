//! Hands out ranges of device addresses, lowest first, so that freed addresses come back soon.

use std::{collections::BTreeMap, ops::Range};

use crate::error::{Error, Result};

/// The free ranges: each start with its end. No two touch.
pub struct Arena(BTreeMap<u64, u64>);

impl Arena {
    pub fn new(range: Range<u64>) -> Self {
        Self(BTreeMap::from([(range.start, range.end)]))
    }

    pub fn take(&mut self, bytes: u64, alignment: u64) -> Result<u64> {
        let fitting = self.0.iter().find_map(|(&start, &end)| {
            let address = start.checked_next_multiple_of(alignment)?;
            (address.checked_add(bytes)? <= end).then_some(address)
        });
        fitting.and_then(|address| self.take_at(address, bytes)).ok_or(Error::OutOfMemory)
    }

    /// Takes exactly this range, if it is free.
    pub fn take_at(&mut self, address: u64, bytes: u64) -> Option<u64> {
        let (&start, &end) = self.0.range(..=address).next_back()?;
        let after = address.checked_add(bytes).filter(|&after| after <= end)?;
        self.0.remove(&start);
        self.0.extend(
            [(start, address), (after, end)].into_iter().filter(|(start, end)| start < end),
        );
        Some(address)
    }

    pub fn give(&mut self, address: u64, bytes: u64) {
        let end = self.0.remove(&(address + bytes)).unwrap_or(address + bytes);
        let before = self.0.range(..address).next_back().filter(|(_, end)| **end == address);
        self.0.insert(before.map_or(address, |(&start, _)| start), end);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn freed_neighbours_merge() {
        let mut arena = Arena::new(8..64);
        assert_eq!([arena.take(16, 16), arena.take(32, 16)], [Ok(16), Ok(32)]);
        assert_eq!(arena.take(9, 1), Err(Error::OutOfMemory));
        assert_eq!(arena.take(u64::MAX, 1), Err(Error::OutOfMemory));
        arena.give(32, 32);
        arena.give(16, 16);
        assert_eq!(arena.take(56, 1), Ok(8));
    }
}
