//! A lock between the threads of one process. Zeroed memory is an open lock.

use core::cell::UnsafeCell;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::sys;

const OPEN: u32 = 0;
const HELD: u32 = 1;
const WANTED: u32 = 2;

pub struct Lock<T> {
    state: AtomicU32,
    value: UnsafeCell<T>,
}

// SAFETY: only the holder reaches the value.
unsafe impl<T: Send> Sync for Lock<T> {}

impl<T> Lock<T> {
    pub fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        if self.state.compare_exchange(OPEN, HELD, Acquire, Relaxed).is_err() {
            wait(&self.state);
        }
        // SAFETY: this thread holds the lock.
        let result = work(unsafe { &mut *self.value.get() });
        if self.state.swap(OPEN, Release) == WANTED {
            sys::futex(&self.state, libc::FUTEX_WAKE, 1);
        }
        result
    }
}

#[cold]
fn wait(state: &AtomicU32) {
    // The books are held for some tens of nanoseconds, far less than a system call takes.
    for _ in 0..200 {
        if state.load(Relaxed) == OPEN
            && state.compare_exchange(OPEN, HELD, Acquire, Relaxed).is_ok()
        {
            return;
        }
        core::hint::spin_loop();
    }
    while state.swap(WANTED, Acquire) != OPEN {
        sys::futex(state, libc::FUTEX_WAIT, WANTED as usize);
    }
}
