//! The system calls that change a process's memory, and the GPU driver's ioctls.
//!
//! What gives memory back is sent on entry and what takes it on return. So the events of two
//! threads that use one address in turn are in order.

use aya_ebpf::helpers::bpf_probe_read_user;
use memwarden_nvidia_abi::{Call, Caller, Effect, Layout, Moment, Unreadable, rm};

use super::ring;
use super::thread::{self, CONFIG, Thread};
use crate::Event;
use crate::call::{BRK, IOCTL, MADVISE, MLOCK, MLOCK2, MMAP, MPROTECT, MREMAP, MUNMAP};

const PROT_WRITE: u64 = 2;
const MADV_POPULATE_WRITE: u64 = 23;

/// The calling thread, if it is followed and 64-bit: a 32-bit one numbers its calls otherwise.
#[inline(always)]
fn caller() -> Option<&'static mut Thread> {
    const CODE_SEGMENT_64: u64 = 0x33;
    thread::followed().filter(|_| thread::registers().cs & 0xffff == CODE_SEGMENT_64)
}

#[inline(always)]
pub fn entered(number: u64) {
    if matches!(number, MUNMAP | MREMAP | MADVISE)
        && let Some(thread) = caller()
    {
        ring::send(thread, Event::CALL, &[number, 0, 0, 0], false);
    }
}

#[inline(always)]
pub fn returned(result: u64) {
    let registers = thread::registers();
    let number = registers.orig_rax;
    if !matches!(number, MMAP | MPROTECT | BRK | IOCTL | MREMAP | MADVISE | MLOCK | MLOCK2) {
        return;
    }
    let Some(thread) = caller() else { return };
    let third = registers.rdx;
    let may_grow = match number {
        IOCTL if result == 0 => return ioctl(thread, (registers.rsi & 0xffff_ffff) as u32, third),
        IOCTL => return,
        MADVISE if third != MADV_POPULATE_WRITE => return,
        MMAP | MPROTECT => third & PROT_WRITE != 0,
        _ => true,
    };
    ring::send(thread, Event::RETURN, &[number, result, 0, 0], may_grow);
}

struct Parameters;

impl Parameters {
    #[inline(always)]
    fn at<T>(address: u64) -> Result<T, Unreadable> {
        // SAFETY: the helper checks the address, and `T` is an integer.
        unsafe { bpf_probe_read_user(address as *const T) }.or(Err(Unreadable))
    }
}

impl Caller for Parameters {
    #[inline(always)]
    fn u32_at(&self, address: u64) -> Result<u32, Unreadable> {
        Self::at(address)
    }

    #[inline(always)]
    fn u64_at(&self, address: u64) -> Result<u64, Unreadable> {
        Self::at(address)
    }
}

/// The driver is known by its requests as libcuda spells them, and not by its file. That also
/// works for a process whose `/dev` is not the profiler's.
#[inline(never)]
fn ioctl(thread: &mut Thread, request: u32, address: u64) {
    if !rm::may_matter(request) || request & 0xc000_ff00 != rm::request(0, 0) {
        return;
    }
    let (mut call, layout) = (Call::default(), Layout::of(CONFIG.load().driver_major));
    if rm::decode(&Parameters, (layout, Moment::Return), request, address, &mut call).is_err() {
        return ring::count_loss();
    }
    let kind = match call.effect {
        Effect::Allocate | Effect::NewDevice | Effect::NewSubdevice => Event::GPU_OBJECT,
        // A new client ends what is left of a closed one that had its handle.
        Effect::Free | Effect::NewClient => Event::GPU_FREE,
        _ => return,
    };
    let values = [call.client.into(), call.parent.into(), call.handle.into(), call.bytes];
    ring::send(thread, kind, &values, call.effect == Effect::Allocate);
}
