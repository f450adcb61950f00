//! Each route to video memory, each look-alike, and each thing that keeps memory alive.

use std::os::fd::OwnedFd;

use memwarden_tests::job::Job;
use memwarden_tests::puppet::Puppet;
use memwarden_tests::raw::{Failure, Params, RM_ALLOC, Raw};
use memwarden_tests::{GIB, MIB, truth, wait_until};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags};

use super::calls::{Escape, IN_HOST_MEMORY, STYLES, Style, Uvm, VIRTUAL, memory};
use crate::harness::{Case, EBPF_GATES, World, case};

pub fn cases() -> Vec<Case> {
    let cases = [
        case!(every_route_counts_however_it_is_sent),
        case!(look_alikes_count_for_nothing),
        case!(each_free_takes_all_below_it),
        case!(duplicates_exports_and_mappings_keep_memory_alive),
        case!(a_file_outlives_its_process_in_a_child),
        case!(a_passed_descriptor_spends_its_makers_limit),
    ];
    cases.map(|case| case.under(EBPF_GATES)).into()
}

const BLOCK: u32 = 4 << 20;

fn send(raw: &mut Raw, escape: &Escape) {
    escape.send(&mut raw.puppet, raw.control, Style::Usual).unwrap();
}

#[track_caller]
fn assert_counts(job: &mut Job, bytes: u64) {
    assert_eq!([truth(0), job.figure("observed_bytes")], [bytes; 2]);
}

fn every_route_counts_however_it_is_sent(world: &World) {
    let mut job = world.job("--gpu-memory 1G");
    let mut raw = Raw::new(job.rogue());
    let subdevice = raw.make(raw.device, 0x2080, None).unwrap();
    let mut made = 0;
    for (style, parent) in STYLES.into_iter().zip([raw.device, subdevice].repeat(2)) {
        let place = |number| [raw.client, parent, made + number];
        // Each is rounded up to 4 MiB.
        let bytes = (2 << 20) + 4096;
        let alloc = |is_short, place| {
            Escape::alloc(is_short, place, 0x40, Some(memory(bytes.into(), 0, 0)))
        };
        let heap = |function, place| Escape::heap_alloc(function, place, bytes, 0, 0);
        let routes = [
            alloc(true, place(1)),
            alloc(false, place(2)),
            heap(2, place(3)),
            heap(6, place(4)),
            heap(14, place(5)),
        ];
        for route in routes {
            route.send(&mut raw.puppet, raw.control, style).unwrap();
            made += 1;
        }
        assert_counts(&mut job, (made * BLOCK).into());
    }
}

fn look_alikes_count_for_nothing(world: &World) {
    let mut job = world.job("--gpu-memory 1G");
    let mut raw = Raw::new(job.rogue());
    let [client, device] = [raw.client, raw.device];
    let place = |handle| [client, device, handle];
    for escape in [
        Escape::alloc(false, place(1), 0x3e, Some(memory(2 * GIB, 0, IN_HOST_MEMORY))),
        Escape::alloc(false, place(2), 0x50a0, Some(memory(2 * GIB, VIRTUAL, 0))),
        Escape::alloc(false, place(3), 0xc2, Some(memory(2 * GIB, 0, 0))),
        Escape::heap_alloc(2, place(4), 2 << 30, VIRTUAL, 0),
        Escape::heap_alloc(2, place(5), 2 << 30, 0, IN_HOST_MEMORY),
        Escape::heap_alloc(14, place(6), 2 << 30, 0, 3 << 25),
        Escape::heap_pin(place(7), 2 << 30),
    ] {
        send(&mut raw, &escape);
    }
    let whole_card = Escape::alloc_memory(place(8), 0x40, 1);
    whole_card.send(&mut raw.puppet, raw.node, Style::Usual).unwrap();

    // Other devices get their own answers, whatever the request looks like.
    let outer = Params::new(48, &[(0, client), (4, device), (8, 9), (12, 0x40)]);
    for (path, errno) in [
        ("/dev/null", libc::ENOTTY),
        ("/dev/nvidia0", libc::EINVAL),
        ("/dev/nvidia-uvm", libc::ENOSYS),
    ] {
        let (file, inner) = (raw.puppet.open(path), memory(2 * GIB, 0, 0));
        let outcome = raw.puppet.escape((file, RM_ALLOC), &outer, &[(16, &inner)], 40);
        // FUSE has no ENOSYS to give.
        let expected = [errno, if errno == libc::ENOSYS { libc::ENOTTY } else { errno }];
        assert!(expected.map(Failure::Errno).contains(&outcome.unwrap_err()), "{path}");
    }
    assert_counts(&mut job, 0);
    assert_eq!([job.figure("refusals"), job.figure("breaches")], [0, 0]);
}

fn each_free_takes_all_below_it(world: &World) {
    let mut job = world.job("--gpu-memory 1G");
    let mut raw = Raw::new(job.rogue());
    let (client, device, subdevice) = (7, 1, 2);
    // The same handles each time, so each round also uses them again.
    for route in 0..3 {
        send(&mut raw, &Escape::alloc(true, [client, 0, 0], 0x41, None));
        send(&mut raw, &Escape::alloc_object([client, client, device], 0x80));
        send(&mut raw, &Escape::alloc_object([client, device, subdevice], 0x2080));
        send(&mut raw, &Escape::alloc(false, [client, client, 3], 0x80, None));
        for (parent, handle) in [(device, 10), (device, 11), (subdevice, 12), (3, 13)] {
            send(&mut raw, &Escape::heap_alloc(2, [client, parent, handle], BLOCK, 0, 0));
        }
        for (handle, blocks) in [(99, 4), (10, 3), (subdevice, 2), (device, 1), (client, 0)] {
            send(&mut raw, &Escape::frees(client, handle)[route]);
            assert_counts(&mut job, (blocks * BLOCK).into());
        }
    }
}

fn duplicates_exports_and_mappings_keep_memory_alive(world: &World) {
    let mut job = world.job("--gpu-memory 1G");
    let mut raw = Raw::new(job.rogue());
    let [client, device] = [raw.client, raw.device];
    let (export, uvm) = (raw.puppet.open("/dev/nvidiactl"), Uvm::open(&mut raw.puppet, 595));
    let (first, span) = (raw.alloc(BLOCK.into()).unwrap(), [GIB, BLOCK.into()]);
    send(&mut raw, &Escape::duplicate([client, device, 1], client, first));
    raw.free(first);
    assert_counts(&mut job, BLOCK.into());
    send(&mut raw, &Escape::export([client, device, 1], export));
    raw.free(1);
    assert_counts(&mut job, BLOCK.into());
    send(&mut raw, &Escape::import([client, device, 2], export));
    raw.puppet.ask(&format!("close {export}"));
    assert_counts(&mut job, BLOCK.into());
    assert!(uvm.add_range(&mut raw.puppet, span) && uvm.map(&mut raw.puppet, span, client, 2));
    raw.free(2);
    assert_counts(&mut job, BLOCK.into());
    assert!(uvm.free_range(&mut raw.puppet, GIB));
    assert_counts(&mut job, 0);
}

fn a_file_outlives_its_process_in_a_child(world: &World) {
    let mut job = world.job("--gpu-memory 1G");
    let mut raw = Raw::new(job.rogue());
    raw.alloc(512 * MIB).unwrap();
    raw.puppet = job.next_of(&mut raw.puppet, "fork");
    wait_until("the dead parent's memory is shown", || job.figure("used_bytes") == 512 * MIB);
    // `trace` cannot tell that the file lives on until it is used.
    let sure = if world.gate == "trace" { 0 } else { 512 * MIB };
    assert_eq!(job.figure("observed_bytes"), sure);
    raw.alloc(512 * MIB).unwrap();
    assert_counts(&mut job, GIB);
    assert!(raw.alloc(512 * MIB).is_err());
    raw.puppet.kill();
    wait_until("the file is gone", || job.figure("used_bytes") == 0);
    assert_counts(&mut job, 0);
}

fn descriptor_of(puppet: &Puppet, file: u32) -> OwnedFd {
    let pid = Pid::from_raw(puppet.pid.cast_signed()).unwrap();
    let pidfd = rustix::process::pidfd_open(pid, PidfdFlags::empty()).unwrap();
    rustix::process::pidfd_getfd(pidfd, file.cast_signed(), PidfdGetfdFlags::empty()).unwrap()
}

fn a_passed_descriptor_spends_its_makers_limit(world: &World) {
    let mut job = world.job("--gpu-memory 1G");
    let mut raw = Raw::new(job.rogue());
    raw.alloc(512 * MIB).unwrap();
    let passed = descriptor_of(&raw.puppet, raw.control);
    (raw.puppet, raw.control) = (Puppet::spawn(|command| command.stdin(passed)), 0);
    raw.alloc(512 * MIB).unwrap();
    wait_until("both blocks are the tenant's", || job.figure("observed_bytes") == GIB);
    let stopped = if world.gate == "trace" { Failure::Died } else { Failure::Errno(libc::ENOMEM) };
    assert_eq!(raw.alloc(512 * MIB), Err(stopped));
    raw.puppet.kill();
    wait_until("the file is gone", || job.figure("used_bytes") == 0);
}
