//! What a GPU's pools keep: how much it is, how its growth is admitted, and how it is given back.
//!
//! A pool gives memory back at any synchronisation, with no call that could be hooked. So its
//! growth is admitted here and then left to the other witnesses, which also see it shrink.

use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use memwarden_protocol::MIB;
use memwarden_protocol::page::UNIT_BYTES;

use crate::api::round_up;
use crate::call::{Outcome, Stop};
use crate::driver::{self, Device, Handle};
use crate::gpu::{Gpu, Ticket};
use crate::lock::Held;

/// A pool grows by multiples of this. Its true growth is measured afterwards.
pub const STEP_BYTES: u64 = 32 * MIB;

/// One GPU's pools. Valid when zeroed.
#[repr(C)]
pub struct Pools {
    /// The stream of the last free, and whether frees have come on several.
    pub freeing_stream: u64,
    pub several_streams: bool,
    /// The most that the graphs which have run may have left allocated.
    pub left_by_graphs: u64,
    /// Zero is an empty place. Pools beyond these are charged, but not trimmed.
    handles: [Handle; 32],
}

impl Pools {
    /// Puts `new` in the place of `old`, unless it has a place. Zero adds or removes a pool.
    pub fn replace(&mut self, old: Handle, new: Handle) {
        if new == 0 || self.handles.iter().all(|pool| *pool != new) {
            self.handles.iter_mut().find(|place| **place == old).map(|place| *place = new);
        }
    }
}

/// Something that keeps memory for reuse.
#[derive(Clone, Copy)]
pub enum Source {
    Pool(Handle),
    /// The device's one pool for graph allocations.
    Graphs(Device),
}

impl Source {
    pub fn reserved(self) -> u64 {
        const POOL_RESERVED: u32 = 5;
        const GRAPHS_RESERVED: u32 = 2;
        let bytes = driver::get(|out| match self {
            Self::Pool(pool) => driver::cuMemPoolGetAttribute(pool, POOL_RESERVED, out),
            Self::Graphs(device) => {
                driver::cuDeviceGetGraphMemAttribute(device, GRAPHS_RESERVED, out)
            }
        });
        bytes.unwrap_or(0)
    }

    /// The most that a trim could free. Graph memory counts as used while a graph is bound to it,
    /// so that figure is no help.
    pub fn idle(self) -> u64 {
        const POOL_USED: u32 = 7;
        let mut used = 0;
        if let Self::Pool(pool) = self {
            driver::cuMemPoolGetAttribute(pool, POOL_USED, &mut used);
        }
        self.reserved().saturating_sub(used)
    }

    fn trim(self) -> u64 {
        match self {
            Self::Pool(pool) => driver::cuMemPoolTrimTo(pool, 0),
            Self::Graphs(device) => driver::cuDeviceGraphMemTrim(device),
        };
        0
    }
}

/// The list stays locked, so that no other thread destroys a pool meanwhile.
fn sum(gpu: &Gpu, figure: fn(Source) -> u64) -> u64 {
    let mut sum = 0;
    if gpu.has_graphs.load(Relaxed) {
        sum = figure(Source::Graphs(gpu.device()));
    }
    gpu.pools.with(|pools| {
        for pool in pools.handles.iter().filter(|pool| **pool != 0) {
            sum = sum.saturating_add(figure(Source::Pool(*pool)));
        }
    });
    sum
}

/// Brings the page's figure for pools up to date.
pub fn publish(gpu: &Gpu) {
    gpu.slot.pooled.store(sum(gpu, Source::reserved), SeqCst);
}

pub fn keep_idle_memory(gpu: &Gpu) -> bool {
    sum(gpu, Source::idle) != 0
}

/// Gives back what the pools keep. Only a synchronisation releases frees that are still queued.
pub fn trim(gpu: &Gpu, synchronise: bool) {
    if synchronise && driver::cuCtxSynchronize().is_some() {
        gpu.pools.with(|pools| (pools.freeing_stream, pools.several_streams) = (0, false));
    }
    sum(gpu, Source::trim);
    publish(gpu);
}

/// A call in progress that may make a source grow.
pub struct Growth<'a> {
    source: Source,
    before: u64,
    measuring: Option<Held<'a>>,
    pub ticket: Ticket<'a>,
}

impl<'a> Growth<'a> {
    /// Admits `need()`, which is the growth as far as can be told beforehand.
    pub fn begin(
        gpu: &'a Gpu,
        source: Source,
        asked: u64,
        need: &dyn Fn() -> u64,
    ) -> Result<Self, Stop> {
        let reserved = gpu.acquire(asked, need)?;
        let leeway = asked.saturating_sub(reserved).saturating_add(2 * STEP_BYTES);
        let (ticket, measuring) = (gpu.ticket(asked, reserved, leeway), Some(gpu.growing.hold()));
        Ok(Self { source, before: source.reserved(), measuring, ticket })
    }

    /// Charges what the call has taken. If that is more than can be admitted and the call
    /// `may_be_undone`, nothing is charged and the answer is a refusal.
    pub fn end(&mut self, may_be_undone: bool) -> Outcome {
        let (source, before) = (self.source, self.before);
        let growth = || round_up(source.reserved().saturating_sub(before), UNIT_BYTES);
        let grown = growth();
        self.measuring = None;
        if grown == 0 {
            return Ok(());
        }
        let left = || growth().min(grown);
        if !self.ticket.cover_growth(&left) && may_be_undone {
            return Err(Stop::REFUSED);
        }
        publish(self.ticket.gpu());
        self.ticket.gpu().note_high();
        self.ticket.hand_over(left());
        Ok(())
    }
}
