//! The entry points. All are raw tracepoints, which need neither tracefs nor offsets into the
//! kernel's structures. Every thread on the node passes through them, so each leaves early.
#![expect(clippy::needless_pass_by_value, reason = "aya's macros pass a context by value")]
#![expect(clippy::inline_always, reason = "a BPF function cannot return a struct")]

mod calls;
mod pages;
mod ring;
mod thread;

use aya_ebpf::macros::raw_tracepoint;
use aya_ebpf::programs::RawTracePointContext;

use crate::Event;

/// The helpers that read memory are for GPL-compatible programs only.
#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[raw_tracepoint]
pub fn task_newtask(context: RawTracePointContext) -> i32 {
    thread::cloned(context.arg(0), context.arg(1));
    0
}

#[raw_tracepoint]
pub fn sched_process_exec(_: RawTracePointContext) -> i32 {
    if let Some(thread) = thread::followed() {
        let old = core::mem::replace(&mut thread.space, thread::new_space());
        ring::send(thread, Event::EXEC, &[old, 0, 0, 0], false);
    }
    0
}

#[raw_tracepoint]
pub fn sched_process_exit(_: RawTracePointContext) -> i32 {
    if let Some(thread) = thread::followed() {
        ring::send(thread, Event::EXIT, &[0; 4], false);
        thread::forget();
    }
    0
}

#[raw_tracepoint]
pub fn page_fault_user(context: RawTracePointContext) -> i32 {
    pages::faulted(context.arg(0), context.arg(2));
    0
}

/// The kernel's own writes to a process's memory, as in `read`.
#[raw_tracepoint]
pub fn page_fault_kernel(context: RawTracePointContext) -> i32 {
    pages::faulted(context.arg(0), context.arg(2));
    0
}

#[raw_tracepoint]
pub fn mm_page_alloc(context: RawTracePointContext) -> i32 {
    if context.arg::<u64>(0) != 0 {
        pages::allocated(context.arg(1), context.arg(2));
    }
    0
}

#[raw_tracepoint]
pub fn sys_enter(context: RawTracePointContext) -> i32 {
    calls::entered(context.arg(1));
    0
}

#[raw_tracepoint]
pub fn sys_exit(context: RawTracePointContext) -> i32 {
    calls::returned(context.arg(1));
    0
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    // The verifier rejects this loop, so a program that loads has no path to it.
    loop {}
}
