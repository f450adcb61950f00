//! Counts connections, so that nobody can use up the monitor's descriptors.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use crate::ledger::{Pid, TenantId};

/// A preload has one, and `run` a few.
const MOST_FOR_A_PROCESS: usize = 32;
const MOST_FOR_A_PARTY: usize = 4096;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Party {
    Process(Pid),
    /// An outermost one.
    Tenant(TenantId),
    /// All of a user's processes that are in no tenant.
    User(u32),
}

#[derive(Clone, Default)]
pub struct Crowd(Rc<RefCell<HashMap<Party, usize>>>);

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
        let count = counts.entry(party).or_default();
        if *count >= most {
            return Err(most);
        }
        *count += 1;
        Ok(Seat(self.clone(), party))
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut counts = self.0.0.borrow_mut();
        if let Some(count @ 2..) = counts.remove(&self.1) {
            counts.insert(self.1, count - 1);
        }
    }
}
