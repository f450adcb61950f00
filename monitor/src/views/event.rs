//! What `memwarden events` keeps: one line of JSON for each. Fields may be added, and never change
//! their meaning.

use serde::{Deserialize, Serialize};

use super::document::Pod;
use crate::ledger::{Gpu, Pid};

pub const VERSION: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    /// A request did not fit under a limit.
    Refused,
    /// A request was within the limit, and the card had no room.
    CardFull,
    /// A breach, and what the policy did.
    Killed,
    Frozen,
    Breached,
    /// An audited tenant has passed its limit.
    WouldRefuse,
    /// A buffer was unmapped, moved or discarded while it was still page-locked.
    PinnedButUnmapped,
    /// A kind from a later release.
    #[serde(other)]
    Other,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Event {
    pub version: u32,
    pub time: jiff::Timestamp,
    pub kind: Kind,
    pub tenant: String,
    pub pod: Option<Pod>,
    pub pid: Option<Pid>,
    pub gpu: Option<Gpu>,
    pub message: String,
    /// How many events of this tenant were left out just before this one.
    pub omitted: u64,
    /// Who held the most at that moment: in the tenant, or on a full card in any tenant.
    pub holders: Vec<Holder>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holder {
    pub tenant: Option<String>,
    pub pid: Pid,
    pub command: Option<String>,
    pub used_bytes: u64,
    /// Its largest live allocations, as its preload reported them.
    pub largest_bytes: Vec<u64>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Filter {
    /// A tenant's name, or the start of one up to a `/`.
    pub tenant: Option<String>,
    pub since: Option<jiff::Timestamp>,
    pub until: Option<jiff::Timestamp>,
}

impl Filter {
    pub fn admits(&self, event: &Event) -> bool {
        let names = |wanted: &String| {
            let rest = event.tenant.strip_prefix(wanted.trim_end_matches('/'));
            rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
        };
        self.tenant.as_ref().is_none_or(names)
            && self.since.is_none_or(|since| event.time >= since)
            && self.until.is_none_or(|until| event.time <= until)
    }
}
