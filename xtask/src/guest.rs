//! Runs the gates' tests on Debian's kernels, in QEMU. `tests/e2e/harness/guest.rs` boots them.

use anyhow::Result;

#[derive(clap::Args)]
pub struct Options {
    /// Run only the tests whose names contain this, such as `racing` or `lsm on 6.12`
    filter: Option<String>,
    /// Run each test in every guest that has its gate, where one guest is the default
    #[arg(long)]
    all: bool,
}

pub fn run(options: &Options) -> Result<()> {
    let places = if options.all { "every-guest" } else { "guests" };
    crate::test::run(Some(options.filter.as_deref().unwrap_or_default()), places)
}
