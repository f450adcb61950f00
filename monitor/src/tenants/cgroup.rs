//! The cgroup v2 hierarchy. On a hybrid machine that is the one without controllers.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::{fs, io};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::ledger::Pid;

/// How the names of the cgroups that `memwarden run` makes start.
pub const RUN_PREFIX: &str = "memwarden-";

/// The cgroup at the top of the mount, and where that is.
static MOUNT: LazyLock<Option<(PathBuf, PathBuf)>> = LazyLock::new(|| {
    let mounts = procfs::process::Process::myself().ok()?.mountinfo().ok()?;
    let visible =
        |mount: &procfs::process::MountInfo| mount.mount_point.join("cgroup.procs").exists();
    let mount = mounts
        .into_iter()
        .filter(|m| m.fs_type == "cgroup2" && visible(m))
        .min_by_key(|m| m.root.len())?;
    Some((mount.root.into(), mount.mount_point))
});

/// The folder of the cgroup that a process is in.
pub fn folder_of(pid: Pid) -> Result<PathBuf> {
    let (root, mount) = MOUNT.as_ref().context("no cgroup2 file system is mounted")?;
    let file = format!("/proc/{pid}/cgroup");
    let lines = fs::read_to_string(&file).with_context(|| format!("cannot read {file}"))?;
    let path =
        lines.lines().find_map(|line| line.strip_prefix("0::")).context("not in a v2 cgroup")?;
    let below = Path::new(path).strip_prefix(root).ok().filter(|below| !below.starts_with(".."));
    Ok(mount
        .join(below.with_context(|| format!("cgroup {path} is outside the mounted hierarchy"))?))
}

/// The top of the mounted hierarchy.
pub fn top() -> Option<&'static Path> {
    MOUNT.as_ref().map(|(_, mount)| mount.as_path())
}

/// A folder and all below it, parents first.
pub fn walk(top: &Path) -> Vec<PathBuf> {
    let (mut folders, mut next) = (vec![top.to_owned()], 0);
    while let Some(folder) = folders.get(next) {
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        let below: Vec<_> =
            entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).collect();
        folders.extend(below.iter().map(fs::DirEntry::path));
        next += 1;
    }
    folders
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cgroup {
    pub folder: PathBuf,
    /// The folder's inode, which is the id that eBPF sees. It is never used again.
    pub id: u64,
}

impl Cgroup {
    pub fn open(folder: PathBuf) -> io::Result<Self> {
        Ok(Self { id: fs::metadata(&folder)?.ino(), folder })
    }

    pub fn exists(&self) -> bool {
        fs::metadata(&self.folder).is_ok_and(|found| found.ino() == self.id)
    }

    pub fn is_populated(&self) -> bool {
        let events = fs::read_to_string(self.folder.join("cgroup.events"));
        events.is_ok_and(|events| events.contains("populated 1")) && self.exists()
    }

    pub fn pids(&self) -> Vec<Pid> {
        let lists = walk(&self.folder)
            .into_iter()
            .filter_map(|f| fs::read_to_string(f.join("cgroup.procs")).ok());
        // A process in another pid namespace is listed as zero.
        let pids = lists
            .flat_map(|list| list.lines().filter_map(|line| line.parse().ok()).collect::<Vec<_>>());
        pids.filter(|pid| *pid != 0).collect()
    }

    pub fn set_frozen(&self, frozen: bool) -> io::Result<()> {
        fs::write(self.folder.join("cgroup.freeze"), if frozen { "1" } else { "0" })
    }

    /// Removes it and the empty cgroups below it.
    pub fn remove(&self) -> io::Result<()> {
        walk(&self.folder).iter().rev().try_for_each(fs::remove_dir)
    }
}
