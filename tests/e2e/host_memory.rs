//! `--pinned-memory`, `--watch-pinned` and `--host-memory`.

use std::process::Command;

use memwarden_tests::group::Group;
use memwarden_tests::puppet::Puppet;
use memwarden_tests::{CONTEXT, GIB, MIB, assert_contains, memwarden, outcome, output, wait_until};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::events::events;
use crate::harness::{Case, EVERY_GATE, World, case};
use crate::machine::Need;

pub fn cases() -> Vec<Case> {
    let python = Need::Program("python3");
    vec![
        case!(siblings_share_one_pinned_budget).under(EVERY_GATE),
        case!(a_buffer_that_is_unmapped_while_pinned_is_named),
        case!(a_stopped_or_killed_monitor_holds_no_munmap),
        case!(a_process_that_may_not_watch_runs_and_status_says_why).needs(python),
        case!(the_kernel_kills_at_the_host_limit_and_run_says_whom)
            .without_simulator()
            .needs(Need::Root)
            .needs(python),
        case!(the_host_limit_holds_under_cgroup_v2).without_simulator().only_in_guest(),
        case!(host_memory_is_shown_with_no_gpu_and_no_limit).without_simulator().needs(python),
    ]
}

fn siblings_share_one_pinned_budget(world: &World) {
    let serve = world.serve();
    let mut job = world.job("--name job --gpu-memory 1G --pinned-memory 100M");
    let (mut first, mut second) = (job.cuda(), job.cuda());
    let pin =
        |puppet: &mut Puppet, size| puppet.attempt(&format!("cuMemHostAlloc @ {} 0", size * MIB));
    let buffer = pin(&mut first, 60).unwrap();
    assert_eq!([pin(&mut second, 41).is_ok(), pin(&mut second, 40).is_ok()], [false, true]);
    assert_contains(
        &serve.log(),
        "41 MiB of pinned memory, with 60 MiB in use of its limit of 100 MiB",
    );
    assert_eq!(job.status()["pinned_refusals"], 1);
    drop(serve);
    let _serve = world.serve();
    let status = job.status();
    assert_eq!([&status["pinned_bytes"], &status["pinned_limit_bytes"]], [100 * MIB; 2]);
    assert_eq!([&status["gpus"][0]["used_bytes"], &status["pinned_refusals"]], [2 * CONTEXT, 1]);
    first.call(&format!("cuMemFreeHost {buffer}"));
    second.kill();
    assert_eq!([pin(&mut first, 100).is_ok(), pin(&mut first, 1).is_ok()], [true, false]);
}

/// Maps 4 MiB and registers that.
fn pinned_buffer(puppet: &mut Puppet) -> u64 {
    let address = puppet.libc(&format!("mmap 0 {} 3 34 {} 0", 4 * MIB, u64::MAX));
    puppet.call(&format!("cuMemHostRegister_v2 {address} {} 0", 4 * MIB));
    address
}

fn a_buffer_that_is_unmapped_while_pinned_is_named(world: &World) {
    let _serve = world.serve();
    let mut job = world.job("--watch-pinned");
    let mut puppet = job.cuda();
    for _ in 0..50 {
        let proper = pinned_buffer(&mut puppet);
        puppet.call(&format!("cuMemHostUnregister {proper}"));
        puppet.libc(&format!("munmap {proper} {}", 4 * MIB));
    }
    let [unmapped, discarded, moved, _kept] = [(); 4].map(|()| pinned_buffer(&mut puppet));
    assert_eq!((job.status()["pinned_unmapped_bytes"].take(), events("")), (json!(0), vec![]));

    let target = puppet.libc(&format!("mmap 0 {} 0 34 {} 0", 4 * MIB, u64::MAX));
    puppet.libc(&format!("munmap {} 4096", unmapped + MIB));
    puppet.libc(&format!("madvise {discarded} 4096 {}", libc::MADV_DONTNEED));
    assert_eq!(puppet.libc(&format!("mremap {moved} {0} {0} 3 {target}", 4 * MIB)), target);
    wait_until("all are told", || job.status()["pinned_unmapped_bytes"] == 12 * MIB);
    for (event, start) in events("").iter().zip([unmapped, discarded, moved]) {
        assert_eq!(
            (&event["kind"], &event["pid"]),
            (&json!("pinned-but-unmapped"), &json!(puppet.pid))
        );
        assert_contains(
            event["message"].as_str().unwrap(),
            &format!("{start:#x}..{:#x}", start + 4 * MIB),
        );
    }
    puppet.call(&format!("cuMemHostUnregister {moved}"));
    assert_eq!(
        (job.status()["pinned_unmapped_bytes"].take(), events("").len()),
        (json!(8 * MIB), 3)
    );
}

fn a_stopped_or_killed_monitor_holds_no_munmap(world: &World) {
    let serve = world.serve();
    let mut job = world.job("--watch-pinned");
    let mut puppet = job.cuda();
    let buffers = [(); 2].map(|()| pinned_buffer(&mut puppet));
    serve.signal(Signal::STOP);
    assert_eq!(puppet.libc(&format!("munmap {} 4096", buffers[0])), 0);
    serve.signal(Signal::CONT);
    wait_until("it is told later", || job.status()["pinned_unmapped_bytes"] == 4 * MIB);
    drop(serve);
    assert_eq!(puppet.libc(&format!("munmap {} 4096", buffers[1])), 0);
}

fn a_process_that_may_not_watch_runs_and_status_says_why(world: &World) {
    let mut job = world.job("--watch-pinned");
    let script = crate::machine::checkout().join("tests/python/forbid_userfaultfd.py");
    let mut puppet = job.puppet_with(&format!("python3 '{}'", script.display()));
    assert_eq!(puppet.start_cuda(0), 0);
    pinned_buffer(&mut puppet);
    assert_contains(&job.memwarden("status").1, "runs unwatched: userfaultfd is forbidden here");
    assert!(job.status()["pinned_unmapped_bytes"].is_null());
}

/// `run`, on a command that touches this many mebibytes, a few at a time.
fn growing(options: &str, mebibytes: u64) -> Command {
    let mut run = memwarden(&format!("run --report report.json {options} -- python3 -c"));
    run.arg(format!(
        "import time; x = [(b'x' * (4 << 20), time.sleep(0.01)) for _ in range({mebibytes} // 4)]"
    ));
    run
}

fn reported() -> Value {
    let report: Value = serde_json::from_slice(&std::fs::read("report.json").unwrap()).unwrap();
    report["tenants"][0].clone()
}

fn assert_holds_to_200_mebibytes(mut start: impl FnMut(&mut Command) -> &mut Command) {
    output(start(&mut growing("--host-memory 200M", 100)));
    let peak = reported()["host_peak_bytes"].as_u64().unwrap();
    assert!((100 * MIB..200 * MIB).contains(&peak), "{peak}");
    let (code, message) = outcome(start(&mut growing("--host-memory 200M", 400)));
    assert_eq!(code, 137, "{message}");
    assert_contains(
        &message,
        "killed 1 process(es) under the limit of 200 MiB; the largest just before: python",
    );
    assert_eq!(reported()["host_limit_bytes"], 200 * MIB);
}

fn the_kernel_kills_at_the_host_limit_and_run_says_whom(_: &World) {
    let list = std::fs::read_to_string("/proc/self/cgroup").unwrap();
    if list.contains(":memory:") {
        return assert_holds_to_200_mebibytes(|run| run);
    }
    // Without version 1, the test's cgroup would have to be delegated. The guest's case covers that.
    let (code, message) = outcome(&mut growing("--host-memory 200M", 4));
    assert!(code == 0 || message.contains("systemd-run"), "{message}");
}

fn the_host_limit_holds_under_cgroup_v2(_: &World) {
    let scope = Group::make("scope");
    let mut above: Vec<_> = scope
        .folder
        .ancestors()
        .skip(1)
        .take_while(|folder| folder.join("cgroup.procs").exists())
        .collect();
    std::fs::write(above.last().unwrap().join("cgroup.procs"), "0").unwrap();
    assert_contains(
        &outcome(scope.enter(&mut growing("--host-memory 200M", 4))).1,
        "no memory controller",
    );
    while let Some(folder) = above.pop() {
        let members = std::fs::read_to_string(folder.join("cgroup.procs")).unwrap();
        for pid in members.lines() {
            let _ = std::fs::write("/sys/fs/cgroup/cgroup.procs", pid);
        }
        std::fs::write(folder.join("cgroup.subtree_control"), "+memory").unwrap();
    }
    assert_holds_to_200_mebibytes(|run| scope.enter(run));
    let _sharer = scope.rogue();
    let (code, message) = outcome(scope.enter(&mut growing("--host-memory 200M", 4)));
    assert_eq!(code, 125);
    assert_contains(&message, "other processes share this cgroup; start it in a scope of its own");
    assert!(std::fs::read_dir(&scope.folder).unwrap().all(|entry| !entry.unwrap().path().is_dir()));
}

fn host_memory_is_shown_with_no_gpu_and_no_limit(_: &World) {
    output(&mut growing("", 100));
    let tenant = reported();
    assert!((100 * MIB..GIB).contains(&tenant["host_peak_bytes"].as_u64().unwrap()), "{tenant}");
    assert!(tenant["host_limit_bytes"].is_null());
}
