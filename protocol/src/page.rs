//! The sealed page that one process shares with the monitor, and the lease kept in it.
//!
//! Each change of a lease is one compare-and-swap on one word. So either side may be stopped or
//! killed at any instruction, and the other neither waits nor finds half a change.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::SeqCst;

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

/// A lease at one moment, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Balance {
    /// What the process may hold.
    pub allowed: u64,
    /// What it holds, is allocating, or is asking for.
    pub spent: u64,
}

impl Balance {
    pub const fn unspent(self) -> u64 {
        self.allowed.saturating_sub(self.spent)
    }

    pub const fn debt(self) -> u64 {
        self.spent.saturating_sub(self.allowed)
    }

    const fn unpack(word: u64) -> Self {
        Self { allowed: (word >> 32) * UNIT_BYTES, spent: (word & 0xffff_ffff) * UNIT_BYTES }
    }

    fn pack(self) -> Option<u64> {
        let units = |bytes: u64| u32::try_from(bytes / UNIT_BYTES).ok().map(u64::from);
        Some(units(self.allowed)? << 32 | units(self.spent)?)
    }
}

/// The shared word. Amounts are multiples of [`UNIT_BYTES`].
#[derive(Debug, Default)]
#[repr(transparent)]
pub struct Lease(AtomicU64);

impl Lease {
    pub fn balance(&self) -> Balance {
        Balance::unpack(self.0.load(SeqCst))
    }

    #[inline]
    fn change(&self, rule: impl Fn(Balance) -> Option<Balance>) -> bool {
        self.0.fetch_update(SeqCst, SeqCst, |word| rule(Balance::unpack(word))?.pack()).is_ok()
    }

    /// Process: spends `bytes`, if the lease covers them.
    #[inline]
    pub fn spend(&self, bytes: u64) -> bool {
        self.change(|b| (bytes <= b.unspent()).then(|| Balance { spent: b.spent + bytes, ..b }))
    }

    /// Process: goes into debt by `bytes` before asking, and gives up its unspent lease.
    ///
    /// What the monitor then grants is already spent, so no other thread and no revocation can
    /// take it, and asking twice costs nothing. False if the sum does not fit in the word.
    pub fn borrow(&self, bytes: u64) -> bool {
        self.change(|b| {
            Some(Balance { allowed: b.allowed.min(b.spent), spent: b.spent.checked_add(bytes)? })
        })
    }

    /// Process: withdraws a [`Lease::borrow`]. If it was granted too late, it is plain lease now.
    pub fn repay(&self, bytes: u64) {
        self.change(|b| Some(Balance { spent: b.spent.saturating_sub(bytes), ..b }));
    }

    /// Process: `bytes` went back to the driver, or were never taken.
    #[inline]
    pub fn refill(&self, bytes: u64) {
        self.change(|b| {
            let spent = b.spent.saturating_sub(bytes);
            // Another thread's debt keeps its size, since the monitor may be answering it.
            let most =
                if b.debt() > 0 { b.allowed.saturating_sub(bytes) } else { spent + KEPT_BYTES };
            Some(Balance { allowed: b.allowed.min(most), spent })
        });
    }

    /// Process: stops counting `bytes` without getting the lease back.
    pub fn forfeit(&self, bytes: u64) {
        self.change(|b| {
            let (allowed, spent) = (b.allowed.saturating_sub(bytes), b.spent.saturating_sub(bytes));
            Some(Balance { allowed, spent })
        });
    }

    /// Monitor: raises the allowance.
    pub fn grant(&self, bytes: u64) -> bool {
        self.change(|b| Some(Balance { allowed: b.allowed.checked_add(bytes)?, ..b }))
    }

    /// Monitor: takes back what is unspent. It cannot be held up by a process that keeps writing.
    pub fn revoke(&self) {
        for _ in 0..1000 {
            let word = self.0.load(SeqCst);
            let (allowed, spent) = (word >> 32, word & 0xffff_ffff);
            let revoked = spent << 32 | spent;
            if allowed <= spent || self.0.compare_exchange(word, revoked, SeqCst, SeqCst).is_ok() {
                return;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use core::mem::offset_of;

    use super::*;

    fn lease(allowed_mib: u64) -> Lease {
        let lease = Lease::default();
        assert!(lease.grant(allowed_mib * MIB));
        lease
    }

    #[test]
    fn version_1_keeps_its_layout() {
        assert_eq!((offset_of!(Page, slots), size_of::<Slot>()), (128, 128));
        assert_eq!((offset_of!(Slot, lease), offset_of!(Slot, contexts)), (16, 80));
        assert!(size_of::<Page>() <= BYTES);
    }

    #[test]
    fn revocation_takes_only_what_is_unspent() {
        let lease = lease(10);
        assert!(lease.spend(4 * MIB));
        lease.revoke();
        assert_eq!(lease.balance(), Balance { allowed: 4 * MIB, spent: 4 * MIB });
        assert!(!lease.spend(UNIT_BYTES));
    }

    #[test]
    fn a_granted_debt_survives_a_free_and_a_revocation() {
        let lease = lease(10);
        assert!(lease.spend(4 * MIB) && lease.borrow(100 * MIB));
        lease.refill(4 * MIB);
        assert_eq!(lease.balance().debt(), 100 * MIB);
        assert!(lease.grant(100 * MIB));
        lease.revoke();
        assert_eq!(lease.balance(), Balance { allowed: 100 * MIB, spent: 100 * MIB });
    }

    #[test]
    fn a_free_refills_up_to_the_cap() {
        let lease = lease(1000);
        assert!(lease.spend(1000 * MIB));
        lease.refill(1000 * MIB);
        assert_eq!(lease.balance().unspent(), KEPT_BYTES);
    }

    #[test]
    fn an_absurd_size_changes_nothing() {
        let lease = lease(10);
        assert!(!lease.spend(u64::MAX) && !lease.borrow(u64::MAX) && !lease.borrow(1 << 44));
        assert_eq!(lease.balance(), Balance { allowed: 10 * MIB, spent: 0 });
    }
}
