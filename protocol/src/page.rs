//! The sealed page that one process shares with the monitor, and the lease kept in it.

mod burst;
mod lease;

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::SeqCst;

pub use self::burst::Burst;
pub use self::lease::{Balance, Lease, Word};
use crate::overhead::Mark;
use crate::uuid::Uuid;
use crate::{MAX_GPUS, MIB};

/// The name of the page's memfd, by which a restarted monitor finds it.
pub const NAME: &core::ffi::CStr = c"memwarden-page";

/// The size of the memfd. What lies past [`Page`] is kept for later versions.
pub const BYTES: usize = 8192;

/// `mwpage`, then the layout's version.
pub const MAGIC: u64 = u64::from_le_bytes(*b"mwpage\x01\x00");

/// Leases are counted in this unit, which lets one word hold two figures of up to 16 TiB.
pub const UNIT_BYTES: u64 = 4096;

/// The most unspent lease that a process keeps after a free. It bounds what the process can
/// take between growth that the preload does not see and the monitor's answer to it.
pub const KEPT_BYTES: u64 = 128 * MIB;

/// Pinned host memory is charged as one more device, with this for its UUID. No other witness
/// sees it, so its slot has only the lease, `held` and `high` to read.
pub const HOST: Uuid = Uuid(*b"memwarden-pinned");

/// A slot for each GPU, and one for [`HOST`]. They are taken in the order of first use.
pub const MAX_SLOTS: usize = MAX_GPUS + 1;

/// The whole page. Every bit pattern is valid, and none is trusted by the monitor.
#[derive(Debug)]
#[repr(C)]
pub struct Page {
    pub magic: AtomicU64,
    /// How many slots are in use. A slot's UUID is written before this grows.
    pub slot_count: AtomicU64,
    pub slots: [Slot; MAX_SLOTS],
    pub burst: Burst,
}

/// One process's dealings with one GPU.
#[derive(Debug, Default)]
#[repr(C, align(128))]
pub struct Slot {
    uuid: [AtomicU64; 2],
    pub lease: Lease,
    /// Video memory that the preload counts, rounded as the driver rounds it.
    pub held: AtomicU64,
    /// Managed memory, which no other witness sees.
    pub managed: AtomicU64,
    /// What the process's pools kept when the preload last asked them.
    pub pooled: AtomicU64,
    /// Running total of admitted bytes that were left to the other witnesses to count.
    pub handed: AtomicU64,
    /// Running total of bytes whose allocation or free has begun.
    pub begun: AtomicU64,
    /// Running total of bytes whose allocation or free has ended.
    pub ended: AtomicU64,
    /// The highest `held + managed + pooled` since the monitor last took it.
    pub high: AtomicU64,
    /// Live contexts.
    pub contexts: AtomicU64,
    /// Set by the monitor while its last answer to a query holds, unless the process's own count
    /// or the card's free memory has changed since.
    pub answer_stands: AtomicU64,
    /// Contexts in the making, from before the first request to after the last.
    pub making: AtomicU64,
}

impl Slot {
    pub fn uuid(&self) -> Uuid {
        Uuid(zerocopy::transmute!(self.uuid.each_ref().map(|half| half.load(SeqCst))))
    }

    pub fn set_uuid(&self, uuid: Uuid) {
        let halves: [u64; 2] = zerocopy::transmute!(uuid.0);
        for (half, value) in self.uuid.iter().zip(halves) {
            half.store(value, SeqCst);
        }
    }

    /// Taken before a witness is read.
    pub fn mark(&self) -> Mark {
        Mark { ended: self.ended.load(SeqCst), held: self.held.load(SeqCst) }
    }
}

#[cfg(test)]
mod tests {
    use core::mem::offset_of;

    use super::*;

    #[test]
    fn version_1_keeps_its_layout() {
        assert_eq!((offset_of!(Page, slots), size_of::<Slot>()), (128, 128));
        assert_eq!((offset_of!(Slot, lease), offset_of!(Slot, contexts)), (16, 80));
        assert_eq!((offset_of!(Slot, answer_stands), offset_of!(Slot, making)), (88, 96));
        assert_eq!(offset_of!(Page, burst), 4352);
        assert!(size_of::<Page>() <= BYTES);
    }
}
