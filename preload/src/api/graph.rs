//! Graphs with allocation nodes. The driver takes their memory when the graph is uploaded or
//! launched, so that is where it is admitted. The launch of any other graph is only looked up.

use core::sync::atomic::Ordering::Relaxed;

use memwarden_protocol::MAX_GPUS;

use super::pool::{self, Source};
use super::vmm::Properties;
use super::{Call, Out};
use crate::driver::{self, Handle, SUCCESS, Status};
use crate::process::Process;
use crate::sys::Mapped;
use crate::table::{Entry, Kind};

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

/// What a graph holds on each GPU as its nodes run in the order of their making.
#[derive(Default)]
struct Needs {
    now: [u64; MAX_GPUS],
    most: [u64; MAX_GPUS],
}

impl Needs {
    fn add(&mut self, graph: Handle, depth: u32) -> Option<()> {
        let mut count =
            driver::get(|count| driver::cuGraphGetNodes(graph, core::ptr::null_mut(), count))?;
        let mut nodes = Mapped::<Handle>::zeroed(count)?;
        driver::cuGraphGetNodes(graph, nodes.as_mut_ptr(), &mut count)?;
        // The address, size and slot of each allocation so far.
        let (mut made, mut made_count) = (Mapped::<[u64; 3]>::zeroed(count)?, 0);
        for node in nodes.iter().copied() {
            match driver::get(|out| driver::cuGraphNodeGetType(node, out))? {
                CHILD_NODE if depth < 8 => {
                    let child = driver::get(|out| driver::cuGraphChildGraphNodeGetGraph(node, out));
                    child.and_then(|child| self.add(child, depth + 1));
                }
                ALLOCATION_NODE => {
                    let found: AllocationNode =
                        driver::get(|out| driver::cuGraphMemAllocNodeGetParams(node, out))?;
                    let Some(device) = found.properties.device() else { continue };
                    let slot = Process::begin().ok()?.gpu_of_device(device)?.number;
                    self.change(slot.into(), |now| now.saturating_add(found.bytes));
                    *made.get_mut(made_count)? = [found.address, found.bytes, slot.into()];
                    made_count += 1;
                }
                FREE_NODE => {
                    let address =
                        driver::get(|out| driver::cuGraphMemFreeNodeGetParams(node, out))?;
                    if let Some([_, bytes, slot]) =
                        made.get(..made_count)?.iter().rfind(|[at, ..]| *at == address)
                    {
                        self.change(usize::try_from(*slot).ok()?, |now| now.saturating_sub(*bytes));
                    }
                }
                _ => {}
            }
        }
        Some(())
    }

    fn change(&mut self, slot: usize, rule: impl Fn(u64) -> u64) {
        if let (Some(now), Some(most)) = (self.now.get_mut(slot), self.most.get_mut(slot)) {
            *now = rule(*now);
            *most = (*now).max(*most);
        }
    }
}

/// Handles are addresses, whose top byte is free for the slot.
fn key(executable: Handle, slot: u8) -> u64 {
    executable ^ u64::from(slot) << 56
}

pub fn instantiate(call: Call<'_>, out: Out<Handle>, graph: Handle) -> Status {
    let status = call();
    if status == SUCCESS
        && let (Some(executable), Ok(process)) = (out.get(), Process::begin())
    {
        let mut needs = Needs::default();
        needs.add(graph, 0);
        for (gpu, bytes) in process.gpus().zip(needs.most).filter(|(_, bytes)| *bytes != 0) {
            let entry = Entry {
                kind: Kind::Graph,
                key: key(executable, gpu.number),
                bytes,
                ..Entry::default()
            };
            process.books.with(|books| books.table.insert(entry));
        }
    }
    status
}

pub fn launch(call: Call<'_>, executable: Handle) -> Status {
    launch_from(call, executable, 0)
}

/// Admits the graph on each GPU in turn, from the slot `first` on, and launches it innermost.
fn launch_from(call: Call<'_>, executable: Handle, first: usize) -> Status {
    let needy =
        Process::charging().into_iter().flat_map(Process::gpus).skip(first).find_map(|gpu| {
            let need = gpu
                .process
                .books
                .with(|books| books.table.get(Kind::Graph, key(executable, gpu.number)).copied());
            Some((gpu, need?))
        });
    let Some((gpu, need)) = needy else { return call() };
    let source = Source::Graphs(gpu.private.device.load(Relaxed));
    // A graph that has run finds its memory still mapped, unless that was trimmed.
    let growth = || {
        if need.flag && source.reserved() >= need.bytes {
            0
        } else {
            need.bytes.saturating_sub(source.idle())
        }
    };
    let rest = || launch_from(call, executable, usize::from(gpu.number) + 1);
    let status = pool::grow(&rest, gpu, source, need.bytes, &growth, &|| false);
    if status == SUCCESS && !need.flag {
        gpu.process
            .books
            .with(|books| books.table.get(Kind::Graph, need.key).map(|need| need.flag = true));
    }
    status
}

pub fn destroy(call: Call<'_>, executable: Handle) -> Status {
    for gpu in Process::charging().into_iter().flat_map(Process::gpus) {
        gpu.process
            .books
            .with(|books| books.table.remove(Kind::Graph, key(executable, gpu.number)));
    }
    call()
}
