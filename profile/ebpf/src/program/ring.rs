//! Sends events, with a copy of the top of the stack for the profiler to unwind.
//!
//! The kernel's own walk follows frame pointers, which most builds of libc and of Python lack.

use aya_ebpf::bindings::{BPF_RB_AVAIL_DATA, BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP};
use aya_ebpf::helpers::{bpf_probe_read_user, generated};
use aya_ebpf::macros::map;
use aya_ebpf::maps::{PerCpuArray, RingBuf};

use super::thread::{self, Thread};
use crate::{Event, PAGE, RING_BYTES, SILENT_SPACE};

#[map]
static EVENTS: RingBuf = RingBuf::with_byte_size(RING_BYTES, 0);

#[map]
static LOST: PerCpuArray<u64> = PerCpuArray::with_max_entries(1, 0);

#[repr(C)]
struct Record<const PAGES: usize> {
    event: Event,
    stack: [[u8; 4096]; PAGES],
}

#[inline(always)]
pub fn count_loss() {
    // SAFETY: an array's entries live as long as the map, and this one is this CPU's own.
    LOST.get_ptr_mut(0).map(|lost| unsafe { *lost += 1 });
}

/// How full the ring is, in sixteenths.
#[inline(always)]
pub fn backlog() -> u64 {
    EVENTS.query(BPF_RB_AVAIL_DATA.into()) / u64::from(RING_BYTES / 16)
}

/// The last sixteenths of the ring are for events with no stack, so that no free is lost before
/// the allocations are.
#[inline(never)]
pub fn send(thread: &mut Thread, kind: u32, values: &[u64; 4], with_stack: bool) {
    if thread.space == SILENT_SPACE {
        return;
    }
    let backlog = backlog();
    let pages = if with_stack && backlog < 13 { stack_pages(thread) } else { 0 };
    // The profiler looks on a timer, which spares the program a wake-up for each event.
    let flags = if backlog == 0 { BPF_RB_NO_WAKEUP } else { BPF_RB_FORCE_WAKEUP };
    let header = (thread.space, kind, values, flags.into());
    match pages {
        0 => write::<0>(header),
        2 => write::<2>(header),
        4 => write::<4>(header),
        _ => write::<8>(header),
    }
}

/// Most stacks end sooner than the most that is copied. A page or two that were never touched,
/// under a large local array say, are not the end.
#[inline(always)]
fn stack_pages(thread: &mut Thread) -> u64 {
    let base = thread::registers().rsp & !(PAGE - 1);
    if thread.stack_base != base {
        // SAFETY: the helper checks the address.
        let has =
            |page: u64| unsafe { bpf_probe_read_user((base + page * PAGE) as *const u8) }.is_ok();
        thread.stack_base = base;
        thread.stack_pages = match () {
            () if has(4) || has(5) || has(7) => 8,
            () if has(2) || has(3) => 4,
            () => 2,
        };
    }
    thread.stack_pages
}

#[inline(always)]
fn write<const PAGES: usize>((space, kind, values, flags): (u64, u32, &[u64; 4], u64)) {
    let Some(mut entry) = EVENTS.reserve::<Record<PAGES>>(0) else { return count_loss() };
    let (record, from) = (entry.as_mut_ptr(), thread::registers());
    // SAFETY: the entry has a record's size, and each field is written. The helper checks the
    // address that it reads, and gives zeros for a page that is not there.
    unsafe {
        let event = &raw mut (*record).event;
        ((*event).time, (*event).thread, (*event).pid) =
            (thread::now(), thread::task(), thread::pid());
        ((*event).space, (*event).kind, (*event).values) = (space, kind, *values);
        (*event).registers = [
            from.rax, from.rdx, from.rcx, from.rbx, from.rsi, from.rdi, from.rbp, from.rsp,
            from.r8, from.r9, from.r10, from.r11, from.r12, from.r13, from.r14, from.r15, from.rip,
        ];
        for page in 0..PAGES {
            let address = (from.rsp & !(PAGE - 1)) + page as u64 * PAGE;
            let copy = (&raw mut (*record).stack[page]).cast();
            generated::bpf_probe_read_user(copy, 4096, address as *const _);
        }
    }
    entry.submit(flags);
}
