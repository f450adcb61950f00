//! The command line: what `run` passes on, what it refuses, and who may see and change what.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use memwarden_tests::job::Job;
use memwarden_tests::{
    GIB, MIB, assert_contains, json, memwarden, outcome, output, program, signal, wait_until,
};
use rustix::process::Signal;

use crate::harness::{Case, World, case};
use crate::machine::Need;

pub fn cases() -> Vec<Case> {
    vec![
        case!(run_exits_as_its_command_did),
        case!(run_passes_on_signals),
        case!(a_gate_that_is_forced_and_missing_is_an_error)
            .simulating("--driver-version 525.1")
            .needs(Need::Nodes),
        case!(run_leaves_its_commands_signals_and_descriptors_alone),
        case!(the_terminal_interrupts_the_command_once).needs(Need::Program("python3")),
        case!(bad_input_is_named_and_runs_nothing),
        case!(a_limit_with_no_driver_points_to_the_simulator).without_simulator(),
        case!(a_tenant_sees_only_itself_and_cannot_raise_its_limit),
        case!(names_are_unique_and_a_tenant_ends_with_its_job),
        case!(a_daemon_left_behind_stays_limited).needs(Need::Gate("trace")),
        case!(two_monitors_cannot_share_a_folder),
        case!(a_storm_of_refusals_leaves_few_lines),
        case!(doctor_says_what_would_turn_a_gate_on).simulating("--driver-version 700.1"),
    ]
}

fn shell(options: &str, script: &str) -> Command {
    let mut run = memwarden(&format!("run {options} -- sh -c"));
    run.arg(script);
    run
}

fn run_exits_as_its_command_did(_: &World) {
    assert_eq!(output(&mut shell("--gpu-memory 1G", "echo out")), "out\n");
    assert_eq!(
        [shell("", "exit 7"), shell("", "kill -SEGV $$")].map(|mut run| outcome(&mut run).0),
        [7, 139]
    );
    assert_eq!(
        ["run -- no-such-program", "run -- /"].map(|words| outcome(&mut memwarden(words)).0),
        [127, 126]
    );
}

fn run_passes_on_signals(_: &World) {
    let script =
        "trap 'echo usr1' USR1; trap 'exit 3' TERM; echo ready; while :; do sleep 0.02; done";
    let mut run = shell("", script).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(run.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert_eq!(lines.next().unwrap(), "ready");
    signal(run.id(), Signal::USR1);
    assert_eq!(lines.next().unwrap(), "usr1");
    signal(run.id(), Signal::TERM);
    assert_eq!(run.wait().unwrap().code(), Some(3));
}

fn run_leaves_its_commands_signals_and_descriptors_alone(_: &World) {
    // The cut leaves out the real-time signals, two of which glibc keeps for itself.
    let script =
        "grep -E '^Sig(Blk|Ign)' /proc/self/status | cut -c18-; ls /proc/self/fd; ulimit -n; umask";
    let through = |run: &str| {
        output(
            Command::new("sh")
                .arg("-c")
                .arg(format!("trap '' HUP; ulimit -Sn 500; {run} sh -c \"{script}\"")),
        )
    };
    assert_eq!(through(&format!("'{}' run --", program("memwarden").display())), through(""));
}

fn the_terminal_interrupts_the_command_once(_: &World) {
    let script = crate::machine::checkout().join("tests/python/terminal.py");
    assert_eq!(
        output(Command::new("python3").arg(script).arg(program("memwarden"))),
        "terminal: True, interrupts: 1\n"
    );
}

fn bad_input_is_named_and_runs_nothing(_: &World) {
    std::fs::write("old.json", "precious").unwrap();
    for (options, cause) in [
        ("--gpu-memory 4096", "forgotten unit"),
        ("--gpu-memory 4X", "unknown unit"),
        ("--gpu-memory 3=1G --report old.json", "there is no GPU \"3\""),
        ("--grace 5%", "percentage"),
        ("--gate strong", "expected auto, driver"),
        ("--gate driver", "keeps no cgroup limits"),
        ("--report /missing/r.json", "cannot write the report to /missing/r.json"),
        ("--name=", "a tenant's name"),
    ] {
        let (code, message) = outcome(&mut shell(options, "touch ran"));
        assert_eq!(code, 125, "{options}");
        assert_contains(&message, cause);
    }
    assert!(!std::fs::exists("ran").unwrap());
    assert_eq!(std::fs::read_to_string("old.json").unwrap(), "precious");
    assert_contains(&outcome(&mut memwarden("status")).1, "no monitor is serving in ");
    assert_contains(
        &outcome(&mut memwarden("serve --config missing.toml")).1,
        "missing.toml: No such file",
    );
}

fn a_limit_with_no_driver_points_to_the_simulator(_: &World) {
    // On a machine that has the driver, this hides it.
    std::fs::write("libnvidia-ml.so.1", "").unwrap();
    let (code, message) = outcome(shell("--gpu-memory 1G", "true").env("LD_LIBRARY_PATH", "."));
    assert_eq!(code, 125);
    assert_contains(&message, "memwarden-sim -- memwarden run");
    assert_eq!(output(shell("", "echo fine").env("LD_LIBRARY_PATH", ".")), "fine\n");
}

fn a_tenant_sees_only_itself_and_cannot_raise_its_limit(world: &World) {
    let _serve = world.serve();
    let (mut job, _other) =
        (world.job("--name job --gpu-memory 1G"), world.job("--name neighbour --gpu-memory 1G"));
    assert!(!job.memwarden("status --json").1.contains("neighbour"));
    assert_contains(
        &job.memwarden("limit job --gpu-memory 2G").1,
        "only the monitor's owner can raise",
    );
    assert_contains(
        &job.memwarden("limit neighbour --gpu-memory 2M").1,
        "there is no tenant named",
    );
    assert_contains(&job.memwarden("uninstall").1, "only the monitor's owner can stop");
    assert_eq!(job.figure("limit_bytes"), GIB);
    assert_eq!(job.memwarden("limit job --gpu-memory 512M").0, 0);
    assert_eq!(job.figure("limit_bytes"), 512 * MIB);
}

fn names_are_unique_and_a_tenant_ends_with_its_job(world: &World) {
    let serve = world.serve();
    let mut jobs = [Job::start(""), Job::start("")];
    assert_eq!(jobs.each_mut().map(|job| job.status()["name"].take()), ["sh", "sh-2"]);
    assert_contains(&outcome(&mut shell("--name sh", "true")).1, "a tenant named \"sh\" already");
    drop(jobs);
    assert_eq!(serve.status()["tenants"], serde_json::json!([]));
}

fn a_daemon_left_behind_stays_limited(world: &World) {
    let serve = world.serve();
    let mut job = world.job("--name job --gpu-memory 1G");
    let mut daemon = job.cuda();
    job.finish();
    assert_eq!(daemon.alloc(GIB), Err(2));
    drop(daemon);
    wait_until("the tenant has ended", || serve.status()["tenants"] == serde_json::json!([]));
}

fn two_monitors_cannot_share_a_folder(world: &World) {
    let serve = world.serve();
    assert_contains(
        &outcome(&mut memwarden("serve --listen 127.0.0.1:0")).1,
        "another monitor is serving in ",
    );
    assert_eq!(serve.status()["version"], 1);
}

fn a_storm_of_refusals_leaves_few_lines(world: &World) {
    let mut job = world.job("--gpu-memory 1G");
    assert_eq!(job.cuda().ask(&format!("cycle 500 {GIB}")), [500]);
    let (report, stderr) = job.finish();
    assert_eq!(report["tenants"][0]["gpus"][0]["refusals"], 500);
    assert!(stderr.lines().count() < 100, "{stderr}");
    assert_contains(&stderr, "were not shown");
}

fn a_gate_that_is_forced_and_missing_is_an_error(_: &World) {
    let (code, message) = outcome(&mut shell("--gpu-memory 1G --gate trace", "true"));
    assert_eq!(code, 125);
    assert_contains(
        &message,
        "the trace gate does not work here: the ioctl layouts of driver 525.1 are unknown",
    );
}

fn doctor_says_what_would_turn_a_gate_on(_: &World) {
    let diagnosis = json(&mut memwarden("doctor --json"));
    let (observed, trace) = (&diagnosis["witnesses"][1], &diagnosis["gates"][3]);
    assert_eq!(
        [&diagnosis["gate"], &observed["name"], &trace["name"]],
        ["poll", "observed", "trace"]
    );
    assert_contains(trace["why"].as_str().unwrap(), "layouts of driver 700.1 are unknown");
    assert_contains(
        &output(&mut memwarden("doctor")),
        &format!("to turn it on: {}", trace["remedy"].as_str().unwrap()),
    );
    assert_contains(&outcome(&mut shell("--gpu-memory 1G", "true")).1, "driver 700.1");
}
