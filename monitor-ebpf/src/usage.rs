//! Charges physical memory to its payers, once, for as long as a firm object names it.

use memwarden_protocol::kernel::{MAX_NESTING, Memory, Object, Scope, Usage};

use crate::maps::{MEMORY, USAGE, add, entry, entry_or, replace};

/// The references of a record that is being removed, which a racing duplicate must not revive.
const DEAD: u64 = 1 << 63;

/// Adds to each payer's figures. `claimed` wraps, so a negated amount takes away.
#[inline(never)]
pub fn charge(memory: &Memory, bytes: u64, claimed: u64) {
    for level in 0..=MAX_NESTING {
        let Some(scope) = scope(memory, level) else { break };
        let Some(usage) = open(&scope) else { continue };
        add(&mut usage.claimed, claimed);
        let now = add(&mut usage.bytes, bytes).wrapping_add(bytes);
        if now.cast_signed() > usage.peak.cast_signed() {
            usage.peak = now;
        }
    }
}

/// Takes from each payer's figures, unless the monitor has forgotten that payer.
#[inline(always)]
pub fn credit(memory: &Memory, bytes: u64, claimed: u64) {
    for level in 0..=MAX_NESTING {
        let Some(scope) = scope(memory, level) else { break };
        if let Some(usage) = entry(&USAGE, &scope) {
            add(&mut usage.claimed, claimed.wrapping_neg());
            add(&mut usage.bytes, bytes.wrapping_neg());
        }
    }
}

/// The payer at a level: the process at 0, then its tenants from the inside out.
#[inline(always)]
pub fn scope(memory: &Memory, level: usize) -> Option<Scope> {
    let owner = memory.payers.owners[level];
    (owner != 0).then_some(Scope { owner, instance: memory.instance })
}

/// A payer's figures, which are made if need be.
#[inline(always)]
pub fn open(scope: &Scope) -> Option<&'static mut Usage> {
    entry(&USAGE, scope).or_else(|| entry_or(&USAGE, scope, &Usage::default()))
}

/// One more firm object names this memory.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn hold(key: u64) -> u32 {
    if let Some(memory) = entry(&MEMORY, &key)
        && add(&mut memory.firm_references, 1) == 0
    {
        charge(memory, memory.bytes, memory.bytes);
    }
    0
}

/// One firm object fewer names this memory. If that one only became doubtful, the record stays so
/// that it can count again.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn let_go(key: u64, state: u64) -> u32 {
    if let Some(memory) = entry(&MEMORY, &key)
        && add(&mut memory.firm_references, u64::MAX) == 1
    {
        credit(memory, memory.bytes, memory.bytes);
        if state == Object::GONE && replace(&mut memory.firm_references, 0, DEAD) {
            let _ = MEMORY.remove(key);
        }
    }
    0
}
