//! The profiler's eBPF program, and the events that it sends.
//!
//! For any other target this crate has only those types. `cargo xtask ebpf` builds `profile.bpf.o`.
#![no_std]

#[cfg(target_arch = "bpf")]
mod program;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

pub const PAGE: u64 = 4096;
pub const RING_BYTES: u32 = 32 << 20;
/// In a burst of faults, one page in this many is sent.
pub const BURST_WEIGHT: u64 = 8;

/// The address space of a thread that sends no events, though its children do once they `exec`.
pub const SILENT_SPACE: u64 = 0;
/// The address space of a process that was running already.
pub const FIRST_SPACE: u64 = 1;

#[derive(Clone, Copy, IntoBytes, Immutable)]
#[repr(C)]
pub struct Config {
    /// The profiler's pid namespace, or zeros for the initial one.
    pub namespace_device: u64,
    pub namespace_inode: u64,
    /// The address space that the threads of `pid` are given.
    pub space: u64,
    /// The process to follow, with all that it starts.
    pub pid: u32,
    pub driver_major: u32,
}

/// Registers by their DWARF numbers.
pub mod register {
    pub const RDX: usize = 1;
    pub const RSI: usize = 4;
    pub const RDI: usize = 5;
    pub const RBP: usize = 6;
    pub const RSP: usize = 7;
    pub const R10: usize = 10;
    pub const RIP: usize = 16;

    pub type All = [u64; 17];
}

/// The system calls that are followed, by their numbers on x86-64.
pub mod call {
    pub const MMAP: u64 = 9;
    pub const MPROTECT: u64 = 10;
    pub const MUNMAP: u64 = 11;
    pub const BRK: u64 = 12;
    pub const IOCTL: u64 = 16;
    pub const MREMAP: u64 = 25;
    pub const MADVISE: u64 = 28;
    pub const MLOCK: u64 = 149;
    pub const MLOCK2: u64 = 325;
}

/// A record in the ring. Whole pages of the thread's stack may follow, from the one that `RSP` is in.
#[derive(Clone, Copy, FromBytes, KnownLayout, Immutable)]
#[repr(C)]
pub struct Event {
    /// `CLOCK_MONOTONIC`, in nanoseconds.
    pub time: u64,
    pub space: u64,
    /// Names a thread for as long as it lives.
    pub thread: u64,
    pub kind: u32,
    /// As the profiler sees it, or zero.
    pub pid: u32,
    pub values: [u64; 4],
    pub registers: register::All,
}

/// Each kind, with its values.
impl Event {
    /// A new thread or process: its address space.
    pub const CLONE: u32 = 1;
    /// `space` is new: the old one.
    pub const EXEC: u32 = 2;
    pub const EXIT: u32 = 3;
    /// A write got fresh memory: its address, its bytes, how many such writes it stands for, and
    /// whether it replaced a read-only page.
    pub const TOUCH: u32 = 4;
    /// A system call is about to give memory back: its number.
    pub const CALL: u32 = 5;
    /// A system call has returned: its number, and its result.
    pub const RETURN: u32 = 6;
    /// The GPU driver made an object: its client, its parent, its handle, and its video memory.
    pub const GPU_OBJECT: u32 = 7;
    /// It freed an object and all below it. The values are as above.
    pub const GPU_FREE: u32 = 8;
}
