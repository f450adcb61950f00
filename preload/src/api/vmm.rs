//! Virtual memory management. Physical memory is charged to its creator, on the GPU that it names,
//! until its last handle is released and its last mapping is gone. An import is never charged.
//!
//! Even then an export, a multicast binding or a sparse array may keep it alive. So it never
//! refills the lease: the other witnesses count it for as long as they see it.

use super::place::{Place, Properties};
use super::{In, Out, linear};
use crate::call::{Call, Outcome, Stop, pass_unless};
use crate::driver::Handle;
use crate::process::Process;
use crate::table::{Entry, Kind};

pub fn create(call: &Call, out: Out<Handle>, bytes: u64, properties: In<Properties>) -> Outcome {
    let place = properties.get().ok_or(Stop::PASS)?.place();
    pass_unless(!out.is_null() && bytes != 0 && !matches!(place, Place::Managed(_)))?;
    let memory = Entry { references: 1, ..Entry::new(Kind::Physical, 0, bytes) };
    linear::whole(call, place.gpu()?, memory, out.word())
}

/// Adds a reference to memory, and says whether that is ours.
fn hold(process: &Process, handle: Handle) -> bool {
    process.books.with(|books| {
        books.table.get(Kind::Physical, handle).map(|memory| memory.references += 1).is_some()
    })
}

/// Drops a reference, and with the last one the charge.
fn let_go(process: &Process, handle: Handle) {
    let last = process.books.with(|books| {
        let memory = books.table.get(Kind::Physical, handle)?;
        memory.references -= 1;
        if memory.references == 0 { books.take(Kind::Physical, handle) } else { None }
    });
    if let Some((memory, refund)) = &last {
        linear::settle(process, memory, *refund, false);
    }
}

pub fn retain(call: &Call, out: Out<Handle>) -> Outcome {
    let process = Process::charging()?;
    call.run()?;
    hold(process, out.get().unwrap_or(0));
    Ok(())
}

/// The record goes first, because another thread may get the same handle as soon as the driver has
/// it. If the driver then fails, the other witnesses go on counting the memory.
pub fn release(_: &Call, handle: Handle) -> Outcome {
    let_go(Process::charging()?, handle);
    Err(Stop::PASS)
}

/// Mappings of imported memory are recorded too, so that [`unmap`] can step over them.
pub fn map(call: &Call, address: u64, bytes: u64, handle: Handle) -> Outcome {
    let process = Process::charging()?;
    call.run()?;
    let link = if hold(process, handle) { handle } else { 0 };
    process.note(&Entry { link, ..Entry::new(Kind::Mapping, address, bytes) });
    Ok(())
}

/// One call may cover several mappings that lie end to end.
pub fn unmap(call: &Call, start: u64, bytes: u64) -> Outcome {
    let process = Process::charging()?;
    let first = process.look_up(Kind::Mapping, start).ok_or(Stop::PASS)?;
    let gpu =
        process.look_up(Kind::Physical, first.link).and_then(|memory| process.gpu(memory.gpu));
    let _moving = gpu.map(|gpu| gpu.moving(bytes));
    call.run()?;
    let mut done = 0;
    while done < bytes
        && let Some(mapping) = process.forget(Kind::Mapping, start.wrapping_add(done))
    {
        let_go(process, mapping.link);
        done = done.saturating_add(mapping.bytes);
    }
    Ok(())
}
