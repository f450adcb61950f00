//! What eBPF cannot read or store is counted by cause, and NVML makes it good.

use std::fs;

use memwarden_tests::job::Job;
use memwarden_tests::raw::{Params, RM_ALLOC, Raw};
use memwarden_tests::serve::Serve;
use memwarden_tests::{GIB, MIB, assert_contains, memwarden, output, truth, wait_until};
use rustix::process::Signal;

use super::calls::{Escape, Style};
use super::{KILLED, compile};
use crate::harness::{Case, EBPF_GATES, REFUSING_GATES, World, case};
use crate::machine::Need;

pub fn cases() -> Vec<Case> {
    let gcc = Need::Program("gcc");
    vec![
        case!(a_page_that_is_absent_on_entry_is_judged_on_return).under(REFUSING_GATES).needs(gcc),
        case!(a_page_that_is_absent_on_return_is_left_to_nvml)
            .under(EBPF_GATES)
            .needs(gcc)
            .simulating("--delay 1000000"),
        case!(a_free_that_cannot_be_read_leaves_no_charge).under(&["trace"]).needs(gcc),
        case!(a_client_older_than_its_tenant_is_left_to_nvml).under(EBPF_GATES).needs(Need::Root),
        case!(a_long_export_is_left_to_nvml).under(&["trace"]),
        case!(a_full_map_is_left_to_nvml_and_then_collected).under(&["trace"]),
        case!(monitors_that_never_live_long_collect_too).under(&["trace"]),
        case!(a_full_ring_loses_events_and_no_bytes).under(&["trace"]),
        case!(returns_that_another_tracer_hides_leave_no_charge)
            .under(REFUSING_GATES)
            .simulating("--delay 15000000"),
        case!(skipped_runs_leave_no_charge).under(&["trace"]),
        case!(a_preemptible_kernel_skips_runs_and_leaves_no_charge)
            .under(&["fmod-ret"])
            .only_in_guest(),
    ]
}

fn gap(serve: &Serve, cause: &str) -> u64 {
    serve.status()["gaps"][cause].as_u64().unwrap()
}

/// Waits until NVML has made good what eBPF has missed.
#[track_caller]
fn assert_made_good(job: &mut Job, observed: u64, used: u64) {
    wait_until("NVML's figure is taken", || job.figure("used_bytes") == used);
    assert_eq!([job.figure("observed_bytes"), truth(0)], [observed, used]);
}

fn a_page_that_is_absent_on_entry_is_judged_on_return(world: &World) {
    compile("threads.c", "threads", "-pthread");
    let serve = world.serve();
    let mut job = world.job("--gpu-memory 1G");
    assert_eq!(job.shell("./threads before 1024"), (0, "0\n".into()));
    assert_eq!(job.shell("./threads before 2048"), (KILLED, String::new()));
    assert_eq!([gap(&serve, "unchecked"), gap(&serve, "unreadable")], [2, 0]);
    assert_eq!([job.figure("breaches"), job.figure("peak_bytes")], [1, 2 * GIB]);
}

fn a_page_that_is_absent_on_return_is_left_to_nvml(world: &World) {
    compile("threads.c", "threads", "-pthread");
    let serve = world.serve();
    let mut job = world.job("--gpu-memory 1G");
    job.shell("mkfifo never; ./threads during 512 <>never >result &");
    wait_until("it returns", || fs::read_to_string("result").is_ok_and(|text| text == "0\n"));
    assert_made_good(&mut job, 0, 512 * MIB);
    assert_eq!(gap(&serve, "unreadable"), 1);
    assert_contains(&serve.scrape(), "{cause=\"unreadable\"} 1");
    job.shell("./threads during 2048 <>never >/dev/null &");
    assert_eq!([job.shell("wait $!").0, job.figure("breaches").try_into().unwrap()], [KILLED, 1]);
}

fn a_free_that_cannot_be_read_leaves_no_charge(world: &World) {
    compile("threads.c", "threads", "-pthread");
    let serve = world.serve();
    let mut job = world.job("--gpu-memory 1G");
    wait_until("a free goes unseen", || {
        job.shell("mkfifo never; : >result; ./threads frees 2 <>never >result &");
        wait_until("it returns", || fs::read_to_string("result").unwrap() == "0\n");
        gap(&serve, "unreadable") > 0
    });
    assert_made_good(&mut job, 0, 0);
}

fn a_client_older_than_its_tenant_is_left_to_nvml(world: &World) {
    let group = memwarden_tests::group::Group::make("old");
    let mut old = Raw::new(group.rogue());
    let before = old.alloc(256 * MIB).unwrap();
    let config = format!("[[rule]]\ncgroup = '{}'\ngpu_memory = '1G'\n", group.path);
    let serve = Serve::configured(&format!("--gate {}", world.gate), &config);
    let figures = || {
        let gpu = serve.status()["tenants"][0]["gpus"][0].take();
        ["used_bytes", "observed_bytes"].map(|name| gpu[name].as_u64())
    };
    old.alloc(128 * MIB).unwrap();
    wait_until("NVML has both blocks", || figures() == [Some(384 * MIB), None]);
    assert_eq!(gap(&serve, "unknown_parent"), 1);

    // eBPF sees what it takes under a new device, but a part is not shown as the whole.
    let unseen_device = old.device;
    old.device = old.make(old.client, 0x80, None).unwrap();
    old.alloc(64 * MIB).unwrap();
    old.free(before);
    wait_until("the sum is right", || figures() == [Some(192 * MIB), None]);
    old.device = unseen_device;
    let _ = old.alloc(2 * GIB);
    old.puppet.wait_for_death();
}

fn a_long_export_is_left_to_nvml(world: &World) {
    let serve = world.serve();
    let mut job = world.job("--gpu-memory 1G");
    let mut raw = Raw::new(job.rogue());
    let handles: Vec<_> = (0..10).map(|_| raw.alloc(2 * MIB).unwrap()).collect();
    let file = raw.puppet.open("/dev/nvidiactl");
    let export = Escape::export_list(raw.client, raw.device, &handles, file, 0);
    export.send(&mut raw.puppet, raw.control, Style::Usual).unwrap();
    raw.free(raw.device);
    assert_made_good(&mut job, 16 * MIB, 20 * MIB);
    assert_eq!(gap(&serve, "long_list"), 1);
}

/// Sends an `RM_ALLOC` many times, without waiting for each answer.
fn repeat(raw: &mut Raw, batches: u32, outer: &Params, chain: &[(usize, &Params)]) {
    for _ in 0..batches {
        for _ in 0..64 {
            raw.puppet.tell_ioctl(raw.control, RM_ALLOC, outer, chain);
        }
        for _ in 0..64 {
            assert_eq!(raw.puppet.ioctl_reply().unwrap()[0].u32(40), 0);
        }
    }
}

/// A process with as many clients as the map takes.
fn hog(job: &mut Job) -> Raw {
    const MOST_CLIENTS: u32 = 16384;
    let mut hog = Raw::new(job.rogue());
    repeat(&mut hog, MOST_CLIENTS / 64, &Params::new(48, &[(12, 0x41)]), &[]);
    hog
}

fn has_room_soon(job: &mut Job) -> bool {
    std::thread::sleep(std::time::Duration::from_secs(1));
    let mut fresh = Raw::new(job.rogue());
    fresh.alloc(2 * MIB).unwrap();
    job.figure("observed_bytes") == 2 * MIB
}

fn a_full_map_is_left_to_nvml_and_then_collected(world: &World) {
    let serve = world.serve();
    let mut job = world.job("--gpu-memory 1G");
    let hog = hog(&mut job);
    let mut late = Raw::new(job.rogue());
    late.alloc(512 * MIB).unwrap();
    assert_made_good(&mut job, 0, 512 * MIB);
    assert!(gap(&serve, "map_full") > 0);
    let _ = late.alloc(GIB);
    late.puppet.wait_for_death();

    // `trace` only doubts a dead process's clients. The monitor clears them away later.
    drop(hog);
    wait_until("there is room again", || has_room_soon(&mut job));
}

fn monitors_that_never_live_long_collect_too(world: &World) {
    let mut serve = world.serve();
    let mut job = world.job("--gpu-memory 1G");
    drop(hog(&mut job));
    assert!(gap(&serve, "map_full") > 0);
    wait_until("there is room again", || {
        serve.kill();
        serve = world.serve();
        has_room_soon(&mut job)
    });
}

fn a_full_ring_loses_events_and_no_bytes(world: &World) {
    let serve = world.serve();
    let mut job = world.job("--gpu-memory 1G --on-breach report");
    let mut raw = Raw::new(job.rogue());
    raw.alloc(2 * GIB).unwrap();
    serve.signal(Signal::STOP);
    let outer = Params::new(48, &[(0, raw.client), (4, raw.device), (12, 0x40)]);
    repeat(&mut raw, 80, &outer, &[(16, &Params::video_memory(64 << 10))]);
    serve.signal(Signal::CONT);
    assert!(gap(&serve, "ring_full") > 0);
    assert_eq!([job.figure("observed_bytes"), truth(0)], [2 * GIB + 320 * MIB; 2]);
}

/// `doctor` attaches programs of its own, while a slow allocation is in flight.
fn returns_that_another_tracer_hides_leave_no_charge(world: &World) {
    let serve = world.serve();
    let mut job = world.job("--gpu-memory 1G");
    let mut raw = Raw::new(job.rogue());
    let outer = Params::new(48, &[(0, raw.client), (4, raw.device), (8, 1), (12, 0x40)]);
    // On a busy machine the call may be over before `doctor` has got that far.
    let is_hidden = (0..5).any(|_| {
        raw.free(1);
        raw.puppet.tell_ioctl(raw.control, RM_ALLOC, &outer, &[(16, &Params::video_memory(GIB))]);
        output(&mut memwarden("doctor"));
        raw.puppet.ioctl_reply().unwrap();
        job.figure("observed_bytes") == 0
    });
    assert!(is_hidden);
    assert_made_good(&mut job, 0, GIB);
    raw.free(1);
    assert!(gap(&serve, "missed_return") > 0);
    Raw::new(job.rogue()).alloc(super::CEILING).unwrap();
}

/// Processes free, close and die all at once, so that one is preempted inside the program while
/// another needs it. Whatever the kernel skips then, no charge may stay.
fn stampede(job: &mut Job) {
    let mut herd: Vec<_> = (0..8).map(|_| Raw::new(job.rogue())).collect();
    for raw in &mut herd {
        raw.alloc(16 * MIB).unwrap();
    }
    for (place, raw) in herd.iter_mut().enumerate() {
        match place % 3 {
            0 => raw.puppet.signal(Signal::KILL),
            1 => raw.puppet.tell(&format!("close {}", raw.control)),
            _ => {
                let free = Params::new(16, &[(0, raw.client), (8, raw.device)]);
                raw.puppet.tell_ioctl(raw.control, memwarden_tests::raw::RM_FREE, &free, &[]);
            }
        }
    }
    wait_until("nothing is charged", || truth(0) + job.figure("observed_bytes") == 0);
}

fn skipped_runs_leave_no_charge(world: &World) {
    let serve = world.serve();
    let mut job = world.job("--gpu-memory 1G");
    for _ in 0..30 {
        stampede(&mut job);
    }
    Raw::new(job.rogue()).alloc(super::CEILING).unwrap();
    assert_eq!(gap(&serve, "unreadable") + gap(&serve, "map_full"), 0);
}

fn a_preemptible_kernel_skips_runs_and_leaves_no_charge(world: &World) {
    let mut mount = std::process::Command::new("mount");
    output(mount.args(["-t", "debugfs", "debug", "/sys/kernel/debug"]));
    fs::write("/sys/kernel/debug/sched/preempt", "full").unwrap();
    let serve = world.serve();
    let mut job = world.job("--gpu-memory 1G");
    for _ in 0..3 {
        stampede(&mut job);
    }
    assert!(gap(&serve, "skipped_run") > 0);
    Raw::new(job.rogue()).alloc(super::CEILING).unwrap();
}
