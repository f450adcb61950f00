//! Contexts and modules. Only the other witnesses see their size, so the monitor measures it.

use core::sync::atomic::Ordering::SeqCst;

use memwarden_protocol::message::Kind;

use super::{Out, linear};
use crate::call::{Call, Outcome, Stop, pass_unless};
use crate::driver::{self, Device, Handle};
use crate::gpu::Gpu;
use crate::pools;
use crate::process::Process;
use crate::table::{self, Entry};

#[derive(Clone, Copy)]
pub enum Sort {
    Plain,
    Primary,
    /// A share of the primary context, which it retains.
    Green,
}

fn admit(call: &Call, gpu: &Gpu, out: Out<Handle>, sort: Sort) -> Outcome {
    gpu.process.note_context_on(gpu);
    gpu.slot.making.fetch_add(1, SeqCst);
    let outcome = make(call, gpu, out, sort);
    gpu.slot.making.fetch_sub(1, SeqCst);
    outcome
}

/// Asks, creates, and asks again now that the size is known.
fn make(call: &Call, gpu: &Gpu, out: Out<Handle>, sort: Sort) -> Outcome {
    if !gpu.ask(Kind::CONTEXT_BEGIN, 0) {
        return Err(Stop::REFUSED);
    }
    let error = match call.run() {
        Err(error) => gpu.explain(error, 0),
        Ok(()) if gpu.ask(Kind::CONTEXT_CREATED, 0) => {
            gpu.slot.contexts.fetch_add(1, SeqCst);
            return Ok(());
        }
        Ok(()) => {
            let context = out.get().unwrap_or(0);
            match sort {
                Sort::Plain => driver::cuCtxDestroy_v2(context),
                Sort::Primary => driver::cuDevicePrimaryCtxRelease_v2(gpu.device()),
                Sort::Green => driver::cuGreenCtxDestroy(context),
            };
            out.set(0);
            Stop::REFUSED
        }
    };
    gpu.ask(Kind::CONTEXT_ABANDONED, 0);
    Err(error)
}

/// Refunds what died with a context. Zero is the primary one.
fn ended(gpu: &Gpu, context: Handle, was_counted: bool) {
    gpu.slot.contexts.fetch_sub(was_counted.into(), SeqCst);
    let mut position = 0;
    while let Some((entry, refund)) = gpu
        .process
        .books
        .with(|books| books.take_from_context(gpu.number(), context, &mut position))
    {
        linear::settle(&gpu.process, &entry, refund, true);
    }
    gpu.process.forget(table::Kind::Context, context);
    pools::publish(gpu);
    gpu.ask(Kind::MEASURE, 0);
}

pub fn create(call: &Call, out: Out<Handle>, device: Device) -> Outcome {
    pass_unless(!out.is_null())?;
    let gpu = Process::gpu_of_device(device)?;
    admit(call, gpu, out, Sort::Plain)?;
    let context = Entry::new(table::Kind::Context, out.get().unwrap_or(0), 0);
    gpu.process.note(&Entry { gpu: gpu.number(), ..context });
    Ok(())
}

/// `cuCtxDetach` destroys the current context only with its last reference.
pub fn destroy(call: &Call, context: Handle, detaches: bool) -> Outcome {
    let process = Process::charging()?;
    let known = process.look_up(table::Kind::Context, context);
    let gpu = known.and_then(|known| process.gpu(known.gpu)).ok_or(Stop::PASS)?;
    call.run()?;
    if !detaches || driver::get(driver::cuCtxGetCurrent) != Some(context) {
        ended(gpu, context, true);
    }
    Ok(())
}

fn primary_is_active(gpu: &Gpu) -> bool {
    let mut active = 0;
    driver::cuDevicePrimaryCtxGetState(gpu.device(), &mut 0, &mut active);
    active != 0
}

pub fn retain_primary(call: &Call, out: Out<Handle>, device: Device, sort: Sort) -> Outcome {
    pass_unless(!out.is_null())?;
    let gpu = Process::gpu_of_device(device)?;
    gpu.primary.with(|counted| {
        if primary_is_active(gpu) {
            return call.run();
        }
        admit(call, gpu, out, sort)?;
        gpu.slot.contexts.fetch_sub(core::mem::replace(counted, true).into(), SeqCst);
        Ok(())
    })
}

/// Releases the primary context, or resets it, which frees its memory whoever still retains it.
pub fn end_primary(call: &Call, device: Device, resets: bool) -> Outcome {
    Process::charging()?;
    let gpu = Process::gpu_of_device(device)?;
    gpu.primary.with(|counted| {
        call.run()?;
        if resets || !primary_is_active(gpu) {
            ended(gpu, 0, core::mem::take(counted));
        }
        Ok(())
    })
}

/// It may have been the last to retain a primary context.
pub fn destroy_green(call: &Call) -> Outcome {
    call.run()?;
    for gpu in Process::gpus() {
        gpu.primary.with(|counted| {
            if *counted && !primary_is_active(gpu) {
                ended(gpu, 0, core::mem::take(counted));
            }
        });
    }
    Ok(())
}

/// A module, or a larger stack or heap for kernels. It cannot be refused beforehand, but the next
/// grant must know of it.
pub fn enlarge(call: &Call) -> Outcome {
    let gpu = Gpu::current().or(Err(Stop::PASS))?;
    call.run().map_err(|error| gpu.explain(error, 0))?;
    gpu.ask(Kind::MEASURE, 0);
    Ok(())
}
