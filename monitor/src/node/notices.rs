//! The line that each refusal and breach leaves: in the log, with the tenant's owner, and as an
//! event that also says who held what.

use std::cmp::Reverse;
use std::time::{Duration, Instant};

use tokio::sync::mpsc;

use super::Node;
use crate::ledger::{Gpu, Pid, Shortfall, TenantId};
use crate::views::event::{self, Event, Holder, Kind};
use crate::views::text::{bytes, printable};

/// An event lists this many processes, and this many allocations of each.
const MOST_HOLDERS: usize = 10;
const MOST_SIZES: usize = 5;

/// Lets a burst of lines through, and then one for each interval.
pub struct Pace {
    burst: u32,
    interval: Duration,
    /// When the lines so far will have been paid off.
    paid_until: Instant,
    suppressed: u64,
}

impl Pace {
    pub fn new(burst: u32, interval: Duration) -> Self {
        Self { burst, interval, paid_until: Instant::now(), suppressed: 0 }
    }

    /// Counts a line as suppressed, if it may not go now.
    fn suppresses(&mut self) -> bool {
        let is_early =
            self.paid_until + self.interval / 2 >= Instant::now() + self.interval * self.burst;
        self.suppressed += u64::from(is_early);
        is_early
    }

    /// For a line that may go, how many were suppressed before it.
    pub fn admit(&mut self) -> Option<u64> {
        if self.suppresses() {
            return None;
        }
        self.paid_until = self.paid_until.max(Instant::now()) + self.interval;
        Some(std::mem::take(&mut self.suppressed))
    }
}

pub struct Notices {
    sender: Option<mpsc::Sender<String>>,
    /// The lines that wait for the owner to connect.
    backlog: Option<mpsc::Receiver<String>>,
    /// A storm of refusals must not hide a kill, so each has its own pace.
    ordinary: Pace,
    grave: Pace,
}

const BACKLOG: usize = 64;

impl Default for Notices {
    fn default() -> Self {
        let (sender, backlog) = mpsc::channel(BACKLOG);
        let [ordinary, grave] = [10, 30].map(|burst| Pace::new(burst, Duration::from_secs(2)));
        Self { sender: Some(sender), backlog: Some(backlog), ordinary, grave }
    }
}

impl Notices {
    pub fn follow(&mut self) -> mpsc::Receiver<String> {
        self.backlog.take().unwrap_or_else(|| {
            let (sender, lines) = mpsc::channel(BACKLOG);
            self.sender = Some(sender);
            lines
        })
    }

    /// Ends the owner's stream, after the lines that are in it.
    pub fn close(&mut self) {
        let suppressed = self.ordinary.suppressed + self.grave.suppressed;
        if suppressed > 0 {
            self.send(format!("{suppressed} more refusals and breaches were not shown"));
        }
        self.sender = None;
    }

    fn send(&self, line: String) {
        if let Some(sender) = &self.sender {
            let _ = sender.try_send(line);
        }
    }
}

impl Node {
    /// A line for the log and the owner. If it went, this returns how many before it did not.
    pub(super) fn notice(&mut self, id: TenantId, line: &str, is_grave: bool) -> Option<u64> {
        let notices = &mut self.homes.get_mut(&id)?.notices;
        let omitted = if is_grave { &mut notices.grave } else { &mut notices.ordinary }.admit()?;
        let line = match omitted {
            0 => line.to_owned(),
            count => format!("{line} ({count} earlier lines were not shown)"),
        };
        notices.send(line.clone());
        self.log(id, &line, true);
        Some(omitted)
    }

    /// All tenants together have a pace too.
    pub(super) fn log(&mut self, id: TenantId, line: &str, is_warning: bool) {
        let Some(unlogged) = self.log_pace.admit() else { return };
        let tenant = self.ledger.tenant(id).map(|tenant| &tenant.name[..]);
        let unlogged = (unlogged > 0).then_some(unlogged);
        if is_warning {
            tracing::warn!(tenant, unlogged, "{line}");
        } else {
            tracing::info!(tenant, unlogged, "{line}");
        }
    }

    /// A notice that is also an event.
    pub(super) fn tell(
        &mut self,
        id: TenantId,
        kind: Kind,
        (pid, gpu): (Option<Pid>, Gpu),
        message: String,
    ) {
        let is_grave = matches!(kind, Kind::Killed | Kind::Frozen);
        let Some(omitted) = self.notice(id, &message, is_grave) else { return };
        let event = Event {
            version: event::VERSION,
            time: jiff::Timestamp::now(),
            kind,
            tenant: self.ledger.tenant(id).map(|tenant| tenant.name.clone()).unwrap_or_default(),
            pod: self.homes.get(&id).and_then(|home| home.papers.pod.clone()),
            pid,
            gpu: self.gpus().contains(&gpu).then_some(gpu),
            message,
            omitted: omitted + self.lost_events,
            holders: self.holders((kind != Kind::CardFull).then_some(id), gpu),
        };
        self.lost_events = if self.journal.record(event) { 0 } else { self.lost_events + 1 };
    }

    /// The largest of those who share a limit with a tenant, or of all on the card.
    fn holders(&self, around: Option<TenantId>, gpu: Gpu) -> Vec<Holder> {
        let tops =
            around.map_or_else(|| self.outermost_tenants(), |id| vec![self.ledger.outermost(id)]);
        let holdings = tops.into_iter().flat_map(|top| self.ledger.holdings(top, gpu));
        let mut holders: Vec<_> = holdings
            .filter_map(|(pid, holding)| {
                let member = self.members.get(&pid)?;
                Some(Holder {
                    tenant: Some(
                        self.ledger.tenant(self.ledger.process(pid)?.tenant)?.name.clone(),
                    ),
                    pid,
                    command: member.command.clone(),
                    used_bytes: holding.used(),
                    largest_bytes: member.records.largest(gpu).take(MOST_SIZES).collect(),
                })
            })
            .collect();
        let others = self.cards.get(gpu).filter(|_| around.is_none()).map(|card| &card.others);
        holders.extend(others.into_iter().flatten().map(|other| Holder {
            tenant: None,
            pid: other.pid,
            command: other.command.clone(),
            used_bytes: other.used_bytes.unwrap_or(0),
            largest_bytes: Vec::new(),
        }));
        holders.retain(|holder| holder.used_bytes > 0);
        holders.sort_by_key(|holder| Reverse(holder.used_bytes));
        holders.truncate(MOST_HOLDERS);
        holders
    }

    /// Such as `python (pid 42) of tenant "job"`.
    pub(super) fn who(&self, pid: Pid, tenant: TenantId) -> String {
        let command = self.members.get(&pid).and_then(|member| member.command.as_deref());
        let name = self.ledger.tenant(tenant).map_or("", |tenant| &tenant.name);
        format!("{} (pid {pid}) of tenant {name:?}", printable(command.unwrap_or("a process")))
    }

    pub(super) fn place(&self, gpu: Gpu) -> String {
        if gpu == self.host() { "of pinned memory".into() } else { format!("on GPU {gpu}") }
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
        let outer = Some(shortfall.tenant).filter(|outer| *outer != tenant);
        for id in outer.into_iter().chain([tenant]) {
            self.ledger.count_refusal(id, gpu);
        }
        // In a storm, the wording would cost more than all the rest.
        if self.homes.get_mut(&tenant).is_some_and(|home| home.notices.ordinary.suppresses()) {
            return;
        }
        let whose = outer.and_then(|outer| self.ledger.tenant(outer)).map_or_else(
            || "its".to_owned(),
            |outer| format!("the enclosing tenant {:?}'s", outer.name),
        );
        let (who, place) = (self.who(pid, tenant), self.place(gpu));
        let (used, limit) = (bytes(shortfall.used), bytes(shortfall.limit));
        let line = format!(
            "refused: {who} asked for {what} {place}, with {used} in use of {whose} {bound} of {limit}"
        );
        self.tell(tenant, Kind::Refused, (Some(pid), gpu), line);
        self.save_soon();
    }
}
