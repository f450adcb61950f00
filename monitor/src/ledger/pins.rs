//! The ranges that a process has page-locked, and which of them it has lost while they were.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::time::Instant;

const MOST_RANGES: usize = 65_536;
/// An unmap may be heard of after the unregistering that followed it.
const MOST_RELEASED: usize = 64;

#[derive(Debug)]
struct Pin {
    range: Range<u64>,
    since: Instant,
    is_lost: bool,
}

#[derive(Debug, Default)]
pub struct Pins {
    /// By their starts. The driver lets none overlap.
    live: BTreeMap<u64, Pin>,
    released: VecDeque<(Pin, Instant)>,
}

impl Pins {
    /// False if there are too many.
    pub fn register(&mut self, start: u64, bytes: u64, now: Instant) -> bool {
        let (range, has_room) = (start..start.saturating_add(bytes), self.live.len() < MOST_RANGES);
        if has_room && self.live.get(&start).is_none_or(|pin| pin.range != range) {
            self.live.insert(start, Pin { range, since: now, is_lost: false });
        }
        has_room
    }

    pub fn unregister(&mut self, start: u64, now: Instant) {
        self.released.extend(self.live.remove(&start).map(|pin| (pin, now)));
        if self.released.len() > MOST_RELEASED {
            self.released.pop_front();
        }
    }

    /// Returns the ranges that were registered at that moment and had not been lost before.
    pub fn unmap(&mut self, gone: &Range<u64>, at: Instant) -> Vec<Range<u64>> {
        let below = self.live.range_mut(..gone.end).rev().map(|(_, pin)| pin);
        let released =
            self.released.iter_mut().filter(|(_, until)| at < *until).map(|(pin, _)| pin);
        let pins = below.take_while(|pin| pin.range.end > gone.start).chain(released);
        pins.filter(|pin| pin.range.start < gone.end && gone.start < pin.range.end)
            .filter(|pin| pin.since <= at && !pin.is_lost)
            .map(|pin| {
                pin.is_lost = true;
                pin.range.clone()
            })
            .collect()
    }

    /// The whole of each buffer that has lost any part, for as long as it stays registered.
    pub fn lost_bytes(&self) -> u64 {
        let lost = self.live.values().filter(|pin| pin.is_lost);
        super::total(lost.map(|pin| pin.range.end - pin.range.start))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_range_past_the_bound_waits_for_room() {
        let (mut pins, now) = (Pins::default(), Instant::now());
        assert_eq!((0..70_000).filter(|start| pins.register(*start, 1, now)).count(), 65_536);
        pins.unregister(0, now);
        assert!(pins.register(70_000, 1, now));
    }

    #[test]
    fn an_unmap_counts_for_what_was_registered_at_its_moment() {
        let start = Instant::now();
        let at = |second| start + Duration::from_secs(second);
        let mut pins = Pins::default();
        for address in [0, 100, 200] {
            pins.register(address, 100, at(1));
        }
        pins.unregister(200, at(3));
        assert_eq!(pins.unmap(&(0..300), at(0)), []);
        assert_eq!(pins.unmap(&(200..300), at(4)), []);
        assert_eq!(pins.unmap(&(100..201), at(2)), [100..200, 200..300]);
        assert_eq!((pins.unmap(&(150..160), at(5)), pins.lost_bytes()), (vec![], 100));
    }
}
