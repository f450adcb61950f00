//! What operators use: dashboards, `top`, the packages, the unit, and the check for a real GPU.

mod dashboards;
mod gpu_check;
mod scrapers;
mod top;
mod unit;

use std::path::PathBuf;
use std::process::Command;

use memwarden_tests::{output, stage};

use crate::harness::Case;
use crate::machine::checkout;

pub fn cases() -> Vec<Case> {
    let cases =
        [dashboards::cases(), scrapers::cases(), top::cases(), unit::cases(), gpu_check::cases()];
    cases.into_iter().flatten().collect()
}

/// Has `cargo xtask` make a folder of that name from the staged programs.
fn made_by(task: &str, name: &str) -> PathBuf {
    let folder = std::path::absolute(name).unwrap();
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["xtask", task, "--from"]).arg(stage()).arg("--output").arg(&folder);
    output(cargo.current_dir(checkout()));
    folder
}
