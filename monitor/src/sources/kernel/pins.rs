//! Where the maps and links are pinned, so that the kernel goes on while the monitor is down.

use std::fs;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use memwarden_protocol::DEFAULT_RUN_DIR;
use memwarden_protocol::kernel::VERSION;
use rustix::mount::{MountFlags, UnmountFlags};

use super::{attach, sys};
use crate::run_dir::RunDir;

const SYSTEM_MOUNT: &str = "/sys/fs/bpf";
const LINK_PREFIX: &str = "link-";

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

/// Pins links that are attached already, and only then lets the old ones go, so there is no gap.
pub fn replace_links(folder: &Path, links: &[(&str, OwnedFd)]) -> Result<()> {
    let mut kept = Vec::new();
    for (hook, link) in links {
        let (fresh, path) =
            (folder.join(format!("{LINK_PREFIX}new")), folder.join(format!("{LINK_PREFIX}{hook}")));
        let _ = fs::remove_file(&fresh);
        sys::pin(link.as_fd(), &fresh)
            .with_context(|| format!("cannot pin {}", fresh.display()))?;
        fs::rename(fresh, &path)?;
        kept.push(path);
    }
    for entry in fs::read_dir(folder)?.flatten() {
        if entry.file_name().to_string_lossy().starts_with(LINK_PREFIX)
            && !kept.contains(&entry.path())
        {
            fs::remove_file(entry.path())?;
        }
    }
    Ok(())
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
        fs::remove_dir_all(entry.path()).with_context(failed)?;
    }
    if !home.starts_with(SYSTEM_MOUNT) {
        rustix::mount::unmount(&home, UnmountFlags::DETACH).with_context(failed)?;
    }
    fs::remove_dir(&home).with_context(failed)?;
    Ok(true)
}
