//! The ledger against a plain model, and the rules that the model leaves out.

use std::collections::BTreeMap;

use memwarden_protocol::MIB;
use memwarden_protocol::overhead::Mark;
use memwarden_protocol::page::Lease;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::admission::View;
use super::*;

const GRACE: u64 = 256 * MIB;

/// A process as it really is.
#[derive(Default)]
struct Real {
    lease: Lease,
    preloaded: bool,
    buffers: Vec<u64>,
    /// Contexts, modules, and all that a process with no preload holds.
    hidden: u64,
    contexts: u64,
    making: u64,
}

impl Real {
    fn held(&self) -> u64 {
        self.buffers.iter().sum()
    }

    fn footprint(&self) -> u64 {
        self.held() + self.hidden
    }
}

/// An outer tenant with an inner one, driven as the node drives them. Odd pids are in the inner.
struct World {
    ledger: Ledger,
    tenants: [TenantId; 2],
    processes: BTreeMap<Pid, Real>,
    has_ebpf: bool,
}

impl World {
    fn new(limits_mib: [u64; 2], has_ebpf: bool) -> Self {
        let mut ledger = Ledger::default();
        let mut parent = None;
        let tenants = limits_mib.map(|limit| {
            let budgets = vec![Budget::new(Some(limit * MIB))];
            *parent.insert(ledger.add_tenant(Tenant::new(
                limit.to_string(),
                parent,
                Policy::Kill,
                GRACE,
                budgets,
            )))
        });
        Self { ledger, tenants, processes: BTreeMap::new(), has_ebpf }
    }

    fn real(&mut self, pid: Pid, preloaded: bool) -> &mut Real {
        self.processes.entry(pid).or_insert_with(|| {
            self.ledger.add_process(pid, self.tenants[pid as usize % 2]);
            Real { preloaded, ..Real::default() }
        })
    }

    fn sync(&mut self) {
        for (pid, real) in &self.processes {
            let (holding, held) = (self.ledger.holding_mut(*pid, 0).unwrap(), real.held());
            if real.preloaded {
                let (balance, contexts) = (real.lease.balance(), real.contexts);
                let making = real.making;
                holding.take_report(Report {
                    balance,
                    held,
                    contexts,
                    making,
                    ..Report::default()
                });
            }
            if self.has_ebpf {
                holding.take_observed(Mark { ended: 0, held }, real.footprint(), 0);
            }
        }
        self.ledger.settle(self.tenants[0], 0);
    }

    fn poll(&mut self) -> Vec<Breach> {
        self.sync();
        for (pid, real) in &self.processes {
            let holding = self.ledger.holding_mut(*pid, 0).unwrap();
            holding.start_reading();
            holding.take_driver(Mark { ended: 0, held: real.held() }, real.footprint(), 0);
        }
        let breaches = self.ledger.judge_reading(self.tenants[0], 0, |_| 0);
        self.ledger.settle(self.tenants[0], 0);
        breaches
    }

    fn revoke(&mut self) {
        self.processes.values().for_each(|real| real.lease.revoke());
        self.poll();
    }

    fn allocate(&mut self, pid: Pid, bytes: u64) -> bool {
        if !self.real(pid, true).lease.spend(bytes) {
            self.real(pid, true).lease.borrow(bytes);
            self.sync();
            let Ok(grant) = self.ledger.lease(pid, 0, None).or_else(|_| {
                self.revoke();
                self.ledger.lease(pid, 0, None)
            }) else {
                self.real(pid, true).lease.repay(bytes);
                return false;
            };
            self.real(pid, true).lease.grant(grant);
            self.sync();
        }
        self.real(pid, true).buffers.push(bytes);
        true
    }

    fn begin_context(&mut self, pid: Pid) -> bool {
        self.real(pid, true).making = 1;
        self.revoke();
        let is_granted = self.ledger.begin_context(pid, 0, None).is_ok();
        self.real(pid, true).making = is_granted.into();
        is_granted
    }

    fn finish_context(&mut self, pid: Pid, bytes: u64) -> bool {
        self.real(pid, true).hidden += bytes;
        assert_eq!(self.poll(), []);
        let kept = self.ledger.keep_context(pid, 0, None).is_ok();
        if kept {
            self.real(pid, true).contexts += 1;
        } else {
            self.real(pid, true).hidden -= bytes;
            self.ledger.end_context(pid, 0);
        }
        self.real(pid, true).making = 0;
        self.poll();
        kept
    }

    fn context(&mut self, pid: Pid, bytes: u64) -> bool {
        self.begin_context(pid) && self.finish_context(pid, bytes)
    }

    /// Whether `bytes` more for `pid` fit, by plain addition.
    fn fits(&self, pid: Pid, bytes: u64) -> bool {
        (0..=pid as usize % 2).all(|level| {
            let members = self.processes.iter().filter(|(pid, _)| **pid as usize % 2 >= level);
            let used: u64 = members.map(|(_, real)| real.footprint()).sum();
            Some(used + bytes) <= self.ledger.tenant(self.tenants[level]).unwrap().budgets[0].limit
        })
    }
}

#[derive(Clone, Debug)]
enum Step {
    Allocate(Pid, u64),
    Free(Pid),
    /// A process with no preload now holds this much.
    Raw(Pid, u64),
    Module(Pid, u64),
    Kill(Pid),
    Limit(usize, u64),
    Poll,
}

fn step() -> impl Strategy<Value = Step> {
    let blocks = |most: u64| (1..=most).prop_map(|blocks| blocks * 2 * MIB);
    prop_oneof![
        6 => (0..4_u32, prop_oneof![blocks(4), blocks(200)]).prop_map(|(pid, n)| Step::Allocate(pid, n)),
        4 => (0..4_u32).prop_map(Step::Free),
        1 => (4..6_u32, blocks(150)).prop_map(|(pid, n)| Step::Raw(pid, n)),
        1 => (0..4_u32, blocks(50)).prop_map(|(pid, n)| Step::Module(pid, n)),
        1 => (0..6_u32).prop_map(Step::Kill),
        1 => (0..2_usize, blocks(700)).prop_map(|(level, n)| Step::Limit(level, n)),
        1 => Just(Step::Poll),
    ]
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() })]

    #[test]
    fn never_over_the_limit_and_never_a_refusal_that_fits(
        has_ebpf: bool,
        steps in prop::collection::vec(step(), 0..150),
    ) {
        let mut world = World::new([1024, 600], has_ebpf);
        for step in steps {
            match step {
                Step::Allocate(pid, bytes) => {
                    let fits = world.fits(pid, bytes);
                    prop_assert_eq!(world.allocate(pid, bytes), fits);
                }
                Step::Free(pid) => {
                    let real = world.real(pid, true);
                    real.lease.refill(real.buffers.pop().unwrap_or(0));
                    // The node takes leases back whenever a tenant is over its limit.
                    if !world.fits(1, real_unspent(&world)) {
                        world.revoke();
                    }
                }
                Step::Raw(pid, bytes) => {
                    let shrank = std::mem::replace(&mut world.real(pid, false).hidden, bytes) > bytes;
                    // Nothing announces a free, and the monitor must find it before it refuses.
                    if !shrank {
                        world.revoke();
                    }
                }
                Step::Module(pid, bytes) => {
                    world.real(pid, true).hidden += bytes;
                    world.revoke();
                }
                Step::Kill(pid) => {
                    world.processes.remove(&pid);
                    world.ledger.remove_process(pid);
                }
                Step::Limit(level, limit) => {
                    world.revoke();
                    world.ledger.set_limit(world.tenants[level], 0, Some(limit), true);
                    prop_assert_eq!(world.poll(), []);
                }
                Step::Poll => {
                    prop_assert_eq!(world.poll(), []);
                    let truth: u64 = world.processes.values().map(Real::footprint).sum();
                    prop_assert_eq!(world.ledger.sum(world.tenants[0], 0, Holding::used), truth);
                }
            }
        }
    }
}

fn real_unspent(world: &World) -> u64 {
    world.processes.values().map(|real| real.lease.balance().unspent()).sum()
}

#[test]
fn only_the_process_that_grew_unadmitted_is_named() {
    let mut world = World::new([1024, 1024], false);
    assert!(world.allocate(0, 800 * MIB));
    world.real(4, false).hidden = 2 * MIB;
    world.real(6, false).hidden = 600 * MIB;
    let named: Vec<_> = world.poll().iter().map(|breach| (breach.pid, breach.total)).collect();
    assert_eq!(named, [(6, 1402 * MIB)]);
    assert_eq!(world.poll(), [], "standing still is no new breach");
}

#[test]
fn a_first_context_is_admitted_however_large_and_the_second_is_not() {
    let mut world = World::new([128, 128], true);
    assert!(world.context(0, 600 * MIB));
    assert_eq!(world.ledger.view(0, 0, None), View { limit: Some(128 * MIB), used: 128 * MIB });
    assert_eq!(world.ledger.tenant(world.tenants[0]).unwrap().ceiling(0), Some(600 * MIB + GRACE));
    assert!(!world.context(2, 600 * MIB));
    assert!(!world.context(1, 600 * MIB), "an inner tenant's first context is not the outer's");
}

#[test]
fn contexts_of_unknown_size_start_together_and_are_settled_afterwards() {
    let mut world = World::new([1024, 1024], true);
    assert!([0, 2, 4].iter().all(|pid| world.begin_context(*pid)));
    assert_eq!([4, 2, 0].map(|pid| world.finish_context(pid, 400 * MIB)), [true, true, false]);
}

#[test]
fn a_context_that_is_granted_too_late_keeps_no_room() {
    let mut world = World::new([1024, 1024], true);
    assert!(world.context(0, 400 * MIB));
    // The process gives up on each answer, and asks again.
    assert!(world.begin_context(2) && world.begin_context(2));
    world.real(2, true).making = 0;
    assert!(world.allocate(0, 624 * MIB));
}

#[test]
fn of_two_small_buffers_that_try_the_last_block_one_gets_it() {
    let mut world = World::new([4, 4], true);
    assert!(world.allocate(0, 2 * MIB));
    world.real(2, true);
    world.revoke();
    for pid in [0, 2] {
        assert!(world.real(pid, true).lease.borrow(2 * MIB));
    }
    world.sync();
    // The driver has given each a new block, and each is asking whether it may keep that.
    for (pid, held) in [(0, 2 * MIB), (2, 0)] {
        let holding = world.ledger.holding_mut(pid, 0).unwrap();
        holding.take_observed(Mark { ended: 0, held }, held + 2 * MIB, 2 * MIB);
    }
    assert_eq!(world.ledger.lease(0, 0, None), Ok(2 * MIB));
    world.real(0, true).lease.grant(2 * MIB);
    world.sync();
    assert!(world.ledger.lease(2, 0, None).is_err());
}

#[test]
fn a_lowered_ceiling_falls_with_use() {
    let mut world = World::new([1024, 1024], true);
    assert!(world.allocate(0, 400 * MIB) && world.allocate(0, 400 * MIB));
    world.revoke();
    world.ledger.set_limit(world.tenants[0], 0, Some(100 * MIB), true);
    let ceiling =
        |world: &World| world.ledger.tenant(world.tenants[0]).unwrap().ceiling(0).unwrap();
    assert_eq!(ceiling(&world), 800 * MIB + GRACE);
    world.real(0, true).buffers.pop();
    world.poll();
    assert_eq!(ceiling(&world), 400 * MIB + GRACE);
}

#[test]
fn a_tenant_cannot_climb_by_setting_its_own_limit_again() {
    let mut world = World::new([1024, 1024], true);
    world.real(4, false).hidden = 1200 * MIB;
    world.poll();
    world.ledger.set_limit(world.tenants[0], 0, Some(1000 * MIB), false);
    assert_eq!(world.ledger.tenant(world.tenants[0]).unwrap().ceiling(0), Some(1024 * MIB + GRACE));
}

#[test]
fn a_page_cannot_raise_what_is_admitted() {
    let mut world = World::new([1024, 1024], true);
    assert!(world.allocate(0, 100 * MIB));
    let before = world.ledger.holding(0, 0).unwrap().admitted();
    world.real(0, true).lease.grant(1 << 40);
    world.sync();
    assert_eq!(world.ledger.holding(0, 0).unwrap().admitted(), before);
}

#[test]
fn an_environment_can_lower_a_limit_and_never_raise_it() {
    let mut world = World::new([1024, 1024], true);
    world.real(0, true);
    let limits = |world: &World| {
        [512, 1024, 4096].map(|own| world.ledger.view(0, 0, Some(own * MIB)).limit.unwrap() / MIB)
    };
    assert_eq!(limits(&world), [512, 1024, 1024]);
    world.ledger.set_limit(world.tenants[0], 0, Some(2048 * MIB), true);
    assert_eq!(limits(&world), [512, 2048, 2048]);
}

#[test]
fn a_dead_process_counts_until_nvml_answers_or_is_given_up() {
    let mut world = World::new([1024, 1024], false);
    assert!(
        world.context(0, 100 * MIB) && world.allocate(0, 700 * MIB) && world.context(2, 100 * MIB)
    );
    world.ledger.end_leases(0, false);
    assert_eq!(world.ledger.sum(world.tenants[0], 0, Holding::used), 900 * MIB);
    world.ledger.update(world.tenants[0], 0, Holding::leave_out_driver);
    assert_eq!(world.ledger.sum(world.tenants[0], 0, Holding::used), 100 * MIB);
}

#[test]
fn a_process_that_dies_during_a_reading_adds_no_old_figure_to_it() {
    let mut world = World::new([1024, 1024], false);
    assert!(world.context(0, 100 * MIB) && world.allocate(0, 700 * MIB));
    world.real(2, true);
    world.poll();
    // It has freed that for its sibling, and died before NVML's answer was taken in.
    world.ledger.end_leases(0, false);
    world.ledger.holding_mut(2, 0).unwrap().take_driver(Mark::default(), 900 * MIB, 0);
    assert_eq!(world.ledger.judge_reading(world.tenants[0], 0, |_| 0), []);
    assert_eq!(world.ledger.tenant(world.tenants[0]).unwrap().budgets[0].peak, 900 * MIB);
}

#[test]
fn a_peak_from_before_a_page_was_known_is_not_added_to_what_others_hold_now() {
    let mut world = World::new([1024, 1024], false);
    assert!(world.allocate(0, 500 * MIB));
    world.poll();
    world.ledger.add_process(2, world.tenants[0]);
    let report = Report { high: 700 * MIB, ..Report::default() };
    world.ledger.holding_mut(2, 0).unwrap().take_report(report);
    let peak = |world: &mut World| {
        world.ledger.settle(world.tenants[0], 0);
        world.ledger.tenant(world.tenants[0]).unwrap().budgets[0].peak
    };
    assert_eq!(peak(&mut world), 700 * MIB);
    // From now on its peaks fall between two looks at the others.
    world.ledger.holding_mut(2, 0).unwrap().take_report(Report { high: 300 * MIB, ..report });
    assert_eq!(peak(&mut world), 800 * MIB);
}
