//! `libmemwarden.so`: charges a program's CUDA allocations to a lease from the monitor.
//!
//! It lives in other people's processes, so it has no allocator, thread-local, signal handler or
//! constructor, and no path that panics. It does nothing until a hooked call is made, and starts no
//! thread but the standby of [`watch`].
//!
//! [`hooks`] is the table, [`lookup`] puts the hooks in the program's way, and [`api`] has their
//! bodies. Those charge a [`gpu::Gpu`], which renews its lease through [`authority`].
//!
//! Lock order: a GPU's `primary`, `sharing` or `growing`; then its `renewing`; then `link`; then
//! `standing`; then `books` or `pools`.
#![cfg_attr(not(test), no_std)]
#![cfg_attr(
    not(feature = "exports"),
    expect(dead_code, reason = "everything is reached from the exported symbols")
)]

mod alone;
mod api;
mod authority;
mod books;
mod call;
mod driver;
mod elf;
mod environment;
mod forks;
mod gpu;
mod hooks;
mod link;
mod lock;
mod lookup;
mod pools;
mod process;
mod sys;
mod table;
mod watch;

/// A test holds that the optimiser has removed this, by looking for its message.
#[cfg(all(feature = "exports", panic = "abort"))]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    sys::Line::say(|line| line.text(b"the preload panicked"));
    // SAFETY: the instruction only raises SIGILL.
    unsafe { core::arch::asm!("ud2", options(noreturn)) }
}
