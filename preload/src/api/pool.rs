//! Stream-ordered allocation. A pool of video memory is charged by its growth: see [`crate::pools`].
//! No other witness sees a pool of managed or host memory, so there each buffer is charged.

use memwarden_protocol::page::KEPT_BYTES;

use super::place::Place;
use super::{Out, linear, round_up};
use crate::call::{Call, Outcome, Stop, pass_unless};
use crate::driver::{self, Device, Handle};
use crate::gpu::Gpu;
use crate::pools::{self, Growth, STEP_BYTES, Source};
use crate::process::Process;
use crate::sys;
use crate::table::{Class, Entry, Kind};

const STREAM_PER_THREAD: Handle = 2;

/// The GPU of a managed pool that prefers none. Its buffers are charged to their stream's.
const ANY_GPU: u8 = u8::MAX;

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

/// The record of a pool, which is made if there is none.
fn record(key: Handle, place: Place) -> Option<Entry> {
    let gpu = if place == Place::Managed(None) { ANY_GPU } else { place.gpu().ok()?.number() };
    let class = match place {
        Place::Video(_) => Class::Pooled,
        Place::Managed(_) => Class::Managed,
        Place::Host | Place::Unknown => Class::Plain,
    };
    let (process, entry) =
        (Process::begin().ok()?, Entry { class, gpu, ..Entry::new(Kind::Pool, key, 0) });
    process.look_up(Kind::Pool, key).or_else(|| process.note(&entry).then_some(entry))
}

/// Notes where the memory of the pool that a call makes or finds will lie.
pub fn learn(call: &Call, out: Out<Handle>, place: Option<Place>) -> Outcome {
    call.run()?;
    place.map(|place| record(out.get().unwrap_or(0), place));
    Ok(())
}

/// A pool that was not seen being made is some device's default one.
fn find(process: &Process, pool: Option<Handle>, device: Device) -> Option<Entry> {
    let pool = pool.or_else(|| driver::get(|out| driver::cuDeviceGetMemPool(out, device)))?;
    process.look_up(Kind::Pool, pool).or_else(|| {
        let owner = (0..driver::get(driver::cuDeviceGetCount)?).find(|device| {
            driver::get(|out| driver::cuDeviceGetDefaultMemPool(out, *device)) == Some(pool)
        })?;
        record(pool, Place::Video(owner))
    })
}

pub fn allocate(
    call: &Call,
    out: Out<u64>,
    bytes: u64,
    pool: Option<Handle>,
    stream: Handle,
) -> Outcome {
    pass_unless(!out.is_null() && bytes != 0)?;
    // A captured allocation becomes a graph node, which is charged when the graph runs.
    pass_unless(driver::get(|out| driver::cuStreamIsCapturing(stream, out)) == Some(0))?;
    let device = device_of(stream).ok_or(Stop::PASS)?;
    let process = Process::begin()?;
    let pool = find(process, pool, device).ok_or(Stop::PASS)?;
    let gpu = process.gpu(pool.gpu).map_or_else(|| Process::gpu_of_device(device), Ok)?;
    let buffer = Entry { class: pool.class, link: pool.key, ..Entry::new(Kind::Buffer, 0, bytes) };
    if pool.class != Class::Pooled {
        return linear::buffer(call, gpu, buffer, out.word(), None);
    }
    gpu.pools.with(|pools| pools.replace(0, pool.key));
    let need = || round_up(bytes.saturating_sub(reusable(gpu, &pool, stream)), STEP_BYTES);
    let mut growth = Growth::begin(gpu, Source::Pool(pool.key), bytes, &need)?;
    growth.ticket.run(call)?;
    if growth.end(true).is_ok() {
        return linear::record(&mut growth.ticket, buffer, out.word());
    }
    driver::cuMemFreeAsync(out.get().unwrap_or(0), stream);
    driver::cuStreamSynchronize(stream);
    pools::trim(gpu, false);
    out.set(0);
    Err(Stop::REFUSED)
}

/// How much of a pool's idle memory a new buffer is expected to get.
///
/// Each live buffer may strand a step at either end, and what was freed on another stream may not
/// be reusable yet. A wrong guess is taken back, and is kept too small to be a breach meanwhile.
fn reusable(gpu: &Gpu, pool: &Entry, stream: Handle) -> u64 {
    let idle = Source::Pool(pool.key).idle();
    let is_elsewhere = gpu.pools.with(|pools| {
        pools.several_streams
            || (pools.freeing_stream != 0 && pools.freeing_stream != stream_identity(stream))
    });
    let stranded = if is_elsewhere { idle } else { u64::from(pool.references) * 2 * STEP_BYTES };
    idle.saturating_sub(stranded).max(idle.min(KEPT_BYTES))
}

pub fn free(call: &Call, address: u64, stream: Handle) -> Outcome {
    let stream = stream_identity(stream);
    for gpu in Process::gpus() {
        gpu.pools.with(|pools| {
            pools.several_streams |= pools.freeing_stream != 0 && pools.freeing_stream != stream;
            pools.freeing_stream = stream;
        });
    }
    linear::release(call, Kind::Buffer, address, false)
}

/// A pool is forgotten first, so that nobody asks about a dead one. If it lives on, its next
/// allocation enlists it again.
pub fn destroy(call: &Call, pool: Handle) -> Outcome {
    let process = Process::charging()?;
    let known = process.forget(Kind::Pool, pool).ok_or(Stop::PASS)?;
    if let Some(gpu) = process.gpu(known.gpu) {
        gpu.pools.with(|pools| pools.replace(pool, 0));
        pools::publish(gpu);
    }
    call.run().inspect_err(|_| _ = process.note(&known))
}
