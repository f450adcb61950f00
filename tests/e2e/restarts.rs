//! The monitor dies, is replaced or is removed, under tenants that go on.

use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::Duration;

use memwarden_tests::job::Job;
use memwarden_tests::raw::Raw;
use memwarden_tests::serve::Serve;
use memwarden_tests::{
    CONTEXT, GIB, MIB, assert_contains, memwarden, output, program, run_dir, simulator, truth,
    wait_until,
};
use rustix::fs::{Mode, OFlags};
use rustix::process::Signal;

use crate::harness::{Case, EBPF_GATES, EVERY_GATE, World, case};
use crate::machine::Need;

const GRACE: u64 = 256 * MIB;

pub fn cases() -> Vec<Case> {
    vec![
        case!(two_hundred_kills_lose_nothing).under(EBPF_GATES).simulating("--gpu 8G --gpu 8G"),
        case!(a_preloaded_process_gains_nothing_while_the_monitor_is_away).under(EVERY_GATE),
        case!(a_context_that_cannot_fit_is_not_tried_after_a_restart).under(EVERY_GATE),
        case!(a_pause_does_not_use_up_the_wait_for_the_monitor).under(&["poll"]),
        case!(the_gate_holds_while_the_monitor_is_away).under(EBPF_GATES),
        case!(a_job_that_starts_again_with_the_monitor_away_lives).under(EBPF_GATES),
        case!(a_damaged_state_is_set_aside_and_rebuilt).under(EBPF_GATES),
        case!(an_upgrade_and_a_rollback_leave_no_gap).under(EBPF_GATES),
        case!(uninstall_sets_everyone_free_and_sigterm_does_not).under(EBPF_GATES),
        case!(uninstall_clears_the_drivers_limits)
            .simulating("--driver-limits")
            .needs(Need::Gate("driver")),
    ]
}

/// The simulator's peak is of a card, so each tenant has its own.
fn two_hundred_kills_lose_nothing(world: &World) {
    let mut serve = world.serve();
    let mut jobs = ["a", "b"].map(|name| world.job(&format!("--name {name} --gpu-memory 1G")));
    let mut puppets = Vec::new();
    for gpu in [0, 0, 1, 1] {
        puppets.push(jobs[gpu].puppet());
        assert_eq!(puppets.last_mut().unwrap().start_cuda(gpu.try_into().unwrap()), 0);
    }
    let (mut random, mut peaks, mut refusals) = (fastrand::Rng::with_seed(4), [0; 2], [0; 2]);
    let mut successes = 0;
    for round in 0..world.rounds(200, 5) {
        for puppet in &mut puppets {
            puppet.tell(&format!("churn {}", 300 * MIB));
        }
        std::thread::sleep(Duration::from_micros(random.u64(..30_000)));
        drop(serve);
        if round % 4 == 0 {
            // This one dies somewhere in its own start.
            let doomed = Serve::spawn(memwarden(&format!("serve --gate {}", world.gate)));
            std::thread::sleep(Duration::from_micros(random.u64(..300_000)));
            drop(doomed);
        }
        serve = world.serve();
        for puppet in &mut puppets {
            puppet.tell("stop");
        }
        for puppet in &mut puppets {
            let reply = puppet.reply().unwrap();
            assert_eq!(reply[1], 0, "errors other than out of memory, in round {round}");
            successes += reply[0];
        }
        for (gpu, name) in ["a", "b"].into_iter().enumerate() {
            let found = serve.tenant(name)["gpus"][gpu].take();
            let figure = |name: &str| found[name].as_u64().unwrap();
            let highest = simulator(gpu)["peak_bytes"].as_u64().unwrap();
            let counts = ["limit_bytes", "used_bytes", "observed_bytes", "breaches"].map(figure);
            assert_eq!(counts, [GIB, truth(gpu), truth(gpu), 0], "round {round}: {found}");
            assert!(highest <= GIB + GRACE, "round {round}: {highest}");
            assert!((peaks[gpu].max(truth(gpu))..=GIB + GRACE).contains(&figure("peak_bytes")));
            assert!(figure("refusals") >= refusals[gpu], "round {round}: {found}");
            (peaks[gpu], refusals[gpu]) = (figure("peak_bytes"), figure("refusals"));
        }
        // What a churn has left would fill the limit for good.
        for (puppet, gpu) in puppets.iter_mut().zip([0, 0, 1, 1]) {
            puppet.call(&format!("cuDevicePrimaryCtxReset_v2 {gpu}"));
        }
        for (puppet, gpu) in puppets.iter_mut().zip([0, 0, 1, 1]) {
            assert_eq!(puppet.start_cuda(gpu), 0, "round {round}");
        }
    }
    assert!(successes > 100 && refusals.iter().sum::<u64>() > 0, "{successes} {refusals:?}");
}

fn a_preloaded_process_gains_nothing_while_the_monitor_is_away(world: &World) {
    let serve = world.serve();
    let mut job = world.job("--name job --gpu-memory 1G");
    let (mut busy, mut idle) = (job.cuda(), job.cuda());
    idle.alloc(400 * MIB).unwrap();
    let buffer = busy.alloc(64 * MIB).unwrap();
    busy.free(buffer);
    drop(serve);
    assert!(busy.alloc(64 * MIB).is_ok(), "its lease is its own");
    assert_eq!(busy.alloc(GIB), Err(2));
    assert_eq!(busy.info()[1], GIB);

    let serve = world.serve();
    assert_eq!(serve.tenant("job")["gpus"][0]["reported_bytes"], 464 * MIB);
    assert_eq!(busy.fill(2 * MIB), GIB - 2 * CONTEXT - 464 * MIB);
}

fn a_context_that_cannot_fit_is_not_tried_after_a_restart(world: &World) {
    let mut serve = world.serve();
    let mut job = world.job("--gpu-memory 1G");
    let mut first = job.cuda();
    serve.kill();
    serve = world.serve();
    first.alloc(800 * MIB).unwrap();
    assert_eq!(job.puppet().start_cuda(0), 2);
    assert_eq!(simulator(0)["peak_bytes"], CONTEXT + 800 * MIB);
    assert_eq!(serve.status()["tenants"][0]["gpus"][0]["refusals"], 1);
}

fn a_pause_does_not_use_up_the_wait_for_the_monitor(world: &World) {
    let serve = world.serve();
    let mut job = world.job("--name job --gpu-memory 1G");
    let mut puppet = job.cuda();
    drop(serve);
    puppet.tell(&format!("call cuMemAlloc_v2 @ {}", 512 * MIB));
    puppet.wait_for_system_call(libc::SYS_poll);
    puppet.signal(Signal::STOP);
    // Longer than the preload's patience.
    std::thread::sleep(Duration::from_secs(6));
    let serve = world.serve();
    serve.signal(Signal::STOP);
    puppet.signal(Signal::CONT);
    std::thread::sleep(Duration::from_millis(200));
    serve.signal(Signal::CONT);
    assert_eq!(puppet.reply().unwrap()[0], 0);
}

/// Whether a process with no preload gets 2 GiB and lives.
fn gets_past_the_gate(job: &mut Job) -> bool {
    Raw::new(job.rogue()).alloc(2 * GIB).is_ok()
}

fn the_gate_holds_while_the_monitor_is_away(world: &World) {
    let serve = world.serve();
    let mut job = world.job("--name job --gpu-memory 1G");
    drop(serve);
    let mut modest = Raw::new(job.rogue());
    modest.alloc(GIB).unwrap();
    assert!(!gets_past_the_gate(&mut job));
    let found = world.serve().tenant("job")["gpus"][0].take();
    assert_eq!(found["observed_bytes"], GIB);
    assert_eq!(found["breaches"].as_u64().unwrap() + found["refusals"].as_u64().unwrap(), 1);
}

fn a_job_that_starts_again_with_the_monitor_away_lives(world: &World) {
    let serve = world.serve();
    let mut job = world.job("--name job --gpu-memory 1G");
    drop(serve);
    for _ in 0..5 {
        assert!(Raw::new(job.rogue()).alloc(768 * MIB).is_ok());
        // The simulator's FUSE releases a file late.
        wait_until("its memory is free", || truth(0) == 0);
    }
    assert_eq!(world.serve().tenant("job")["breaches"], 0);
}

fn a_damaged_state_is_set_aside_and_rebuilt(world: &World) {
    let mut serve = world.serve();
    let mut job = world.job("--name job --gpu-memory 1G");
    let mut puppet = job.cuda();
    output(&mut memwarden("limit job --gpu-memory 2G"));
    let state = run_dir().join("state.json");
    let whole = fs::read_to_string(&state).unwrap();
    let later = whole.replace("\"version\":1", "\"version\":9");
    for (number, damage) in [&whole[..whole.len() / 2], "", &later].into_iter().enumerate() {
        drop(serve);
        fs::write(&state, damage).unwrap();
        serve = world.serve();
        let aside = state.with_extension(format!("json.damaged-{}", number + 1));
        assert_contains(&serve.log(), &format!("is set aside as {}", aside.display()));
        assert_eq!(fs::read_to_string(aside).unwrap(), damage);
        assert_eq!(puppet.info(), [2 * GIB - CONTEXT, 2 * GIB]);
    }
    assert_eq!(job.finish().0["tenants"][0]["name"], "job");
}

/// Another release: the one that `MEMWARDEN_TEST_OTHER` names, or else a copy of this one.
fn other_release() -> PathBuf {
    let copy = || {
        fs::copy(program("memwarden"), "memwarden").unwrap();
        std::path::absolute("memwarden").unwrap()
    };
    std::env::var_os("MEMWARDEN_TEST_OTHER").map_or_else(copy, PathBuf::from)
}

fn an_upgrade_and_a_rollback_leave_no_gap(world: &World) {
    let start = |program: &PathBuf| {
        let mut command = std::process::Command::new(program);
        command.args(["serve", "--gate", &world.gate]);
        Serve::spawn(command)
    };
    let releases = [other_release(), program("memwarden")];
    let mut serve = start(&releases[0]);
    wait_until("it serves", || serve.log().contains("serving"));
    let inode = || fs::metadata(run_dir().join("clients")).unwrap().ino();
    let (first_inode, mut run) = (inode(), std::process::Command::new(&releases[0]));
    run.args(["run", "--name", "job", "--gpu-memory", "1G"]);
    let (mut job, mut rogues) = (Job::start_from(run), world.job("--gpu-memory 1G"));
    let mut puppet = job.cuda();
    for release in releases.iter().rev().cycle().take(4) {
        puppet.tell(&format!("churn {}", 20 * MIB));
        serve.signal(Signal::TERM);
        assert!(serve.process.wait().unwrap().success());
        // Without its proof, the pinned gate is taken for another build's.
        for pin in fs::read_dir(run_dir().join("bpf/v1")).unwrap().flatten() {
            if pin.file_name().to_string_lossy().starts_with("proof-") {
                fs::remove_file(pin.path()).unwrap();
            }
        }
        serve = start(release);
        wait_until("it serves", || {
            assert!(!gets_past_the_gate(&mut rogues), "there was a gap");
            serve.log().contains("serving")
        });
        puppet.tell("stop");
        assert_eq!(puppet.reply().unwrap()[1], 0);
        // A thread's next call shows whether the return of its last was missed.
        if let Ok(buffer) = puppet.alloc(2 * MIB) {
            puppet.free(buffer);
        }
        wait_until("the rogues' memory is free", || job.figure("used_bytes") == truth(0));
        let is_whole = serve.status()["gaps"]["missed_return"] == 0;
        assert!(job.figure("observed_bytes") == truth(0) || !is_whole);
        assert_eq!(job.figure("breaches"), 0);
    }
    assert_eq!((puppet.alloc(GIB), inode()), (Err(2), first_inode));
}

/// Keeps the gate attached, as a tool that inspects it would.
fn hold_the_pins() -> Vec<OwnedFd> {
    let list = |folder| fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let pins = list(run_dir().join("bpf")).filter(|path| path.is_dir()).flat_map(list);
    let hold = |pin| rustix::fs::open(pin, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).unwrap();
    pins.map(hold).collect()
}

fn uninstall_sets_everyone_free_and_sigterm_does_not(world: &World) {
    let mut serve = world.serve();
    let mut job = world.job("--gpu-memory 1G");
    let mut frozen = world.job("--name frozen --gpu-memory 1G --on-breach freeze");
    let (mut puppet, mut sleeper) = (job.cuda(), frozen.cuda());
    if world.gate == "trace" {
        let mut rogue = frozen.rogue();
        assert_eq!(rogue.start_cuda(0), 0);
        rogue.tell(&format!("call cuMemAlloc_v2 @ {}", 2 * GIB));
        wait_until("it is frozen", || serve.tenant("frozen")["frozen"] == true);
    }
    serve.signal(Signal::TERM);
    assert!(serve.process.wait().unwrap().success());
    assert!(!gets_past_the_gate(&mut job));

    let mut serve = world.serve();
    let _held = hold_the_pins();
    assert_contains(&output(&mut memwarden("uninstall")), "2 tenant(s) set free");
    assert!(serve.process.wait().unwrap().success());
    assert!(!run_dir().join("bpf").exists());
    assert!(gets_past_the_gate(&mut job));
    assert!(puppet.alloc(4 * GIB).is_ok() && sleeper.alloc(4 * GIB).is_ok());
    assert_eq!(puppet.info()[1], 80 * GIB);
    assert_contains(&output(&mut memwarden("uninstall")), "0 tenant(s) set free");
    assert_eq!(world.serve().status()["tenants"], serde_json::json!([]));
}

fn uninstall_clears_the_drivers_limits(_: &World) {
    let serve = Serve::start("--gate driver");
    let mut job = Job::start("--gpu-memory 1G");
    drop(serve);
    assert!(!gets_past_the_gate(&mut job));
    output(&mut memwarden("uninstall"));
    assert!(gets_past_the_gate(&mut job));
}
