//! The lease: what a process may hold and what it has spent, in one shared word.
//!
//! Each change is one compare-and-swap. So either side may be stopped or killed at any instruction,
//! and the other neither waits nor finds half a change.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::SeqCst;

use super::{KEPT_BYTES, UNIT_BYTES};

/// An atomic word. A model checker brings its own.
pub trait Word {
    fn read(&self) -> u64;

    /// False if the word no longer holds `old`.
    fn replace(&self, old: u64, new: u64) -> bool;
}

impl Word for AtomicU64 {
    #[inline]
    fn read(&self) -> u64 {
        self.load(SeqCst)
    }

    #[inline]
    fn replace(&self, old: u64, new: u64) -> bool {
        self.compare_exchange(old, new, SeqCst, SeqCst).is_ok()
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
pub struct Lease<W = AtomicU64>(W);

impl<W: Word> Lease<W> {
    pub fn balance(&self) -> Balance {
        Balance::unpack(self.0.read())
    }

    #[inline]
    fn change(&self, rule: impl Fn(Balance) -> Option<Balance>) -> bool {
        loop {
            let old = self.0.read();
            let Some(new) = rule(Balance::unpack(old)).and_then(Balance::pack) else {
                return false;
            };
            if self.0.replace(old, new) {
                return true;
            }
        }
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
    ///
    /// The monitor answers for the whole debt, so only one thread may be in debt at a time.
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
            let word = self.0.read();
            let (allowed, spent) = (word >> 32, word & 0xffff_ffff);
            let revoked = spent << 32 | spent;
            if allowed <= spent || self.0.replace(word, revoked) {
                return;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::MIB;

    fn lease(allowed_mib: u64) -> Lease {
        let lease = <Lease>::default();
        assert!(lease.grant(allowed_mib * MIB));
        lease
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
