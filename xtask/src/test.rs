//! Runs the demo, the tests and the benchmarks on a fresh build.

use std::path::PathBuf;

use anyhow::Result;

use crate::shell::{self, cargo, command};
use crate::{build, fixtures};

pub fn stage() -> Result<PathBuf> {
    let folder = shell::target().join("stage");
    // The tests turn on features of shared crates, so without them much would be built twice.
    build::lay_out(&["--workspace", "--exclude", "xtask", "--bins", "--lib", "--tests"], &folder)?;
    Ok(folder)
}

/// Passed on as they are.
#[derive(clap::Args)]
pub struct Words {
    #[arg(allow_hyphen_values = true)]
    words: Vec<String>,
}

/// Runs one of the tests' programs, on release builds.
pub fn released(program: &str, Words { words }: &Words) -> Result<()> {
    let folder = shell::target().join("bench-stage");
    build::lay_out(&["--release", "--workspace", "--exclude", "xtask", "--bins"], &folder)?;
    shell::run(std::process::Command::new(folder.join("bin").join(program)).args(words))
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
