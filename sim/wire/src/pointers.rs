//! The pointers that C callers pass to the two libraries.
//!
//! These types have no constructor. A value exists only as an argument of an exported function,
//! whose C contract says that it is null or valid for the call; that is what makes their methods
//! safe.

use std::ffi::{CStr, c_char};

/// Where the caller wants one result, or an array of them.
#[repr(transparent)]
pub struct Out<T>(*mut T);

/// One value of the caller's, or an array of them.
#[repr(transparent)]
pub struct In<T>(*const T);

impl<T: Copy> Out<T> {
    pub fn is_null(&self) -> bool {
        self.0.is_null()
    }

    /// Writes the result, unless the pointer is null.
    pub fn put(&self, value: T) -> Option<()> {
        self.put_all(&[value], 1)
    }

    /// Writes as many of `values` as fit in the `capacity` that the caller stated.
    pub fn put_all(&self, values: &[T], capacity: usize) -> Option<()> {
        let length = values.len().min(capacity) * size_of::<T>();
        // SAFETY: the pointer is not null, so by the contract it has room for `capacity` values.
        (!self.is_null())
            .then(|| unsafe { self.0.cast::<u8>().copy_from(values.as_ptr().cast(), length) })
    }

    /// Reads a value that goes both in and out.
    pub fn get(&self) -> Option<T> {
        In(self.0.cast_const()).get()
    }
}

impl<T: Copy> In<T> {
    pub fn get(&self) -> Option<T> {
        // SAFETY: the pointer is not null, so by the contract it points to a value.
        (!self.0.is_null()).then(|| unsafe { self.0.read_unaligned() })
    }

    /// Reads an array whose length the caller stated. An empty one may be null.
    pub fn get_all(&self, count: usize) -> Option<Vec<T>> {
        let valid = count == 0 || !self.0.is_null();
        valid.then(|| (0..count).filter_map(|at| In(self.0.wrapping_add(at)).get()).collect())
    }
}

impl In<c_char> {
    pub fn text(&self) -> Option<&CStr> {
        // SAFETY: the pointer is not null, so by the contract it points to a C string.
        (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0) })
    }
}
