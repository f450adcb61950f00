//! The lifetime of the objects that name video memory.
//!
//! One object is found by its key. What a parent, a file or a process takes with it is found by a
//! [`Sweep`] over all objects, which is rare, and which markers spare everyone who has none.

use core::ffi::c_void;

use aya_ebpf::helpers::bpf_for_each_map_elem;
use memwarden_protocol::kernel::{Object, ObjectKey, process_owner};

use crate::maps::{OBJECTS, PAYERS, entry, entry_or, swap};
use crate::{low, task, usage};

/// The handle of the marker that stands for a whole process or file.
const WHOLE: u64 = u64::MAX;

/// Keeps a UVM mapping's key apart from that of the range at the same address.
pub const MAPPING_BIT: u64 = 1;

#[derive(Clone, Copy)]
#[repr(u32)]
pub enum Select {
    /// All of the holder `subject`.
    Holder,
    /// What lies below the handle `from` in the client `subject`.
    Below,
    /// The mappings of the file `subject` that touch the addresses `from..to`.
    Mappings,
    /// All that the file `subject` holds.
    File,
    /// All that the process `subject` reaches through the descriptors `from..=to`.
    Descriptors,
    /// The names of memory that the process `subject` has.
    Memory,
    All,
}

/// Puts the selected objects into `state`.
pub struct Sweep {
    pub select: Select,
    pub subject: u64,
    pub from: u64,
    pub to: u64,
    pub state: u64,
}

impl Sweep {
    #[inline(always)]
    pub fn removing(select: Select, subject: u64, from: u64, to: u64) -> Self {
        Self { select, subject, from, to, state: Object::GONE }
    }

    /// Makes a client's objects firm again, now that `pid` has used it through `descriptor`.
    #[inline(always)]
    pub fn reviving(client: u64, pid: u32, descriptor: u32) -> Self {
        let (from, to) = (pid.into(), descriptor.into());
        Self { select: Select::Holder, subject: client, from, to, state: Object::FIRM }
    }

    /// For a process that has closed the descriptors `first..=last`.
    #[inline(always)]
    pub fn doubting(pid: u32, first: u32, last: u32) -> Self {
        let (subject, from, to) = (pid.into(), first.into(), last.into());
        Self { select: Select::Descriptors, subject, from, to, state: Object::DOUBTFUL }
    }

    #[inline(always)]
    pub fn run(&self) {
        sweep(self.select, self.subject, self.from, self.to, self.state);
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn sweep(select: Select, subject: u64, from: u64, to: u64, state: u64) -> u32 {
    let mut sweep = Sweep { select, subject, from, to, state };
    let map = (&raw const OBJECTS).cast_mut().cast();
    // SAFETY: `visit` has the helper's callback type for this map and this context.
    unsafe { bpf_for_each_map_elem(map, visit as *mut c_void, (&raw mut sweep).cast(), 0) };
    0
}

#[inline(never)]
extern "C" fn visit(_: *mut c_void, key: &ObjectKey, object: &mut Object, sweep: &Sweep) -> u64 {
    let held = key.holder == sweep.subject;
    let selected = match sweep.select {
        Select::Holder => held,
        Select::Below => {
            held && (object.parent == low(sweep.from) || object.device == low(sweep.from))
        }
        Select::Mappings => {
            let start = key.handle & !MAPPING_BIT;
            held && object.kind == Object::UVM_MAPPING
                && start < sweep.to
                && start.wrapping_add(object.detail) > sweep.from
        }
        Select::File => object.file == sweep.subject,
        Select::Descriptors => {
            u64::from(object.pid) == sweep.subject
                && (sweep.from..=sweep.to).contains(&object.descriptor.into())
        }
        Select::Memory => u64::from(object.pid) == sweep.subject && object.memory != 0,
        Select::All => true,
    };
    if selected {
        if sweep.state == Object::FIRM {
            (object.pid, object.descriptor) = (low(sweep.from), low(sweep.to));
        }
        change(key, object, if object.kind == Object::MARKER { Object::GONE } else { sweep.state });
    }
    0
}

/// The swap decides which of two racing CPUs settles the object's memory.
#[inline(always)]
fn change(key: &ObjectKey, object: &mut Object, state: u64) {
    let (memory, kind) = (object.memory, object.kind);
    let before = swap(&mut object.state, state);
    if before == state || before == Object::GONE {
        return;
    }
    if before == Object::FIRM {
        usage::let_go(memory, state);
    } else if state == Object::FIRM {
        usage::hold(memory);
    }
    if state == Object::GONE {
        if kind == Object::CLIENT {
            let _ = PAYERS.remove(low(key.holder));
        }
        let _ = OBJECTS.remove(key);
    }
}

#[inline(always)]
pub fn find(holder: u64, handle: u64) -> Option<&'static mut Object> {
    entry(&OBJECTS, &ObjectKey { holder, handle })
}

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn remove(holder: u64, handle: u64) -> u32 {
    let key = ObjectKey { holder, handle };
    if let Some(object) = entry(&OBJECTS, &key) {
        change(&key, object, Object::GONE);
    }
    0
}

/// Stores a firm object in place of any under that key. The caller has counted its reference,
/// which is given up if the map is full.
#[inline(never)]
pub fn store(holder: u64, handle: u64, object: &Object) {
    remove(holder, handle);
    if entry_or(&OBJECTS, &ObjectKey { holder, handle }, object).is_none() {
        usage::let_go(object.memory, Object::GONE);
    }
}

/// Notes that the process, descriptor and file of `object` have objects.
#[inline(always)]
pub fn mark(object: &Object) {
    put_markers(object.file, object.pid, object.descriptor);
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn put_markers(file: u64, pid: u32, descriptor: u32) -> u32 {
    let (state, kind) = (Object::FIRM, Object::MARKER);
    let mut marker = Object { state, kind, file, pid, descriptor, ..Object::default() };
    put_marker(file, WHOLE, &marker);
    put_marker(process_owner(pid), descriptor.into(), &marker);
    (marker.file, marker.descriptor) = (0, u32::MAX);
    put_marker(process_owner(pid), WHOLE, &marker);
    0
}

#[inline(always)]
fn put_marker(holder: u64, handle: u64, marker: &Object) {
    let key = ObjectKey { holder, handle };
    if entry(&OBJECTS, &key).is_none() {
        entry_or(&OBJECTS, &key, marker);
    }
}

/// The `trace` gate cannot tell whether this was the file's last reference.
#[inline(always)]
pub fn descriptor_closed(descriptor: u32) {
    doubt(descriptor.into(), descriptor, descriptor);
}

#[inline(always)]
pub fn descriptors_closed(first: u32, last: u32) {
    doubt(WHOLE, first, last);
}

#[inline(never)]
fn doubt(marker: u64, first: u32, last: u32) {
    let pid = task::pid();
    if find(process_owner(pid), marker).is_none() {
        return;
    }
    // `close_range(n, ~0)` leaves the process's own marker alone.
    let last = if first == 0 { last } else { last.min(u32::MAX - 1) };
    Sweep::doubting(pid, first, last).run();
}

#[inline(always)]
pub fn has_objects(file: u64) -> bool {
    find(file, WHOLE).is_some()
}
