//! Virtual memory management. Physical memory is charged to its creator, on the GPU that it names,
//! until its last handle is released and its last mapping is gone. An import is never charged.

use memwarden_protocol::page::UNIT_BYTES;

use super::{Call, In, Out, charged, round_up};
use crate::books::Class;
use crate::driver::{self, Device, Handle, OUT_OF_MEMORY, SUCCESS, Status};
use crate::gpu::Gpu;
use crate::process::Process;
use crate::table::{Entry, Kind, Table};

/// How `CUmemAllocationProp` and `CUmemPoolProps` both start.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Properties {
    allocation_type: u32,
    handle_types: u32,
    location_type: u32,
    location: Device,
}

impl Properties {
    /// The device whose memory this is, if it is a device's.
    pub fn device(self) -> Option<Device> {
        const PINNED: u32 = 1;
        const DEVICE: u32 = 1;
        (self.allocation_type == PINNED && self.location_type == DEVICE).then_some(self.location)
    }
}

pub fn create(call: Call<'_>, out: Out<Handle>, asked: u64, properties: In<Properties>) -> Status {
    let device =
        properties.get().and_then(Properties::device).filter(|_| !out.is_null() && asked != 0);
    let Some(device) =
        device.filter(|device| driver::cuDeviceGetUuid(&mut [0; 16], *device).is_some())
    else {
        return call();
    };
    charged(call, Gpu::of_device(device), |gpu| {
        let bytes = round_up(asked, UNIT_BYTES);
        let Some(ticket) = gpu.reserve(asked, bytes, 0) else { return OUT_OF_MEMORY };
        let status = call();
        if status != SUCCESS {
            drop(ticket);
            return gpu.explain(status);
        }
        let key = out.get().unwrap_or(0);
        let entry = Entry {
            kind: Kind::Physical,
            key,
            bytes,
            gpu: gpu.number,
            references: 1,
            ..Entry::default()
        };
        // A handle that is in use again while its old memory is still mapped cannot be followed.
        if gpu.process.books.with(|books| {
            books.table.get(Kind::Physical, key).is_none() && books.table.insert(entry)
        }) {
            ticket.keep(bytes, Class::Video);
        } else {
            ticket.hand_over(bytes);
        }
        SUCCESS
    })
}

/// Calls the driver, and changes the records if it succeeded.
fn noted(call: Call<'_>, note: impl FnOnce(&mut Table) -> Option<()>) -> Status {
    let status = call();
    if let Some(process) = Process::charging().filter(|_| status == SUCCESS) {
        process.books.with(|books| note(&mut books.table));
    }
    status
}

pub fn retain(call: Call<'_>, out: Out<Handle>) -> Status {
    noted(call, |table| table.get(Kind::Physical, out.get()?).map(|memory| memory.references += 1))
}

/// After an export or a multicast binding, others may keep the memory alive.
pub fn share(call: Call<'_>, handle: Handle) -> Status {
    noted(call, |table| table.get(Kind::Physical, handle).map(|memory| memory.flag = true))
}

/// Mappings of imported memory are recorded too, so that [`unmap`] can step over them.
pub fn map(call: Call<'_>, address: u64, bytes: u64, handle: Handle) -> Status {
    noted(call, |table| {
        let is_ours = table.get(Kind::Physical, handle).is_some();
        let mapping = Entry {
            kind: Kind::Mapping,
            key: address,
            bytes,
            link: handle,
            flag: is_ours,
            ..Entry::default()
        };
        table
            .insert(mapping)
            .then(|| table.get(Kind::Physical, handle).map(|memory| memory.references += 1))?
    })
}

/// Drops one reference, and returns the record if that was the last.
fn let_go(table: &mut Table, handle: Handle) -> Option<Entry> {
    let memory = table.get(Kind::Physical, handle)?;
    memory.references -= 1;
    if memory.references == 0 { table.remove(Kind::Physical, handle) } else { None }
}

fn refund(process: &'static Process, memory: Entry) {
    let Some(gpu) = process.gpu(memory.gpu) else { return };
    let _moving = gpu.moving(memory.bytes);
    if memory.flag {
        gpu.abandon(memory.bytes, Class::Video);
    } else {
        gpu.refund(memory.bytes, memory.bytes, Class::Video);
    }
}

/// The record goes first, because another thread may get the same handle as soon as the driver has it.
pub fn release(call: Call<'_>, handle: Handle) -> Status {
    let Some(process) = Process::charging() else { return call() };
    let last = process.books.with(|books| let_go(&mut books.table, handle));
    let _moving = last.and_then(|memory| Some(process.gpu(memory.gpu)?.moving(memory.bytes)));
    let status = call();
    match last {
        Some(memory) => refund(process, Entry { flag: memory.flag || status != SUCCESS, ..memory }),
        None if status != SUCCESS => {
            process.books.with(|books| {
                books.table.get(Kind::Physical, handle).map(|memory| memory.references += 1)
            });
        }
        None => {}
    }
    status
}

/// One call may cover several mappings that lie end to end.
pub fn unmap(call: Call<'_>, start: u64, bytes: u64) -> Status {
    let Some(process) = Process::charging() else { return call() };
    let first = process.books.with(|books| {
        let handle = books.table.get(Kind::Mapping, start)?.link;
        books.table.get(Kind::Physical, handle).map(|memory| memory.gpu)
    });
    let _moving = first.and_then(|number| process.gpu(number)).map(|gpu| gpu.moving(bytes));
    let status = call();
    let mut address = start;
    while status == SUCCESS && address.wrapping_sub(start) < bytes {
        let step = process.books.with(|books| {
            let mapping = books.table.remove(Kind::Mapping, address)?;
            Some((
                mapping.bytes,
                mapping.flag.then(|| let_go(&mut books.table, mapping.link)).flatten(),
            ))
        });
        let Some((length, last)) = step else { break };
        if let Some(memory) = last {
            refund(process, memory);
        }
        address = address.wrapping_add(length);
    }
    status
}
