//! Tells a preload which entries of NVML's process lists are its tenant's, and under which pids.
//!
//! Some drivers give the host's pids, and some translate them for the caller. The host's reading is
//! tried first.

use memwarden_protocol::message::{Reply, Verdict};

use super::Node;
use crate::ledger::Pid;
use crate::sources::numbering::Numbering;

/// A process's pid in each namespace, from the monitor's inwards.
fn pids_of(pid: Pid) -> Vec<u64> {
    let status = procfs::process::Process::new(pid.cast_signed()).and_then(|found| found.status());
    let pids = status.map(|status| status.nspid.unwrap_or_else(|| vec![status.pid]));
    pids.into_iter().flatten().map(|pid| pid.cast_unsigned().into()).collect()
}

impl Node {
    pub(super) fn identify(&self, asker: Pid, listed: u64) -> Reply {
        let Some(tenant) = self.ledger.process(asker).map(|process| process.tenant) else {
            return Reply::bare(Verdict::UNMANAGED);
        };
        let depth = pids_of(asker).len().saturating_sub(1);
        let as_the_asker_knows = |pid: Pid| {
            let home = self.ledger.process(pid)?.tenant;
            self.ledger.is_within(home, tenant).then(|| pids_of(pid).get(depth).copied())?
        };
        let holders = || {
            self.members.iter().filter(|(pid, _)| self.gpus().any(|gpu| self.has_part(**pid, gpu)))
        };
        let named = holders().find(|(pid, member)| {
            let known_as =
                if self.numbering == Numbering::Host { member.host_pid } else { Some(**pid) };
            known_as.map(u64::from) == Some(listed)
        });
        let own = match named {
            Some((pid, _)) => as_the_asker_knows(*pid),
            None => {
                holders().filter_map(|(pid, _)| as_the_asker_knows(*pid)).find(|pid| *pid == listed)
            }
        };
        own.map_or(Reply::bare(Verdict::REFUSED), |used| Reply {
            used,
            ..Reply::bare(Verdict::GRANTED)
        })
    }
}
