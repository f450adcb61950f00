//! Stream-ordered allocation. What is charged is a pool's growth, not the buffers within it.
//!
//! A pool gives memory back at any synchronisation, with no call that could be hooked. So its
//! growth is admitted here and then left to the other witnesses, which also see it shrink.

use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use memwarden_protocol::page::{KEPT_BYTES, UNIT_BYTES};
use memwarden_protocol::{BLOCK_BYTES, MIB};

use super::vmm::Properties;
use super::{Call, In, Out, charged, linear, round_up};
use crate::driver::{self, Device, Handle, OUT_OF_MEMORY, SUCCESS, Status};
use crate::gpu::Gpu;
use crate::process::{Process, Uncharged};
use crate::sys;
use crate::table::{Entry, Kind};

const STREAM_PER_THREAD: Handle = 2;

/// A pool grows in steps, which may take this much more than was asked for.
const STEP_BYTES: u64 = 64 * MIB;

/// One GPU's pools. Valid when zeroed.
#[derive(Clone, Copy)]
pub struct Pools {
    /// Zero is an empty place. Pools beyond these are charged, but not trimmed.
    handles: [Handle; 32],
    has_graphs: bool,
    /// The stream of the last free, and whether frees have come on several.
    freeing_stream: u64,
    several_streams: bool,
}

/// Something that keeps memory for reuse.
#[derive(Clone, Copy)]
pub enum Source {
    Pool(Handle),
    /// The device's one pool for graph allocations.
    Graphs(Device),
}

impl Source {
    fn attribute(self, of_pool: u32, of_graphs: u32) -> u64 {
        let value = driver::get(|out| match self {
            Self::Pool(pool) => driver::cuMemPoolGetAttribute(pool, of_pool, out),
            Self::Graphs(device) => driver::cuDeviceGetGraphMemAttribute(device, of_graphs, out),
        });
        value.unwrap_or(0)
    }

    pub fn reserved(self) -> u64 {
        self.attribute(5, 2)
    }

    pub fn idle(self) -> u64 {
        self.reserved().saturating_sub(self.attribute(7, 0))
    }
}

/// The list stays locked, so that no other thread destroys a pool meanwhile.
fn sum(gpu: Gpu, figure: fn(Source) -> u64) -> u64 {
    gpu.private.pools.with(|pools| {
        let graphs = pools.has_graphs.then(|| Source::Graphs(gpu.private.device.load(Relaxed)));
        let sources =
            pools.handles.iter().filter(|pool| **pool != 0).map(|pool| Source::Pool(*pool));
        sources.chain(graphs).fold(0, |sum, source| figure(source).saturating_add(sum))
    })
}

/// Brings the page's figure for pools up to date.
pub fn publish(gpu: Gpu) {
    gpu.slot.pooled.store(sum(gpu, Source::reserved), SeqCst);
}

/// Graph memory counts as used while a graph is bound to it, yet a trim may free it.
pub fn keeps_idle_memory(gpu: Gpu) -> bool {
    0 != sum(gpu, |source| match source {
        Source::Pool(_) => source.idle(),
        Source::Graphs(_) => source.reserved(),
    })
}

/// Gives back what the pools keep. Only a synchronisation releases frees that are still queued.
pub fn trim(gpu: Gpu, synchronise: bool) {
    if synchronise && driver::cuCtxSynchronize().is_some() {
        gpu.private.pools.with(|pools| (pools.freeing_stream, pools.several_streams) = (0, false));
    }
    sum(gpu, |source| {
        match source {
            Source::Pool(pool) => driver::cuMemPoolTrimTo(pool, 0),
            Source::Graphs(device) => driver::cuDeviceGraphMemTrim(device),
        };
        0
    });
}

fn enlist(gpu: Gpu, source: Source) {
    gpu.private.pools.with(|pools| match source {
        Source::Graphs(_) => pools.has_graphs = true,
        Source::Pool(pool) if pools.handles.contains(&pool) => {}
        Source::Pool(pool) => pools
            .handles
            .iter_mut()
            .filter(|place| **place == 0)
            .take(1)
            .for_each(|place| *place = pool),
    });
}

/// Runs a call that may make `source` grow, by `need()` as far as can be told beforehand. If it
/// grows by more than can be admitted, `undo` takes the call back, or says that it cannot.
pub fn grow(
    call: Call<'_>,
    gpu: Gpu,
    source: Source,
    asked: u64,
    need: &dyn Fn() -> u64,
    undo: &dyn Fn() -> bool,
) -> Status {
    enlist(gpu, source);
    let Some(reserved) = gpu.acquire(asked, &|| round_up(need(), BLOCK_BYTES)) else {
        return OUT_OF_MEMORY;
    };
    let mut ticket =
        gpu.ticket(asked, reserved, asked.saturating_sub(reserved).saturating_add(STEP_BYTES));
    let growth = |before: u64| round_up(source.reserved().saturating_sub(before), UNIT_BYTES);
    let (before, status, grown) = gpu.private.growing.with(|()| {
        let before = source.reserved();
        (before, call(), growth(before))
    });
    if status != SUCCESS {
        drop(ticket);
        return gpu.explain(status);
    }
    if grown == 0 {
        return SUCCESS;
    }
    let is_covered = ticket.cover_growth(&|| growth(before).min(grown));
    if !is_covered && undo() {
        trim(gpu, false);
        publish(gpu);
        return OUT_OF_MEMORY;
    }
    publish(gpu);
    gpu.note_high();
    ticket.hand_over(growth(before).min(grown));
    SUCCESS
}

/// In the `_ptsz` entry points, the null stream is the calling thread's own.
pub const fn per_thread(stream: Handle) -> Handle {
    if stream == 0 { STREAM_PER_THREAD } else { stream }
}

/// Never zero, and different for each thread's own stream.
fn stream_identity(stream: Handle) -> u64 {
    if stream == STREAM_PER_THREAD { sys::thread() } else { stream.max(1) }
}

fn device_of(stream: Handle) -> Option<Device> {
    let context = driver::get(|out| driver::cuStreamGetCtx(stream, out))?;
    if driver::get(driver::cuCtxGetCurrent) == Some(context) {
        return driver::get(driver::cuCtxGetDevice);
    }
    driver::cuCtxPushCurrent_v2(context)?;
    let device = driver::get(driver::cuCtxGetDevice);
    driver::get(driver::cuCtxPopCurrent_v2).and(device)
}

/// The GPU of a pool that was seen being made, or of a device's default pool.
fn gpu_of(process: &'static Process, pool: Handle, likely: Device) -> Option<Gpu> {
    if let Some(known) = process.books.with(|books| books.table.get(Kind::Pool, pool).copied()) {
        return process.gpu(known.gpu).filter(|_| !known.flag);
    }
    let mut devices = core::iter::once(likely).chain(0..driver::get(driver::cuDeviceGetCount)?);
    let device = devices.find(|device| {
        driver::get(|out| driver::cuDeviceGetDefaultMemPool(out, *device)) == Some(pool)
    })?;
    let gpu = process.gpu_of_device(device)?;
    let entry = Entry { kind: Kind::Pool, key: pool, gpu: gpu.number, ..Entry::default() };
    process.books.with(|books| books.table.insert(entry));
    Some(gpu)
}

pub fn allocate(
    call: Call<'_>,
    out: Out<u64>,
    bytes: u64,
    pool: Option<Handle>,
    stream: Handle,
) -> Status {
    // A captured allocation becomes a graph node, which is charged when the graph runs.
    let is_live = !out.is_null()
        && bytes != 0
        && driver::get(|out| driver::cuStreamIsCapturing(stream, out)) == Some(0);
    let Some(device) = is_live.then(|| device_of(stream)).flatten() else { return call() };
    let found = Process::begin().and_then(|process| {
        let pool = pool.or_else(|| driver::get(|out| driver::cuDeviceGetMemPool(out, device)));
        pool.and_then(|pool| Some((gpu_of(process, pool, device)?, Source::Pool(pool))))
            .ok_or(Uncharged::Passes)
    });
    charged(call, found, |(gpu, source)| {
        // Memory freed on another stream may not be reusable yet. Growing by a large buffer that
        // nobody admitted could be a breach, so that one is admitted whole.
        let need = || {
            let elsewhere = |pools: &mut Pools| {
                pools.several_streams
                    || ![0, stream_identity(stream)].contains(&pools.freeing_stream)
            };
            if bytes > KEPT_BYTES && gpu.private.pools.with(elsewhere) {
                bytes
            } else {
                bytes.saturating_sub(source.idle())
            }
        };
        let undo = || {
            driver::cuMemFreeAsync(out.get().unwrap_or(0), stream);
            driver::cuStreamSynchronize(stream);
            out.set(0);
            true
        };
        grow(call, gpu, source, bytes, &need, &undo)
    })
}

pub fn free(call: Call<'_>, address: u64, stream: Handle) -> Status {
    let stream = stream_identity(stream);
    for gpu in Process::charging().into_iter().flat_map(Process::gpus) {
        gpu.private.pools.with(|pools| {
            pools.several_streams |= ![0, stream].contains(&pools.freeing_stream);
            pools.freeing_stream = stream;
        });
    }
    linear::release(call, Kind::Buffer, address, false)
}

pub fn create(call: Call<'_>, out: Out<Handle>, properties: In<Properties>) -> Status {
    let status = call();
    if status == SUCCESS
        && let (Some(key), Ok(process)) = (out.get(), Process::begin())
    {
        let gpu = properties
            .get()
            .and_then(Properties::device)
            .and_then(|device| process.gpu_of_device(device));
        let (flag, gpu) = (gpu.is_none(), gpu.map_or(0, |gpu| gpu.number));
        process.books.with(|books| {
            books.table.insert(Entry { kind: Kind::Pool, key, gpu, flag, ..Entry::default() })
        });
    }
    status
}

/// A pool is forgotten first, so that nobody asks about a dead one. If it lives on, its next
/// allocation enlists it again.
pub fn destroy(call: Call<'_>, pool: Handle) -> Status {
    let Some(process) = Process::charging() else { return call() };
    let known = process.books.with(|books| books.table.remove(Kind::Pool, pool));
    for gpu in process.gpus() {
        gpu.private.pools.with(|pools| {
            pools.handles.iter_mut().filter(|place| **place == pool).for_each(|place| *place = 0);
        });
        publish(gpu);
    }
    let status = call();
    if let Some(known) = known.filter(|_| status != SUCCESS) {
        process.books.with(|books| books.table.insert(known));
    }
    status
}
