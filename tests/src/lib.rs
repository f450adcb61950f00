//! Drives memwarden as a user would: through its programs, its JSON and its routes.
//!
//! All of it runs inside `memwarden-sim`, and panics when something does not go as it should.
#![expect(clippy::unwrap_used, reason = "a panic is how a test fails")]

pub mod group;
pub mod job;
pub mod puppet;
pub mod raw;
pub mod serve;
pub mod soak;

use std::path::PathBuf;
use std::process::{Command, Output};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal};
use serde_json::Value;

pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;
/// The simulator's default context.
pub const CONTEXT: u64 = 162 * MIB;
pub const OUT_OF_MEMORY: u64 = 2;

/// How long to wait for what should happen at once. It bounds a hang, and measures nothing.
pub const PATIENCE: Duration = Duration::from_mins(1);

/// The folder with `bin/` and `lib/`.
pub fn stage() -> PathBuf {
    let own = || std::env::current_exe().unwrap().parent().unwrap().with_file_name("");
    std::env::var_os("MEMWARDEN_TEST_STAGE").map_or_else(own, PathBuf::from)
}

pub fn program(name: &str) -> PathBuf {
    stage().join("bin").join(name)
}

pub fn preload() -> PathBuf {
    stage().join("lib/libmemwarden.so")
}

pub fn run_dir() -> PathBuf {
    std::env::var_os("MEMWARDEN_RUN_DIR").unwrap().into()
}

/// `memwarden` with these words, split at spaces.
pub fn memwarden(words: &str) -> Command {
    let mut command = Command::new(program("memwarden"));
    command.args(words.split_whitespace());
    command
}

/// The standard output of a command that must succeed.
pub fn output(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let [stdout, stderr] =
        [stdout, stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    assert!(status.success(), "{command:?} ended with {status}:\n{stdout}{stderr}");
    stdout
}

/// The exit code and the standard error of any command.
pub fn outcome(command: &mut Command) -> (i32, String) {
    let output = command.output().unwrap();
    (output.status.code().unwrap_or(-1), String::from_utf8_lossy(&output.stderr).into_owned())
}

pub fn json(command: &mut Command) -> Value {
    serde_json::from_str(&output(command)).unwrap()
}

/// The simulator's own count of one GPU.
pub fn simulator(gpu: usize) -> Value {
    json(Command::new(program("memwarden-sim")).arg("--query"))["gpus"][gpu].take()
}

/// What the simulator says is in use on one GPU.
pub fn truth(gpu: usize) -> u64 {
    simulator(gpu)["used_bytes"].as_u64().unwrap()
}

pub fn is_simulated() -> bool {
    std::env::var_os("MEMWARDEN_SIM_TRANSPORT").is_some()
}

/// Runs this program again with `more` arguments, in a simulator with `options`, and returns its code.
pub fn run_again_simulated(options: &str, more: &[&str]) -> i32 {
    let mut command = Command::new(program("memwarden-sim"));
    command.args(options.split_whitespace()).arg("--").arg(std::env::current_exe().unwrap());
    command.args(std::env::args_os().skip(1)).args(more).env_remove("MEMWARDEN_RUN_DIR");
    command.status().unwrap().code().unwrap_or(1)
}

/// Makes the simulator's NVML fail until it is dropped. `docs/simulator.md` lists the faults.
pub struct NvmlFault(PathBuf);

impl NvmlFault {
    pub fn set(fault: &str) -> Self {
        let path = PathBuf::from(std::env::var_os("MEMWARDEN_SIM_NVML_FAULT").unwrap());
        std::fs::write(&path, fault).unwrap();
        Self(path)
    }
}

impl Drop for NvmlFault {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.0);
    }
}

/// Only for processes that the test has started.
pub fn signal(pid: u32, signal: Signal) {
    rustix::process::kill_process(Pid::from_raw(pid.cast_signed()).unwrap(), signal).unwrap();
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// As much of a log's end as helps with a failure.
fn tail(log: &str) -> &str {
    log.rmatch_indices('\n').nth(40).map_or(log, |(at, _)| &log[at + 1..])
}

#[track_caller]
pub fn assert_contains(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in:\n{text}");
}
