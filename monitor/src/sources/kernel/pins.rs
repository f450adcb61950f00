//! Where the maps and links are pinned, so that the kernel goes on while the monitor is down.

use std::fs;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use aya::maps::{Map, MapData};
use memwarden_protocol::DEFAULT_RUN_DIR;
use memwarden_protocol::kernel::{Bound, Scope, VERSION};
use rustix::mount::{MountFlags, UnmountFlags};

use super::{Table, attach, sys};
use crate::run_dir::RunDir;

const SYSTEM_MOUNT: &str = "/sys/fs/bpf";
pub const LINK_PREFIX: &str = "link-";
pub const PROGRAM_PREFIX: &str = "program-";
/// The self-test's map, named for the gate and the build. It is there only while all the rest is.
pub const PROOF_PREFIX: &str = "proof-";

fn is_bpf_mount(path: &Path) -> bool {
    rustix::fs::statfs(path).is_ok_and(|found| found.f_type == libc::BPF_FS_MAGIC)
}

/// The node's monitor uses the system's mount, which outlives a container. Any other has its own.
fn home(run_dir: &RunDir) -> PathBuf {
    if run_dir.path() == Path::new(DEFAULT_RUN_DIR) && is_bpf_mount(SYSTEM_MOUNT.as_ref()) {
        Path::new(SYSTEM_MOUNT).join("memwarden")
    } else {
        run_dir.path().join("bpf")
    }
}

/// The folder for this version of the maps.
pub fn prepare(run_dir: &RunDir) -> Result<PathBuf> {
    attach::check_permission()?;
    let home = home(run_dir);
    fs::create_dir_all(&home).with_context(|| format!("cannot make {}", home.display()))?;
    if !is_bpf_mount(&home) {
        let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
        rustix::mount::mount("bpf", &home, "bpf", flags, c"mode=0700")
            .with_context(|| format!("cannot mount a BPF file system on {}", home.display()))?;
    }
    let folder = home.join(format!("v{VERSION}"));
    fs::create_dir_all(&folder)?;
    Ok(folder)
}

/// Pins a gate that is attached already, in order, and only then lets the old one go, so there is
/// no gap. Each name starts with one of the prefixes.
pub fn replace_gate(folder: &Path, parts: &[(String, BorrowedFd<'_>)]) -> Result<()> {
    let remove_where = |is_old: &dyn Fn(&str) -> bool| {
        let entries = fs::read_dir(folder)?.flatten();
        let mut old = entries.filter(|entry| is_old(&entry.file_name().to_string_lossy()));
        old.try_for_each(|entry| fs::remove_file(entry.path()))
    };
    remove_where(&|name| name.starts_with(PROOF_PREFIX))?;
    let fresh = folder.join(format!("{LINK_PREFIX}new"));
    for (name, part) in parts {
        let _ = fs::remove_file(&fresh);
        sys::pin(*part, &fresh).with_context(|| format!("cannot pin {}", fresh.display()))?;
        fs::rename(&fresh, folder.join(name))?;
    }
    Ok(remove_where(&|name| {
        [LINK_PREFIX, PROGRAM_PREFIX].iter().any(|prefix| name.starts_with(prefix))
            && parts.iter().all(|(kept, _)| kept != name)
    })?)
}

/// The kernel detaches an unpinned program in its own time, and never while someone holds its link.
/// With no bounds it refuses and kills nobody meanwhile.
fn lift_bounds(folder: &Path) -> Result<()> {
    let map = Map::HashMap(MapData::from_pin(folder.join("BOUNDS"))?);
    let mut bounds = Table::<Scope, Bound>::try_from(map)?;
    let scopes: Vec<_> = bounds.keys().flatten().collect();
    Ok(scopes.iter().try_for_each(|scope| bounds.remove(scope))?)
}

/// Unpins everything. Returns whether there was anything.
pub fn remove(run_dir: &RunDir) -> Result<bool> {
    let home = home(run_dir);
    if !is_bpf_mount(&home) {
        return Ok(false);
    }
    let failed = || format!("cannot remove the pins in {}", home.display());
    for entry in
        fs::read_dir(&home).with_context(failed)?.flatten().filter(|entry| entry.path().is_dir())
    {
        if let Err(cause) = lift_bounds(&entry.path()) {
            tracing::debug!("cannot lift the bounds in {}: {cause:#}", entry.path().display());
        }
        fs::remove_dir_all(entry.path()).with_context(failed)?;
    }
    if !home.starts_with(SYSTEM_MOUNT) {
        rustix::mount::unmount(&home, UnmountFlags::DETACH).with_context(failed)?;
    }
    fs::remove_dir(&home).with_context(failed)?;
    Ok(true)
}
