//! A lock between the threads of one process. Zeroed memory is an open lock.

use core::cell::UnsafeCell;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::sys;

const OPEN: u32 = 0;
const HELD: u32 = 1;
const WANTED: u32 = 2;

#[repr(C)]
pub struct Lock<T> {
    state: AtomicU32,
    value: UnsafeCell<T>,
}

// SAFETY: only the holder reaches the value.
unsafe impl<T: Send> Sync for Lock<T> {}

/// Opens its lock when it is dropped.
pub struct Held<'a>(&'a AtomicU32);

impl<T> Lock<T> {
    pub fn hold(&self) -> Held<'_> {
        Held::take(&self.state)
    }

    pub fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        let _held = self.hold();
        // SAFETY: this thread holds the lock.
        work(unsafe { &mut *self.value.get() })
    }
}

impl<'a> Held<'a> {
    #[inline(never)]
    fn take(state: &'a AtomicU32) -> Self {
        // The books are held for some tens of nanoseconds, far less than a system call takes.
        for _ in 0..200 {
            if state.load(Relaxed) == OPEN
                && state.compare_exchange(OPEN, HELD, Acquire, Relaxed).is_ok()
            {
                return Self(state);
            }
            core::hint::spin_loop();
        }
        while state.swap(WANTED, Acquire) != OPEN {
            sys::futex(state, libc::FUTEX_WAIT, WANTED as usize);
        }
        Self(state)
    }
}

impl Drop for Held<'_> {
    fn drop(&mut self) {
        open(self.0);
    }
}

#[inline(never)]
fn open(state: &AtomicU32) {
    if state.swap(OPEN, Release) == WANTED {
        sys::futex(state, libc::FUTEX_WAKE, 1);
    }
}
