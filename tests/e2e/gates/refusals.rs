//! The gates that refuse: whoever asks is stopped at the ceiling, and lives.

use memwarden_tests::job::Job;
use memwarden_tests::raw::{Failure, Params, RM_ALLOC, Raw};
use memwarden_tests::{CONTEXT, GIB, MIB, simulator, truth, wait_until};

use super::calls::{Escape, STYLES, Style, memory};
use super::{CEILING, KILLED, compile};
use crate::harness::{Case, EBPF_GATES, REFUSING_GATES, World, case};
use crate::machine::Need;

const REFUSED: Failure = Failure::Errno(libc::ENOMEM);
const BARE: &str = "-static -nostdlib -no-pie -fno-pic -fno-stack-protector";

pub fn cases() -> Vec<Case> {
    let gcc = Need::Program("gcc");
    vec![
        case!(every_kind_of_client_is_refused_and_lives)
            .under(REFUSING_GATES)
            .in_every_guest()
            .needs(gcc)
            .simulating("--gpu 8G --gpu 8G"),
        case!(static_and_32_bit_clients_are_stopped).under(&["trace"]).needs(gcc),
        case!(no_route_passes_the_ceiling).under(REFUSING_GATES),
        case!(of_racing_threads_and_processes_those_that_fit_win)
            .under(REFUSING_GATES)
            .in_every_guest()
            .needs(gcc)
            .simulating("--delay 50000"),
        case!(a_failed_call_leaves_no_charge).under(EBPF_GATES).simulating("--gpu 2G"),
        case!(a_process_killed_in_its_call_leaves_no_charge)
            .under(REFUSING_GATES)
            .simulating("--delay 300000"),
        case!(the_preload_calls_a_refused_ioctl_out_of_memory).under(REFUSING_GATES),
    ]
}

fn every_kind_of_client_is_refused_and_lives(world: &World) {
    compile("bare.c", "static", BARE);
    compile("bare.c", "32-bit", &format!("{BARE} -m32"));
    compile("bare.c", "x32", &format!("{BARE} -DX32"));
    compile("deepbind.c", "deepbind", "");
    let libraries = std::env::var("LD_LIBRARY_PATH").unwrap();
    compile("deepbind.c", "plugin.so", &format!("-shared -fPIC -DPLUGIN -L{libraries} -lcuda"));
    let _serve = world.serve();
    let (mut job, mut other) = (world.job("--gpu-memory 1G"), world.job("--gpu-memory 1G"));
    let mut neighbour = other.rogue();
    assert_eq!(neighbour.start_cuda(1), 0);

    for (line, expected) in [
        ("./static", (5, "")),
        ("./32-bit", (5, "")),
        ("./x32", (5, "")),
        // Four blocks fit beside the context.
        ("env -u LD_PRELOAD ./deepbind ./plugin.so", (0, "4 0\n")),
        ("./deepbind ./plugin.so", (0, "4 0\n")),
    ] {
        neighbour.tell(&format!("cycle 10 {}", 512 * MIB));
        let (code, output) = job.shell(line);
        assert_eq!((code, output.as_str()), expected, "{line}");
        assert_eq!(neighbour.reply().unwrap(), [0], "the neighbour's failures");
    }
    assert_eq!(simulator(0)["peak_bytes"], CEILING);
    assert_eq!(["refusals", "breaches", "observed_bytes"].map(|name| job.figure(name)), [5, 0, 0]);
}

fn static_and_32_bit_clients_are_stopped(world: &World) {
    let mut job = world.job("--gpu-memory 1G");
    for (breaches, options) in [(1, ""), (2, "-m32")] {
        compile("bare.c", "bare", &format!("{BARE} {options}"));
        assert_eq!(job.shell("./bare").0, KILLED);
        wait_until("its memory is free", || truth(0) == 0);
        assert_eq!(job.figure("breaches"), breaches);
    }
    assert_eq!(simulator(0)["peak_bytes"], CEILING + 256 * MIB);
}

fn no_route_passes_the_ceiling(world: &World) {
    let mut job = world.job("--gpu-memory 1G");
    let mut raw = Raw::new(job.rogue());
    raw.alloc(CEILING - 2 * MIB).unwrap();
    raw.alloc(MIB).unwrap();
    let (place, bytes) = ([raw.client, raw.device, 1], (1 << 20) + 4096);
    let mut routes =
        Vec::from([2, 6, 14].map(|function| Escape::heap_alloc(function, place, bytes, 0, 0)));
    routes.extend([true, false].map(|is_short| {
        // One byte, but in a page of 2 MiB.
        Escape::alloc(is_short, place, 0x40, Some(memory(1, 0, 3 << 23)))
    }));
    for route in &routes {
        for style in STYLES {
            assert_eq!(route.send(&mut raw.puppet, raw.control, style), Err(REFUSED), "{route:?}");
        }
    }
    raw.alloc(MIB).unwrap();
    assert_eq!([job.figure("refusals"), job.figure("breaches"), truth(0)], [20, 0, CEILING]);
}

/// The driver is slow, so every racer is in flight before the first returns.
fn of_racing_threads_and_processes_those_that_fit_win(world: &World) {
    compile("threads.c", "threads", "-pthread");
    let mut job = world.job("--gpu-memory 1G");
    for (mebibytes, winners) in [(768, "1"), (400, "3")] {
        assert_eq!(job.shell(&format!("./threads race 8 {mebibytes}")), (0, winners.repeat(8)));
    }
    let mut racers: Vec<_> = (0..4).map(|_| Raw::new(job.rogue())).collect();
    for _ in 0..8 {
        for raw in &mut racers {
            let outer = Params::new(48, &[(0, raw.client), (4, raw.device), (8, 1), (12, 0x40)]);
            raw.puppet.tell_ioctl(raw.control, RM_ALLOC, &outer, &[(16, &memory(600 * MIB, 0, 0))]);
        }
        let failures: Vec<_> =
            racers.iter_mut().filter_map(|raw| raw.puppet.ioctl_reply().err()).collect();
        assert_eq!(failures, [REFUSED; 2]);
        for raw in &mut racers {
            raw.free(1);
        }
    }
    assert_eq!(simulator(0)["peak_bytes"], 1200 * MIB);
    assert_eq!([job.figure("observed_bytes"), job.figure("breaches")], [0, 0]);
}

/// Shows that nothing is left reserved, which `status` would not. Another process asks, because a
/// thread's next call clears its own reservation.
fn assert_all_is_free(job: &mut Job) {
    Raw::new(job.rogue()).alloc(CEILING).unwrap();
    assert_eq!([job.figure("refusals"), job.figure("breaches")], [0, 0]);
}

fn a_failed_call_leaves_no_charge(world: &World) {
    let mut job = world.job("--gpu-memory 1G");
    let mut outsider = Raw::new(memwarden_tests::puppet::Puppet::spawn(|command| command));
    let hoard = outsider.alloc(1536 * MIB).unwrap();
    let mut failing = Vec::new();
    for (flags, handle_is_taken, status) in
        [(0, false, 0x51), (0x400, false, 0x1f), (0, true, 0x19)]
    {
        let mut raw = Raw::new(job.rogue());
        let place = [raw.client, raw.device, if handle_is_taken { raw.device } else { 1 }];
        let escape = Escape::alloc(false, place, 0x40, Some(memory(GIB, flags, 0)));
        let outcome = escape.send(&mut raw.puppet, raw.control, Style::Usual);
        assert_eq!(outcome, Err(Failure::Status(status)));
        failing.push(raw);
    }
    outsider.free(hoard);
    assert_eq!([job.figure("observed_bytes"), job.figure("peak_bytes")], [0, 0]);
    assert_all_is_free(&mut job);
}

fn a_process_killed_in_its_call_leaves_no_charge(world: &World) {
    let mut job = world.job("--gpu-memory 1G");
    let mut raw = Raw::new(job.rogue());
    let outer = Params::new(48, &[(0, raw.client), (4, raw.device), (12, 0x40)]);
    raw.puppet.tell_ioctl(raw.control, RM_ALLOC, &outer, &[(16, &memory(GIB, 0, 0))]);
    let call = || std::fs::read_to_string(format!("/proc/{}/syscall", raw.puppet.pid)).unwrap();
    wait_until("it is in the driver", || call().starts_with("16 ") || truth(0) != 0);
    raw.puppet.kill();
    assert_all_is_free(&mut job);
}

/// The preload does not know a module's size, so only the kernel can refuse one.
fn the_preload_calls_a_refused_ioctl_out_of_memory(world: &World) {
    let mut job = world.job("--gpu-memory 1G");
    let image =
        memwarden_tests::puppet::hex(format!("// module-bytes: {}\n\0", 2 * GIB).as_bytes());
    let order = format!("call cuModuleLoadData @ x{image}");
    let (mut preloaded, mut rogue) = (job.cuda(), job.rogue());
    assert_eq!(rogue.start_cuda(0), 0);
    assert_eq!([preloaded.ask(&order)[0], rogue.ask(&order)[0]], [2, 304]);
    assert!(preloaded.alloc(GIB - 2 * CONTEXT).is_ok());
    assert_eq!([job.figure("refusals"), job.figure("breaches")], [2, 0]);
}
