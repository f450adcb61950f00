//! The cgroup v2 hierarchy. On a hybrid machine that is the one without controllers.

use std::cmp::Reverse;
use std::ffi::OsStr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::{fs, io};

use anyhow::{Context, Result, ensure};
use memwarden_protocol::kernel::MAX_CGROUP_DEPTH;
use serde::{Deserialize, Serialize};

use crate::ledger::Pid;

/// How the names of the cgroups that `memwarden run` makes start.
pub const RUN_PREFIX: &str = "memwarden-";

struct Mount {
    folder: PathBuf,
    /// A path as `/proc/PID/cgroup` spells it, and the folder that it names.
    anchor: (PathBuf, PathBuf),
}

static MOUNT: LazyLock<Option<Mount>> = LazyLock::new(|| {
    let mounts = procfs::process::Process::myself().ok()?.mountinfo().ok()?;
    let visible = mounts
        .into_iter()
        .filter(|m| m.fs_type == "cgroup2" && m.mount_point.join("cgroup.procs").exists());
    let ups = |root: &str| root.split('/').filter(|part| *part == "..").count();
    let mount = visible.min_by_key(|m| (Reverse(ups(&m.root)), m.root.len()))?;
    let (root, folder) = (mount.root, mount.mount_point);
    if ups(&root) == 0 {
        return Some(Mount { anchor: (root.into(), folder.clone()), folder });
    }
    // From inside a cgroup namespace, the names on the way down to its root have to be looked for.
    let own = path_of(std::process::id()).ok()?;
    let base = walk(&folder).into_iter().find(|base| {
        let members =
            fs::read_to_string(base.join(own.trim_start_matches('/')).join("cgroup.procs"));
        members.is_ok_and(|list| list.lines().any(|pid| pid.parse() == Ok(std::process::id())))
    })?;
    Some(Mount { folder, anchor: ("/".into(), base) })
});

/// The cgroup that a process is in, as the kernel spells it.
pub fn path_of(pid: Pid) -> Result<String> {
    let file = format!("/proc/{pid}/cgroup");
    let lines = fs::read_to_string(&file).with_context(|| format!("cannot read {file}"))?;
    Ok(lines
        .lines()
        .find_map(|line| line.strip_prefix("0::"))
        .context("not in a v2 cgroup")?
        .into())
}

/// The folder of the cgroup that a process is in.
pub fn folder_of(pid: Pid) -> Result<PathBuf> {
    folder_at(&path_of(pid)?)
}

pub fn folder_at(path: &str) -> Result<PathBuf> {
    let Mount { folder: top, anchor: (root, base) } =
        MOUNT.as_ref().context("no cgroup2 file system is mounted")?;
    let step = |folder: PathBuf, part: &OsStr| {
        let next = if part == ".." { folder.parent()?.to_owned() } else { folder.join(part) };
        next.starts_with(top).then_some(next)
    };
    let below = Path::new(path).strip_prefix(root).ok();
    below
        .and_then(|below| below.iter().try_fold(base.clone(), step))
        .with_context(|| format!("cgroup {path} is outside the mounted hierarchy"))
}

/// The top of the mounted hierarchy.
pub fn top() -> Option<&'static Path> {
    MOUNT.as_ref().map(|mount| mount.folder.as_path())
}

/// The eBPF program looks for tenants only so far down.
pub fn check_depth(folder: &Path) -> Result<()> {
    let below = top().and_then(|top| folder.strip_prefix(top).ok());
    ensure!(
        below.map_or(0, |below| below.iter().count()) <= MAX_CGROUP_DEPTH as usize,
        "the cgroup lies deeper than {MAX_CGROUP_DEPTH} levels"
    );
    Ok(())
}

/// A folder and all below it, parents first.
pub fn walk(top: &Path) -> Vec<PathBuf> {
    walk_with(top, |_| {})
}

/// As [`walk`], with a call for each folder before it is listed.
pub fn walk_with(top: &Path, mut visit: impl FnMut(&Path)) -> Vec<PathBuf> {
    let (mut folders, mut next) = (vec![top.to_owned()], 0);
    while let Some(folder) = folders.get(next) {
        visit(folder);
        // A folder has a link for each one in it, and listing a cgroup's files takes long.
        let is_leaf = fs::metadata(folder).is_ok_and(|found| found.nlink() == 2);
        let entries =
            (!is_leaf).then(|| fs::read_dir(folder)).into_iter().flatten().flatten().flatten();
        let below: Vec<_> =
            entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).collect();
        folders.extend(below.iter().map(fs::DirEntry::path));
        next += 1;
    }
    folders
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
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

    pub fn holds(&self, pid: Pid) -> bool {
        folder_of(pid).is_ok_and(|own| own.starts_with(&self.folder))
    }

    /// In doubt, for want of descriptors say, it is.
    pub fn is_populated(&self) -> bool {
        let events = fs::read_to_string(self.folder.join("cgroup.events"));
        !events.is_ok_and(|events| events.contains("populated 0")) && self.exists()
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

    /// Moves all its processes into the cgroup above it.
    pub fn release_processes(&self) {
        for pid in self.pids() {
            let _ = fs::write(self.folder.with_file_name("cgroup.procs"), pid.to_string());
        }
    }

    /// Removes it and the empty cgroups below it.
    pub fn remove(&self) -> io::Result<()> {
        walk(&self.folder).iter().rev().try_for_each(fs::remove_dir)
    }
}
