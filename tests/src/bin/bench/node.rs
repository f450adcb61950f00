//! What the monitor costs the node, and what one client can cost another.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use memwarden_tests::group::Group;
use memwarden_tests::puppet::Puppet;
use memwarden_tests::serve::Serve;
use memwarden_tests::{GIB, MIB, NvmlFault, memwarden, preload, wait_until};
use rustix::process::Signal;
use serde_json::json;

use crate::calls::{pin_process, pin_simulator};
use crate::client::Client;
use crate::rivals::{self, preloaded};
use crate::samples::{Samples, heading, in_turns, row};

pub const GPUS: usize = 8;

fn median_of(client: &mut Client, order: &str) -> f64 {
    Samples((0..25).map(|_| client.ask(order)).collect()).percentile(50)
}

/// A private monitor comes and goes, and its gate with it.
pub fn bystanders(gate: &str) {
    let mut client = Client::start(|command| command);
    for order in ["cuda", "pin 0"] {
        client.ask(order);
    }
    pin_simulator();
    let cases = [
        ("`getppid`", "getppid"),
        ("`ioctl` on a pipe", "ioctl"),
        ("64 MiB allocate + free", "large 64"),
    ];
    let (mut times, mut used) = (cases.map(|_| [Samples::default(), Samples::default()]), None);
    for turn in 0..30 {
        let options = format!("--gate {gate} --gpu-memory 1G");
        let mut job = (turn % 2 == 1).then(|| memwarden_tests::job::Job::start(&options));
        used = job.as_mut().map(|job| job.status()["gpus"][0]["gate"].take()).or(used);
        // The kernel takes a moment to let go of programs.
        std::thread::sleep(Duration::from_millis(300));
        for ((_, order), times) in cases.iter().zip(&mut times) {
            times[turn % 2].0.push(median_of(&mut client, order));
        }
    }
    let title = format!("The {} gate adds", used.unwrap().as_str().unwrap());
    heading(&["In a process of no tenant", "With no gate", &title]);
    for ((case, _), [without, with]) in cases.iter().zip(&times) {
        row(case, [without.as_time(), with.less(without).as_time()]);
    }
}

pub fn grants(gate: &str) {
    let folder = tempfile::tempdir().unwrap();
    let [calm, hostile] = ["tenant-calm", "tenant-hostile"].map(Group::make);
    let serve = rivals::serve(gate, folder.path());
    let (mut client, mut bare) = (preloaded(&calm), Client::start(|command| command));
    for order in ["cuda", "pin 0"] {
        client.ask(order);
        bare.ask(order);
    }
    pin_simulator();
    pin_process(serve.process.id(), 1);
    // This is more than a lease keeps, so each allocation asks the monitor.
    let mut grant = || median_of(&mut client, "large 256") - median_of(&mut bare, "large 256");
    let cases = [
        "nothing",
        "a client that floods 30 connections",
        "a client that connects and sends rubbish",
        "an NVML that hangs",
        "a scraper that never pauses",
    ];
    let times = in_turns(11, cases.len(), |case| match case {
        1 | 2 => {
            let mut rogue = preloaded(&hostile);
            for order in ["cuda", "pin 1"] {
                rogue.ask(order);
            }
            rogue.tell(if case == 1 { "flood" } else { "pester" });
            std::thread::sleep(Duration::from_millis(300));
            let time = grant();
            memwarden_tests::signal(rogue.pid(), Signal::KILL);
            time
        }
        3 => {
            let _fault = NvmlFault::set("hang");
            serve.status();
            grant()
        }
        4 => {
            let is_done = AtomicBool::new(false);
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    crate::client::pin(None, 1);
                    while !is_done.load(Ordering::Relaxed) {
                        serve.scrape();
                    }
                });
                let time = grant();
                is_done.store(true, Ordering::Relaxed);
                time
            })
        }
        _ => grant(),
    });
    heading(&["A grant, beside", "Takes", "Over the usual"]);
    for (case, own) in cases.iter().zip(&times) {
        row(case, [own.as_time(), own.over(&times[0]).as_ratio()]);
    }
}

/// The first number after `key`, on each line of a file that starts with it.
fn numbers(path: impl AsRef<std::path::Path>, key: &str) -> u64 {
    let text = fs::read_to_string(path).unwrap_or_default();
    let values = text.lines().filter_map(|line| line.strip_prefix(key)?.split_whitespace().next());
    values.map(|value| value.parse::<u64>().unwrap()).sum()
}

fn map_bytes(pid: u32) -> u64 {
    let files =
        fs::read_dir(format!("/proc/{pid}/fdinfo")).unwrap().map(|file| file.unwrap().path());
    let maps: std::collections::HashMap<_, _> =
        files.map(|file| (numbers(&file, "map_id:"), numbers(&file, "memlock:"))).collect();
    maps.iter().filter(|(id, _)| **id != 0).map(|(_, bytes)| bytes).sum()
}

fn cpu_time(pid: u32) -> Duration {
    let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
    // SAFETY: both places are writable.
    let failed = unsafe {
        libc::clock_getcpuclockid(pid.cast_signed(), &raw mut clock) != 0
            || libc::clock_gettime(clock, &raw mut time) != 0
    };
    assert!(!failed, "no CPU clock for {pid}");
    Duration::new(time.tv_sec.cast_unsigned(), time.tv_nsec.try_into().unwrap())
}

/// A container with a limit on one GPU, as a scheduler would place it.
fn pod(number: usize, processes: usize) -> (Vec<Puppet>, Group) {
    let (name, gpu) = (format!("pod-{number}"), number % GPUS);
    let group = Group::make(&name);
    let spawn = |_| Puppet::spawn(|command| group.enter(command).env("LD_PRELOAD", preload()));
    let mut puppets: Vec<_> = (0..processes).map(spawn).collect();
    let limits: Vec<_> = (0..GPUS).map(|index| (index == gpu).then_some(GIB)).collect();
    group.bind(["bench", &name, "main"], &limits, &json!({}));
    for puppet in &mut puppets {
        assert_eq!(puppet.start_cuda(gpu.try_into().unwrap()), 0);
        puppet.alloc(4 * MIB).unwrap();
    }
    (puppets, group)
}

pub fn footprint(gate: &str) {
    const IDLE: Duration = Duration::from_secs(31);
    let serve = Serve::start_from(memwarden(&format!("serve --gate {gate}")));
    let (pid, mut pods) = (serve.process.id(), Vec::new());
    heading(&["Tenants, processes", "Resident", "eBPF maps", "Idle, of a core", "A scrape"]);
    for count in [100, 300, 1000] {
        pods.extend((pods.len()..count).map(|number| pod(number, 3)));
        wait_until("it has them all", || {
            serve.status()["tenants"].as_array().unwrap().len() == count
        });
        let scrapes = in_turns(21, 1, |_| {
            let started = Instant::now();
            serve.scrape();
            started.elapsed().as_secs_f64() * 1e9
        });
        std::thread::sleep(Duration::from_secs(3));
        let before = cpu_time(pid);
        std::thread::sleep(IDLE);
        let share = cpu_time(pid).saturating_sub(before).div_duration_f64(IDLE);
        let resident = numbers(format!("/proc/{pid}/status"), "VmRSS:") * 1024;
        let mib = |bytes: u64| format!("{:.1} MiB", bytes as f64 / MIB as f64);
        let idle = format!("{:.2}%", share * 100.0);
        let cells = [mib(resident), mib(map_bytes(pid)), idle, scrapes[0].as_time()];
        row(&format!("{count}, {}", count * 3), cells);
    }
}
