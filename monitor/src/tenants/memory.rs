//! A tenant's host memory: by the kernel's memory controller, of either version, or by its processes.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::{fs, io};

use serde::{Deserialize, Serialize};

use super::Extent;
use super::process::Forest;
use crate::ledger::Pid;

/// The cgroup at the top of the v1 memory hierarchy's mount, and where that is.
static V1_MOUNT: LazyLock<Option<(String, PathBuf)>> = LazyLock::new(|| {
    let mounts = procfs::process::Process::myself().ok()?.mountinfo().ok()?;
    let mut mounts = mounts.into_iter().filter(|mount| mount.fs_type == "cgroup");
    let mount = mounts.find(|mount| mount.super_options.contains_key("memory"))?;
    Some((mount.root, mount.mount_point))
});

/// A cgroup that may have the memory controller.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Controller {
    V1(PathBuf),
    V2(PathBuf),
}

/// Page cache counts, as it does against the limit.
#[derive(Clone, Copy, Debug)]
pub struct Figures {
    pub used: u64,
    pub peak: Option<u64>,
    pub limit: Option<u64>,
}

impl Figures {
    /// Without a memory cgroup the use is the sum of the resident sets, and has no peak.
    pub fn of(controllers: &[Controller], extent: &Extent, forest: &Forest) -> Self {
        controllers.iter().find_map(Controller::figures).unwrap_or_else(|| {
            let sizes = extent.pids_in(forest).into_iter().filter_map(resident_bytes);
            Self { used: sizes.fold(0, u64::saturating_add), peak: None, limit: None }
        })
    }
}

/// A word of one of the kernel's short files. A scrape reads thousands, so it makes only one read.
fn number_in(path: impl AsRef<Path>, place: usize) -> Option<u64> {
    let mut text = [0; 128];
    let length = fs::File::open(path).ok()?.read(&mut text).ok()?;
    str::from_utf8(&text[..length]).ok()?.split_whitespace().nth(place)?.parse().ok()
}

/// The folder of the v1 memory cgroup that a process is in, where that hierarchy is mounted.
pub fn v1_folder_of(pid: Pid) -> Option<PathBuf> {
    let (root, mount) = V1_MOUNT.as_ref()?;
    let cgroups = procfs::process::Process::new(pid.cast_signed()).ok()?.cgroups().ok()?;
    let own =
        cgroups.into_iter().find(|own| own.controllers.iter().any(|name| name == "memory"))?;
    Some(mount.join(Path::new(&own.pathname).strip_prefix(root).ok()?))
}

impl Controller {
    /// For a cgroup that systemd or a runtime has made, which gives it one path in each hierarchy.
    pub fn beside(folder: &Path) -> Self {
        let path = super::cgroup::top().and_then(|top| folder.strip_prefix(top).ok());
        match V1_MOUNT.as_ref().zip(path) {
            Some(((_, mount), path)) => Self::V1(mount.join(path)),
            None => Self::V2(folder.into()),
        }
    }

    fn file(&self, in_v1: &str, in_v2: &str) -> PathBuf {
        match self {
            Self::V1(folder) => folder.join(in_v1),
            Self::V2(folder) => folder.join(in_v2),
        }
    }

    fn number(&self, in_v1: &str, in_v2: &str) -> Option<u64> {
        number_in(self.file(in_v1, in_v2), 0)
    }

    pub fn used(&self) -> Option<u64> {
        self.number("memory.usage_in_bytes", "memory.current")
    }

    /// `None` if the cgroup does not have the controller.
    pub fn figures(&self) -> Option<Figures> {
        Some(Figures {
            used: self.used()?,
            peak: self.number("memory.max_usage_in_bytes", "memory.peak"),
            // Version 1 writes "no limit" as the largest number of whole pages.
            limit: self
                .number("memory.limit_in_bytes", "memory.max")
                .filter(|bytes| bytes >> 62 == 0),
        })
    }

    pub fn set_limit(&self, bytes: u64) -> io::Result<()> {
        fs::write(self.file("memory.limit_in_bytes", "memory.max"), bytes.to_string())
    }

    /// How many processes the kernel has killed in it for want of memory.
    pub fn kills(&self) -> Option<u64> {
        let counts = fs::read_to_string(self.file("memory.oom_control", "memory.events")).ok()?;
        counts.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
    }
}

pub fn resident_bytes(pid: Pid) -> Option<u64> {
    number_in(format!("/proc/{pid}/statm"), 1)?.checked_mul(procfs::page_size())
}
