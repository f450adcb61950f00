//! What the program needs to know about the calling task, read from the kernel's structures.

use aya_ebpf::helpers::{
    bpf_get_current_ancestor_cgroup_id, bpf_get_current_task, bpf_probe_read_kernel,
    bpf_probe_read_user,
};
use memwarden_nvidia_abi::{Caller, Unreadable};
use memwarden_protocol::kernel::{Config, FileIdentity, MAX_CGROUP_DEPTH, MAX_NESTING, Payers};

use crate::maps::{CONFIG, TENANTS, bump, entry};

/// The calling process's memory. A page that is not resident cannot be read from here.
pub struct User;

impl Caller for User {
    #[inline(always)]
    fn u32_at(&self, address: u64) -> Result<u32, Unreadable> {
        // SAFETY: the helper checks the address.
        unsafe { bpf_probe_read_user(address as *const u32) }.map_err(|_| Unreadable)
    }

    #[inline(always)]
    fn u64_at(&self, address: u64) -> Result<u64, Unreadable> {
        // SAFETY: the helper checks the address.
        unsafe { bpf_probe_read_user(address as *const u64) }.map_err(|_| Unreadable)
    }
}

/// A field of a kernel structure, or zero if it cannot be read.
#[inline(always)]
fn field<T: Default>(base: u64, offset: u32) -> T {
    // SAFETY: the helper checks the address, and `T` is always an integer.
    unsafe { bpf_probe_read_kernel(base.wrapping_add(offset.into()) as *const T) }
        .unwrap_or_default()
}

#[inline(always)]
fn current<T: Default>(offset: u32) -> T {
    // SAFETY: the helper has no precondition.
    field(unsafe { bpf_get_current_task() }, offset)
}

/// Whether the system call came by the 32-bit entry, which a 64-bit program may use too.
#[inline(always)]
pub fn in_32_bit_call() -> bool {
    const TS_COMPAT: u32 = 2;
    CONFIG.get(0).is_some_and(|config| current::<u32>(config.offsets.task_status) & TS_COMPAT != 0)
}

/// Whether the exiting thread was its process's last.
#[inline(always)]
pub fn is_last_thread() -> bool {
    CONFIG.get(0).is_some_and(|config| {
        field::<u32>(current(config.offsets.task_signal), config.offsets.signal_live) == 0
    })
}

/// The process's pid as the monitor sees it, or zero if the monitor cannot see it.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn pid() -> u32 {
    const UPID_BYTES: u32 = 16;
    let Some(config) = CONFIG.get(0) else { return 0 };
    let offsets = &config.offsets;
    let pid: u64 = field(current(offsets.task_leader), offsets.task_pid);
    let deepest: u32 = field(pid, offsets.pid_level);
    for level in 0..8 {
        let upid = offsets.pid_numbers + level * UPID_BYTES;
        if level > deepest {
            break;
        }
        if field::<u32>(field(pid, upid + 8), offsets.namespace_inode) == config.pid_namespace {
            return field(pid, upid);
        }
    }
    0
}

/// The address of the `struct file` behind a descriptor, or zero.
#[inline(never)]
pub fn file(config: &Config, descriptor: u32) -> u64 {
    let offsets = &config.offsets;
    let table: u64 = field(current(offsets.task_files), offsets.files_table);
    if descriptor >= field(table, offsets.table_size) {
        return 0;
    }
    field(field::<u64>(table, offsets.table_files) + u64::from(descriptor) * 8, 0)
}

/// Whether a file is that device. With `or_gpu`, a GPU's own node will do too: one with the same
/// major number, or on the same file system.
#[inline(never)]
pub fn file_is(config: &Config, file: u64, identity: &FileIdentity, or_gpu: bool) -> bool {
    const S_IFMT: u16 = 0o170_000;
    const S_IFCHR: u16 = 0o020_000;
    const MINOR_MASK: u64 = (1 << 20) - 1;
    // `nvidia-modeset` lies above these, and has an ABI of its own.
    const GPU_MINORS: u64 = 248;
    let offsets = &config.offsets;
    let inode: u64 = field(file, offsets.file_inode);
    if identity.inode == 0 {
        let device = u64::from(field::<u32>(inode, offsets.inode_device));
        let is_gpu = device.wrapping_sub(identity.device & !MINOR_MASK) < GPU_MINORS;
        return (device == identity.device || (or_gpu && is_gpu))
            && field::<u16>(inode, offsets.inode_mode) & S_IFMT == S_IFCHR
            && identity.device != 0;
    }
    let device: u32 = field(field(inode, offsets.inode_superblock), offsets.superblock_device);
    u64::from(device) == identity.device
        && (or_gpu || field::<u64>(inode, offsets.inode_number) == identity.inode)
}

/// Counts a gap, unless the caller is in no tenant.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn note_gap(cause: u32) -> u32 {
    if is_in_tenant() {
        bump(cause);
    }
    0
}

#[inline(always)]
pub fn is_in_tenant() -> bool {
    next_tenant(0) != 0
}

/// Writes the tenants that enclose the task after `owners[0]`, innermost first.
#[inline(always)]
pub fn find_tenants(payers: &mut Payers) {
    let mut level = 0;
    for _ in 0..MAX_NESTING {
        level = next_tenant(level);
        if level == 0 {
            break;
        }
        let [process, first, second, third, _] = payers.owners;
        payers.owners = [process, cgroup_at(level), first, second, third];
    }
}

#[inline(always)]
fn cgroup_at(level: i32) -> u64 {
    // SAFETY: the helper has no precondition.
    unsafe { bpf_get_current_ancestor_cgroup_id(level) }
}

/// The first level below `above` at which the task's cgroup is a tenant, or zero.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn next_tenant(above: i32) -> i32 {
    for level in 1..=MAX_CGROUP_DEPTH {
        let cgroup = cgroup_at(level);
        if cgroup == 0 {
            break;
        }
        if entry(&TENANTS, &cgroup).is_some() && level > above {
            return level;
        }
    }
    0
}
