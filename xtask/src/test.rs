//! Runs the demo and the tests on a fresh build.

use std::path::PathBuf;

use anyhow::Result;

use crate::shell::{self, cargo, command};
use crate::{build, fixtures};

pub fn stage() -> Result<PathBuf> {
    let folder = shell::target().join("stage");
    build::lay_out(&["--workspace", "--exclude", "xtask", "--bins", "--lib"], &folder)?;
    Ok(folder)
}

pub fn demo() -> Result<()> {
    let programs = stage()?.join("bin");
    shell::run(command(programs.join("memwarden-sim"), &["--"]).arg(programs.join("demo")))
}

/// A filter is for a quick run, so it leaves the guests to `cargo xtask guest`.
pub fn test(filter: Option<&str>) -> Result<()> {
    run(filter, if filter.is_some() { "host" } else { "host,guests" })
}

/// With a filter, only end-to-end tests run. `places` says where those do.
pub fn run(filter: Option<&str>, places: &str) -> Result<()> {
    let (programs, fixtures) = (stage()?, fixtures::fetch());
    let mut tests = cargo(&["test", "--workspace", "--exclude", "xtask", "--no-fail-fast"]);
    if let Some(filter) = filter {
        tests.args(["--test", "e2e", "--", filter]);
    }
    tests.env("MEMWARDEN_TEST_STAGE", programs).env("MEMWARDEN_TEST_FIXTURES", fixtures);
    shell::run(tests.env("MEMWARDEN_TEST_PLACES", places))
}
