//! Contexts and modules. Only the other witnesses see their size, so the monitor measures it.

use core::sync::atomic::Ordering::SeqCst;

use memwarden_protocol::message::{Kind, Verdict};

use super::{Call, Out, charged, pool};
use crate::authority;
use crate::books::Class;
use crate::driver::{self, Device, Handle, OUT_OF_MEMORY, SUCCESS, Status};
use crate::gpu::Gpu;
use crate::process::Process;
use crate::table::{self, Entry};

/// Asks, creates, and asks again now that the size is known. `undo` takes the context back.
fn admit(call: Call<'_>, gpu: Gpu, out: Out<Handle>, undo: &dyn Fn(Handle)) -> Status {
    let ask = |kind| authority::ask(gpu, kind, 0).verdict == Verdict::GRANTED;
    if !ask(Kind::CONTEXT_BEGIN) {
        return OUT_OF_MEMORY;
    }
    let mut status = gpu.explain(call());
    if status == SUCCESS {
        if ask(Kind::CONTEXT_CREATED) {
            gpu.slot.contexts.fetch_add(1, SeqCst);
            return SUCCESS;
        }
        undo(out.get().unwrap_or(0));
        out.set(0);
        status = OUT_OF_MEMORY;
    }
    ask(Kind::CONTEXT_ABANDONED);
    status
}

/// Refunds what died with a context. `None` is the primary one.
fn ended(gpu: Gpu, context: Option<Handle>) {
    let [video, managed] = gpu.process.books.with(|books| {
        let refunds = books.take_context(gpu.number, context);
        books.table.remove(table::Kind::Context, context.unwrap_or(0));
        refunds
    });
    let moving = gpu.moving(video);
    gpu.refund(video, video, Class::Video);
    gpu.refund(managed, managed, Class::Managed);
    drop(moving);
    pool::publish(gpu);
    authority::ask(gpu, Kind::MEASURE, 0);
}

pub fn create(call: Call<'_>, out: Out<Handle>, device: Device) -> Status {
    if out.is_null() || driver::get(|uuid| driver::cuDeviceGetUuid(uuid, device)).is_none() {
        return call();
    }
    charged(call, Gpu::of_device(device), |gpu| {
        let status = admit(call, gpu, out, &|context| _ = driver::cuCtxDestroy_v2(context));
        if let Some(key) = (status == SUCCESS).then(|| out.get()).flatten() {
            let entry =
                Entry { kind: table::Kind::Context, key, gpu: gpu.number, ..Entry::default() };
            gpu.process.books.with(|books| books.table.insert(entry));
        }
        status
    })
}

pub fn destroy(call: Call<'_>, context: Handle) -> Status {
    end(call, context, &|| true)
}

/// `cuCtxDetach` destroys the current context only with its last reference.
pub fn detach(call: Call<'_>, context: Handle) -> Status {
    end(call, context, &|| driver::get(driver::cuCtxGetCurrent) != Some(context))
}

fn end(call: Call<'_>, context: Handle, is_gone: &dyn Fn() -> bool) -> Status {
    let gpu = Process::charging().and_then(|process| {
        process.gpu(
            process
                .books
                .with(|books| books.table.get(table::Kind::Context, context).map(|e| e.gpu))?,
        )
    });
    let status = call();
    if let Some(gpu) = gpu.filter(|_| status == SUCCESS && is_gone()) {
        gpu.slot.contexts.fetch_sub(1, SeqCst);
        ended(gpu, Some(context));
    }
    status
}

fn primary_is_active(device: Device) -> Option<bool> {
    driver::get(|active| driver::cuDevicePrimaryCtxGetState(device, &mut 0, active))
        .map(|active| active != 0)
}

pub fn retain_primary(call: Call<'_>, out: Out<Handle>, device: Device) -> Status {
    if out.is_null() || primary_is_active(device).is_none() {
        return call();
    }
    charged(call, Gpu::of_device(device), |gpu| {
        gpu.private.primary.with(|counted| {
            if primary_is_active(device) == Some(true) {
                return call();
            }
            let status =
                admit(call, gpu, out, &|_| _ = driver::cuDevicePrimaryCtxRelease_v2(device));
            if status == SUCCESS && core::mem::replace(counted, true) {
                gpu.slot.contexts.fetch_sub(1, SeqCst);
            }
            status
        })
    })
}

/// Releases the primary context, or resets it, which frees its memory whoever still retains it.
pub fn end_primary(call: Call<'_>, device: Device, resets: bool) -> Status {
    let Some(gpu) = Process::charging().and_then(|process| process.gpu_of_device(device)) else {
        return call();
    };
    gpu.private.primary.with(|counted| {
        let status = call();
        if status == SUCCESS && (resets || primary_is_active(device) == Some(false)) {
            gpu.slot.contexts.fetch_sub(core::mem::take(counted).into(), SeqCst);
            ended(gpu, None);
        }
        status
    })
}

/// A module cannot be refused beforehand, but the next grant must know of it.
pub fn load_module(call: Call<'_>) -> Status {
    let status = call();
    let Ok((gpu, _)) = Gpu::current() else { return status };
    if status == SUCCESS {
        authority::ask(gpu, Kind::MEASURE, 0);
    }
    gpu.explain(status)
}
