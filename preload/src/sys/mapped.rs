//! Arrays in mappings of their own, which stand in for the heap.

use core::ptr::NonNull;

use super::{OnFork, map, on_fork, unmap};

pub struct Mapped<T> {
    start: Option<NonNull<T>>,
    length: usize,
}

// SAFETY: it owns its elements.
unsafe impl<T: Send> Send for Mapped<T> {}

impl<T: zerocopy::FromZeros> Mapped<T> {
    pub fn zeroed(length: usize) -> Option<Self> {
        let bytes = length.checked_mul(size_of::<T>())?;
        let start = map(bytes, None)?;
        on_fork(start, bytes, OnFork::Nothing);
        Some(Self { start: Some(start.cast()), length })
    }
}

impl<T> core::ops::Deref for Mapped<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the mapping holds `length` initialised elements.
        self.start.map_or(&[], |start| unsafe {
            core::slice::from_raw_parts(start.as_ptr(), self.length)
        })
    }
}

impl<T> core::ops::DerefMut for Mapped<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as above, and `self` is borrowed uniquely.
        self.start.map_or(&mut [], |start| unsafe {
            core::slice::from_raw_parts_mut(start.as_ptr(), self.length)
        })
    }
}

impl<T> Default for Mapped<T> {
    fn default() -> Self {
        Self { start: None, length: 0 }
    }
}

impl<T> Drop for Mapped<T> {
    fn drop(&mut self) {
        if let Some(start) = self.start {
            // SAFETY: no borrow outlives `self`.
            unsafe { unmap(start.cast(), self.length * size_of::<T>()) };
        }
    }
}
