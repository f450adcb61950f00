//! The eBPF program's maps and events, as both it and the monitor see them.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// The version of the layouts below. Pinned maps are kept under it.
pub const VERSION: u32 = 1;

/// How deep tenants may nest.
pub const MAX_NESTING: usize = 4;

/// How far below the root a tenant's cgroup may lie.
pub const MAX_CGROUP_DEPTH: i32 = 24;

/// Stands in place of a device instance for page-locked host memory.
pub const HOST_INSTANCE: u64 = 1 << 32;

macro_rules! shared {
    ($($item:item)*) => {$(
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
        #[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
        #[repr(C)]
        $item
    )*};
}

shared! {
    /// A device file. A character device goes by its number, anything else by its inode.
    pub struct FileIdentity {
        /// Zero for a character device.
        pub inode: u64,
        /// The device, or the file system's device, as the kernel packs it: `major << 20 | minor`.
        pub device: u64,
    }

    /// Byte offsets in the running kernel's structures. Rust has no CO-RE relocations.
    pub struct Offsets {
        pub task_files: u32,
        pub task_signal: u32,
        pub task_leader: u32,
        pub task_pid: u32,
        pub task_status: u32,
        pub signal_live: u32,
        pub pid_level: u32,
        pub pid_numbers: u32,
        pub namespace_inode: u32,
        pub files_table: u32,
        pub table_size: u32,
        pub table_files: u32,
        pub file_inode: u32,
        pub inode_number: u32,
        pub inode_device: u32,
        pub inode_superblock: u32,
        pub superblock_device: u32,
        pub inode_mode: u32,
    }

    /// The one entry of the `CONFIG` map.
    pub struct Config {
        pub control: FileIdentity,
        pub uvm: FileIdentity,
        pub offsets: Offsets,
        /// Pids are given as this namespace, the monitor's, numbers them.
        pub pid_namespace: u32,
        /// The driver's major version, which chooses the ioctl layouts.
        pub driver_major: u32,
    }

    /// The one entry of `SELF_TEST`. The monitor proves a gate by freeing a handle of no client.
    pub struct SelfTest {
        pub handle: u32,
        /// Whether the entry hook is to refuse that call.
        pub refuse: u32,
        /// How often the hook that counts has seen it return.
        pub returns: u64,
    }

    /// Whose figure: a tenant's or a process's, on one GPU. The key of `USAGE` and `BOUNDS`.
    pub struct Scope {
        /// A cgroup id, or the result of [`process_owner`].
        pub owner: u64,
        /// The driver's device instance, or [`HOST_INSTANCE`].
        pub instance: u64,
    }

    /// The value of `USAGE`, which only the kernel writes.
    pub struct Usage {
        pub bytes: u64,
        /// `bytes`, plus what a refusing gate has reserved for calls in flight.
        pub claimed: u64,
        pub peak: u64,
    }

    /// The value of `BOUNDS`, which only the monitor writes.
    pub struct Bound {
        /// A tenant's ceiling, or a process's admitted bytes.
        pub bytes: u64,
        /// What a breach earns a tenant; zero turns refusals off. For a process, 1 in a new context.
        pub signal: u64,
    }

    /// Who pays for a client's memory. The value of `PAYERS`, whose key is the client's handle.
    pub struct Payers {
        /// The process that made the client, then its tenants from the inside out, then zeros.
        pub owners: [u64; MAX_NESTING + 1],
    }

    /// The key of `OBJECTS`.
    pub struct ObjectKey {
        /// A client's handle, a `struct file` address, or the result of [`process_owner`].
        pub holder: u64,
        pub handle: u64,
    }

    /// The value of `OBJECTS`: anything that names video memory or leads to it.
    pub struct Object {
        pub state: u64,
        /// The key in `MEMORY` of what this keeps alive, or zero.
        pub memory: u64,
        /// The open file whose release ends this object.
        pub file: u64,
        /// For a UVM range or mapping, its length. For a client, 1 once it has children.
        pub detail: u64,
        /// The process and descriptor through which `file` was last known to be open.
        pub pid: u32,
        pub descriptor: u32,
        pub parent: u32,
        /// The device at the top of the chain of parents.
        pub device: u32,
        pub instance: u32,
        pub kind: u32,
    }

    /// The value of `MEMORY`: one physical allocation, charged once however many objects name it.
    pub struct Memory {
        pub firm_references: u64,
        pub bytes: u64,
        pub instance: u64,
        pub payers: Payers,
    }

    /// An entry of the `EVENTS` ring.
    pub struct Event {
        pub kind: u32,
        pub instance: u32,
        /// The process that is charged.
        pub pid: u32,
        /// The process that made the call, which differs after a fork.
        pub caller: u32,
        /// The caller as the host's pid namespace numbers it.
        pub host_caller: u64,
        /// The charged process's innermost tenant.
        pub tenant: u64,
        /// The tenant whose ceiling was passed.
        pub breached: u64,
        pub bytes: u64,
        /// What `breached` holds, without `bytes` if they were refused.
        pub total: u64,
    }
}

/// Keeps pids apart from cgroup ids and client handles.
pub const fn process_owner(pid: u32) -> u64 {
    PROCESS_TAG | pid as u64
}

/// The pid in a [`process_owner`].
pub fn owner_pid(owner: u64) -> Option<u32> {
    u32::try_from(owner ^ PROCESS_TAG).ok()
}

const PROCESS_TAG: u64 = 1 << 62;

impl Object {
    /// Its file is known to be open, so its memory counts.
    pub const FIRM: u64 = 1;
    /// Its file may have been released. Nobody is killed for doubtful memory.
    pub const DOUBTFUL: u64 = 2;
    /// Being removed.
    pub const GONE: u64 = 3;

    pub const CLIENT: u32 = 1;
    /// A device or a subdevice.
    pub const PARENT: u32 = 2;
    /// A memory handle, a duplicate of one, or an export.
    pub const REFERENCE: u32 = 3;
    pub const UVM_RANGE: u32 = 4;
    pub const UVM_MAPPING: u32 = 5;
    /// Says that a process, a descriptor or a file has objects, so that others need no search.
    pub const MARKER: u32 = 6;
}

impl Event {
    /// A tenant's process made a client.
    pub const OPENED: u32 = 1;
    /// A process grew past its admitted bytes, within every ceiling.
    pub const GREW: u32 = 2;
    pub const BREACHED: u32 = 3;
    pub const REFUSED: u32 = 4;
}

/// The first argument of the `repair` program, which the monitor runs. The second says whose.
pub mod repair {
    /// Drops every object.
    pub const EVERYTHING: u64 = 0;
    /// Makes all that a pid had open doubtful.
    pub const DEAD_PROCESS: u64 = 1;
    /// Drops a pid's memory and keeps its clients, so that what it takes next is counted.
    pub const MEMORY: u64 = 2;
    /// Gives back what is reserved under a key of `RESERVED`.
    pub const RESERVATION: u64 = 3;
    /// Notes that the monitor lives.
    pub const PULSE: u64 = 4;
}

/// The indices of the `COUNTERS` map.
pub mod counter {
    /// An ioctl's parameters could not be read.
    pub const UNREADABLE: u32 = 0;
    pub const MAP_FULL: u32 = 1;
    pub const RING_FULL: u32 = 2;
    /// Memory was made under a client or device that is older than the program.
    pub const UNKNOWN_PARENT: u32 = 3;
    /// The last key given out in `MEMORY`.
    pub const SERIAL: u32 = 4;
    /// One call exported or imported more objects than are followed.
    pub const LONG_LIST: u32 = 5;
    /// A breach could not be signalled in the kernel, and was left to the monitor.
    pub const SIGNAL_FAILED: u32 = 6;
    /// A refusing gate could not read a call, and left it to be judged on return.
    pub const UNCHECKED: u32 = 7;
    /// A refusing gate saw a call begin and not return. The kernel skips the return hooks of the
    /// calls in flight whenever any program is attached to the same function, or detached.
    pub const MISSED_RETURN: u32 = 8;
    /// When the monitor's pulse was last felt, in the kernel's nanoseconds.
    pub const PULSE: u32 = 9;
    pub const COUNT: u32 = 16;

    /// The counters that mean "something was missed", by the names that users see.
    pub const GAPS: [(u32, &str); 8] = [
        (UNREADABLE, "unreadable"),
        (UNCHECKED, "unchecked"),
        (MAP_FULL, "map_full"),
        (RING_FULL, "ring_full"),
        (UNKNOWN_PARENT, "unknown_parent"),
        (LONG_LIST, "long_list"),
        (SIGNAL_FAILED, "signal_failed"),
        (MISSED_RETURN, "missed_return"),
    ];
}
