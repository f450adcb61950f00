//! The one line that each refusal and breach leaves, for the log and for the tenant's owner.

use std::time::{Duration, Instant};

use tokio::sync::mpsc;

use super::Node;
use crate::ledger::{Gpu, Pid, Shortfall, TenantId};
use crate::views::text::{bytes, printable};

/// A tenant may leave this many lines at once, and then one for each interval.
const BURST: u32 = 10;
const INTERVAL: Duration = Duration::from_secs(2);

pub struct Notices {
    sender: Option<mpsc::Sender<String>>,
    /// The lines that wait for the owner to connect.
    backlog: Option<mpsc::Receiver<String>>,
    /// When the lines so far will have been paid off.
    paid_until: Instant,
    suppressed: u64,
}

impl Default for Notices {
    fn default() -> Self {
        let (sender, backlog) = mpsc::channel(64);
        Self {
            sender: Some(sender),
            backlog: Some(backlog),
            paid_until: Instant::now(),
            suppressed: 0,
        }
    }
}

impl Notices {
    pub fn follow(&mut self) -> mpsc::Receiver<String> {
        if self.backlog.is_none() {
            *self = Self {
                paid_until: self.paid_until,
                suppressed: self.suppressed,
                ..Self::default()
            };
        }
        self.backlog.take().unwrap_or_else(|| mpsc::channel(1).1)
    }

    /// Ends the owner's stream, after the lines that are in it.
    pub fn close(&mut self) {
        if self.suppressed > 0 {
            self.send(format!("{} more refusals and breaches were not shown", self.suppressed));
        }
        self.sender = None;
    }

    fn send(&self, line: String) {
        if let Some(sender) = &self.sender {
            let _ = sender.try_send(line);
        }
    }

    fn has_room(&mut self) -> bool {
        let now = Instant::now();
        let has_room = self.paid_until < now + INTERVAL * (BURST - 1) + INTERVAL / 2;
        if has_room {
            self.paid_until = self.paid_until.max(now) + INTERVAL;
        } else {
            self.suppressed += 1;
        }
        has_room
    }
}

impl Node {
    /// An `urgent` line is never suppressed. It must tell of something that cannot repeat quickly.
    pub(super) fn notice(&mut self, tenant: TenantId, line: &str, urgent: bool) {
        let Some(notices) = self.homes.get_mut(&tenant).map(|home| &mut home.notices) else {
            return;
        };
        if urgent || notices.has_room() {
            let line = match std::mem::take(&mut notices.suppressed) {
                0 => line.to_owned(),
                count => format!("{line} ({count} earlier lines were not shown)"),
            };
            tracing::warn!("{line}");
            notices.send(line);
        }
    }

    /// Such as `python (pid 42) of tenant "job"`.
    pub(super) fn who(&self, pid: Pid, tenant: TenantId) -> String {
        let command = self.members.get(&pid).and_then(|member| member.command.as_deref());
        let name = self.ledger.tenant(tenant).map_or("", |tenant| &tenant.name);
        format!("{} (pid {pid}) of tenant {name:?}", printable(command.unwrap_or("a process")))
    }

    /// `bound` is what the request ran into: the `limit`, or the `ceiling`.
    pub(super) fn count_refusal(
        &mut self,
        tenant: TenantId,
        pid: Pid,
        gpu: Gpu,
        what: &str,
        shortfall: Shortfall,
        bound: &str,
    ) {
        let mut whose = "its".to_owned();
        if let Some(outer) =
            self.ledger.tenant(shortfall.tenant).filter(|_| shortfall.tenant != tenant)
        {
            whose = format!("the enclosing tenant {:?}'s", outer.name);
            self.ledger.count_refusal(shortfall.tenant, gpu);
        }
        self.ledger.count_refusal(tenant, gpu);
        let (who, used, limit) =
            (self.who(pid, tenant), bytes(shortfall.used), bytes(shortfall.limit));
        let line = format!(
            "refused: {who} asked for {what} on GPU {gpu}, with {used} in use of {whose} {bound} of {limit}"
        );
        self.notice(tenant, &line, false);
        self.save_soon();
    }
}
