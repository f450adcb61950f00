//! Host memory: the monitor for registration caches, and the profiler.

mod libfabric;
mod profile;
mod profile_command;
mod regcache;

use std::path::PathBuf;
use std::process::Command;

use memwarden_tests::output;

use crate::harness::Case;
use crate::machine::checkout;

pub fn cases() -> Vec<Case> {
    [regcache::cases(), libfabric::cases(), profile::cases(), profile_command::cases()]
        .into_iter()
        .flatten()
        .collect()
}

fn source(name: &str) -> PathBuf {
    checkout().join(format!("tests/e2e/host/c/{name}.c"))
}

/// Builds `c/NAME.c` into the test's folder, and returns the program.
fn compile(name: &str, flags: &[String]) -> PathBuf {
    let program = std::env::current_dir().unwrap().join(name);
    let mut gcc = Command::new("gcc");
    gcc.args(["-std=gnu2x", "-O1", "-g", "-Wall", "-Wextra", "-pthread"]).arg(source(name));
    output(gcc.arg("-o").arg(&program).args(flags));
    program
}

/// The numbers that a command prints.
fn numbers<const COUNT: usize>(command: &mut Command) -> [u64; COUNT] {
    let numbers: Vec<_> =
        output(command).split_whitespace().map(|word| word.parse().unwrap()).collect();
    numbers.try_into().unwrap()
}
