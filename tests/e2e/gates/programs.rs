//! Plays random programs of ioctls, and compares eBPF's count with the simulator's after each step.
//!
//! The program keeps no model. It draws handles from small pools, so that many calls name what does
//! not exist or exists already, and the simulator decides what each does.

use std::collections::BTreeSet;
use std::process::Command;

use fastrand::Rng;
use memwarden_tests::puppet::Puppet;
use memwarden_tests::raw::Params;
use memwarden_tests::{GIB, json, program, serve};
use serde_json::{Value, json};

use super::calls::{Escape, IN_HOST_MEMORY, STYLES, Style, Uvm, VIRTUAL, memory};
use crate::harness::{Case, EBPF_GATES, World, case};

/// Names another seed than the usual one.
const SEED_VARIABLE: &str = "MEMWARDEN_TEST_SEED";

pub fn cases() -> Vec<Case> {
    let cases = [
        case!(random_ioctls_on_driver_535)
            .simulating("--gpu 8G --gpu 8G --instances 1,0 --driver-version 535.288.01"),
        case!(random_ioctls_on_driver_580)
            .simulating("--gpu 8G --gpu 8G --instances 1,0 --driver-version 580.142"),
        case!(random_ioctls_on_driver_595).simulating("--gpu 8G --gpu 8G --instances 1,0"),
    ];
    cases.map(|case| case.under(EBPF_GATES)).into()
}

fn random_ioctls_on_driver_535(world: &World) {
    play(world, 535);
}

fn random_ioctls_on_driver_580(world: &World) {
    play(world, 580);
}

fn random_ioctls_on_driver_595(world: &World) {
    play(world, 595);
}

const KINDS: u32 = 16;
/// Addresses are handed out in slots, four to a range.
const SLOT: u64 = 64 << 10;

/// A process with one client. Handles 1 and 2 are for devices, 3 and 4 for subdevices.
struct Player {
    puppet: Puppet,
    client: u32,
    control: u32,
    node: u32,
    export: u32,
    uvm: Uvm,
    major: u32,
}

impl Player {
    fn new(mut puppet: Puppet, client: u32, major: u32) -> Self {
        let [control, node, _, export] =
            ["ctl", "0", "1", "ctl"].map(|name| puppet.open(&format!("/dev/nvidia{name}")));
        let uvm = Uvm::open(&mut puppet, major);
        let mut player = Self { puppet, client, control, node, export, uvm, major };
        player.furnish();
        player
    }

    /// Makes whatever is missing of the client, its parents and its ranges.
    fn furnish(&mut self) {
        let client = self.client;
        let device = |handle: u32| Some(Params::new(56, &[(0, handle - 1)]));
        for escape in [
            Escape::alloc(true, [client, 0, 0], 0x41, None),
            Escape::share(client),
            Escape::alloc(false, [client, client, 1], 0x80, device(1)),
            Escape::alloc(true, [client, client, 2], 0x80, device(2)),
            Escape::alloc(false, [client, 1, 3], 0x2080, None),
            Escape::alloc_object([client, 2, 4], 0x2080),
        ] {
            let _ = escape.send(&mut self.puppet, self.control, Style::Usual);
        }
        for range in 0..2 {
            self.uvm.add_range(&mut self.puppet, [GIB + range * 4 * SLOT, 4 * SLOT]);
        }
    }

    fn reopen(&mut self, file: u32, path: &str) -> u32 {
        self.puppet.ask(&format!("close {file}"));
        self.puppet.open(path)
    }

    /// Whether the driver took the call.
    fn step(&mut self, kind: u32, random: &mut Rng, clients: [u32; 2]) -> bool {
        let client = self.client;
        let place @ [_, parent, handle] = [client, random.u32(1..=4), random.u32(5..=12)];
        let bytes = random.u32(1..2 << random.clone().u32(12..24));
        let (flags, attr) = match random.u32(..8) {
            0 => (VIRTUAL, 0),
            1 => (0, IN_HOST_MEMORY),
            _ => (0, random.u32(..4) << 23),
        };
        let slot = GIB + random.u64(..8) * SLOT;
        let handles: Vec<_> = (0..random.u32(1..4)).map(|_| random.u32(5..=12)).collect();
        let (mut file, first) = (self.control, random.u32(..3));
        let escape = match kind {
            0 | 1 => {
                let class = if attr == IN_HOST_MEMORY { 0x3e } else { 0x40 };
                Escape::alloc(kind == 0, place, class, Some(memory(bytes.into(), flags, attr)))
            }
            2 => Escape::heap_alloc([2, 6, 14][random.usize(..3)], place, bytes, flags, attr),
            3 if random.bool() => Escape::heap_pin(place, bytes),
            3 => {
                file = self.node;
                Escape::alloc_memory(place, [0x3e, 0x40, 0x71][random.usize(..3)], bytes.into())
            }
            4 | 5 => random.choice(Escape::frees(client, handle)).unwrap(),
            6 => {
                let victim = [handle, handle, parent, client][random.usize(..4)];
                random.choice(Escape::frees(client, victim)).unwrap()
            }
            7 => Escape::duplicate(place, clients[random.usize(..2)], handles[0]),
            8 if random.u32(..4) == 0 => Escape::export(place, self.export),
            8 => Escape::export_list(
                client,
                parent,
                &handles[..handles.len().min(2)],
                self.export,
                first,
            ),
            9 if random.bool() => Escape::import(place, self.export),
            9 => Escape::import_list(client, parent, &handles, self.export, first),
            10 | 11 => return self.uvm.map(&mut self.puppet, [slot, SLOT], client, handle),
            12 => return self.uvm.unmap(&mut self.puppet, [slot, random.u64(1..4) * SLOT]),
            13 => return self.uvm.free_range(&mut self.puppet, slot & !(4 * SLOT - 1)),
            14 => {
                match random.u32(..8) {
                    0 => self.control = self.reopen(self.control, "/dev/nvidiactl"),
                    1 | 2 => self.export = self.reopen(self.export, "/dev/nvidiactl"),
                    3 => {
                        self.puppet.ask(&format!("close {}", self.uvm.file));
                        self.uvm = Uvm::open(&mut self.puppet, self.major);
                    }
                    _ => {}
                }
                self.furnish();
                return true;
            }
            _ => {
                self.furnish();
                return true;
            }
        };
        escape.send(&mut self.puppet, file, STYLES[random.usize(..4)]).is_ok()
    }
}

fn play(world: &World, major: u32) {
    let seed = std::env::var(SEED_VARIABLE).map_or(0, |seed| seed.parse::<u64>().unwrap());
    let mut random = Rng::with_seed(seed * 1000 + u64::from(major));
    let _serve = world.serve();
    let mut job = world.job("--gpu-memory 8G");
    let clients = [0x100, 0x200];
    let mut players = clients.map(|client| Player::new(job.rogue(), client, major));
    let (mut taken, mut counts) = (BTreeSet::new(), BTreeSet::new());
    let steps = world.rounds(600, 100);
    for step in 0..steps {
        // The first kinds, which allocate, come twice as often.
        let (kind, who) = (random.u32(..KINDS + 3) % KINDS, random.usize(..2));
        if players[who].step(kind, &mut random, clients) {
            taken.insert(kind);
        }
        let truth = json(Command::new(program("memwarden-sim")).arg("--query"));
        let status = serve::request("control.sock", &json!({"request": "status"}));
        let figures = |gpus: &Value, name| [0, 1].map(|gpu| gpus[gpu][name].as_u64().unwrap());
        let expected = figures(&truth["gpus"], "used_bytes");
        let found = figures(&status["document"]["tenants"][0]["gpus"], "observed_bytes");
        assert_eq!(
            found, expected,
            "after step {step}, of kind {kind}, with seed {seed}: {status}"
        );
        counts.insert(expected);
    }
    // A program that does next to nothing would prove nothing.
    assert!(taken.len() as u64 >= world.rounds(KINDS.into(), 11), "only {taken:?} succeeded");
    assert!(counts.len() as u64 > steps / 12, "the count took {} values", counts.len());
}
