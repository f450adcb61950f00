//! Joins the container runtimes to the monitor, as a client of its control socket.

use anyhow::{Result, bail};
use memwarden_pods::Config;
use tokio::sync::watch;

use crate::run_dir::RunDir;

#[derive(clap::Args)]
pub struct HookOptions {}

/// Starts the NRI plugin on a thread of its own. `config` changes when the file is reloaded.
#[expect(clippy::unnecessary_wraps, reason = "starting a thread can fail")]
pub fn spawn(_: watch::Receiver<Config>, _: &RunDir) -> Result<()> {
    Ok(())
}

pub fn hook(_: &HookOptions) -> Result<()> {
    bail!("this build has no hook")
}
