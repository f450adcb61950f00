//! The gates, and eBPF's count against the simulator's.

mod calls;
mod choice;
mod counting;
mod driver;
mod gaps;
mod programs;
mod refusals;

use std::process::Command;

use memwarden_tests::{GIB, MIB, output};

use crate::harness::Case;
use crate::machine;

/// That of a tenant with a limit of 1 GiB.
const CEILING: u64 = GIB + 256 * MIB;
const KILLED: i32 = 137;

pub fn cases() -> Vec<Case> {
    let cases = [
        choice::cases(),
        counting::cases(),
        driver::cases(),
        gaps::cases(),
        programs::cases(),
        refusals::cases(),
    ];
    cases.into_iter().flatten().collect()
}

/// Builds a file of `tests/c` into the test's folder.
fn compile(source: &str, name: &str, options: &str) {
    let mut gcc = Command::new("gcc");
    gcc.arg(machine::checkout().join("tests/c").join(source)).args(["-o", name]);
    output(gcc.args(options.split_whitespace()));
}
