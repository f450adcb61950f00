//! The ranges that have changed, in a ring that the reader fills and never waits for.

use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};

use rustix::thread::futex;

use crate::uffd::Uffd;

const CAPACITY: u64 = 1 << 14;

pub struct Log {
    /// Odd from before a read until its events are in the ring. The read itself lets the
    /// unmapping thread go on, so without this a check could run ahead of the ring.
    sequence: AtomicU64,
    written: AtomicU64,
    ring: Box<[[AtomicU64; 2]]>,
    /// A futex that changes whenever a watch may have ended.
    bell: AtomicU32,
}

impl Log {
    pub fn new() -> Self {
        let ring = (0..CAPACITY).map(|_| Default::default()).collect();
        Self { sequence: 0.into(), written: 0.into(), ring, bell: 0.into() }
    }

    /// The reader. It takes no lock and frees nothing, so it never waits for its own reading.
    pub fn fill(&self, uffd: &Uffd) -> ! {
        loop {
            uffd.wait(None);
            self.sequence.fetch_add(1, SeqCst);
            uffd.read(|range| self.push(&range));
            self.sequence.fetch_add(1, SeqCst);
            self.ring_bell();
        }
    }

    fn push(&self, range: &Range<u64>) {
        let [start, end] = self.slot(self.written());
        start.store(range.start, SeqCst);
        end.store(range.end, SeqCst);
        self.written.fetch_add(1, SeqCst);
    }

    fn slot(&self, position: u64) -> &[AtomicU64; 2] {
        &self.ring[(position % CAPACITY) as usize]
    }

    pub fn written(&self) -> u64 {
        self.written.load(SeqCst)
    }

    /// Returns once every event that has been read so far is in the ring.
    pub fn wait_for_reader(&self) {
        let sequence = self.sequence.load(SeqCst);
        while sequence % 2 == 1 && self.sequence.load(SeqCst) == sequence {
            self.pause();
        }
    }

    /// Gives the changes at these positions. If any has been overwritten, everything has changed.
    pub fn replay(&self, positions: Range<u64>, mut changed: impl FnMut(Range<u64>)) {
        for position in positions {
            let [start, end] = self.slot(position).each_ref().map(|word| word.load(SeqCst));
            if self.written() - position >= CAPACITY {
                return changed(0..u64::MAX);
            }
            changed(start..end);
        }
    }

    pub fn bell(&self) -> u32 {
        self.bell.load(SeqCst)
    }

    pub fn ring_bell(&self) {
        self.bell.fetch_add(1, SeqCst);
        let _ = futex::wake(&self.bell, futex::Flags::PRIVATE, i32::MAX.cast_unsigned());
    }

    /// Sleeps unless the bell has rung since it was `heard`.
    pub fn wait_for_bell(&self, heard: u32, limit: Option<&futex::Timespec>) {
        let _ = futex::wait(&self.bell, futex::Flags::PRIVATE, heard, limit);
    }

    /// Lets the reader and the unmapping thread run, whatever their priority. Unlike libc's
    /// sleeps, this is no cancellation point.
    pub fn pause(&self) {
        self.wait_for_bell(self.bell(), Some(&futex::Timespec { tv_sec: 0, tv_nsec: 10_000 }));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_overrun_changes_everything() {
        let log = Log::new();
        (0..CAPACITY + 5).for_each(|page| log.push(&(page..page + 1)));
        let replay = |positions| {
            let mut ranges = Vec::new();
            log.replay(positions, |range| ranges.push((range.start, range.end)));
            ranges
        };
        assert_eq!(replay(6..8), [(6, 7), (7, 8)]);
        assert_eq!(replay(5..8), [(0, u64::MAX)]);
    }
}
