//! Graphs. An allocation node gets its address when it is added, and its memory at upload or
//! launch.
//!
//! Nodes run in the order in which they were added, which honours every dependency.

use std::collections::HashMap;

use memwarden_sim_wire::{In, Out, abi::index};

use crate::{
    Cuda,
    devices::Location,
    error::{Error, Result},
    pools::PoolProps,
    streams::{Stream, Work},
};

const AUTO_FREE_ON_LAUNCH: u64 = 1;
const UPLOAD: u64 = 2;
/// `CU_GRAPH_CHILD_GRAPH_OWNERSHIP_MOVE`.
const MOVE: u32 = 1;

const KERNEL_NODE: u32 = 0;
const CHILD_NODE: u32 = 4;
const EMPTY_NODE: u32 = 5;
const ALLOCATION_NODE: u32 = 10;
const FREE_NODE: u32 = 11;

/// `CUDA_MEM_ALLOC_NODE_PARAMS`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct AllocationParams {
    props: PoolProps,
    access: [u64; 2],
    bytes: u64,
    address: u64,
}

/// The start of `CUgraphNodeParams`. A free node's address, or a child graph, is the first word of
/// the union.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct NodeParams {
    kind: u32,
    reserved: [u32; 3],
    allocation: AllocationParams,
}

/// `CUDA_GRAPH_INSTANTIATE_PARAMS`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct InstantiateParams {
    flags: u64,
    upload_stream: Stream,
    error_node: u64,
    result: u32,
}

#[derive(Clone)]
struct Executable {
    graph: u64,
    work: Vec<Work>,
    frees_on_launch: bool,
}

#[derive(Default)]
pub struct Graphs {
    /// Each graph's nodes.
    members: HashMap<u64, Vec<u64>>,
    /// Each node's graph and work.
    nodes: HashMap<u64, (u64, Work)>,
    executables: HashMap<u64, Executable>,
}

/// The address that a memory node allocates or frees.
fn memory_of(work: &Work) -> Option<u64> {
    match *work {
        Work::Allocate { address } | Work::Free { address } => Some(address),
        _ => None,
    }
}

fn allocations(work: &[Work]) -> impl Iterator<Item = u64> {
    work.iter().filter(|work| matches!(work, Work::Allocate { .. })).filter_map(memory_of)
}

/// Reads a caller's list of dependencies.
pub fn listed(nodes: &In<u64>, count: u64) -> Result<Vec<u64>> {
    nodes.get_all(index(count)).ok_or(Error::InvalidValue)
}

impl Cuda {
    pub fn create_graph(&mut self, flags: u32) -> Result<u64> {
        Error::InvalidValue.unless(flags == 0)?;
        let handle = self.new_handle();
        self.graphs.members.insert(handle, Vec::new());
        Ok(handle)
    }

    /// Counts a graph in or out of those that keep the addresses in `work` reserved.
    fn hold_addresses(&mut self, work: &[Work], change: i32) {
        for address in work.iter().filter_map(memory_of) {
            let buffer = self.pools.buffers.entry(address);
            buffer
                .and_modify(|buffer| buffer.holders = buffer.holders.saturating_add_signed(change));
            self.collect_pooled(address);
        }
    }

    fn work_of(&self, graph: u64) -> Result<Vec<Work>> {
        let nodes = self.graphs.members.get(&graph).ok_or(Error::InvalidValue)?;
        let each = nodes.iter().map(|node| match self.graphs.nodes[node].1 {
            Work::Child { graph } => self.work_of(graph),
            work => Ok(vec![work]),
        });
        Ok(each.collect::<Result<Vec<_>>>()?.concat())
    }

    /// Allocations that the graph has made and not freed stay.
    pub fn destroy_graph(&mut self, graph: u64) -> Result {
        for node in self.graphs.members.remove(&graph).ok_or(Error::InvalidValue)? {
            match self.graphs.nodes.remove(&node) {
                Some((_, Work::Child { graph })) => self.destroy_graph(graph)?,
                Some((_, work)) => self.hold_addresses(&[work], -1),
                None => {}
            }
        }
        Ok(())
    }

    pub fn add_node(&mut self, graph: u64, dependencies: &[u64], work: Work) -> Result<u64> {
        let is_member = |node| self.graphs.nodes.get(node).is_some_and(|node| node.0 == graph);
        Error::InvalidValue.unless(dependencies.iter().all(is_member))?;
        if let Work::Free { address } = work {
            let is_of_graph =
                self.pools.buffers.get(&address).is_some_and(|buffer| buffer.is_of_graph);
            // An allocation is freed once in a graph, and either by its own graph or by others.
            let graphs_that = |frees| {
                let nodes = self
                    .graphs
                    .nodes
                    .values()
                    .filter(move |node| memory_of(&node.1) == Some(address));
                nodes
                    .filter(move |node| matches!(node.1, Work::Free { .. }) == frees)
                    .map(|node| node.0)
            };
            let owner = graphs_that(false).next();
            let clashes = |other| other == graph || owner == Some(other) || owner == Some(graph);
            Error::InvalidValue.unless(is_of_graph && !graphs_that(true).any(clashes))?;
        }
        let node = self.new_handle();
        self.graphs.members.get_mut(&graph).ok_or(Error::InvalidValue)?.push(node);
        self.graphs.nodes.insert(node, (graph, work));
        self.hold_addresses(&[work], 1);
        Ok(node)
    }

    /// Adds an allocation node. Gives the node and its address.
    pub fn add_allocation(
        &mut self,
        graph: u64,
        after: &[u64],
        device: usize,
        bytes: u64,
    ) -> Result<(u64, u64)> {
        let address = self.reserve_pooled(self.devices[device].graph_pool, bytes, true)?;
        let node = self.add_node(graph, after, Work::Allocate { address });
        Ok((node.inspect_err(|_| self.collect_pooled(address))?, address))
    }

    fn add_described_allocation(
        &mut self,
        graph: u64,
        after: &[u64],
        params: &mut AllocationParams,
    ) -> Result<u64> {
        let PoolProps { allocation_type, location, .. } = params.props;
        Error::InvalidValue.unless(
            allocation_type == 1 && location.kind == Location::DEVICE && params.bytes > 0,
        )?;
        let node;
        (node, params.address) =
            self.add_allocation(graph, after, self.ordinal(location.id)?, params.bytes)?;
        Ok(node)
    }

    pub fn add_allocation_node(
        &mut self,
        graph: u64,
        after: &[u64],
        out: &Out<AllocationParams>,
    ) -> Result<u64> {
        let mut params = out.get().ok_or(Error::InvalidValue)?;
        self.add_described_allocation(graph, after, &mut params).inspect(|_| _ = out.put(params))
    }

    /// `cuGraphAddNode`.
    pub fn add_any_node(
        &mut self,
        graph: u64,
        after: &[u64],
        out: &Out<NodeParams>,
    ) -> Result<u64> {
        let mut params = out.get().ok_or(Error::InvalidValue)?;
        let PoolProps { allocation_type: low, handle_types: high, location, .. } =
            params.allocation.props;
        let word = u64::from(high) << 32 | u64::from(low);
        match params.kind {
            KERNEL_NODE => self.add_node(graph, after, Work::Kernel),
            EMPTY_NODE => self.add_node(graph, after, Work::Nothing),
            FREE_NODE => self.add_node(graph, after, Work::Free { address: word }),
            CHILD_NODE if location.kind == MOVE => {
                Error::InvalidValue
                    .unless(word != graph && self.graphs.members.contains_key(&word))?;
                self.add_node(graph, after, Work::Child { graph: word })
            }
            ALLOCATION_NODE => self
                .add_described_allocation(graph, after, &mut params.allocation)
                .inspect(|_| _ = out.put(params)),
            _ => Err(Error::NotSupported),
        }
    }

    /// With `out` null, gives the number of nodes. Otherwise `count` goes in as the room in `out`.
    pub fn list_nodes(&self, graph: u64, out: &Out<u64>, count: &Out<u64>) -> Result {
        let mut nodes = self.graphs.members.get(&graph).ok_or(Error::InvalidValue)?.clone();
        let mut found = nodes.len();
        if !out.is_null() {
            let room = index(count.get().ok_or(Error::InvalidValue)?);
            found = found.min(room);
            nodes.resize(room, 0);
            out.put_all(&nodes, room);
        }
        count.put(found as u64).ok_or(Error::InvalidValue)
    }

    fn node(&self, node: u64) -> Result<Work> {
        Ok(self.graphs.nodes.get(&node).ok_or(Error::InvalidValue)?.1)
    }

    pub fn node_type(&self, node: u64) -> Result<u32> {
        Ok(match self.node(node)? {
            Work::Kernel => KERNEL_NODE,
            Work::Copy { .. } => 1,
            Work::Fill { .. } => 2,
            Work::Child { .. } => CHILD_NODE,
            Work::Nothing => EMPTY_NODE,
            Work::Allocate { .. } => ALLOCATION_NODE,
            Work::Free { .. } => FREE_NODE,
        })
    }

    pub fn allocation_params(&self, node: u64) -> Result<AllocationParams> {
        let Work::Allocate { address } = self.node(node)? else { return Err(Error::InvalidValue) };
        let buffer = self.pools.buffers[&address];
        let device = self.devices.iter().position(|device| device.graph_pool == buffer.pool);
        let location = Location::of_device(device.ok_or(Error::InvalidValue)?);
        let props = PoolProps { allocation_type: 1, location, ..PoolProps::default() };
        Ok(AllocationParams { props, access: [0; 2], bytes: buffer.bytes, address })
    }

    pub fn child_graph(&self, node: u64) -> Result<u64> {
        let Work::Child { graph } = self.node(node)? else { return Err(Error::InvalidValue) };
        Ok(graph)
    }

    pub fn freed_address(&self, node: u64) -> Result<u64> {
        let Work::Free { address } = self.node(node)? else { return Err(Error::InvalidValue) };
        Ok(address)
    }

    /// A graph with memory nodes may have one instantiation at a time.
    pub fn instantiate(&mut self, graph: u64, flags: u64) -> Result<u64> {
        self.current()?;
        Error::InvalidValue.unless(flags <= 0xf && flags & UPLOAD == 0)?;
        let work = self.work_of(graph)?;
        let exists = self.graphs.executables.values().any(|executable| executable.graph == graph);
        Error::NotSupported.unless(!exists || work.iter().all(|work| memory_of(work).is_none()))?;
        self.hold_addresses(&work, 1);
        let (handle, frees_on_launch) = (self.new_handle(), flags & AUTO_FREE_ON_LAUNCH != 0);
        self.graphs.executables.insert(handle, Executable { graph, work, frees_on_launch });
        Ok(handle)
    }

    pub fn instantiate_with(
        &mut self,
        graph: u64,
        out: &Out<InstantiateParams>,
        per_thread: bool,
    ) -> Result<u64> {
        let params = out.get().ok_or(Error::InvalidValue)?;
        let result = self.instantiate(graph, params.flags & !UPLOAD).and_then(|handle| {
            if params.flags & UPLOAD != 0 {
                let stream = params.upload_stream.or_default(per_thread);
                self.upload(handle, stream).inspect_err(|_| _ = self.destroy_executable(handle))?;
            }
            Ok(handle)
        });
        out.put(InstantiateParams { error_node: 0, result: result.is_err().into(), ..params });
        result
    }

    pub fn destroy_executable(&mut self, handle: u64) -> Result {
        let executable = self.graphs.executables.remove(&handle).ok_or(Error::InvalidValue)?;
        self.hold_addresses(&executable.work, -1);
        Ok(())
    }

    fn executable(&mut self, handle: u64, stream: Stream) -> Result<Executable> {
        self.not_capturing(stream)?;
        self.graphs.executables.get(&handle).cloned().ok_or(Error::InvalidValue)
    }

    fn is_live(&self, address: u64) -> bool {
        self.pools.buffer_at(address).is_some()
    }

    /// Grows the graph pools to what a launch will need, by going through its allocations and
    /// frees. A failure leaves them as they were.
    fn rehearse(&mut self, work: &[Work]) -> Result {
        let mut before = Vec::new();
        for device in &self.devices {
            before.push((device.graph_pool, self.pools.any(device.graph_pool)?.reserved()));
        }
        let own: Vec<_> = allocations(work).filter(|&address| !self.is_live(address)).collect();
        let mut steps = work
            .iter()
            .filter(|work| memory_of(work).is_some_and(|address| own.contains(&address)));
        let result = steps.try_for_each(|&work| self.perform(work));
        for address in own {
            if self.is_live(address) {
                self.free_pooled(address)?;
            }
        }
        if result.is_err() {
            before.into_iter().try_for_each(|(pool, reserved)| self.trim(pool, reserved))?;
        }
        result
    }

    pub fn upload(&mut self, handle: u64, stream: Stream) -> Result {
        let executable = self.executable(handle, stream)?;
        self.rehearse(&executable.work)
    }

    pub fn launch(&mut self, handle: u64, stream: Stream) -> Result {
        let Executable { work, frees_on_launch, .. } = self.executable(handle, stream)?;
        for address in allocations(&work) {
            if self.is_live(address) {
                Error::InvalidValue.unless(frees_on_launch)?;
                self.free_pooled(address)?;
            }
        }
        self.rehearse(&work)?;
        work.into_iter().try_for_each(|work| self.perform(work))
    }

    /// `CUgraphMem_attribute`. Memory counts as used by graphs for as long as it is reserved for
    /// them.
    pub fn graph_memory(&mut self, device: u32, attribute: u32) -> Result<u64> {
        let pool = self.device(device)?.graph_pool;
        let pool = self.pools.any(pool)?;
        match attribute {
            0 | 2 => Ok(pool.reserved()),
            1 | 3 => Ok(pool.reserved_high),
            _ => Err(Error::InvalidValue),
        }
    }

    pub fn reset_graph_memory_high(
        &mut self,
        device: u32,
        attribute: u32,
        value: Option<u64>,
    ) -> Result {
        let pool = self.device(device)?.graph_pool;
        Error::InvalidValue.unless(matches!(attribute, 1 | 3) && value == Some(0))?;
        self.pools.any(pool).map(|pool| pool.reserved_high = pool.reserved())
    }

    pub fn trim_graph_memory(&mut self, device: u32) -> Result {
        let pool = self.device(device)?.graph_pool;
        self.trim(pool, 0)
    }
}
