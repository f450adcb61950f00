//! Checks the lease under every interleaving of a process's threads and the monitor.
#![cfg(test)]

use loom::sync::Arc;
use loom::sync::atomic::AtomicU64;
use loom::sync::atomic::Ordering::SeqCst;
use loom::thread::{self, JoinHandle};
use memwarden_protocol::MIB;
use memwarden_protocol::page::{self, Balance, Word};

#[derive(Default)]
struct Checked(AtomicU64);

impl Word for Checked {
    fn read(&self) -> u64 {
        self.0.load(SeqCst)
    }

    fn replace(&self, old: u64, new: u64) -> bool {
        self.0.compare_exchange(old, new, SeqCst, SeqCst).is_ok()
    }
}

type Lease = page::Lease<Checked>;

fn lease(allowed: u64, spent: u64) -> Arc<Lease> {
    let lease = Lease::default();
    assert!(lease.grant(allowed) && lease.spend(spent));
    Arc::new(lease)
}

fn beside<T: 'static>(lease: &Arc<Lease>, work: fn(&Lease) -> T) -> JoinHandle<T> {
    let lease = lease.clone();
    thread::spawn(move || work(&lease))
}

/// What the monitor counts after a revocation is what it gives no sibling. It must be exact.
#[test]
fn what_is_revoked_is_never_spent_and_what_is_spent_is_never_revoked() {
    loom::model(|| {
        let lease = lease(10 * MIB, 0);
        let first = beside(&lease, |lease| u64::from(lease.spend(6 * MIB)) * 6 * MIB);
        let second = beside(&lease, |lease| u64::from(lease.spend(4 * MIB)) * 4 * MIB);
        lease.revoke();
        let counted = lease.balance().allowed;
        assert_eq!(counted, first.join().unwrap() + second.join().unwrap());
    });
}

#[test]
fn nothing_that_a_process_does_raises_its_allowance() {
    // With no bound, this one takes minutes.
    let mut model = loom::model::Builder::new();
    model.preemption_bound.get_or_insert(4);
    model.check(|| {
        let lease = lease(10 * MIB, 6 * MIB);
        let reuser = beside(&lease, |lease| {
            lease.refill(4 * MIB);
            u64::from(lease.spend(8 * MIB)) * 8 * MIB
        });
        let leaver = beside(&lease, |lease| lease.forfeit(2 * MIB));
        lease.revoke();
        let counted = lease.balance().allowed;
        leaver.join().unwrap();
        let (held, after) = (reuser.join().unwrap(), lease.balance());
        assert!(after.spent == held && held <= after.allowed && after.allowed <= counted);
    });
}

#[test]
fn a_granted_debt_is_safe_from_other_threads_and_from_revocation() {
    loom::model(|| {
        let lease = lease(10 * MIB, 4 * MIB);
        let other = beside(&lease, |lease| {
            lease.refill(4 * MIB);
            u64::from(lease.spend(2 * MIB)) * 2 * MIB
        });
        assert!(lease.borrow(100 * MIB));
        let monitor = beside(&lease, |lease| {
            let debt = lease.balance().debt();
            assert!(debt == 100 * MIB && lease.grant(debt));
            lease.revoke();
        });
        monitor.join().unwrap();
        let (held, after) = (100 * MIB + other.join().unwrap(), lease.balance());
        assert_eq!((after.spent, after.debt()), (held, 0));
    });
}

#[test]
fn a_grant_that_comes_too_late_is_plain_lease() {
    loom::model(|| {
        let lease = lease(4 * MIB, 4 * MIB);
        assert!(lease.borrow(100 * MIB));
        let process = beside(&lease, |lease| lease.repay(100 * MIB));
        let granted = lease.balance().debt();
        assert!(lease.grant(granted));
        process.join().unwrap();
        assert_eq!(lease.balance(), Balance { allowed: 4 * MIB + granted, spent: 4 * MIB });
        lease.revoke();
        assert_eq!(lease.balance().allowed, 4 * MIB);
    });
}
