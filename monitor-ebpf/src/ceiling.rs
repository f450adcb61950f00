//! Holds tenants to their ceilings: by refusing on entry, or by a signal on return.

use aya_ebpf::helpers::{bpf_get_current_pid_tgid, bpf_send_signal};
use memwarden_nvidia_abi::{Call, Effect, Layout, Moment, rm, uvm};
use memwarden_protocol::kernel::{Event, MAX_NESTING, Memory, Object, Scope, counter};

use crate::maps::{
    BOUNDS, CONFIG, MEMORY, RESERVED, USAGE, add, bump, emit, entry, entry_or, monitor_is_away,
    payers, self_test, swap,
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
    if uvm::may_matter(request) && objects::has_objects(file) {
        expect_return();
    }
    if !rm::may_matter(request) || !task::file_is(config, file, &config.control, false) {
        return true;
    }
    let mut call = Call::default();
    let how = (Layout::of(config.driver_major), Moment::Entry);
    if rm::decode(&User, how, request, address, &mut call).is_err() {
        task::note_gap(counter::UNCHECKED);
        return true;
    }
    match call.effect {
        Effect::Free => {
            if payers(call.client).is_some() {
                expect_return();
            }
            self_test(call.handle).is_none_or(|test| test.refuse == 0)
        }
        Effect::Allocate if call.bytes < ABSURD_BYTES => reserve(&call),
        _ => true,
    }
}

/// Notes a call whose return must not be missed, since its memory would stay charged.
#[inline(never)]
fn expect_return() {
    let thread = bpf_get_current_pid_tgid();
    give_up_on(thread);
    let nothing = Memory { firm_references: bump(counter::SERIAL), ..Memory::default() };
    entry_or(&RESERVED, &thread, &nothing);
}

/// Ends a thread's last call, if its return has not been seen.
#[inline(always)]
pub fn give_up_on(thread: u64) {
    if release(thread) != 0 {
        bump(counter::MISSED_RETURN);
    }
}

#[inline(never)]
fn reserve(call: &Call) -> bool {
    give_up_on(bpf_get_current_pid_tgid());
    let Some(payers) = payers(call.client) else { return true };
    let Some(parent) = objects::find(call.client.into(), call.parent.into()) else { return true };
    if parent.kind != Object::PARENT {
        return true;
    }
    let instance = parent.instance.into();
    let firm_references = bump(counter::SERIAL);
    let memory = Memory { firm_references, bytes: call.bytes, instance, payers: *payers };
    // Looking first keeps a hopeless request from crowding out, for a moment, one that fits.
    let mut full = claim(&memory, 0);
    if full == 0 {
        if entry_or(&RESERVED, &bpf_get_current_pid_tgid(), &memory).is_none() {
            return true;
        }
        full = claim(&memory, memory.bytes);
    }
    if full != 0 {
        release_reservation();
        announce(Event::REFUSED, &memory, full);
    }
    full == 0
}

/// Gives back what the calling thread has reserved and not turned into a charge.
#[inline(always)]
pub fn release_reservation() {
    release(bpf_get_current_pid_tgid());
}

/// Returns 1 if the thread had a call in flight.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn release(thread: u64) -> u32 {
    let Some(memory) = entry(&RESERVED, &thread) else { return 0 };
    let bytes = swap(&mut memory.bytes, 0);
    usage::credit(memory, 0, bytes);
    let _ = RESERVED.remove(thread);
    1
}

/// Adds `amount` to each payer's claims. Returns a tenant whose ceiling `memory` would pass, or zero
/// if there is none or the process is making a context of that size. That leave holds only while the
/// monitor is there to end it.
///
/// Each verdict rests on what the atomic add found, so of racing calls exactly those that fit win.
#[inline(never)]
fn claim(memory: &Memory, amount: u64) -> u64 {
    let (mut is_excused, mut full) = (false, 0);
    for level in 0..=MAX_NESTING {
        let Some(scope) = usage::scope(memory, level) else { break };
        let Some(usage) = usage::open(&scope) else { continue };
        let wanted = add(&mut usage.claimed, amount).wrapping_add(memory.bytes);
        let Some(bound) = entry(&BOUNDS, &scope) else { continue };
        let over = wanted.cast_signed() > bound.bytes.cast_signed();
        if level == 0 {
            is_excused = !over && bound.signal != 0;
        } else if over && bound.signal != 0 && full == 0 {
            full = scope.owner;
        }
    }
    if full != 0 && is_excused && !monitor_is_away() { 0 } else { full }
}

/// Runs after the memory with this key was charged. The entry hook has passed up to `allowed` bytes.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn judge(key: u64, allowed: u64) -> u32 {
    let Some(memory) = entry(&MEMORY, &key) else { return 0 };
    let mut breached = false;
    for level in 0..=MAX_NESTING {
        let Some(scope) = usage::scope(memory, level) else { break };
        let Some(bound) = entry(&BOUNDS, &scope) else { continue };
        let bytes = entry(&USAGE, &scope).map_or(0, |now| now.bytes);
        let over = bytes.cast_signed() > bound.bytes.cast_signed();
        if level == 0 && !over {
            return 0;
        }
        if level > 0 && over && !(memory.bytes <= allowed && bound.signal != 0) {
            breached = true;
            announce(Event::BREACHED, memory, scope.owner);
            // SAFETY: the helper has no precondition. The signal lands before user code runs again.
            if bound.signal != 0 && unsafe { bpf_send_signal(low(bound.signal)) } != 0 {
                bump(counter::SIGNAL_FAILED);
            }
        }
    }
    if !breached {
        announce(Event::GREW, memory, 0);
    }
    0
}

#[inline(never)]
pub fn announce(kind: u32, memory: &Memory, breached: u64) {
    let scope = Scope { owner: breached, instance: memory.instance };
    let total = entry(&USAGE, &scope).map_or(0, |now| now.bytes);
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
