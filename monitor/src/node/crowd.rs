//! Counts connections and paces requests, so that nobody can use up the monitor's descriptors or time.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::time::Duration;

use tokio::time::Instant;

use crate::ledger::{Pid, TenantId};

/// A preload has one, and `run` a few.
const MOST_FOR_A_PROCESS: usize = 32;
const MOST_FOR_A_PARTY: usize = 4096;
/// A party may send 2,000 packets at once, and then 10,000 a second. More have to wait.
const PACKET_EVERY: Duration = Duration::from_micros(100);
const BURST: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Party {
    Process(Pid),
    /// An outermost one.
    Tenant(TenantId),
    /// All of a user's processes that are in no tenant.
    User(u32),
}

#[derive(Clone, Default)]
pub struct Crowd(Rc<RefCell<HashMap<Party, Account>>>);

struct Account {
    connections: usize,
    /// When its packets so far would have come, at the allowed rate.
    paid_until: Instant,
}

/// One connection's place in a count.
pub struct Seat(Crowd, Party);

impl Crowd {
    /// The error is the limit that has been reached. No party gets more than an eighth of the
    /// descriptors, since each of its processes costs the monitor a pidfd too.
    pub fn seat(&self, party: Party) -> Result<Seat, usize> {
        let descriptors = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
        let share = descriptors.and_then(|all| usize::try_from(all / 8).ok()).unwrap_or(usize::MAX);
        let most = match party {
            Party::Process(_) => MOST_FOR_A_PROCESS,
            Party::Tenant(_) | Party::User(_) => {
                MOST_FOR_A_PARTY.min(share).max(MOST_FOR_A_PROCESS)
            }
        };
        let mut counts = self.0.borrow_mut();
        let fresh = || Account { connections: 0, paid_until: Instant::now() };
        let count = &mut counts.entry(party).or_insert_with(fresh).connections;
        if *count >= most {
            return Err(most);
        }
        *count += 1;
        Ok(Seat(self.clone(), party))
    }
}

impl Seat {
    /// Call it for each packet.
    pub async fn wait_turn(&self) {
        let now = Instant::now();
        let ahead = self.0.0.borrow_mut().get_mut(&self.1).map(|account| {
            account.paid_until = account.paid_until.max(now) + PACKET_EVERY;
            account.paid_until - now
        });
        if let Some(wait) = ahead.and_then(|ahead| ahead.checked_sub(BURST)) {
            tokio::time::sleep(wait).await;
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut counts = self.0.0.borrow_mut();
        if let Some(account @ Account { connections: 2.., .. }) = counts.remove(&self.1) {
            counts.insert(self.1, Account { connections: account.connections - 1, ..account });
        }
    }
}
