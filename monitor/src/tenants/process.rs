//! Handles on processes that a reused pid cannot confuse.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::{fs, io};

use procfs::process::Stat;
use rustix::io::Errno;
use rustix::process::{self, PidfdFlags, Signal};
use serde::{Deserialize, Serialize};

use crate::ledger::Pid;

fn stat(pid: Pid) -> Option<Stat> {
    procfs::process::Process::new(pid.cast_signed()).ok()?.stat().ok()
}

/// Needs no descriptor.
fn is_taken(pid: Pid) -> bool {
    fs::metadata(format!("/proc/{pid}")).is_ok()
}

/// A process, told from later ones with its pid by its start time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Identity {
    pub pid: Pid,
    started: u64,
}

impl Identity {
    pub fn of(pid: Pid) -> Option<Self> {
        stat(pid).map(|stat| Self { pid, started: stat.starttime })
    }

    /// In doubt, for want of descriptors say, it is.
    pub fn is_alive(self) -> bool {
        stat(self.pid).map_or_else(|| is_taken(self.pid), |stat| self.lives_in(&stat))
    }

    /// A main thread that has exited is a zombie, although its process may live on.
    const fn lives_in(self, stat: &Stat) -> bool {
        stat.starttime == self.started && (stat.state != 'Z' || stat.num_threads > 1)
    }
}

/// Its parent, that one's parent, and so on.
pub fn ancestors(pid: Pid) -> impl Iterator<Item = Identity> {
    let parent = |child: &Stat| stat(child.ppid.cast_unsigned());
    let line = std::iter::successors(stat(pid), parent).skip(1).take(1024);
    line.map(|stat| Identity { pid: stat.pid.cast_unsigned(), started: stat.starttime })
}

/// Every process's children. That takes long to find out, so it is done once, and only if needed.
#[derive(Default)]
pub struct Forest(OnceCell<HashMap<Pid, Vec<Pid>>>);

impl Forest {
    pub fn descendants(&self, root: Identity) -> Vec<Pid> {
        let children = self.0.get_or_init(|| {
            let mut children = HashMap::<Pid, Vec<Pid>>::new();
            let all = procfs::process::all_processes().into_iter().flatten();
            for stat in all.filter_map(|process| process.ok()?.stat().ok()) {
                children
                    .entry(stat.ppid.cast_unsigned())
                    .or_default()
                    .push(stat.pid.cast_unsigned());
            }
            children
        });
        let mut found =
            children.get(&root.pid).filter(|_| root.is_alive()).cloned().unwrap_or_default();
        let mut next = 0;
        while let Some(pid) = found.get(next) {
            // A pid that was reused during the reading could close a circle.
            found.extend(children.get(pid).into_iter().flatten().filter(|pid| **pid != root.pid));
            next += 1;
        }
        found
    }
}

/// The name that `ps` shows.
pub fn command(pid: Pid) -> Option<String> {
    let name = fs::read(format!("/proc/{pid}/comm")).ok()?;
    Some(String::from_utf8_lossy(name.strip_suffix(b"\n").unwrap_or(&name)).into_owned())
}

/// Whether it has one of the driver's files open or libcuda loaded.
pub fn uses_driver(pid: Pid) -> bool {
    let mut files = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    files.any(|file| fs::read_link(file.path()).is_ok_and(|to| to.as_os_str() == "/dev/nvidiactl"))
        || fs::read(format!("/proc/{pid}/maps"))
            .is_ok_and(|maps| String::from_utf8_lossy(&maps).contains("/libcuda.so"))
}

#[derive(Debug)]
pub enum Handle {
    Pidfd(OwnedFd),
    /// Before Linux 5.3 and in some sandboxes. Its death has to be polled for.
    Checked(Identity),
}

impl Handle {
    /// `None` if the process is gone.
    pub fn open(pid: Pid) -> Option<Self> {
        match process::pidfd_open(process::Pid::from_raw(pid.cast_signed())?, PidfdFlags::empty()) {
            Ok(pidfd) => Some(Self::Pidfd(pidfd)),
            Err(Errno::SRCH) => None,
            Err(_) => Identity::of(pid).map(Self::Checked),
        }
    }

    /// Readable once the process has died.
    pub fn pidfd(&self) -> Option<BorrowedFd<'_>> {
        match self {
            Self::Pidfd(pidfd) => Some(pidfd.as_fd()),
            Self::Checked(_) => None,
        }
    }

    /// Signalling a process that has died is no error.
    pub fn signal(&self, signal: Signal) -> io::Result<()> {
        let outcome = match self {
            Self::Pidfd(pidfd) => process::pidfd_send_signal(pidfd, signal),
            Self::Checked(identity) => process::Pid::from_raw(identity.pid.cast_signed())
                .filter(|_| stat(identity.pid).is_some_and(|stat| identity.lives_in(&stat)))
                .map_or(Ok(()), |pid| process::kill_process(pid, signal)),
        };
        if outcome == Err(Errno::SRCH) { Ok(()) } else { Ok(outcome?) }
    }
}
