//! Follows the driver's books: applies each ioctl that succeeded to the objects.

use aya_ebpf::helpers::bpf_get_current_pid_tgid;
use memwarden_nvidia_abi::{Call, Caller, Effect, Layout, Moment, rm, uvm};
use memwarden_protocol::kernel::{
    Config, Event, HOST_INSTANCE, Memory, Object, counter, process_owner,
};

use crate::maps::{
    CONFIG, MEMORY, PAYERS, RESERVED, bump, entry, entry_or, payers, self_test, swap,
};
use crate::objects::{self, MAPPING_BIT, Select, Sweep};
use crate::task::{self, User};
use crate::{ceiling, usage};

/// The most objects followed in one export or import. The verifier needs a bound.
const LIST_LENGTH: u32 = 8;

/// How much more than was reserved the driver may take, for compression say, without a breach.
const ROUNDING_BYTES: u64 = 2 << 20;

/// Runs when any `ioctl` returns.
#[inline(always)]
pub fn returned(descriptor: u32, request: u32, address: u64, result: i64) {
    let is_rm = rm::may_matter(request);
    if !is_rm && !uvm::may_matter(request) {
        return;
    }
    let Some(config) = CONFIG.get(0) else { return };
    let mut call = Call::default();
    let file = task::file(config, descriptor);
    let node = if is_rm { &config.control } else { &config.uvm };
    // Host memory is pinned through a GPU's node. An escape sent to the wrong node has failed.
    if result == 0 && task::file_is(config, file, node, is_rm) {
        read(config, request, address, &mut call);
    }
    if call.effect != Effect::Nothing {
        apply(&raw const call, file, descriptor);
    }
    ceiling::release_reservation();
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn apply(call: *const Call, file: u64, descriptor: u32) -> u32 {
    // SAFETY: the one caller passes a reference.
    let Some((call, config)) = unsafe { call.as_ref() }.zip(CONFIG.get(0)) else { return 0 };
    let pid = task::pid();
    let mut object = Object { state: Object::FIRM, file, pid, descriptor, ..Object::default() };
    match call.effect {
        Effect::NewRange | Effect::Map | Effect::Unmap | Effect::FreeRange => {
            apply_uvm(call, &mut object);
        }
        _ => apply_rm(config, call, &mut object),
    }
    0
}

#[inline(never)]
fn read(config: &Config, request: u32, address: u64, call: &mut Call) {
    let layout = Layout::of(config.driver_major);
    let outcome = if rm::may_matter(request) {
        if request == rm::request(rm::NV_ESC_RM_FREE, 16)
            && let Some(test) = User.u32_at(address.wrapping_add(8)).ok().and_then(self_test)
        {
            test.returns += 1;
        }
        rm::decode(&User, (layout, Moment::Return), request, address, call)
    } else {
        uvm::decode(&User, layout, request, address, call)
    };
    if outcome.is_err() {
        call.effect = Effect::Nothing;
        task::note_gap(counter::UNREADABLE);
    }
}

/// `object` arrives with its file, process and descriptor set.
#[inline(always)]
fn apply_rm(config: &Config, call: &Call, object: &mut Object) {
    let client = u64::from(call.client);
    let ends_client = call.effect == Effect::Free && call.handle == call.client;
    if call.effect == Effect::NewClient || ends_client {
        // For a new client, this clears what is left of a dead one that had its handle.
        remove_client(client);
    }
    // Anyone's export clears what is left of a dead file that had the same address.
    if ends_client || !(follow_client(call.client, object) || call.effect == Effect::Export) {
        return;
    }
    (object.parent, object.kind) = (call.parent, Object::REFERENCE);
    match call.effect {
        Effect::Free => free(client, call.handle.into()),
        Effect::NewDevice | Effect::NewSubdevice => {
            (object.kind, object.device, object.instance) =
                (Object::PARENT, call.handle, call.index);
            if call.effect == Effect::NewDevice || inherit(client, object) {
                if let Some(root) = objects::find(client, 0) {
                    root.detail = 1;
                }
                objects::store(client, call.handle.into(), object);
            }
        }
        Effect::Allocate | Effect::Pin if inherit(client, object) => {
            let allowed = allocate(call, object);
            if call.effect == Effect::Allocate {
                ceiling::judge(object.memory, allowed);
            }
        }
        Effect::Allocate | Effect::Pin => {
            bump(counter::UNKNOWN_PARENT);
        }
        Effect::Duplicate if inherit(client, object) => {
            let source = (call.source_client.into(), call.source_handle.into());
            share(source.0, source.1, client, call.handle.into(), object);
        }
        Effect::Export | Effect::Import => pass_through_file(config, call, object),
        _ => {}
    }
}

#[inline(never)]
fn remove_client(client: u64) {
    match objects::find(client, 0) {
        Some(root) if root.detail != 0 => Sweep::removing(Select::Holder, client, 0, 0).run(),
        Some(_) => _ = objects::remove(client, 0),
        None => {}
    }
}

/// Whether a client belongs to a tenant. If so, it is firm afterwards, and `object` has its file.
#[inline(always)]
fn follow_client(client: u32, object: &mut Object) -> bool {
    if let Some(root) = objects::find(client.into(), 0) {
        if root.state == Object::DOUBTFUL {
            Sweep::reviving(client.into(), object.pid, object.descriptor).run();
            objects::mark(object);
        }
        (object.file, object.pid, object.descriptor) = (root.file, root.pid, root.descriptor);
        return true;
    }
    add_client(client, object)
}

#[inline(never)]
fn add_client(client: u32, object: &mut Object) -> bool {
    let mut memory = Memory::default();
    let payers = &mut memory.payers;
    payers.owners[0] = process_owner(object.pid);
    task::find_tenants(payers);
    if payers.owners[1] == 0 {
        return false;
    }
    if PAYERS.insert(client, payers, 0).is_err() {
        bump(counter::MAP_FULL);
        return false;
    }
    object.kind = Object::CLIENT;
    objects::store(client.into(), 0, object);
    objects::mark(object);
    ceiling::announce(Event::OPENED, &memory, 0);
    true
}

/// Takes the device and the GPU from the object's parent.
#[inline(never)]
fn inherit(client: u64, object: &mut Object) -> bool {
    let Some(parent) = objects::find(client, object.parent.into()) else { return false };
    (object.device, object.instance) = (parent.device, parent.instance);
    parent.kind == Object::PARENT
}

#[inline(never)]
fn free(client: u64, handle: u64) {
    match objects::find(client, handle).map(|object| object.kind) {
        Some(Object::PARENT) => {
            objects::remove(client, handle);
            Sweep::removing(Select::Below, client, handle, 0).run();
        }
        Some(Object::REFERENCE) => _ = objects::remove(client, handle),
        _ => {}
    }
}

/// Gives `object` its memory, and returns how much of that the entry hook has allowed.
#[inline(never)]
fn allocate(call: &Call, object: &mut Object) -> u64 {
    let Some(payers) = payers(call.client) else { return 0 };
    let instance = if call.effect == Effect::Pin { HOST_INSTANCE } else { object.instance.into() };
    if is_counted(call, instance) {
        return 0;
    }
    let memory = Memory { firm_references: 1, bytes: call.bytes, instance, payers: *payers };
    object.memory = bump(counter::SERIAL);
    if entry_or(&MEMORY, &object.memory, &memory).is_none() {
        return 0;
    }
    // A reservation becomes the charge in one step, so that no racing call sees both.
    let reserved = entry(&RESERVED, &bpf_get_current_pid_tgid())
        .filter(|reserved| {
            reserved.instance == instance && reserved.payers.owners[0] == payers.owners[0]
        })
        .map_or(0, |reserved| swap(&mut reserved.bytes, 0));
    usage::charge(&memory, call.bytes, call.bytes.wrapping_sub(reserved));
    objects::store(call.client.into(), call.handle.into(), object);
    if reserved == 0 { 0 } else { reserved + ROUNDING_BYTES }
}

/// During an upgrade, the other copy of the program may have had this call already.
#[inline(never)]
fn is_counted(call: &Call, instance: u64) -> bool {
    objects::find(call.client.into(), call.handle.into())
        .filter(|known| known.parent == call.parent)
        .and_then(|known| entry(&MEMORY, &known.memory))
        .is_some_and(|known| (known.bytes, known.instance) == (call.bytes, instance))
}

/// Makes a second name for the memory of an object, if that is video memory of a tenant.
#[inline(never)]
fn share(source_holder: u64, source_handle: u64, holder: u64, handle: u64, object: &mut Object) {
    object.memory = objects::find(source_holder, source_handle).map_or(0, |source| source.memory);
    if object.memory != 0 || object.kind == Object::UVM_MAPPING {
        usage::hold(object.memory);
        objects::store(holder, handle, object);
    } else {
        objects::remove(holder, handle);
    }
}

#[inline(never)]
fn pass_through_file(config: &Config, call: &Call, object: &mut Object) {
    let (client, file) = (u64::from(call.client), task::file(config, call.descriptor));
    if call.effect == Effect::Export {
        (object.file, object.pid, object.descriptor) = (file, task::pid(), call.descriptor);
        if payers(call.client).is_some() {
            objects::mark(object);
        }
    } else if !inherit(client, object) {
        return;
    }
    if call.count > LIST_LENGTH {
        task::note_gap(counter::LONG_LIST);
    }
    for item in 0..LIST_LENGTH {
        if item >= call.count {
            break;
        }
        let Ok(handle) = rm::listed(&User, call, item) else {
            task::note_gap(counter::UNREADABLE);
            break;
        };
        let position = u64::from(call.index) + u64::from(item);
        if call.effect == Effect::Export {
            share(client, handle.into(), file, position, object);
        } else if handle != 0 {
            share(file, position, client, handle.into(), object);
        }
    }
}

/// Where a mapping is only partly removed, all of it is dropped: counting too little is made good
/// from NVML, while counting too much could kill.
#[inline(always)]
fn apply_uvm(call: &Call, object: &mut Object) {
    let (file, address) = (object.file, call.address);
    object.detail = call.bytes;
    match call.effect {
        Effect::NewRange | Effect::Map if !task::is_in_tenant() => {}
        Effect::NewRange => {
            object.kind = Object::UVM_RANGE;
            objects::mark(object);
            objects::store(file, address, object);
        }
        Effect::Map => {
            object.kind = Object::UVM_MAPPING;
            objects::mark(object);
            let source = (call.source_client.into(), call.source_handle.into());
            share(source.0, source.1, file, address | MAPPING_BIT, object);
        }
        Effect::Unmap if objects::has_objects(file) => unmap(file, address, call.bytes),
        Effect::FreeRange => {
            if let Some(length) = objects::find(file, address).map(|range| range.detail) {
                objects::remove(file, address);
                unmap(file, address, length);
            }
        }
        _ => {}
    }
}

#[inline(never)]
fn unmap(file: u64, address: u64, length: u64) {
    let first = objects::find(file, address | MAPPING_BIT).map_or(0, |mapping| mapping.detail);
    if first >= length {
        objects::remove(file, address | MAPPING_BIT);
    } else {
        Sweep::removing(Select::Mappings, file, address, address.saturating_add(length)).run();
    }
}
