//! Mends the count after the kernel has skipped a program.
//!
//! A preemptible kernel does not start a program on a CPU where another task was preempted inside
//! it. A skipped allocation is made good from NVML. A skipped free would be charged for ever, so
//! what NVML contradicts is dropped here, and NVML counts the rest of that process's memory.

use std::collections::{HashMap, HashSet};
use std::os::fd::{AsFd, OwnedFd};

use memwarden_protocol::kernel::{Memory, process_owner, repair};

use super::{Kernel, Plain, Table, sys};
use crate::ledger::{Gpu, Pid};

pub(super) struct Repairs {
    program: OwnedFd,
    reserved: Table<u64, Memory>,
    is_needed: bool,
    /// eBPF's and NVML's figures at the last reading, where eBPF's was the larger.
    suspects: HashMap<(Pid, Gpu), (u64, u64)>,
    in_flight: HashSet<(u64, Memory)>,
}

impl Repairs {
    pub(super) fn new(program: OwnedFd, reserved: Table<u64, Memory>) -> Self {
        let (suspects, in_flight) = Default::default();
        Self { program, reserved, is_needed: false, suspects, in_flight }
    }

    pub(super) fn run(&self, kind: u64, subject: u64) {
        if let Err(cause) = sys::run(self.program.as_fd(), [kind, subject]) {
            tracing::error!("cannot mend the kernel's count: {cause}");
        }
    }

    /// Releases the reservations that have stood since the last call. One whose call is merely slow
    /// is charged when that returns.
    pub(super) fn release_stale_reservations(&mut self) {
        let entries = self.reserved.iter().flatten();
        let in_flight: HashSet<_> =
            entries.map(|(Plain(key), Plain(memory))| (key, memory)).collect();
        for (thread, _) in in_flight.intersection(&self.in_flight) {
            self.run(repair::RESERVATION, *thread);
        }
        self.in_flight = in_flight;
    }
}

impl Kernel {
    pub(super) fn has_skipped_runs(&mut self) -> bool {
        self.repairs.is_needed = self.repairs.is_needed || self.hooks.skipped_runs() > 0;
        self.repairs.is_needed
    }

    /// Takes each figure of NVML's for a process. A figure may lag, so one for a living process has
    /// to be the same in two readings.
    pub fn cross_check(&mut self, pid: Pid, gpu: Gpu, is_alive: bool, driver_bytes: u64) {
        if !self.repairs.is_needed {
            return;
        }
        let figures = (self.usage(process_owner(pid), gpu).bytes, driver_bytes);
        let before = self.repairs.suspects.remove(&(pid, gpu));
        if figures.0 <= driver_bytes {
            return;
        }
        if !is_alive && driver_bytes == 0 {
            self.repairs.run(repair::DEAD_PROCESS, pid.into());
        } else if before == Some(figures) {
            self.repairs.run(repair::MEMORY, pid.into());
        } else {
            self.repairs.suspects.insert((pid, gpu), figures);
        }
    }
}
