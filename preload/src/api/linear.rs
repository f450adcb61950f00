//! Plain, pitched and managed buffers, and the steps that every other allocation shares with them.

use core::sync::atomic::Ordering::Relaxed;

use memwarden_protocol::{BLOCK_BYTES, message};

use super::{Word, round_up};
use crate::call::{Call, Outcome, Stop, pass_unless};
use crate::driver;
use crate::gpu::{Gpu, Ticket};
use crate::process::Process;
use crate::table::{Class, Entry, Kind};
use crate::watch;

/// The pitch on every GPU so far. The driver's answer is what is charged in the end.
const PITCH_BYTES: u64 = 512;

/// The record of something that is made in the calling thread's context, and that context's GPU.
pub fn in_context(kind: Kind, bytes: u64) -> Result<(&'static Gpu, Entry), Stop> {
    pass_unless(bytes != 0)?;
    let (gpu, link) = (Gpu::current()?, driver::get(driver::cuCtxGetCurrent).unwrap_or(0));
    Ok((gpu, Entry { link, home: gpu.number() + 1, ..Entry::new(kind, 0, bytes) }))
}

pub fn allocate(call: &Call, out: Word, bytes: u64, class: Class) -> Outcome {
    let (gpu, entry) = in_context(Kind::Buffer, bytes)?;
    buffer(call, gpu, Entry { class, ..entry }, out, None)
}

pub fn pitched(call: &Call, out: Word, pitch: Word, width: u64, height: u64) -> Outcome {
    pass_unless(!pitch.is_null())?;
    let (gpu, entry) =
        in_context(Kind::Buffer, round_up(width, PITCH_BYTES).saturating_mul(height))?;
    buffer(call, gpu, entry, out, Some((pitch, height)))
}

/// `rows` has where the driver writes the pitch, and how many rows there are.
pub fn buffer(
    call: &Call,
    gpu: &Gpu,
    mut entry: Entry,
    out: Word,
    rows: Option<(Word, u64)>,
) -> Outcome {
    pass_unless(!out.is_null())?;
    if entry.class == Class::Managed {
        gpu.uses_managed.store(true, Relaxed);
    }
    let (asked, blocks) = (entry.bytes, round_up(entry.bytes, BLOCK_BYTES));
    let may_fit =
        || gpu.process.books.with(|books| books.may_fit(gpu.number(), entry.class, asked));
    let (reserved, _sharing) = if gpu.slot.lease.spend(blocks) {
        (blocks, None)
    } else if asked < BLOCK_BYTES && may_fit() {
        // Only the driver knows whether a small buffer fits in a block that is paid for.
        (0, Some(gpu.sharing.hold()))
    } else {
        (gpu.acquire_exactly(asked, blocks)?, None)
    };
    let mut ticket = gpu.ticket(asked, reserved, BLOCK_BYTES);
    ticket.run(call)?;
    if let Some((pitch, height)) = rows {
        entry.bytes = pitch.get().unwrap_or(0).saturating_mul(height);
    }
    record(&mut ticket, entry, out)
}

/// Allocates something whose charge is known beforehand.
pub fn whole(call: &Call, gpu: &Gpu, entry: Entry, out: Word) -> Outcome {
    let mut ticket = gpu.ticket(entry.bytes, gpu.acquire_exactly(entry.bytes, entry.rounded())?, 0);
    ticket.run(call)?;
    record(&mut ticket, entry, out)
}

/// Records and charges what the driver has made and put in `out`, or else takes it back.
pub fn record(ticket: &mut Ticket<'_>, mut entry: Entry, out: Word) -> Outcome {
    let gpu = ticket.gpu();
    (entry.key, entry.gpu) = (out.get().unwrap_or(entry.key), gpu.number());
    let (stale, cost) =
        gpu.process.books.with(|books| (books.take(entry.kind, entry.key), books.add(&entry)));
    if let Some((stale, refund)) = &stale {
        // The driver has reused the key, so that one was let go behind our back.
        settle(&gpu.process, stale, *refund, false);
    }
    match cost {
        Some(cost) if ticket.cover(cost) => {
            ticket.keep(cost, entry.class);
            gpu.report(message::Kind::ALLOCATED, entry.bytes);
            return Ok(());
        }
        Some(cost) => {
            let refund = gpu.process.books.with(|books| books.take(entry.kind, entry.key));
            // Another thread's buffer may have joined the new block meanwhile, and now keeps it.
            ticket.force(cost.saturating_sub(refund.map_or(0, |(_, refund)| refund)), entry.class);
        }
        None => {}
    }
    let free = match entry.kind {
        Kind::Array => driver::cuArrayDestroy,
        Kind::Mipmap => driver::cuMipmappedArrayDestroy,
        Kind::Pinned => driver::cuMemFreeHost,
        Kind::Registered => driver::cuMemHostUnregister,
        Kind::Physical => driver::cuMemRelease,
        _ => driver::cuMemFree_v2,
    };
    free(entry.key);
    out.set(0);
    Err(Stop::REFUSED)
}

/// Refunds something that is out of the books. `at_once` says that the driver surely has it back.
pub fn settle(process: &Process, entry: &Entry, refund: u64, at_once: bool) {
    let Some(gpu) = process.gpu(entry.gpu) else { return };
    let _moving = gpu.moving(refund);
    if at_once && !entry.hides_in_a_block() {
        gpu.refund(refund, entry.class);
    } else {
        gpu.abandon(refund, entry.class);
    }
    gpu.report(message::Kind::FREED, entry.bytes);
    if entry.kind == Kind::Registered {
        watch::end(gpu, entry);
    }
}

/// Frees something. `at_once` says whether the driver takes it back in this call.
///
/// The record goes first, because another thread may get the same key as soon as the driver has it.
pub fn release(call: &Call, kind: Kind, key: u64, at_once: bool) -> Outcome {
    let process = Process::charging()?;
    let (entry, refund) = process.books.with(|books| books.take(kind, key)).ok_or(Stop::PASS)?;
    let gpu = process.gpu(entry.gpu).ok_or(Stop::PASS)?;
    let _moving = gpu.moving(refund);
    let outcome = call.run();
    if outcome.is_ok() {
        settle(process, &entry, refund, at_once);
    } else {
        let again = process.books.with(|books| books.add(&entry));
        gpu.refund(refund.saturating_sub(again.unwrap_or(0)), entry.class);
    }
    outcome
}
