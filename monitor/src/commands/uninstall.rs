//! `memwarden uninstall`: undoes all that outlives a monitor. Running it twice does no harm.

use std::fs;

use anyhow::{Context, Result, ensure};
use memwarden_protocol::{REFUSING_GATE_MARK, UNINSTALLED_MARK};

use crate::api::{Connection, Request};
use crate::node;
use crate::run_dir::RunDir;
use crate::sources::kernel::pins;
use crate::sources::nvml::Nvml;
use crate::tenants::Extent;
use crate::tenants::cgroup::Cgroup;

pub fn uninstall() -> Result<()> {
    let run_dir = RunDir::from_environment();
    let folder = run_dir.path().display();
    if let Ok(mut monitor) = Connection::open(&run_dir.control_socket()) {
        monitor.order(&Request::Stop)?;
    }
    if !run_dir.path().exists() {
        pins::remove(&run_dir)?;
        return super::print(&format!("nothing is installed in {folder}\n"));
    }
    let _lock = run_dir.claim()?;
    let tenants = node::saved_extents(&run_dir);

    // The gates go before anyone is told to stop asking. One failure does not keep the rest bound.
    let mut steps = vec![pins::remove(&run_dir).map(drop), clear_driver_limits(&tenants)];
    let frozen = tenants
        .iter()
        .filter(|(extent, frozen)| *frozen && extent.cgroup().is_none_or(Cgroup::exists));
    steps
        .extend(frozen.map(|(extent, _)| extent.set_frozen(false).context("cannot thaw a tenant")));
    steps.extend([
        run_dir.set_mark(UNINSTALLED_MARK, true),
        run_dir.set_mark(REFUSING_GATE_MARK, false),
    ]);
    let failures: Vec<_> =
        steps.into_iter().filter_map(Result::err).map(|cause| format!("{cause:#}")).collect();
    ensure!(failures.is_empty(), "{}", failures.join("; "));
    for file in [run_dir.client_socket(), run_dir.control_socket(), run_dir.state_file()] {
        if file.exists() {
            fs::remove_file(&file).with_context(|| format!("cannot remove {}", file.display()))?;
        }
    }
    super::print(&format!("uninstalled from {folder}; {} tenant(s) set free\n", tenants.len()))
}

fn clear_driver_limits(tenants: &[(Extent, bool)]) -> Result<()> {
    let Some(nvml) = Nvml::open().ok().filter(Nvml::has_limits) else { return Ok(()) };
    let gpus: Vec<_> = (0..nvml.cards.len())
        .filter(|gpu| crate::gate::prove_driver(&nvml, *gpu).is_ok())
        .collect();
    for cgroup in
        tenants.iter().filter_map(|(extent, _)| extent.cgroup()).filter(|cgroup| cgroup.exists())
    {
        for gpu in &gpus {
            let failed =
                || format!("cannot clear the driver's limit on {}", cgroup.folder.display());
            nvml.set_limit(*gpu, &cgroup.folder, None).with_context(failed)?;
        }
    }
    Ok(())
}
