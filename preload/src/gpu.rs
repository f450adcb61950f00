//! Charging one GPU: spends the lease, renews it, and keeps the page's figures true.
//!
//! Pinned host memory is charged as one more GPU, which no other witness sees.

use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicI32, AtomicU8, AtomicU64};

use memwarden_protocol::BLOCK_BYTES;
use memwarden_protocol::message::{Kind, Verdict};
use memwarden_protocol::page::Slot;

use crate::authority::{self, Standing};
use crate::call::{Call, Outcome, Stop};
use crate::driver::{self, Device};
use crate::lock::Lock;
use crate::pools::{self, Pools};
use crate::process::{Bound, Process};
use crate::table::Class;

/// Every field is valid when zeroed. The small ones come first, where they take less code to reach.
#[repr(C)]
pub struct Gpu {
    pub slot: Bound<Slot>,
    pub process: Bound<Process>,
    /// Its slot's index.
    pub number: AtomicU8,
    pub is_host: AtomicBool,
    pub managed_by_monitor: AtomicBool,
    /// The process has asked for managed memory, which no gate sees.
    pub uses_managed: AtomicBool,
    pub has_graphs: AtomicBool,
    pub device: AtomicI32,
    /// Held while the primary context may come or go. True while it is counted.
    pub primary: Lock<bool>,
    /// Held while in debt. The monitor would judge two threads' requests as one.
    renewing: Lock<()>,
    /// Held while a small buffer is tried with no lease, so that only one block is ever at stake.
    pub sharing: Lock<()>,
    /// Held while a pool's growth is measured.
    pub growing: Lock<()>,
    pub standing: Lock<Standing>,
    pub pools: Lock<Pools>,
}

impl Gpu {
    /// The GPU of the calling thread's context.
    pub fn current() -> Result<&'static Self, Stop> {
        let device = driver::get(driver::cuCtxGetDevice).ok_or(Stop::PASS)?;
        let gpu = Process::gpu_of_device(device)?;
        gpu.process.note_context_on(gpu);
        Ok(gpu)
    }

    pub fn number(&self) -> u8 {
        self.number.load(Relaxed)
    }

    pub fn device(&self) -> Device {
        self.device.load(Relaxed)
    }

    pub fn is_host(&self) -> bool {
        self.is_host.load(Relaxed)
    }

    /// What the preload itself counts.
    pub fn counted(&self) -> u64 {
        self.slot.held.load(Relaxed).wrapping_add(self.slot.managed.load(Relaxed))
    }

    /// Whether the request is granted.
    pub fn ask(&self, kind: Kind, bytes: u64) -> bool {
        authority::ask(self, kind, bytes).verdict == Verdict::GRANTED
    }

    #[cold]
    fn renew(&self, kind: Kind, bytes: u64, asked: u64) -> bool {
        let _held = self.renewing.hold();
        if self.slot.lease.spend(bytes) {
            return true;
        }
        if !self.slot.lease.borrow(bytes) {
            return false;
        }
        pools::publish(self);
        let granted = self.ask(kind, asked);
        if !granted {
            self.slot.lease.repay(bytes);
        }
        granted
    }

    /// Gets `need()` bytes of lease for a program that `asked` for some memory. Before a refusal,
    /// the process's pools give back what they keep idle, which may change the need.
    pub fn acquire(&self, asked: u64, need: &dyn Fn() -> u64) -> Result<u64, Stop> {
        let mut trims = 0;
        loop {
            let bytes = need();
            if self.slot.lease.spend(bytes) {
                return Ok(bytes);
            }
            let is_last = trims == 2 || !pools::keep_idle_memory(self);
            if self.renew(if is_last { Kind::ASK } else { Kind::TRY }, bytes, asked) {
                return Ok(bytes);
            }
            if is_last {
                return Err(Stop::REFUSED);
            }
            pools::trim(self, trims == 1);
            trims += 1;
        }
    }

    /// As [`Gpu::acquire`], for a need that does not change.
    pub fn acquire_exactly(&self, asked: u64, bytes: u64) -> Result<u64, Stop> {
        self.acquire(asked, &|| bytes)
    }

    /// Tells the witnesses that up to `bytes` may come or go until the result is dropped.
    pub fn moving(&self, bytes: u64) -> Moving<'_> {
        if bytes != 0 {
            self.slot.begun.fetch_add(bytes, SeqCst);
        }
        Moving { gpu: self, bytes }
    }

    /// Starts an allocation with `reserved` bytes of lease. It may take `leeway` more.
    pub fn ticket(&self, asked: u64, reserved: u64, leeway: u64) -> Ticket<'_> {
        Ticket { asked, reserved, moving: self.moving(reserved.saturating_add(leeway)) }
    }

    fn counter(&self, class: Class) -> &AtomicU64 {
        if class == Class::Managed { &self.slot.managed } else { &self.slot.held }
    }

    /// The driver has taken `bytes` back.
    pub fn refund(&self, bytes: u64, class: Class) {
        if bytes != 0 {
            self.counter(class).fetch_sub(bytes, SeqCst);
            self.slot.lease.refill(bytes);
        }
    }

    /// The program has let go of `bytes` that the driver may keep for a while. The other witnesses
    /// count them from here on, and the lease is made good at its next renewal.
    pub fn abandon(&self, bytes: u64, class: Class) {
        if class == Class::Managed || self.is_host() {
            return self.refund(bytes, class);
        }
        if bytes != 0 {
            self.slot.handed.fetch_add(bytes, SeqCst);
            self.slot.held.fetch_sub(bytes, SeqCst);
            self.slot.lease.forfeit(bytes);
        }
    }

    /// Tells the monitor of an allocation or a free, if it is a large one.
    pub fn report(&self, kind: Kind, bytes: u64) {
        if bytes >= BLOCK_BYTES && !self.process.page.burst.add(kind, self.number(), bytes) {
            authority::tell(self, kind, bytes);
        }
    }

    pub fn note_high(&self) {
        let now = self.counted().wrapping_add(self.slot.pooled.load(Relaxed));
        if now > self.slot.high.load(Relaxed) {
            self.slot.high.fetch_max(now, SeqCst);
        }
    }

    /// The error to give for the driver's. libcuda does not report an ioctl that the gate refused as
    /// "out of memory", which is the only error that programs recover from.
    #[cold]
    pub fn explain(&self, error: Stop, asked: u64) -> Stop {
        if self.is_host() {
            error
        } else if error == Stop::REFUSED {
            authority::tell(self, Kind::CARD_FULL, asked);
            error
        } else if self.ask(Kind::EXPLAIN, error.status().into()) {
            error
        } else {
            Stop::REFUSED
        }
    }
}

pub struct Moving<'a> {
    gpu: &'a Gpu,
    bytes: u64,
}

impl Drop for Moving<'_> {
    fn drop(&mut self) {
        if self.bytes != 0 {
            self.gpu.slot.ended.fetch_add(self.bytes, SeqCst);
        }
    }
}

/// An allocation in flight. Whatever of its reservation is not used goes back to the lease.
pub struct Ticket<'a> {
    asked: u64,
    reserved: u64,
    moving: Moving<'a>,
}

impl<'a> Ticket<'a> {
    pub const fn gpu(&self) -> &'a Gpu {
        self.moving.gpu
    }

    /// Calls the driver.
    pub fn run(&self, call: &Call) -> Outcome {
        call.run().map_err(|error| self.gpu().explain(error, self.asked))
    }

    /// The driver took `bytes`. If that is more than was reserved, it has to be admitted now.
    pub fn cover(&mut self, bytes: u64) -> bool {
        bytes <= self.reserved || self.cover_growth(&|| bytes)
    }

    /// As [`Ticket::cover`], for an amount that trimming the pools may lower.
    pub fn cover_growth(&mut self, bytes: &dyn Fn() -> u64) -> bool {
        let more = self.gpu().acquire(self.asked, &|| bytes().saturating_sub(self.reserved));
        self.reserved += more.unwrap_or(0);
        more.is_ok()
    }

    /// Counts `bytes`, which are covered.
    pub fn keep(&mut self, bytes: u64, class: Class) {
        if bytes != 0 {
            self.reserved = self.reserved.saturating_sub(bytes);
            self.gpu().counter(class).fetch_add(bytes, SeqCst);
            self.gpu().note_high();
        }
    }

    /// Counts `bytes` that were not admitted but cannot be given back.
    pub fn force(&self, bytes: u64, class: Class) {
        if bytes != 0 && self.gpu().slot.lease.borrow(bytes) {
            self.gpu().slot.lease.grant(bytes);
            self.gpu().counter(class).fetch_add(bytes, SeqCst);
        }
    }

    /// Leaves `bytes` to the other witnesses, because the driver will release them unannounced.
    pub fn hand_over(&mut self, bytes: u64) {
        let paid = bytes.min(self.reserved);
        self.reserved -= paid;
        self.gpu().slot.handed.fetch_add(bytes, SeqCst);
        self.gpu().slot.lease.forfeit(paid);
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        if self.reserved != 0 {
            self.gpu().slot.lease.refill(self.reserved);
        }
    }
}
