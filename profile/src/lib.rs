//! Shows which call stacks made a process's memory grow, with nothing loaded into it.

#[derive(clap::Args)]
pub struct Options {}

/// Returns the exit code.
pub fn run(_: &Options) -> anyhow::Result<u8> {
    anyhow::bail!("this build has no profiler")
}
