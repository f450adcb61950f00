//! Holds the records of large allocations and frees that follow closely on one sent by the socket.
//!
//! Each message would wake the monitor, which costs the sender far more than the rest of its charge.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::message::{Kind, Request};

const LENGTH: usize = 256;
const BYTES_BITS: u32 = 48;

#[derive(Debug)]
#[repr(C)]
pub struct Burst {
    /// The monitor opens it at a record on the socket, and closes it at its next reading of NVML.
    is_open: AtomicU64,
    /// How many places have been tried.
    count: AtomicU64,
    /// Zero, or a kind, a slot and a size in 8, 8 and 48 bits.
    records: [AtomicU64; LENGTH],
}

impl Burst {
    pub fn set_open(&self, is_open: bool) {
        self.is_open.store(is_open.into(), Relaxed);
    }

    fn place(&self, number: u64) -> &AtomicU64 {
        &self.records[usize::from(number.to_le_bytes()[0])]
    }

    /// Process: false if the record has to go by the socket, after which the monitor makes room.
    #[inline]
    pub fn add(&self, kind: Kind, slot: u8, bytes: u64) -> bool {
        let record = (u64::from(kind.0) << 8 | u64::from(slot)) << BYTES_BITS | bytes;
        self.is_open.load(Relaxed) != 0
            && bytes >> BYTES_BITS == 0
            && self
                .place(self.count.fetch_add(1, Relaxed))
                .compare_exchange(0, record, Release, Relaxed)
                .is_ok()
    }

    /// Monitor: takes the records, oldest first. `seen` spares it a look at a quiet one.
    pub fn drain(&self, seen: &mut u64, mut take: impl FnMut(&Request)) {
        let count = self.count.load(Relaxed);
        if count == *seen {
            return;
        }
        // While it is open, a place that has been counted may be filled later.
        if self.is_open.load(Relaxed) == 0 {
            *seen = count;
        }
        for place in (0..LENGTH as u64).map(|step| self.place(count.wrapping_add(step))) {
            if place.load(Relaxed) != 0 {
                let record = place.swap(0, Acquire);
                let [kind, slot, ..] = record.to_be_bytes();
                take(&Request::new(Kind(kind.into()), slot.into(), record % (1 << BYTES_BITS)));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn records_come_out_in_order_and_none_is_overwritten() {
        let zero = || AtomicU64::new(0);
        let burst = Burst { is_open: zero(), count: zero(), records: [(); _].map(|()| zero()) };
        assert!(!burst.add(Kind::FREED, 3, 1), "it is closed");
        burst.set_open(true);
        assert!(!burst.add(Kind::FREED, 3, 1 << BYTES_BITS));
        for length in [100, 256] {
            assert!((0..length).all(|bytes| burst.add(Kind::FREED, 3, bytes)));
            let mut next = 0;
            burst.drain(&mut 0, |record| {
                assert_eq!((record.kind, record.slot, record.bytes), (Kind::FREED, 3, next));
                next += 1;
            });
            assert_eq!(next, length);
        }
        assert_eq!((0..300).filter(|_| burst.add(Kind::ALLOCATED, 0, 1)).count(), LENGTH);
    }
}
