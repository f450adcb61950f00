//! Mends the count after a call has gone unseen.
//!
//! A preemptible kernel does not start a program on a CPU where another task was preempted inside
//! it, and any kernel skips return hooks now and then: see [`counter::MISSED_RETURN`]. Nor can a
//! program read a page that the kernel is moving. An unseen allocation is made good from NVML. An
//! unseen free would be charged for ever, so what NVML contradicts is dropped here, and NVML counts
//! the rest of that process's memory.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Instant;

use memwarden_protocol::kernel::{Memory, counter, process_owner, repair};

use super::suspects::{Activity, Suspects};
use super::{Kernel, Plain, Table, sys};
use crate::ledger::{Gpu, Pid};

pub(super) struct Repairs {
    program: OwnedFd,
    reserved: Table<u64, Memory>,
    is_needed: bool,
    suspects: Suspects,
    /// Each thread's call, and for how many rounds of chores it has stood.
    in_flight: HashMap<(u64, Memory), u32>,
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

    /// A call that is merely slow is charged when it returns.
    fn give_up_on_stale_calls(&mut self) {
        let most_rounds = if self.is_needed { 1 } else { 10 };
        let aged = |(Plain(thread), Plain(memory))| {
            ((thread, memory), self.in_flight.get(&(thread, memory)).map_or(0, |age| age + 1))
        };
        self.in_flight = self.reserved.iter().flatten().map(aged).collect();
        for ((thread, _), _) in self.in_flight.iter().filter(|(_, age)| **age >= most_rounds) {
            self.run(repair::RESERVATION, *thread);
        }
    }
}

impl Kernel {
    pub(super) fn look_for_misses(&mut self) {
        let has_happened = |cause| self.counters.get(cause, 0).is_ok_and(|count| count > 0);
        self.repairs.give_up_on_stale_calls();
        self.repairs.is_needed = self.repairs.is_needed
            || self.hooks.skipped_runs() > 0
            || [counter::MISSED_RETURN, counter::UNREADABLE].iter().any(has_happened);
    }

    /// Takes each figure of NVML's for a process. A dead one has no `activity`.
    pub fn cross_check(&mut self, pid: Pid, gpu: Gpu, activity: Option<Activity>, driver: u64) {
        if !self.repairs.is_needed {
            return;
        }
        let observed = self.usage(process_owner(pid), gpu).bytes;
        let (suspects, place) = (&mut self.repairs.suspects, (pid, gpu));
        let (is_dead, activity) = (activity.is_none(), activity.unwrap_or(Activity::Quiet));
        if is_dead && driver == 0 && observed > 0 {
            suspects.forget(place);
            self.repairs.run(repair::DEAD_PROCESS, pid.into());
        } else if suspects.has_missed_a_free(place, (observed, driver), activity, Instant::now()) {
            tracing::warn!(pid, gpu, observed, driver, "eBPF has missed a free, so NVML counts");
            self.repairs.run(repair::MEMORY, pid.into());
        }
    }
}
