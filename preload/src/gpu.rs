//! Charging one GPU: spends the lease, renews it, and keeps the page's figures true.

use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicI32, AtomicU64};

use memwarden_protocol::BLOCK_BYTES;
use memwarden_protocol::message::{Kind, Verdict};
use memwarden_protocol::page::Slot;

use crate::api::pool::{self, Pools};
use crate::authority::{self, Standing};
use crate::books::Class;
use crate::driver::{self, Device, Handle, OUT_OF_MEMORY, SUCCESS, Status};
use crate::lock::Lock;
use crate::process::{Process, Uncharged};

/// What the monitor does not see of one GPU. Every field is valid when zeroed.
pub struct Private {
    pub device: AtomicI32,
    pub managed_by_monitor: AtomicBool,
    /// Held while the primary context may come or go. True while it is counted.
    pub primary: Lock<bool>,
    /// Held while a small buffer is tried with no lease, so that only one block is ever at stake.
    pub sharing: Lock<()>,
    /// Held while a pool's growth is measured.
    pub growing: Lock<()>,
    pub pools: Lock<Pools>,
    pub standing: Lock<Standing>,
}

#[derive(Clone, Copy)]
pub struct Gpu {
    pub process: &'static Process,
    /// Its slot's index.
    pub number: u8,
    pub slot: &'static Slot,
    pub private: &'static Private,
}

impl Gpu {
    pub fn of_device(device: Device) -> Result<Self, Uncharged> {
        Process::begin()?.gpu_of_device(device).ok_or(Uncharged::Passes)
    }

    /// The GPU of the calling thread's context, and that context.
    pub fn current() -> Result<(Self, Handle), Uncharged> {
        let device = driver::get(driver::cuCtxGetDevice).ok_or(Uncharged::Passes)?;
        Ok((Self::of_device(device)?, driver::get(driver::cuCtxGetCurrent).unwrap_or(0)))
    }

    /// What the process holds or is allocating.
    pub fn spent(self) -> u64 {
        let balance = self.slot.lease.balance();
        balance.spent.min(balance.allowed)
    }

    #[cold]
    fn renew(self, kind: Kind, bytes: u64, asked: u64) -> bool {
        if self.slot.lease.spend(bytes) {
            return true;
        }
        if !self.slot.lease.borrow(bytes) {
            return false;
        }
        pool::publish(self);
        let granted = authority::ask(self, kind, asked).verdict == Verdict::GRANTED;
        if !granted {
            self.slot.lease.repay(bytes);
        }
        granted
    }

    /// Gets `need()` bytes of lease for a program that `asked` for some memory. Before a refusal,
    /// the process's pools give back what they keep idle, which may change the need.
    pub fn acquire(self, asked: u64, need: &dyn Fn() -> u64) -> Option<u64> {
        let bytes = need();
        if self.slot.lease.spend(bytes) { Some(bytes) } else { self.acquire_slowly(asked, need) }
    }

    #[cold]
    fn acquire_slowly(self, asked: u64, need: &dyn Fn() -> u64) -> Option<u64> {
        let attempt = |kind| Some(need()).filter(|bytes| self.renew(kind, *bytes, asked));
        for synchronise in [false, true] {
            if !pool::keeps_idle_memory(self) {
                break;
            }
            if let Some(bytes) = attempt(Kind::TRY) {
                return Some(bytes);
            }
            pool::trim(self, synchronise);
        }
        attempt(Kind::ASK)
    }

    /// Tells the witnesses that up to `bytes` may come or go until the result is dropped.
    pub fn moving(self, bytes: u64) -> Moving {
        if bytes != 0 {
            self.slot.begun.fetch_add(bytes, SeqCst);
        }
        Moving { ended: &self.slot.ended, bytes }
    }

    /// Starts an allocation with `reserved` bytes of lease. It may take `leeway` more.
    pub fn ticket(self, asked: u64, reserved: u64, leeway: u64) -> Ticket {
        Ticket { gpu: self, asked, reserved, _moving: self.moving(reserved.saturating_add(leeway)) }
    }

    /// [`Gpu::acquire`], then [`Gpu::ticket`].
    pub fn reserve(self, asked: u64, bytes: u64, leeway: u64) -> Option<Ticket> {
        Some(self.ticket(asked, self.acquire(asked, &|| bytes)?, leeway))
    }

    fn counter(self, class: Class) -> &'static AtomicU64 {
        match class {
            Class::Video => &self.slot.held,
            Class::Managed => &self.slot.managed,
        }
    }

    /// The driver has taken `bytes` back, of a buffer for which the program had `asked`.
    pub fn refund(self, asked: u64, bytes: u64, class: Class) {
        if bytes != 0 {
            self.counter(class).fetch_sub(bytes, SeqCst);
            self.slot.lease.refill(bytes);
        }
        if asked >= BLOCK_BYTES {
            authority::tell(self, Kind::FREED, asked);
        }
    }

    /// The program has let go of `bytes` that the driver may keep for a while. The other witnesses
    /// count them from here on, and the lease is made good at its next renewal.
    pub fn abandon(self, bytes: u64, class: Class) {
        if class == Class::Video {
            self.slot.handed.fetch_add(bytes, SeqCst);
        }
        self.counter(class).fetch_sub(bytes, SeqCst);
        self.slot.lease.forfeit(bytes);
        authority::tell(self, Kind::FREED, bytes);
    }

    pub fn note_high(self) {
        let figures = [&self.slot.held, &self.slot.managed, &self.slot.pooled];
        let now = figures.iter().fold(0_u64, |sum, figure| sum.wrapping_add(figure.load(Relaxed)));
        if now > self.slot.high.load(Relaxed) {
            self.slot.high.fetch_max(now, SeqCst);
        }
    }

    /// libcuda does not report an ioctl that the gate refused as "out of memory", which is the only
    /// error that programs recover from.
    pub fn explain(self, status: Status) -> Status {
        let is_odd = status != SUCCESS && status != OUT_OF_MEMORY;
        if is_odd && authority::ask(self, Kind::EXPLAIN, status.into()).verdict == Verdict::REFUSED
        {
            OUT_OF_MEMORY
        } else {
            status
        }
    }
}

pub struct Moving {
    ended: &'static AtomicU64,
    bytes: u64,
}

impl Drop for Moving {
    fn drop(&mut self) {
        if self.bytes != 0 {
            self.ended.fetch_add(self.bytes, SeqCst);
        }
    }
}

/// An allocation in flight. Whatever of its reservation is not used goes back to the lease.
pub struct Ticket {
    gpu: Gpu,
    asked: u64,
    reserved: u64,
    _moving: Moving,
}

impl Ticket {
    /// The driver took `bytes`. If that is more than was reserved, it has to be admitted now.
    pub fn cover(&mut self, bytes: u64) -> bool {
        bytes <= self.reserved || self.cover_growth(&|| bytes)
    }

    /// As [`Ticket::cover`], for an amount that trimming the pools may lower.
    pub fn cover_growth(&mut self, bytes: &dyn Fn() -> u64) -> bool {
        let more = self.gpu.acquire(self.asked, &|| bytes().saturating_sub(self.reserved));
        self.reserved += more.unwrap_or(0);
        more.is_some()
    }

    /// Counts `bytes`, which are covered.
    pub fn keep(mut self, bytes: u64, class: Class) {
        if bytes != 0 {
            self.reserved = self.reserved.saturating_sub(bytes);
            self.gpu.counter(class).fetch_add(bytes, SeqCst);
            self.gpu.note_high();
        }
        if self.asked >= BLOCK_BYTES {
            authority::tell(self.gpu, Kind::ALLOCATED, self.asked);
        }
    }

    /// Counts `bytes` that were not admitted but cannot be given back.
    pub fn force(&self, bytes: u64, class: Class) {
        if bytes != 0 && self.gpu.slot.lease.borrow(bytes) {
            self.gpu.slot.lease.grant(bytes);
            self.gpu.counter(class).fetch_add(bytes, SeqCst);
        }
    }

    /// Leaves `bytes` to the other witnesses, because the driver will release them unannounced.
    pub fn hand_over(mut self, bytes: u64) {
        if bytes != 0 {
            let paid = bytes.min(self.reserved);
            self.reserved -= paid;
            self.gpu.slot.handed.fetch_add(bytes, SeqCst);
            self.gpu.slot.lease.forfeit(paid);
            authority::tell(self.gpu, Kind::ALLOCATED, bytes);
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if self.reserved != 0 {
            self.gpu.slot.lease.refill(self.reserved);
        }
    }
}
