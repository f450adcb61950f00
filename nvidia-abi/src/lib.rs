//! Turns the bytes of an NVIDIA driver ioctl into "allocates, frees or duplicates".
//!
//! The same code runs in the eBPF program and in tests. That is why [`Call`] is one flat struct
//! and not an enum: the verifier rejects code that copies an enum's unset bytes. Names and offsets
//! are those of NVIDIA's open kernel modules (`nvos.h`, `nv_escape.h`, `uvm_ioctl.h`).
#![cfg_attr(not(test), no_std)]
#![forbid(unsafe_code)]

mod layout;
pub mod rm;
pub mod uvm;

#[cfg(test)]
mod fuzz;
#[cfg(test)]
mod tests;

pub use layout::{KNOWN_VERSIONS, Layout};

/// The calling process's memory.
pub trait Caller {
    fn u32_at(&self, address: u64) -> Result<u32, Unreadable>;
    fn u64_at(&self, address: u64) -> Result<u64, Unreadable>;
}

/// A parameter lies in a page that cannot be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Unreadable;

/// When the parameters are read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Moment {
    /// Before the driver: sizes are requests, rounded here as the driver will round them.
    Entry,
    /// After `ioctl` returned 0: sizes and handles are the driver's, and its status is checked.
    Return,
}

/// What a call does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u32)]
pub enum Effect {
    #[default]
    Nothing,
    /// Makes `client`.
    NewClient,
    /// Makes `handle`, on the GPU with device instance `index`.
    NewDevice,
    /// Makes `handle` under the device `parent`.
    NewSubdevice,
    /// Makes `handle` under `parent`, with `bytes` of video memory.
    Allocate,
    /// Makes `handle` under `parent`, with `bytes` of page-locked host memory.
    Pin,
    /// Frees `handle` and all below it. `handle == client` frees the client.
    Free,
    /// Makes `handle` under `parent` a second name for `source_handle` of `source_client`.
    Duplicate,
    /// Ties the `count` handles at `address` to the file `descriptor`, from position `index` on.
    Export,
    /// Makes the `count` handles at `address`, under `parent`, from such a file.
    Import,
    /// Sets aside `bytes` of address space at `address`.
    NewRange,
    /// Maps `source_handle` of `source_client` at `address`, which keeps it alive.
    Map,
    /// Removes the mappings in `bytes` at `address`.
    Unmap,
    /// Removes the range at `address` with its mappings.
    FreeRange,
}

/// A decoded call. [`Effect`] says which fields apply; the others are zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Call {
    pub bytes: u64,
    pub address: u64,
    pub effect: Effect,
    pub client: u32,
    pub parent: u32,
    pub handle: u32,
    pub source_client: u32,
    pub source_handle: u32,
    pub descriptor: u32,
    pub index: u32,
    pub count: u32,
    /// For an import of many, how far after the handles their types lie. See [`rm::listed`].
    pub(crate) types_at: u32,
}

/// A parameter struct in the caller's memory.
struct Params<'a, C> {
    caller: &'a C,
    address: u64,
}

impl<C: Caller> Params<'_, C> {
    #[inline]
    fn u32(&self, offset: u64) -> Result<u32, Unreadable> {
        self.caller.u32_at(self.address.wrapping_add(offset))
    }

    #[inline]
    fn u64(&self, offset: u64) -> Result<u64, Unreadable> {
        self.caller.u64_at(self.address.wrapping_add(offset))
    }

    /// The struct behind the pointer at `offset`.
    #[inline]
    fn follow(&self, offset: u64) -> Result<Self, Unreadable> {
        Ok(Self { caller: self.caller, address: self.u64(offset)? })
    }

    /// The driver refuses with `ioctl` returning 0 and a status that is not 0.
    #[inline]
    fn failed(&self, moment: Moment, status_offset: u64) -> Result<bool, Unreadable> {
        Ok(moment == Moment::Return && self.u32(status_offset)? != 0)
    }
}
