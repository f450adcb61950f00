//! Tells registration caches when memory has changed, through userfaultfd. It patches nothing.
//!
//! ```
//! # use memwarden_regcache::Watch;
//! let buffer = vec![0_u8; 64 << 20];
//! match Watch::new(buffer.as_ptr(), buffer.len()) {
//!     Ok(watch) => {
//!         // Register the buffer now, and reuse that registration while the watch is valid.
//!         assert!(watch.is_valid());
//!         drop(buffer);
//!         assert!(!watch.is_valid());
//!     }
//!     Err(cause) => eprintln!("not caching this buffer: {cause}"),
//! }
//! ```
//!
//! The kernel holds a thread that unmaps watched memory until its event has been read. So the
//! reader only copies events into a log, and never locks or allocates. Callers apply that log to
//! the table of watches. Lock order: libfabric's, the subscriptions, the table.

mod error;
mod ffi;
mod libfabric;
mod log;
mod mappings;
mod monitor;
mod process;
mod table;
mod uffd;

pub use error::Error;
pub use libfabric::import_into_libfabric;

use crate::monitor::Monitor;
use crate::table::Ticket;

/// Says whether the pages behind a range are still those that were there when it was made.
pub struct Watch {
    monitor: &'static Monitor,
    ticket: Ticket,
}

impl Watch {
    /// Watches the pages that hold a range. On an error, do not cache that range.
    ///
    /// The memory is never read or written, so any address is safe to pass.
    pub fn new(address: *const u8, length: usize) -> Result<Self, Error> {
        let (start, page) = (address.addr() as u64, rustix::param::page_size() as u64);
        let end = start.checked_add(length as u64).filter(|_| length > 0);
        let end = end.and_then(|end| end.checked_next_multiple_of(page)).ok_or(Error::BadRange)?;
        let monitor = process::monitor()?;
        Ok(Self { monitor, ticket: monitor.watch(start - start % page..end)? })
    }

    /// False once the memory may have changed, and from then on. It takes one system call, unless
    /// another thread is changing a watched mapping.
    pub fn is_valid(&self) -> bool {
        process::owns(self.monitor) && self.monitor.check(&self.ticket)
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        // In a fork child, the table's lock may be held by a thread that does not exist.
        if process::owns(self.monitor) {
            self.monitor.table().remove(&self.ticket);
        }
    }
}
