//! Runs the demo and the tests on a fresh build.

use std::path::PathBuf;

use anyhow::Result;

use crate::shell::{self, cargo, command};
use crate::{build, fixtures};

pub fn stage() -> Result<PathBuf> {
    let folder = shell::target().join("stage");
    build::lay_out(&["--workspace", "--exclude", "xtask", "--bins"], &folder)?;
    Ok(folder)
}

pub fn demo() -> Result<()> {
    let programs = stage()?.join("bin");
    shell::run(command(programs.join("memwarden-sim"), &["--"]).arg(programs.join("demo")))
}

pub fn test(filter: Option<&str>) -> Result<()> {
    let (programs, fixtures) = (stage()?, fixtures::fetch());
    let mut tests = cargo(&["test", "--workspace", "--exclude", "xtask", "--no-fail-fast"]);
    if let Some(filter) = filter {
        tests.args(["--test", "e2e", "--", filter]);
    }
    shell::run(tests.env("MEMWARDEN_TEST_STAGE", programs).env("MEMWARDEN_TEST_FIXTURES", fixtures))
}
