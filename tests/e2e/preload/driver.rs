//! CUDA's structs and sequences of calls, as orders for a puppet.

use memwarden_tests::job::Job;
use memwarden_tests::puppet::{Puppet, hex, words};
use memwarden_tests::truth;

/// `CUmemAllocationType`.
pub const PINNED: u64 = 1;
pub const MANAGED: u64 = 2;

/// A `CUmemLocation`.
pub const HOST: u64 = 2;

pub const fn device(ordinal: u64) -> u64 {
    ordinal << 32 | 1
}

/// A `CUmemPoolProps`, or a `CUmemAllocationProp` for memory that can be exported.
pub fn properties(allocation_type: u64, location: u64) -> String {
    let handle_types = u64::from(allocation_type == PINNED) << 32;
    format!("x{}", words(&[handle_types | allocation_type, location, 0, 0, 0, 0, 0, 0, 0, 0, 0]))
}

pub fn text(text: &str) -> String {
    format!("x{}00", hex(text.as_bytes()))
}

/// The image of a module that takes `bytes`.
pub fn image(bytes: u64) -> String {
    text(&format!("// module-bytes: {bytes}"))
}

/// A plane of floats.
pub fn array(width: u64, height: u64) -> String {
    format!("cuArrayCreate_v2 @ x{}", words(&[width, height, 1 << 32 | 0x20]))
}

/// A pool that keeps all that it is given back.
pub fn keeping_pool(puppet: &mut Puppet, allocation_type: u64, location: u64) -> u64 {
    let pool =
        puppet.call(&format!("cuMemPoolCreate @ {}", properties(allocation_type, location)))[0];
    puppet.call(&format!("cuMemPoolSetAttribute {pool} 4 x{}", words(&[u64::MAX])));
    pool
}

pub fn physical(bytes: u64, location: u64) -> String {
    format!("cuMemCreate @ {bytes} {} 0", properties(PINNED, location))
}

/// Maps physical memory, end to end, and returns the address.
pub fn map(puppet: &mut Puppet, handles: &[u64], bytes_each: u64) -> u64 {
    let all = handles.len() as u64 * bytes_each;
    let start = puppet.call(&format!("cuMemAddressReserve @ {all} 0 0 0"))[0];
    for (index, handle) in (0..).zip(handles) {
        puppet.call(&format!("cuMemMap {} {bytes_each} 0 {handle} 0", start + index * bytes_each));
    }
    start
}

/// A graph with one allocation node.
pub struct Graph {
    pub handle: u64,
    pub address: u64,
}

impl Graph {
    pub fn allocating(puppet: &mut Puppet, bytes: u64, ordinal: u64) -> Self {
        let handle = puppet.call("cuGraphCreate @ 0")[0];
        let node = words(&[PINNED, device(ordinal), 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, bytes, 0]);
        let written = puppet.call(&format!("cuGraphAddMemAllocNode @ {handle} 0 0 @{node}"));
        Self { handle, address: *written.last().unwrap() }
    }

    /// One that frees its allocation again.
    pub fn borrowing(puppet: &mut Puppet, bytes: u64) -> Self {
        let graph = Self::allocating(puppet, bytes, 0);
        puppet.call(&format!("cuGraphAddMemFreeNode @ {} 0 0 {}", graph.handle, graph.address));
        graph
    }

    /// Instantiates it, and returns the call that launches it.
    pub fn launch(&self, puppet: &mut Puppet, flags: u64) -> String {
        let made = puppet.call(&format!("cuGraphInstantiateWithFlags @ {} {flags}", self.handle));
        format!("cuGraphLaunch {} 0", made[0])
    }
}

/// The first GPU holds `bytes`, by the simulator's count and by the monitor's, with no breach.
#[track_caller]
pub fn assert_holds(job: &mut Job, bytes: u64) {
    let status = job.status();
    assert_eq!(truth(0), bytes, "by the simulator");
    assert_eq!([&status["gpus"][0]["used_bytes"], &status["breaches"]], [bytes, 0], "{status}");
}

/// Exactly `bytes` more can be had.
#[track_caller]
pub fn assert_room(puppet: &mut Puppet, bytes: u64) {
    assert_eq!(puppet.alloc(bytes + 1), Err(2), "there is more room");
    let all = puppet.alloc(bytes).expect("there is less room");
    puppet.free(all);
}
