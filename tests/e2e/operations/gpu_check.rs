//! The check for a real GPU, on the simulator. Its answers are the simulator's own rules, so these
//! tests prove the check's instruments and nothing about NVIDIA's driver.

use std::fs;
use std::process::{Command, Stdio};

use memwarden_tests::{CONTEXT, MIB, assert_contains, outcome, output, wait_until};
use rustix::process::Signal;
use serde_json::Value;

use crate::harness::{Case, World, case};
use crate::machine::{self, Need};

pub fn cases() -> Vec<Case> {
    let cases = [
        case!(the_whole_check_passes_and_answers)
            .simulating("--driver-limits")
            .needs(Need::Nodes)
            .needs(Need::Gate("trace"))
            .needs(Need::Fixture("python")),
        case!(a_hung_driver_costs_time_and_not_the_report).simulating("--delay 600000000"),
        case!(it_goes_on_past_failures_and_says_why),
        case!(a_small_card_and_a_monitor_that_cannot_run_are_made_do_with).simulating("--gpu 5G"),
    ];
    cases.map(|case| case.needs(Need::Program("python3"))).into()
}

/// A path with a space cannot go into `LD_PRELOAD`.
const BUNDLE: &str = "the bundle";

fn check(options: &str) -> Command {
    if !fs::exists(BUNDLE).unwrap() {
        super::made_by("gpu-bundle", BUNDLE);
    }
    let mut python = machine::python();
    python.arg(format!("{BUNDLE}/check.py")).args(["--output", "report"]);
    // The default is for a machine that does nothing else.
    python.args(["--time-limit", "4500"]).args(options.split_whitespace());
    python
}

fn file(name: &str) -> String {
    fs::read_to_string(format!("report/{name}")).unwrap_or_default()
}

fn report() -> Value {
    serde_json::from_str(&file("report.json")).unwrap_or_default()
}

/// Null until there is a report.
fn result(name: &str) -> Value {
    let report = report();
    let mut checks = report["checks"].as_array().into_iter().flatten();
    checks.find(|check| check["name"] == name).cloned().unwrap_or_default()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is no text, in:\n{}", file("report.txt")))
}

fn the_whole_check_passes_and_answers(_: &World) {
    // Frameworks need the CUDA runtime, which the simulator cannot host, also where they are installed.
    let groups = ["faults", "driver", "ioctls", "gate", "limit", "overhead", "bindings"];
    let only = groups.map(|group| format!("--only {group}*")).join(" ");
    let (code, _) = outcome(check(&only).env("CUDA_DEVICE_MEMORY_LIMIT", "300m"));
    assert_eq!(code, 0, "{}{}", file("report.txt"), file("logs.txt"));
    assert_eq!((&report()["version"], &report()["complete"]), (&1.into(), &true.into()));
    assert_eq!(fs::read_dir("report").unwrap().count(), 4);
    for check in report()["checks"].as_array().unwrap() {
        let may_skip = ["gate.lsm", "gate.fmod-ret", "ioctls.cuCtxSetLimit"];
        assert!(check["verdict"] == "pass" || may_skip.contains(&text(&check["name"])), "{check}");
    }
    assert_contains(&file("report.txt"), "GPU: SIMULATED");

    let faults = result("faults.cuMemAlloc")["facts"].take();
    assert!(faults.as_object().unwrap().len() > 130);
    let lives = "after 1 failed ioctl(s), and the context lives";
    assert_eq!(faults["EXDEV"], format!("CUDA_ERROR_OPERATING_SYSTEM (304) {lives}"));
    assert_eq!(faults["status 0x51"], format!("CUDA_ERROR_OUT_OF_MEMORY (2) {lives}"));
    assert_eq!(result("driver.start-up")["facts"]["context_bytes"]["ioctls"], CONTEXT);
    let mapped = result("driver.release-while-mapped")["answers"].take();
    assert_contains(text(&mapped["cuMemRelease while mapped"]), "no ioctl");
    assert_contains(text(&mapped["cuMemUnmap"]), "RM_FREE; NVML: process -64 MiB");
    let full = result("limit.cuMemAlloc")["witnesses"]["full"].take();
    assert_eq!([&full["observed_bytes"], &full["driver_bytes"]], [1856 * MIB + CONTEXT; 2]);

    // The size is at offset 64 of the parameters, in little-endian hex.
    let ioctls = file("ioctls.jsonl");
    let line = ioctls.lines().find(|line| line.contains("ioctls.cuMemAlloc\"")).unwrap();
    let call: Value = serde_json::from_str(line).unwrap();
    assert_eq!((&call["node"], &call["request"]), (&"nvidiactl".into(), &0xc030_462b_u32.into()));
    assert_eq!(&text(&call["parameters_returned"])[128..144], "0000000400000000");
}

fn a_hung_driver_costs_time_and_not_the_report(_: &World) {
    let mut run = check("").stdout(Stdio::null()).spawn().unwrap();
    wait_until("the first check is reported", || result("system.machine")["verdict"] == "pass");
    assert_contains(&file("report.txt"), "UNFINISHED");
    memwarden_tests::signal(run.id(), Signal::TERM);
    assert_eq!(run.wait().unwrap().code(), Some(1));
    assert_eq!(result("vllm.bare")["seconds"], Value::Null);
    assert_eq!(result("overhead")["reason"], "the run was interrupted");

    assert_eq!(outcome(&mut check("--time-limit 8")).0, 1);
    assert_contains(&file("report.txt"), "timeout system.");
    assert_eq!(result("overhead")["reason"], "the run was out of time");
    assert_eq!(report()["complete"], false);
}

fn it_goes_on_past_failures_and_says_why(_: &World) {
    let mut blind = check("--only ioctls.cuMemAlloc --only faults.cuMemAlloc");
    assert_eq!(outcome(blind.env("CUDA_VISIBLE_DEVICES", "")).0, 1);
    for name in ["system.gpu", "ioctls.cuMemAlloc"] {
        assert_contains(text(&result(name)["reason"]), "cuInit gave CUDA_ERROR_NO_DEVICE");
    }
    assert_contains(text(&result("faults.cuMemAlloc")["reason"]), "faults were not tried");
    assert_contains(&file("logs.txt"), "==== system.gpu\nTraceback");
    assert_eq!(result("system.doctor")["verdict"], "pass");

    let before = file("report.txt");
    let (code, error) = outcome(&mut check("--only troch*"));
    assert!(code == 2 && error.contains("no check matches 'troch*'"), "{error}");
    assert_eq!(file("report.txt"), before, "a mistake costs no report");
    assert_contains(&outcome(&mut check("--output /dev/null/x")).1, "cannot write the report");
    assert_contains(&output(&mut check("--list")), "torch.nccl.limited\n");
}

fn a_small_card_and_a_monitor_that_cannot_run_are_made_do_with(_: &World) {
    let mut check = check("--only limit.cuMemAlloc --only bindings.bare");
    fs::write(format!("{BUNDLE}/bin/memwarden"), "#!/bin/sh\nexit 125\n").unwrap();
    assert_eq!(outcome(&mut check).0, 1);
    assert_contains(text(&result("system.monitor")["reason"]), "limits are the preload's alone");
    let limited = result("limit.cuMemAlloc");
    assert_eq!(limited["verdict"], "pass", "{limited}");
    assert_contains(text(&limited["facts"]["refusal"]), "CUDA_ERROR_OUT_OF_MEMORY");
    assert_eq!(result("bindings.bare")["verdict"], "skip");
}
