//! `cargo xtask dist`: the programs as they are shipped.

use anyhow::Result;

use crate::build;

#[derive(clap::Args)]
pub struct Options {}

pub fn run(_: &Options) -> Result<()> {
    build::dist().map(drop)
}
