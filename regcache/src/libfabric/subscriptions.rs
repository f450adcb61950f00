//! The ranges that libfabric's caches hold, each with its watch.
//!
//! libfabric names an entry only by its range, and each domain has a cache of its own. If one
//! domain could renew the watch of a changed range, another's old entry would look valid again. So
//! such a range stays invalid, and uncached, until no cache holds it. A thread of its own purges it
//! from them all, which also unpins the old pages. That takes libfabric's lock, so neither the
//! reader nor libfabric's own calls may do it.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Mutex, MutexGuard};

use crate::monitor::Monitor;
use crate::{Error, Watch, process};

/// libfabric 1.17 never unsubscribes, so all is purged when there are more ranges than this.
const MOST_RANGES: usize = 1 << 16;

/// An address and a length.
type Key = (usize, usize);

struct Subscription {
    watch: Watch,
    /// How many cache entries have this range, at most.
    holders: usize,
    is_being_purged: bool,
}

pub struct Subscriptions {
    monitor: &'static Monitor,
    ranges: Mutex<HashMap<Key, Subscription>>,
    has_purger: AtomicBool,
}

impl Subscriptions {
    pub fn new(monitor: &'static Monitor) -> Self {
        Self { monitor, ranges: Mutex::default(), has_purger: false.into() }
    }

    /// Nothing in a fork child, which has no purger and so caches nothing.
    fn ranges(&self) -> Option<MutexGuard<'_, HashMap<Key, Subscription>>> {
        process::owns(self.monitor).then(|| self.ranges.lock().ok())?
    }

    pub fn start(&'static self, purge: impl Fn(Key) + Send + 'static) -> Result<(), Error> {
        if process::owns(self.monitor) && !self.has_purger.swap(true, SeqCst) {
            process::spawn("memwarden-purge", move || {
                loop {
                    let heard = self.monitor.log.bell();
                    self.purge_changed(&purge);
                    self.monitor.log.wait_for_bell(heard, None);
                }
            })
            .inspect_err(|_| self.has_purger.store(false, SeqCst))?;
        }
        Ok(())
    }

    fn purge_changed(&self, purge: impl Fn(Key)) {
        self.monitor.apply_log();
        let mut changed = Vec::new();
        if let Some(mut ranges) = self.ranges() {
            let is_full = ranges.len() > MOST_RANGES;
            for (key, subscription) in ranges.iter_mut() {
                if is_full || !subscription.watch.ticket.is_valid() {
                    subscription.watch.ticket.invalidate();
                    subscription.is_being_purged = true;
                    changed.push(*key);
                }
            }
        }
        for key in changed {
            purge(key);
            self.ranges().map(|mut ranges| ranges.remove(&key));
        }
    }

    /// The error is an errno, and leaves that one registration uncached.
    pub fn add(&self, key: Key) -> Result<(), i32> {
        let mut ranges = self.ranges().ok_or(libc::ENOTSUP)?;
        let is_full = ranges.len() >= MOST_RANGES;
        let is_valid = match ranges.entry(key) {
            // A refusal counts too, because libfabric follows it with an unsubscribe.
            Entry::Occupied(mut known) => {
                known.get_mut().holders += 1;
                known.get().watch.is_valid()
            }
            Entry::Vacant(new) => {
                let watch = Watch::new(std::ptr::without_provenance(key.0), key.1);
                let watch = watch.map_err(|error| error.errno())?;
                new.insert(Subscription { watch, holders: 1, is_being_purged: false });
                true
            }
        };
        if is_full || !is_valid {
            self.monitor.log.ring_bell();
        }
        is_valid.then_some(()).ok_or(libc::ESTALE)
    }

    pub fn remove(&self, key: Key) {
        if let Some(mut ranges) = self.ranges()
            && let Some(subscription) = ranges.get_mut(&key)
        {
            subscription.holders = subscription.holders.saturating_sub(1);
            if subscription.holders == 0 && !subscription.is_being_purged {
                ranges.remove(&key);
            }
        }
    }

    /// For when the last cache has closed.
    pub fn clear(&self) {
        self.ranges().map(|mut ranges| ranges.retain(|_, range| range.is_being_purged));
    }

    pub fn is_valid(&self, key: Key) -> bool {
        self.ranges().is_some_and(|ranges| ranges.get(&key).is_some_and(|it| it.watch.is_valid()))
    }
}
