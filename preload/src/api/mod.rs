//! The bodies of the hooks, a file for each family of CUDA's allocators.
//!
//! A call that the driver would reject goes to the driver, so that the error is its own. A refusal
//! is always `CUDA_ERROR_OUT_OF_MEMORY`, and leaves nothing behind.

pub mod array;
pub mod context;
pub mod graph;
pub mod host;
pub mod linear;
pub mod place;
pub mod pool;
pub mod processes;
pub mod query;
pub mod small;
pub mod vmm;

use core::ffi::CStr;

/// A pointer that the program passed for the driver to read. Only a hook's caller makes one, and
/// by CUDA's contract it is null or valid during the call.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct In<T>(*const T);

impl<T: Copy> In<T> {
    pub fn get(self) -> Option<T> {
        // SAFETY: see the type.
        (!self.0.is_null()).then(|| unsafe { self.0.read_unaligned() })
    }
}

impl In<u8> {
    pub fn text<'a>(self) -> Option<&'a CStr> {
        // SAFETY: see the type; a name is terminated.
        (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0.cast()) })
    }
}

/// As [`In`], for the driver to write. It is read only after the driver has succeeded.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T: Copy> Out<T> {
    /// For memory of our own, which must outlive the result.
    pub const fn at(place: *mut T) -> Self {
        Self(place)
    }

    pub fn address(self) -> u64 {
        self.0.expose_provenance() as u64
    }

    /// A later element of the array that starts here, which must have it.
    pub const fn offset(self, count: usize) -> Self {
        Self(self.0.wrapping_add(count))
    }

    /// Fills the array that starts here from another, or from a later part of itself.
    pub fn copy_from(self, from: Self, count: usize) {
        for index in 0..count {
            from.offset(index).get().map(|value| self.offset(index).set(value));
        }
    }

    pub fn is_null(self) -> bool {
        self.0.is_null()
    }

    pub fn get(self) -> Option<T> {
        In(self.0).get()
    }

    pub fn set(self, value: T) {
        if !self.is_null() {
            // SAFETY: see the type.
            unsafe { self.0.write_unaligned(value) };
        }
    }
}

/// An address or a size, which the oldest entry points give in 32 bits.
#[derive(Clone, Copy)]
pub enum Word {
    Narrow(Out<u32>),
    Wide(Out<u64>),
}

impl Out<u32> {
    pub const fn word(self) -> Word {
        Word::Narrow(self)
    }
}

impl Out<u64> {
    /// For a call that has no such parameter.
    pub const NOWHERE: Self = Self(core::ptr::null_mut());

    pub const fn word(self) -> Word {
        Word::Wide(self)
    }
}

impl Word {
    fn is_null(self) -> bool {
        match self {
            Self::Narrow(out) => out.is_null(),
            Self::Wide(out) => out.is_null(),
        }
    }

    fn get(self) -> Option<u64> {
        match self {
            Self::Narrow(out) => out.get().map(Into::into),
            Self::Wide(out) => out.get(),
        }
    }

    fn set(self, value: u64) {
        match self {
            Self::Narrow(out) => out.set(u32::try_from(value).unwrap_or(u32::MAX)),
            Self::Wide(out) => out.set(value),
        }
    }
}

/// Rounds up to a power of two. A size that overflows is one that no lease covers.
pub const fn round_up(bytes: u64, unit: u64) -> u64 {
    bytes.saturating_add(unit - 1) & !(unit - 1)
}
