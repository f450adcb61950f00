//! Counts video memory at the NVIDIA driver's ioctls, and holds tenants to their ceilings.
//!
//! This file has the entry points. Every gate shares [`count`], which runs when an ioctl returns.
//! Running a call through it twice changes nothing, so an upgrade can attach the new programs
//! before it detaches the old.
//!
//! The verifier goes through a function once for each way of reaching it, except for an exported
//! one, which it checks once. So what many paths share is `no_mangle`, which makes loading some ten
//! times faster. Such a function takes numbers and raw pointers, and must return a number. Calls may
//! nest 8 deep, in 512 bytes of stack.
//!
//! For any other target this crate is empty. `cargo xtask ebpf` builds `memwarden.bpf.o` from it.
#![cfg(target_arch = "bpf")]
#![no_std]
#![feature(core_intrinsics)]
#![expect(internal_features, reason = "this target has atomic adds only as intrinsics")]
#![expect(clippy::needless_pass_by_value, reason = "aya's macros pass a context by value")]
#![expect(clippy::inline_always, reason = "a BPF function cannot return a struct")]

mod ceiling;
mod count;
mod maps;
mod objects;
mod task;
mod usage;

use aya_ebpf::EbpfContext;
use aya_ebpf::bindings::pt_regs;
use aya_ebpf::helpers::bpf_probe_read_kernel;
use aya_ebpf::macros::{btf_tracepoint, fentry, fexit, lsm, raw_tracepoint};
use aya_ebpf::programs::{
    BtfTracePointContext, FEntryContext, FExitContext, LsmContext, RawTracePointContext,
};
use memwarden_protocol::kernel::repair;

use crate::objects::{Select, Sweep};

/// The helpers that read memory are for GPL-compatible programs only.
#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

/// The `trace` gate. Every system call on the node passes here, so it leaves early.
#[btf_tracepoint(function = "sys_exit")]
pub fn trace_return(context: BtfTracePointContext) -> i32 {
    const CLOSE_RANGE_CLOEXEC: u64 = 4;
    const X32: u64 = 0x4000_0000;
    // SAFETY: the tracepoint's first argument is the task's saved registers.
    let registers = unsafe { &*context.arg::<*const pt_regs>(0) };
    let number = registers.orig_rax & !X32;
    // The numbers of ioctl, close, dup2, dup3 and close_range in any of the three ABIs.
    if !matches!(number, 3 | 6 | 16 | 33 | 54 | 63 | 292 | 330 | 436 | 514) {
        return 0;
    }
    let result: i64 = context.arg(1);
    let compat = task::in_32_bit_call();
    let [first, second, third] = arguments(registers, compat);
    match (compat, number) {
        (false, 16 | 514) | (true, 54) => count::returned(low(first), low(second), third, result),
        // Linux closes the descriptor even when `close` reports an error.
        (false, 3) | (true, 6) => objects::descriptor_closed(low(first)),
        (false, 33 | 292) | (true, 63 | 330) if result >= 0 && first != second => {
            objects::descriptor_closed(low(second));
        }
        (_, 436) if result == 0 && third & CLOSE_RANGE_CLOEXEC == 0 => {
            objects::descriptors_closed(low(first), low(second));
        }
        _ => {}
    }
    0
}

#[btf_tracepoint(function = "sched_process_exit")]
pub fn trace_exit(_: BtfTracePointContext) -> i32 {
    if task::is_last_thread() {
        objects::descriptors_closed(0, u32::MAX);
    }
    0
}

#[btf_tracepoint(function = "sched_process_exec")]
pub fn trace_exec(_: BtfTracePointContext) -> i32 {
    objects::descriptors_closed(0, u32::MAX);
    0
}

/// The entry hook of both refusing gates. `security_file_ioctl` has the LSM hook's arguments, so
/// the monitor also loads this very code as an `fmod_ret` program.
#[lsm(hook = "file_ioctl")]
pub fn gate_enter(context: LsmContext) -> i32 {
    const ENOMEM: i32 = 12;
    let file: *const u8 = context.arg(0);
    if ceiling::admits(file as u64, context.arg(1), context.arg(2)) { 0 } else { -ENOMEM }
}

#[fexit(function = "__x64_sys_ioctl")]
pub fn gate_return(context: FExitContext) -> i32 {
    gate_returned(&context, false)
}

#[fexit(function = "__ia32_compat_sys_ioctl")]
pub fn gate_return_32(context: FExitContext) -> i32 {
    gate_returned(&context, true)
}

#[fexit(function = "__x64_compat_sys_ioctl")]
pub fn gate_return_x32(context: FExitContext) -> i32 {
    gate_returned(&context, false)
}

#[fentry(function = "security_file_free")]
pub fn gate_release(context: FEntryContext) -> i32 {
    if objects::has_objects(context.arg::<*const u8>(0) as u64) {
        // The driver has just freed the file's clients. Read this way, its address is a number.
        // SAFETY: the helper checks the address.
        if let Ok(file) = unsafe { bpf_probe_read_kernel(context.as_ptr().cast::<u64>()) } {
            Sweep::removing(Select::File, file, 0, 0).run();
        }
    }
    0
}

/// Attached to nothing: the monitor runs it.
#[raw_tracepoint]
pub fn repair(context: RawTracePointContext) -> i32 {
    let subject: u64 = context.arg(1);
    match context.arg(0) {
        repair::EVERYTHING => Sweep::removing(Select::All, 0, 0, 0).run(),
        repair::DEAD_PROCESS => Sweep::doubting(low(subject), 0, u32::MAX).run(),
        repair::MEMORY => Sweep::removing(Select::Memory, subject, 0, 0).run(),
        repair::RESERVATION => ceiling::give_up_on(subject),
        repair::PULSE => maps::note_pulse(),
        _ => {}
    }
    0
}

#[inline(always)]
fn gate_returned(context: &FExitContext, compat: bool) -> i32 {
    // SAFETY: a system call wrapper's one argument is the task's saved registers.
    let [descriptor, request, address] =
        arguments(unsafe { &*context.arg::<*const pt_regs>(0) }, compat);
    count::returned(low(descriptor), low(request), address, context.arg(1));
    0
}

#[inline(always)]
fn arguments(registers: &pt_regs, compat: bool) -> [u64; 3] {
    // The verifier wants a constant offset in each load, so the compiler must not merge them.
    // SAFETY: each is a reference to a field.
    let load = |register: &u64| unsafe { core::ptr::read_volatile(register) };
    let old = [load(&registers.rbx), load(&registers.rcx), load(&registers.rdx) & 0xffff_ffff];
    let new = [load(&registers.rdi), load(&registers.rsi), load(&registers.rdx)];
    if compat { old } else { new }
}

/// The half of a register that the kernel reads for an `int`.
#[inline(always)]
const fn low(value: u64) -> u32 {
    (value & 0xffff_ffff) as u32
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    // The verifier rejects this loop, so a program that loads has no path to it.
    loop {}
}
