//! Which threads are followed. They are known by their task's address, which no pid namespace changes.

use aya_ebpf::Global;
use aya_ebpf::bindings::{bpf_pidns_info, pt_regs};
use aya_ebpf::helpers::generated::{
    bpf_get_current_task_btf, bpf_get_ns_current_pid_tgid, bpf_task_pt_regs,
};
use aya_ebpf::helpers::{bpf_get_current_pid_tgid, bpf_get_current_task, bpf_ktime_get_ns};
use aya_ebpf::macros::map;
use aya_ebpf::maps::HashMap;

use super::ring;
use crate::{Config, Event, SILENT_SPACE};

#[unsafe(no_mangle)]
pub static CONFIG: Global<Config> = Global::new(Config {
    namespace_device: 0,
    namespace_inode: 0,
    space: 0,
    pid: 0,
    driver_major: 0,
});

#[map]
static THREADS: HashMap<u64, Thread> = HashMap::with_max_entries(16384, 0);

/// Only its own thread touches an entry, once that runs.
#[derive(Default)]
#[repr(C)]
pub struct Thread {
    pub space: u64,
    /// The last write fault: where, its error code, and the instruction or system call that was
    /// running. That is zero once the fault has had its page.
    pub fault_address: u64,
    pub fault_code: u64,
    pub fault_instruction: u64,
    /// The current stretch of time, and the pages touched in it.
    pub window: u64,
    pub window_pages: u64,
    /// The page that the stack pointer was last in, and how many pages to copy from there.
    pub stack_base: u64,
    pub stack_pages: u64,
}

#[inline(always)]
pub fn task() -> u64 {
    // SAFETY: the helper has no precondition.
    unsafe { bpf_get_current_task() }
}

#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: the helper has no precondition.
    unsafe { bpf_ktime_get_ns() }
}

/// The thread's registers as they were when it entered the kernel.
#[inline(always)]
pub fn registers() -> &'static pt_regs {
    // SAFETY: every task has them, and they stay put while it runs this program.
    unsafe { &*(bpf_task_pt_regs(bpf_get_current_task_btf()) as *const pt_regs) }
}

#[inline(always)]
pub fn pid() -> u32 {
    let Config { namespace_device, namespace_inode, .. } = CONFIG.load();
    if namespace_inode == 0 {
        return (bpf_get_current_pid_tgid() >> 32) as u32;
    }
    let mut ids = bpf_pidns_info { pid: 0, tgid: 0 };
    // SAFETY: the struct is 8 bytes. It is left zero for a thread in another namespace.
    unsafe { bpf_get_ns_current_pid_tgid(namespace_device, namespace_inode, &raw mut ids, 8) };
    ids.tgid
}

#[inline(always)]
pub fn new_space() -> u64 {
    task().rotate_left(32) ^ now()
}

#[inline(always)]
fn follow(task: u64, space: u64) {
    if THREADS.insert(task, Thread { space, ..Thread::default() }, 0).is_err() {
        ring::count_loss();
    }
}

/// The calling thread, if it is followed. One of the first process's is taken on when first seen.
#[inline(always)]
pub fn followed() -> Option<&'static mut Thread> {
    let entry = THREADS.get_ptr_mut(task()).or_else(|| {
        let config = CONFIG.load();
        (pid() == config.pid).then(|| follow(task(), config.space))?;
        THREADS.get_ptr_mut(task())
    });
    // SAFETY: the map is allocated in advance, so an entry's memory stays valid.
    entry.map(|thread| unsafe { &mut *thread })
}

#[inline(always)]
pub fn forget() {
    let _ = THREADS.remove(task());
}

#[inline(always)]
pub fn cloned(child: u64, flags: u64) {
    const CLONE_VM: u64 = 0x100;
    let Some(parent) = followed() else {
        // A followed thread that had this address may have missed its exit.
        let _ = THREADS.remove(child);
        return;
    };
    let is_shared = flags & CLONE_VM != 0 || parent.space == SILENT_SPACE;
    let space = if is_shared { parent.space } else { new_space() };
    follow(child, space);
    ring::send(parent, Event::CLONE, &[space, 0, 0, 0], false);
}
