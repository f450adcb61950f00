//! The watches that are still valid, by address.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

/// A watch's side of its entry.
#[derive(Clone)]
pub struct Ticket {
    range: Range<u64>,
    serial: u64,
    valid: Arc<AtomicBool>,
}

impl Ticket {
    pub fn is_valid(&self) -> bool {
        self.valid.load(SeqCst)
    }

    pub fn invalidate(&self) {
        self.valid.store(false, SeqCst);
    }

    fn class(&self) -> u32 {
        (self.range.end - self.range.start).ilog2()
    }

    fn key(&self) -> (u64, u64) {
        (self.range.start, self.serial)
    }
}

/// Watches are grouped by the power of two of their length. That bounds how far before a change
/// one can start and still overlap it, so one huge watch does not slow the search for small ones.
#[derive(Default)]
pub struct Table {
    classes: BTreeMap<u32, BTreeMap<(u64, u64), Ticket>>,
    serial: u64,
}

impl Table {
    /// `range` is not empty.
    pub fn insert(&mut self, range: Range<u64>) -> Ticket {
        self.serial += 1;
        let ticket = Ticket { range, serial: self.serial, valid: Arc::new(true.into()) };
        self.classes.entry(ticket.class()).or_default().insert(ticket.key(), ticket.clone());
        ticket
    }

    pub fn remove(&mut self, ticket: &Ticket) {
        self.classes.entry(ticket.class()).or_default().remove(&ticket.key());
    }

    pub fn invalidate(&mut self, changed: &Range<u64>) {
        for (class, tickets) in &mut self.classes {
            let longest = u64::MAX >> (63 - class);
            let starts = (changed.start.saturating_sub(longest), 0)..(changed.end, 0);
            tickets
                .extract_if(starts, |_, ticket| ticket.range.end > changed.start)
                .for_each(|(_, ticket)| ticket.invalidate());
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn ranges(most: usize) -> impl Strategy<Value = Vec<Range<u64>>> {
        let range = (0..300_u64, 1..130_u64, 0..6_u32)
            .prop_map(|(start, length, shift)| start..start + (length >> shift).max(1));
        vec(range, 0..most)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn exactly_the_overlapping_watches_end(watched in ranges(40), changes in ranges(4)) {
            let mut table = Table::default();
            let tickets: Vec<_> = watched.into_iter().map(|range| table.insert(range)).collect();
            for change in &changes {
                table.invalidate(change);
            }
            for ticket in &tickets {
                let mut pages = ticket.range.clone();
                let hit = pages.any(|page| changes.iter().any(|change| change.contains(&page)));
                prop_assert_eq!(ticket.is_valid(), !hit);
                table.remove(ticket);
            }
            prop_assert!(table.classes.values().all(BTreeMap::is_empty));
        }
    }
}
