//! Charges physical memory to its payers, once, for as long as a firm object names it.

use memwarden_protocol::kernel::{MAX_NESTING, Memory, Scope, Usage};

use crate::maps::{MEMORY, USAGE, add, entry, entry_or};

/// Adds to each payer's figures. The amounts wrap, so a negated one takes away.
#[inline(never)]
pub fn adjust(memory: &Memory, bytes: u64, claimed: u64) {
    for level in 0..=MAX_NESTING {
        let scope = Scope { owner: memory.payers.owners[level], instance: memory.instance };
        if scope.owner == 0 {
            break;
        }
        adjust_one(&scope, bytes, claimed);
    }
}

#[inline(never)]
fn adjust_one(scope: &Scope, bytes: u64, claimed: u64) {
    let usage = match entry(&USAGE, scope) {
        // The monitor has forgotten this payer, and there is nothing to take away from.
        None if (bytes | claimed).cast_signed() < 0 => None,
        None => entry_or(&USAGE, scope, &Usage::default()),
        found => found,
    };
    let Some(usage) = usage else { return };
    add(&mut usage.claimed, claimed);
    let now = add(&mut usage.bytes, bytes).wrapping_add(bytes);
    if now.cast_signed() > usage.peak.cast_signed() {
        usage.peak = now;
    }
}

/// One more firm object names this memory.
#[inline(never)]
pub fn hold(key: u64) {
    if let Some(memory) = entry(&MEMORY, &key)
        && add(&mut memory.firm_references, 1) == 0
    {
        adjust(memory, memory.bytes, memory.bytes);
    }
}

/// One firm object fewer names this memory. If that one only became doubtful, the record stays so
/// that it can count again.
#[inline(never)]
pub fn let_go(key: u64, for_good: bool) {
    if let Some(memory) = entry(&MEMORY, &key)
        && add(&mut memory.firm_references, u64::MAX) == 1
    {
        adjust(memory, memory.bytes.wrapping_neg(), memory.bytes.wrapping_neg());
        if for_good {
            let _ = MEMORY.remove(key);
        }
    }
}
