//! Which processes belong to a tenant, and the kernel's handles on them.

pub mod cgroup;
pub mod memory;
pub mod process;
pub mod watch;

use rustix::process::Signal;
use serde::{Deserialize, Serialize};

use self::cgroup::Cgroup;
use self::process::{Forest, Handle, Identity};
use crate::ledger::Pid;

/// What makes a process one of a tenant's.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Extent {
    /// It is in this cgroup, or below it.
    Cgroup(Cgroup),
    /// It descends from this subreaper.
    Tree(Identity),
}

impl Extent {
    pub const fn cgroup(&self) -> Option<&Cgroup> {
        match self {
            Self::Cgroup(cgroup) => Some(cgroup),
            Self::Tree(_) => None,
        }
    }

    /// Thawing also continues the process that the kernel stopped on its way out of the ioctl.
    pub fn set_frozen(&self, frozen: bool) -> std::io::Result<()> {
        if let Self::Cgroup(cgroup) = self {
            cgroup.set_frozen(frozen)?;
            if frozen {
                return Ok(());
            }
        }
        let signal = if frozen { Signal::STOP } else { Signal::CONT };
        self.pids()
            .into_iter()
            .filter_map(Handle::open)
            .try_for_each(|handle| handle.signal(signal))
    }

    /// Every process in it now, whether or not it uses a GPU.
    pub fn pids(&self) -> Vec<Pid> {
        self.pids_in(&Forest::default())
    }

    fn pids_in(&self, forest: &Forest) -> Vec<Pid> {
        match self {
            Self::Cgroup(cgroup) => cgroup.pids(),
            Self::Tree(root) => forest.descendants(*root),
        }
    }
}
