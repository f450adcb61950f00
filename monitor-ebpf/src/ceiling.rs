//! Holds tenants to their ceilings: by refusing on entry, or by a signal on return.

use aya_ebpf::helpers::{bpf_get_current_pid_tgid, bpf_send_signal};
use memwarden_nvidia_abi::{Call, Effect, Layout, Moment, rm};
use memwarden_protocol::kernel::{Event, MAX_NESTING, Memory, Object, Scope, counter};

use crate::maps::{
    BOUNDS, CONFIG, PAYERS, RESERVED, USAGE, bump, emit, entry, entry_or, self_test,
};
use crate::task::{self, User};
use crate::{low, objects, usage};

/// No card is this large, and sums of sizes below it cannot overflow.
const ABSURD_BYTES: u64 = 1 << 46;

/// Runs before the driver. Whatever cannot be understood here goes through, and is judged on
/// return, when the driver has faulted its pages in.
#[inline(always)]
pub fn admits(file: u64, request: u32, address: u64) -> bool {
    let Some(config) = CONFIG.get(0) else { return true };
    if !rm::may_matter(request) || !task::file_is(config, file, &config.control) {
        return true;
    }
    let mut call = Call::default();
    let how = (Layout::of(config.driver_major), Moment::Entry);
    if rm::decode(&User, how, request, address, &mut call).is_err() {
        return true;
    }
    match call.effect {
        Effect::Free => self_test(call.handle).is_none_or(|test| test.refuse == 0),
        Effect::Allocate if call.bytes < ABSURD_BYTES => reserve(&call),
        _ => true,
    }
}

#[inline(never)]
fn reserve(call: &Call) -> bool {
    release_reservation();
    let Some(payers) = entry(&PAYERS, &call.client) else { return true };
    let Some(parent) = objects::find(call.client.into(), call.parent.into()) else { return true };
    if parent.kind != Object::PARENT {
        return true;
    }
    let instance = parent.instance.into();
    let memory = Memory { firm_references: 0, bytes: call.bytes, instance, payers: *payers };
    // Looking first keeps a hopeless request from crowding out, for a moment, one that fits.
    if refuses(&memory, memory.bytes) {
        return false;
    }
    if entry_or(&RESERVED, &bpf_get_current_pid_tgid(), &memory).is_none() {
        return true;
    }
    // The add is atomic, so of two racing calls the later one sees both.
    usage::adjust(&memory, 0, memory.bytes);
    let refused = refuses(&memory, 0);
    if refused {
        release_reservation();
    }
    !refused
}

/// Gives back what the calling thread has reserved and not turned into a charge.
#[inline(never)]
pub fn release_reservation() {
    let thread = bpf_get_current_pid_tgid();
    if let Some(memory) = entry(&RESERVED, &thread) {
        if memory.bytes != 0 {
            usage::adjust(memory, 0, memory.bytes.wrapping_neg());
        }
        let _ = RESERVED.remove(thread);
    }
}

/// Whether the claims, with `more` on top, pass both the process's bound and a tenant's.
#[inline(never)]
fn refuses(memory: &Memory, more: u64) -> bool {
    for level in 0..=MAX_NESTING {
        let scope = Scope { owner: memory.payers.owners[level], instance: memory.instance };
        let (bytes, claimed) = entry(&USAGE, &scope).map_or((0, 0), |now| (now.bytes, now.claimed));
        let Some(bound) = entry(&BOUNDS, &scope) else { continue };
        let over = claimed.wrapping_add(more).cast_signed() > bound.bytes.cast_signed();
        if level == 0 && !over {
            return false;
        }
        if level > 0 && over && bound.signal != 0 {
            announce(Event::REFUSED, memory, scope.owner, bytes);
            return true;
        }
    }
    false
}

/// Runs after `memory` was charged. `allowed` says that the entry hook has passed it already.
#[inline(never)]
pub fn judge(memory: &Memory, allowed: bool) {
    let mut breached = false;
    for level in 0..=MAX_NESTING {
        let scope = Scope { owner: memory.payers.owners[level], instance: memory.instance };
        let Some(bound) = entry(&BOUNDS, &scope) else { continue };
        let bytes = entry(&USAGE, &scope).map_or(0, |now| now.bytes);
        let over = bytes.cast_signed() > bound.bytes.cast_signed();
        if level == 0 && !over {
            return;
        }
        if level > 0 && over && !(allowed && bound.signal != 0) {
            breached = true;
            announce(Event::BREACHED, memory, scope.owner, bytes);
            // SAFETY: the helper has no precondition. The signal lands before user code runs again.
            if bound.signal != 0 && unsafe { bpf_send_signal(low(bound.signal)) } != 0 {
                bump(counter::SIGNAL_FAILED);
            }
        }
    }
    if !breached {
        announce(Event::GREW, memory, 0, 0);
    }
}

#[inline(never)]
pub fn announce(kind: u32, memory: &Memory, breached: u64, total: u64) {
    emit(&Event {
        kind,
        instance: low(memory.instance),
        pid: low(memory.payers.owners[0]),
        caller: task::pid(),
        host_caller: bpf_get_current_pid_tgid() >> 32,
        tenant: memory.payers.owners[1],
        breached,
        bytes: memory.bytes,
        total,
    });
}
