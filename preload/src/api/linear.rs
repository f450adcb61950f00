//! Plain, pitched and managed buffers, and the steps that arrays share with them.

use memwarden_protocol::BLOCK_BYTES;

use super::{Call, Word, charged, round_up};
use crate::books::Class;
use crate::driver::{self, OUT_OF_MEMORY, SUCCESS, Status};
use crate::gpu::{Gpu, Ticket};
use crate::process::Process;
use crate::table::{Entry, Kind};

/// The pitch on every GPU so far. The driver's answer is what is charged in the end.
const PITCH_BYTES: u64 = 512;

pub fn allocate(call: Call<'_>, out: Word, bytes: u64, class: Class) -> Status {
    buffer(call, out, class, bytes, &|| bytes)
}

pub fn pitched(call: Call<'_>, out: Word, pitch: Word, width: u64, height: u64) -> Status {
    let expected =
        if pitch.is_null() { 0 } else { round_up(width, PITCH_BYTES).saturating_mul(height) };
    buffer(call, out, Class::Video, expected, &|| {
        pitch.get().unwrap_or(width).saturating_mul(height)
    })
}

/// `actual` gives the size once the driver has answered.
fn buffer(
    call: Call<'_>,
    out: Word,
    class: Class,
    expected: u64,
    actual: &dyn Fn() -> u64,
) -> Status {
    if out.is_null() || expected == 0 {
        return call();
    }
    charged(call, Gpu::current(), |(gpu, context)| {
        let run = |ticket| {
            let entry = || Entry {
                kind: Kind::Buffer,
                key: out.get().unwrap_or(0),
                bytes: actual(),
                link: context,
                flag: class == Class::Managed,
                ..Entry::default()
            };
            finish(call, gpu, ticket, out, &entry)
        };
        let blocks = round_up(expected, BLOCK_BYTES);
        if gpu.slot.lease.spend(blocks) {
            return run(gpu.ticket(expected, blocks, BLOCK_BYTES));
        }
        // Only the driver knows whether a small buffer fits in a block that is paid for.
        if expected < BLOCK_BYTES
            && gpu.process.books.with(|books| books.may_fit(gpu.number, class, expected))
        {
            return gpu.private.sharing.with(|()| run(gpu.ticket(expected, 0, BLOCK_BYTES)));
        }
        gpu.reserve(expected, blocks, BLOCK_BYTES).map_or(OUT_OF_MEMORY, run)
    })
}

/// Calls the driver, and records and charges the `made` thing, or else takes it back.
pub(super) fn finish(
    call: Call<'_>,
    gpu: Gpu,
    mut ticket: Ticket,
    out: Word,
    made: &dyn Fn() -> Entry,
) -> Status {
    let status = call();
    if status != SUCCESS {
        drop(ticket);
        return gpu.explain(status);
    }
    let entry = Entry { gpu: gpu.number, ..made() };
    let (stale, cost) =
        gpu.process.books.with(|books| (books.take(entry.kind, entry.key), books.add(entry)));
    if let Some((stale, refund)) = stale {
        // The driver has reused the key, so that one was freed behind our back.
        settle(gpu.process, &stale, |gpu| gpu.refund(0, refund, stale.class()));
    }
    match cost {
        Some(cost) if ticket.cover(cost) => {
            ticket.keep(cost, entry.class());
            return SUCCESS;
        }
        Some(cost) => {
            let refund = gpu.process.books.with(|books| books.take(entry.kind, entry.key));
            // Another thread's buffer may have joined the new block meanwhile, and now keeps it.
            ticket
                .force(cost.saturating_sub(refund.map_or(0, |(_, refund)| refund)), entry.class());
        }
        None => {}
    }
    match entry.kind {
        Kind::Array => driver::cuArrayDestroy(entry.key),
        Kind::Mipmap => driver::cuMipmappedArrayDestroy(entry.key),
        _ => driver::cuMemFree_v2(entry.key),
    };
    out.set(0);
    OUT_OF_MEMORY
}

fn settle(process: &'static Process, entry: &Entry, then: impl FnOnce(Gpu)) {
    if let Some(gpu) = process.gpu(entry.gpu) {
        then(gpu);
    }
}

pub fn free(call: Call<'_>, address: u64) -> Status {
    release(call, Kind::Buffer, address, true)
}

/// Frees a buffer, array or mipmap. `at_once` says whether the driver takes it back in this call.
///
/// The record goes first, because another thread may get the same key as soon as the driver has it.
pub(super) fn release(call: Call<'_>, kind: Kind, key: u64, at_once: bool) -> Status {
    let taken = Process::charging().and_then(|process| {
        let (entry, refund) = process.books.with(|books| books.take(kind, key))?;
        Some((process.gpu(entry.gpu)?, entry, refund))
    });
    let Some((gpu, entry, refund)) = taken else { return call() };
    let _moving = gpu.moving(refund);
    let status = call();
    if status != SUCCESS {
        let again = gpu.process.books.with(|books| books.add(entry));
        gpu.refund(0, refund.saturating_sub(again.unwrap_or(0)), entry.class());
    } else if at_once {
        gpu.refund(entry.bytes, refund, entry.class());
    } else {
        gpu.abandon(refund, entry.class());
    }
    status
}
