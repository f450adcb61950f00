//! Finds the writes that make memory resident: a fault, and then the page that it is given.
//!
//! A fault alone says neither whether memory was taken, nor how much.

use super::{ring, thread};
use crate::{BURST_WEIGHT, Event, PAGE};

/// A thread's first pages in each stretch of about an eighth of a second are all sent.
const WINDOW_SHIFT: u32 = 27;
const EXACT_PAGES: u64 = 256;

const FAULT_ON_PRESENT_PAGE: u64 = 1;
const FAULT_ON_WRITE: u64 = 2;

#[inline(always)]
pub fn faulted(address: u64, code: u64) {
    if code & FAULT_ON_WRITE != 0
        && address.cast_signed() > 0
        && let Some(thread) = thread::followed()
    {
        (thread.fault_address, thread.fault_code) = (address, code);
        thread.fault_instruction = thread::registers().rip;
    }
}

#[inline(always)]
pub fn allocated(order: u32, flags: u32) {
    // A process's pages have this flag. Page tables and the kernel's own do not.
    const GFP_MOVABLE: u32 = 8;
    if flags & GFP_MOVABLE == 0 {
        return;
    }
    let Some(thread) = thread::followed() else { return };
    if core::mem::take(&mut thread.fault_instruction) != thread::registers().rip {
        return;
    }
    let bytes = PAGE << (order & 31);
    let address = thread.fault_address & !(bytes - 1);
    let shift = if order == 0 { thinning(thread) } else { 0 };
    if is_sampled(address / PAGE, shift) {
        let values = [address, bytes, 1 << shift, thread.fault_code & FAULT_ON_PRESENT_PAGE];
        ring::send(thread, Event::TOUCH, &values, true);
    }
}

/// One page in two to this power is sent: fewer in a burst, and fewer still if the profiler lags.
#[inline(always)]
fn thinning(thread: &mut thread::Thread) -> u64 {
    let window = thread::now() >> WINDOW_SHIFT;
    if thread.window != window {
        (thread.window, thread.window_pages) = (window, 0);
    }
    thread.window_pages += 1;
    match ring::backlog() {
        0..4 if thread.window_pages <= EXACT_PAGES => 0,
        0..6 => BURST_WEIGHT.ilog2().into(),
        6..9 => 6,
        _ => 9,
    }
}

/// Exactly one page of each aligned block is chosen, at a place that follows no pattern. So a large
/// buffer comes out right to a block at each end, and a scattered one comes out right on average.
#[inline(always)]
const fn is_sampled(page: u64, shift: u64) -> bool {
    const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
    let mixed = (page >> shift).wrapping_mul(GOLDEN_RATIO);
    let chosen = (mixed ^ mixed >> 29).wrapping_mul(GOLDEN_RATIO) >> 40;
    (page ^ chosen) & ((1 << shift) - 1) == 0
}
