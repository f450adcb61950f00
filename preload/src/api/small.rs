//! The short way for small plain buffers, which mostly land in a block that is charged already.
//!
//! A block belongs to one context, so such a buffer's owner is known without asking the driver.

use memwarden_protocol::BLOCK_BYTES;

use super::{Out, linear};
use crate::call::{Call, Outcome};
use crate::gpu::Gpu;
use crate::process::Process;
use crate::table::{Class, Kind};

pub fn allocate(call: &Call, out: Out<u64>, bytes: u64) -> Outcome {
    let is_small = (1..=BLOCK_BYTES / 2).contains(&bytes) && !out.is_null();
    let gpu = match Process::sole_gpu() {
        Some(gpu) if is_small && gpu.slot.lease.spend(BLOCK_BYTES) => gpu,
        _ => return linear::allocate(call, out.word(), bytes, Class::Plain),
    };
    let mut ticket = gpu.ticket(bytes, BLOCK_BYTES, BLOCK_BYTES);
    if let Err(error) = call.run() {
        return Err(Gpu::current().map_or(error, |gpu| gpu.explain(error, bytes)));
    }
    let address = out.get().unwrap_or(0);
    if gpu.process.books.with(|books| books.join(address, bytes)).is_some() {
        return Ok(());
    }
    // The driver has the buffer, so the call must not be passed on again.
    let Ok((owner, entry)) = linear::in_context(Kind::Buffer, bytes) else { return Ok(()) };
    if owner.number() != gpu.number() {
        ticket = owner.ticket(bytes, 0, BLOCK_BYTES);
    }
    linear::record(&mut ticket, entry, out.word())
}

pub fn free(call: &Call, address: u64) -> Outcome {
    let books = &Process::charging()?.books;
    let Some(entry) = books.with(|books| books.leave(address)) else {
        return linear::release(call, Kind::Buffer, address, true);
    };
    call.run().inspect_err(|_| _ = books.with(|books| books.add(&entry)))
}
