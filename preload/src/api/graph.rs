//! Graphs with allocation nodes. The driver takes their memory when the graph is uploaded or
//! launched, so that is where it is admitted. The launch of any other graph is only passed on.

use core::sync::atomic::Ordering::Relaxed;

use super::place::{Place, Properties};
use super::{Out, round_up};
use crate::call::{Call, Outcome, Stop};
use crate::driver::{self, Handle};
use crate::gpu::Gpu;
use crate::pools::{Growth, STEP_BYTES, Source};
use crate::process::Process;
use crate::sys::Mapped;
use crate::table::{Entry, Kind, Table};

const CHILD_NODE: u32 = 4;
const ALLOCATION_NODE: u32 = 10;
const FREE_NODE: u32 = 11;

/// `CUDA_MEM_ALLOC_NODE_PARAMS`.
#[derive(Default)]
#[repr(C)]
pub struct AllocationNode {
    properties: Properties,
    rest_of_pool_and_access: [u64; 11],
    bytes: u64,
    address: u64,
}

/// Follows a graph's nodes in the order of their making. `needs` gets a [`Kind::Graph`] for each
/// slot that they allocate on, and a [`Kind::Buffer`] for each allocation that they do not free.
fn follow(graph: Handle, needs: &mut Table, depth: u32) -> Option<()> {
    let mut count =
        driver::get(|count| driver::cuGraphGetNodes(graph, core::ptr::null_mut(), count))?;
    let mut nodes = Mapped::<Handle>::zeroed(count)?;
    driver::cuGraphGetNodes(graph, nodes.as_mut_ptr(), &mut count)?;
    for node in nodes.iter() {
        follow_node(*node, needs, depth);
    }
    Some(())
}

fn follow_node(node: Handle, needs: &mut Table, depth: u32) -> Option<()> {
    match driver::get(|out| driver::cuGraphNodeGetType(node, out))? {
        CHILD_NODE if depth < 8 => {
            let child = driver::get(|out| driver::cuGraphChildGraphNodeGetGraph(node, out))?;
            follow(child, needs, depth + 1)?;
        }
        ALLOCATION_NODE => {
            let mut made = AllocationNode::default();
            driver::cuGraphMemAllocNodeGetParams(node, &mut made)?;
            let Place::Video(device) = made.properties.place() else { return None };
            let gpu = Process::gpu_of_device(device).ok()?.number();
            let mut need = needs.remove(Kind::Graph, gpu.into()).unwrap_or(Entry::new(
                Kind::Graph,
                gpu.into(),
                0,
            ));
            need.link = need.link.saturating_add(made.bytes);
            need.bytes = need.bytes.max(need.link);
            needs.insert(&need);
            needs.insert(&Entry { gpu, ..Entry::new(Kind::Buffer, made.address, made.bytes) });
        }
        FREE_NODE => {
            let address = driver::get(|out| driver::cuGraphMemFreeNodeGetParams(node, out))?;
            let freed = needs.remove(Kind::Buffer, address)?;
            let need = needs.get(Kind::Graph, freed.gpu.into())?;
            need.link = need.link.saturating_sub(freed.bytes);
        }
        _ => {}
    }
    Some(())
}

/// Handles are addresses, whose top byte is free for the slot.
fn key(graph: Handle, gpu: &Gpu) -> u64 {
    graph ^ u64::from(gpu.number()) << 56
}

fn remember(graph: Handle, needs: &mut Table) {
    for gpu in Process::gpus() {
        if let Some(need) = needs.get(Kind::Graph, gpu.number().into()) {
            gpu.has_graphs.store(true, Relaxed);
            gpu.process.note(&Entry { key: key(graph, gpu), ..*need });
        }
    }
}

fn forget(graph: Handle) {
    for gpu in Process::gpus() {
        gpu.process.forget(Kind::Graph, key(graph, gpu));
    }
}

/// `flags` are those of `CUDA_GRAPH_INSTANTIATE_PARAMS`, which can ask for an upload too.
pub fn instantiate(call: &Call, out: Out<Handle>, graph: Handle, flags: Option<u64>) -> Outcome {
    const UPLOAD: u64 = 2;
    Process::charging()?;
    let mut needs = Table::default();
    follow(graph, &mut needs, 0);
    if flags.is_some_and(|flags| flags & UPLOAD != 0) {
        remember(graph, &mut needs);
    }
    let outcome = admit(call, graph, false);
    forget(graph);
    outcome?;
    remember(out.get().unwrap_or(0), &mut needs);
    Ok(())
}

/// Uploads a graph, or `launches` it.
pub fn admit(call: &Call, graph: Handle, launches: bool) -> Outcome {
    admit_on(Process::gpus(), call, graph, launches)
}

/// Admits the graph on each GPU in turn, and calls the driver innermost.
fn admit_on(gpus: &[Gpu], call: &Call, graph: Handle, launches: bool) -> Outcome {
    let Some((gpu, others)) = gpus.split_first() else { return call.run() };
    let need =
        gpu.has_graphs.load(Relaxed).then(|| gpu.process.look_up(Kind::Graph, key(graph, gpu)));
    let Some(need) = need.flatten() else { return admit_on(others, call, graph, launches) };
    let (source, has_run) = (Source::Graphs(gpu.device()), need.references != 0);
    // Graphs share their memory, but for the allocations that others have left behind.
    let taken = gpu.pools.with(|pools| pools.left_by_graphs);
    let taken = taken.saturating_sub(if has_run { need.link } else { 0 });
    let missing =
        || round_up(need.bytes.saturating_sub(source.reserved().saturating_sub(taken)), STEP_BYTES);
    let mut growth = Growth::begin(gpu, source, need.bytes, &missing)?;
    admit_on(others, call, graph, launches).map_err(|error| {
        if error == Stop::REFUSED { error } else { gpu.explain(error, need.bytes) }
    })?;
    if launches && !has_run {
        gpu.pools
            .with(|pools| pools.left_by_graphs = pools.left_by_graphs.saturating_add(need.link));
        gpu.process.note(&Entry { references: 1, ..need });
    }
    growth.end(false)
}

pub fn destroy(_: &Call, executable: Handle) -> Outcome {
    forget(executable);
    Err(Stop::PASS)
}
