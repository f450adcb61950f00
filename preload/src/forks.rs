//! Keeps `fork` apart from our walks over the loader's list.
//!
//! `dl_iterate_phdr` holds a lock that glibc does not reset in a fork child, whose next `dlopen`
//! would hang for ever. So a fork waits for the walks in progress, and new ones wait for the fork.
//! Both waits are bounded, since either side may hold something that the other needs.

use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicBool, AtomicU32};

use crate::{elf, sys};

const PATIENCE_MS: u32 = 2000;

static WALKS: AtomicU32 = AtomicU32::new(0);
static FORKS: AtomicU32 = AtomicU32::new(0);

/// Only a program that asks for CUDA or NVML gets the handlers. musl has no such lock, and no
/// `__register_atfork`.
pub fn start_guarding() {
    type Handler = extern "C" fn();
    type Register = extern "C" fn(Handler, Handler, Handler, usize) -> i32;
    static GUARDING: AtomicBool = AtomicBool::new(false);
    if !GUARDING.swap(true, SeqCst)
        && let Some(register) = elf::next_definition(c"__register_atfork")
    {
        // SAFETY: this is its signature.
        let register = unsafe { core::mem::transmute::<usize, Register>(register) };
        register(before, in_parent, in_child, 0);
    }
}

extern "C" fn before() {
    FORKS.fetch_add(1, SeqCst);
    for _ in (0..PATIENCE_MS).take_while(|_| WALKS.load(SeqCst) != 0) {
        sys::sleep_ms(1);
    }
}

extern "C" fn in_parent() {
    FORKS.fetch_sub(1, SeqCst);
}

extern "C" fn in_child() {
    FORKS.store(0, SeqCst);
    WALKS.store(0, SeqCst);
}

pub fn held_off(walk: impl FnOnce()) {
    WALKS.fetch_add(1, SeqCst);
    for _ in (0..PATIENCE_MS).take_while(|_| FORKS.load(SeqCst) != 0) {
        WALKS.fetch_sub(1, SeqCst);
        sys::sleep_ms(1);
        WALKS.fetch_add(1, SeqCst);
    }
    walk();
    WALKS.fetch_sub(1, SeqCst);
}
