//! Which pids NVML speaks. In a container they may be the host's or the container's own.

use std::os::unix::fs::MetadataExt;

use foldhash::HashMap;

use crate::ledger::Pid;

/// `PROC_PID_INIT_INO`.
const HOST_NAMESPACE: u32 = 0xefff_fffc;

/// The inode of the monitor's pid namespace.
pub fn namespace() -> Option<u32> {
    u32::try_from(std::fs::metadata("/proc/self/ns/pid").ok()?.ino()).ok()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Numbering {
    Unknown,
    Ours,
    Host,
}

impl Numbering {
    pub fn at_start() -> Self {
        if namespace() == Some(HOST_NAMESPACE) { Self::Ours } else { Self::Unknown }
    }

    /// Learns from a list of NVML's. `by_host` has the local pid for each host pid that eBPF has
    /// told, and `uses_driver` says whether a local process could be on the list.
    pub fn learn(
        &mut self,
        listed: &[Pid],
        by_host: &HashMap<Pid, Pid>,
        uses_driver: impl Fn(Pid) -> bool,
    ) {
        let is_host_pid = |pid: &Pid| {
            by_host.get(pid).is_some_and(|local| local != pid && !listed.contains(local))
        };
        if *self != Self::Unknown {
        } else if listed.iter().any(is_host_pid) {
            *self = Self::Host;
        } else if listed.iter().any(|pid| uses_driver(*pid)) {
            *self = Self::Ours;
        }
    }

    pub fn local(self, listed: Pid, by_host: &HashMap<Pid, Pid>) -> Option<Pid> {
        match self {
            Self::Unknown => None,
            Self::Ours => Some(listed),
            Self::Host => by_host.get(&listed).copied(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn learn(listed: Pid, by_host: &[(Pid, Pid)]) -> (Numbering, Option<Pid>) {
        let (mut numbering, by_host) = (Numbering::Unknown, by_host.iter().copied().collect());
        numbering.learn(&[listed], &by_host, |pid| pid == 7);
        (numbering, numbering.local(listed, &by_host))
    }

    #[test]
    fn a_figure_is_matched_only_on_evidence() {
        assert_eq!(learn(9000, &[(9000, 7)]), (Numbering::Host, Some(7)));
        assert_eq!(learn(7, &[(9000, 7)]), (Numbering::Ours, Some(7)));
        assert_eq!(learn(9000, &[]), (Numbering::Unknown, None));
    }
}
