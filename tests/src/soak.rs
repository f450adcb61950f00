//! Many tenants allocate at random while processes and the monitor are killed and stopped.
//!
//! In each round the processes get their orders together, so that they race. The simulator's own
//! count then judges what was granted and refused.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use fastrand::Rng;
use rustix::process::Signal;
use serde_json::Value;

use crate::job::Job;
use crate::puppet::Puppet;
use crate::serve::Serve;
use crate::{CONTEXT, GIB, MIB, OUT_OF_MEMORY, PATIENCE, simulator};

/// The simulator's options. No card can fill up, so every refusal is memwarden's.
pub const SIMULATOR: &str = "--gpu 80G --gpu 80G --gpu 80G";
const GPUS: usize = 3;
const PROCESSES_EACH: usize = 5;
const BLOCK: u64 = 2 * MIB;

#[derive(Debug, Default)]
pub struct Tally {
    pub rounds: u64,
    pub grants: u64,
    pub refusals: u64,
    pub process_kills: u64,
    pub process_stops: u64,
    pub monitor_kills: u64,
    pub monitor_stops: u64,
    /// Calls whose parameters eBPF could not read, as while the kernel moves their page.
    pub unreadable: u64,
    /// From the orders to the last reply, with the monitor undisturbed.
    pub longest_round: Duration,
}

#[derive(Clone, Copy, PartialEq)]
enum Order {
    Rest,
    Allocate(u64),
    Free,
}

struct Worker {
    puppet: Puppet,
    tenant: usize,
    gpu: usize,
    buffers: Vec<u64>,
    order: Order,
    is_stopped: bool,
}

pub struct Soak {
    workers: Vec<Worker>,
    jobs: Vec<Job>,
    serve: Serve,
    gate: String,
    random: Rng,
    pub tally: Tally,
}

/// Bytes by tenant and GPU.
type Figures = HashMap<(usize, usize), u64>;

const fn limit(tenant: usize) -> u64 {
    GIB + tenant as u64 * 130 * MIB
}

impl Soak {
    pub fn start(seed: u64, tenants: usize, gate: &str) -> Self {
        let gate = format!("--gate {gate}");
        let serve = Serve::start(&gate);
        let job = |n| Job::start(&format!("--name {n} --gpu-memory {}", limit(n)));
        let jobs = (0..tenants).map(job).collect();
        let (random, tally) = (Rng::with_seed(seed), Tally::default());
        let mut soak = Self { workers: Vec::new(), jobs, serve, gate, random, tally };
        for place in 0..tenants * PROCESSES_EACH {
            soak.hire(place % tenants);
        }
        soak
    }

    pub fn round(&mut self) {
        self.tally.rounds += 1;
        // The most that each tenant can have held at any moment of this round.
        let mut most = self.truth();
        let started = Instant::now();
        self.give_orders();
        self.harm_processes(&mut most);
        let (was_harmed, was_away) = self.harm_monitor();

        let mut refused = self.take_replies(&mut most, |worker| !worker.is_stopped);
        if !was_harmed {
            self.tally.longest_round = self.tally.longest_round.max(started.elapsed());
        }
        // Only now, so that whoever waited on a stopped sibling has hung.
        for worker in self.workers.iter_mut().filter(|worker| worker.is_stopped) {
            worker.is_stopped = worker.order == Order::Rest && self.random.u8(..8) != 0;
            if !worker.is_stopped {
                worker.puppet.signal(Signal::CONT);
            }
        }
        refused.extend(self.take_replies(&mut most, |_| true));

        let round = self.tally.rounds;
        for (place, bytes) in refused.into_iter().filter(|_| !was_away) {
            let fits = most[&place] + bytes <= limit(place.0);
            assert!(!fits, "round {round}: a false refusal of {bytes} to {place:?}: {most:?}");
        }
        for (place, bytes) in self.truth() {
            assert!(bytes <= limit(place.0), "round {round}: {place:?} overshoots with {bytes}");
        }
        if was_harmed || round.is_multiple_of(10) {
            self.compare_counts();
        }
        let tenant = self.random.usize(..self.jobs.len());
        if self.workers.iter().filter(|worker| worker.tenant == tenant).count() < PROCESSES_EACH {
            self.hire(tenant);
        }
    }

    fn truth(&self) -> Figures {
        let mut figures = Figures::new();
        for gpu in 0..GPUS {
            for process in simulator(gpu)["processes"].as_array().unwrap() {
                let worker = self.workers.iter().find(|worker| process["pid"] == worker.puppet.pid);
                let tenant = worker.unwrap_or_else(|| panic!("{process} is no worker")).tenant;
                *figures.entry((tenant, gpu)).or_default() +=
                    process["used_bytes"].as_u64().unwrap();
            }
        }
        figures
    }

    fn hire(&mut self, tenant: usize) {
        let gpu = self.random.usize(..GPUS);
        let held = self.truth().get(&(tenant, gpu)).copied().unwrap_or(0);
        let mut puppet = self.jobs[tenant].puppet();
        let status = puppet.start_cuda(gpu.try_into().unwrap());
        let fits = held + CONTEXT <= limit(tenant);
        assert_eq!(status, if fits { 0 } else { OUT_OF_MEMORY }, "a context beside {held}");
        if fits {
            let (buffers, order) = (Vec::new(), Order::Rest);
            self.workers.push(Worker { puppet, tenant, gpu, buffers, order, is_stopped: false });
        }
    }

    fn give_orders(&mut self) {
        let random = &mut self.random;
        for worker in self.workers.iter_mut().filter(|worker| !worker.is_stopped) {
            if !worker.buffers.is_empty() && random.u8(..5) < 2 {
                let address = worker.buffers.swap_remove(random.usize(..worker.buffers.len()));
                worker.puppet.tell(&format!("call cuMemFree_v2 {address}"));
                worker.order = Order::Free;
            } else {
                let most = random.choice([MIB, 8 * MIB, 100 * MIB, 600 * MIB]).unwrap();
                let bytes = random.u64(1..most);
                worker.puppet.tell(&format!("call cuMemAlloc_v2 @ {bytes}"));
                worker.order = Order::Allocate(bytes.next_multiple_of(BLOCK));
            }
        }
    }

    fn harm_processes(&mut self, most: &mut Figures) {
        if self.workers.is_empty() {
            return;
        }
        let place = self.random.usize(..self.workers.len());
        match self.random.u8(..4) {
            0 => {
                let worker = self.workers.swap_remove(place);
                if let Order::Allocate(bytes) = worker.order {
                    *most.entry((worker.tenant, worker.gpu)).or_default() += bytes;
                }
                self.tally.process_kills += 1;
            }
            1 => {
                self.workers[place].puppet.signal(Signal::STOP);
                self.workers[place].is_stopped = true;
                self.tally.process_stops += 1;
            }
            _ => {}
        }
    }

    /// Whether it was harmed, and whether it was away, which excuses a refusal.
    fn harm_monitor(&mut self) -> (bool, bool) {
        match self.random.u8(..40) {
            0 => {
                self.serve.kill();
                self.serve = Serve::start(&self.gate);
                self.tally.monitor_kills += 1;
                (true, true)
            }
            1 => {
                self.serve.signal(Signal::STOP);
                std::thread::sleep(Duration::from_millis(self.random.u64(..300)));
                self.serve.signal(Signal::CONT);
                self.tally.monitor_stops += 1;
                (true, false)
            }
            _ => (false, false),
        }
    }

    /// Returns the refusals, each with its tenant and GPU.
    fn take_replies(
        &mut self,
        most: &mut Figures,
        is_due: impl Fn(&Worker) -> bool,
    ) -> Vec<((usize, usize), u64)> {
        let mut refused = Vec::new();
        for worker in self.workers.iter_mut().filter(|w| w.order != Order::Rest && is_due(w)) {
            let (place, reply) = ((worker.tenant, worker.gpu), worker.puppet.reply());
            match (std::mem::replace(&mut worker.order, Order::Rest), reply.as_deref()) {
                (Order::Free, Some([0])) => {}
                (Order::Allocate(bytes), Some([0, address])) => {
                    worker.buffers.push(*address);
                    *most.entry(place).or_default() += bytes;
                    self.tally.grants += 1;
                }
                (Order::Allocate(bytes), Some([OUT_OF_MEMORY, _])) => {
                    refused.push((place, bytes));
                    self.tally.refusals += 1;
                }
                (_, reply) => panic!("process {} answered {reply:?}", worker.puppet.pid),
            }
        }
        refused
    }

    /// Status leaves NVML out when that is slow, so it gets more than one try. Each miss that eBPF
    /// has owned up to excuses one of its own figures, and never a tenant's use.
    fn compare_counts(&mut self) {
        let truth = self.truth();
        let started = Instant::now();
        loop {
            let status = self.serve.status();
            let tenants = status["tenants"].as_array().unwrap();
            assert_eq!(tenants.len(), self.jobs.len(), "{status}");
            self.tally.unreadable = status["gaps"]["unreadable"].as_u64().unwrap_or(0);
            let mut excuses = 0..self.tally.unreadable;
            let mut places = (0..tenants.len()).flat_map(|n| (0..GPUS).map(move |gpu| (n, gpu)));
            let drift = places.find_map(|(tenant, gpu)| {
                let (found, held) = (&tenants[tenant]["gpus"][gpu], truth.get(&(tenant, gpu)));
                let held = held.copied().unwrap_or(0);
                check_extremes(tenant, found);
                let is_seen = found["gate"] == "poll" || found["observed_bytes"] == held;
                let agrees = found["used_bytes"] == held && (is_seen || excuses.next().is_some());
                (!agrees).then(|| format!("a drift from {held}: {found}, with {}", status["gaps"]))
            });
            let Some(drift) = drift else { return };
            assert!(started.elapsed() < PATIENCE, "{drift}");
        }
    }
}

fn check_extremes(tenant: usize, found: &Value) {
    // Each process may try a small buffer in one more block, and take it back.
    let highest = limit(tenant) + PROCESSES_EACH as u64 * BLOCK;
    assert!(found["peak_bytes"].as_u64() <= Some(highest), "an overshoot: {found}");
    assert_eq!(found["breaches"], 0, "{found}");
}
