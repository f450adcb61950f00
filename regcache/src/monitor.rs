//! One address space's userfaultfd, log and table, and the order in which a check consults them.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use rustix::io::Errno;

use crate::log::Log;
use crate::mappings::Mappings;
use crate::table::{Table, Ticket};
use crate::uffd::{Probe, Uffd};
use crate::{Error, process};

/// How long a call waits for other threads' changes to pause, before it gives up in doubt.
const PATIENCE: Duration = Duration::from_millis(20);

pub struct Monitor {
    uffd: Uffd,
    pub log: Log,
    table: Mutex<Table>,
    /// How much of the log the table has had. It changes only under the table's lock.
    applied: AtomicU64,
    /// The errno that kept the reader from starting, if any.
    reader_failure: OnceLock<Option<Errno>>,
}

impl Monitor {
    /// It lives as long as the process, since any mapping that it has registered needs the reader.
    pub fn start() -> Result<&'static Self, Error> {
        let monitor: &Self = Box::leak(Box::new(Self {
            uffd: Uffd::open()?.prove()?,
            log: Log::new(),
            table: Mutex::default(),
            applied: 0.into(),
            reader_failure: OnceLock::new(),
        }));
        process::spawn("memwarden-watch", move || {
            let failure = monitor.uffd.keep_apart().err();
            if monitor.reader_failure.get_or_init(|| failure).is_none() {
                monitor.log.fill(&monitor.uffd);
            }
        })?;
        monitor.reader_failure.wait().map(Error::of("close_range")).map_or(Ok(monitor), Err)
    }

    pub fn watch(&self, range: Range<u64>) -> Result<Ticket, Error> {
        if !self.uffd.is_open() {
            return Err(Error::Closed);
        }
        // Otherwise the unmapping of what was at this address before could end the new watch.
        self.settle(|| false);
        let ticket = self.table().insert(range.clone());
        self.register(&range).inspect_err(|_| self.table().remove(&ticket))?;
        Ok(ticket)
    }

    /// Registers whole mappings. Registering a part would split one, and then `mremap` of the
    /// whole fails and huge pages are lost.
    fn register(&self, range: &Range<u64>) -> Result<(), Error> {
        let mut mappings = Mappings::open()?;
        let mut whole = range.start..range.start;
        while whole.end < range.end {
            let address = whole.end;
            let mapping = mappings.at(address)?.ok_or(Error::NotMapped { address })?;
            if !mapping.is_private_anonymous {
                return Err(Error::Unreported { address });
            }
            whole = whole.start.min(mapping.range.start)..mapping.range.end;
        }
        self.uffd.register(&whole).map_err(|errno| match errno {
            Errno::BUSY => Error::Taken { address: range.start },
            Errno::INVAL => Error::Unreported { address: range.start },
            errno => Error::of("UFFDIO_REGISTER")(errno),
        })?;
        // `mlock`, `mprotect` and the `MADV_DONTFORK` of verbs cut a mapping into pieces, which can
        // join again only if they are registered alike.
        for address in [whole.start.wrapping_sub(1), whole.end] {
            if let Some(next) = mappings.at(address)?.filter(|next| next.is_private_anonymous) {
                let _ = self.uffd.register(&next.range);
            }
        }
        Ok(())
    }

    pub fn check(&self, ticket: &Ticket) -> bool {
        if ticket.is_valid() && !self.settle(|| !ticket.is_valid()) {
            ticket.invalidate();
        }
        ticket.is_valid()
    }

    /// Brings the table up to date with every change that came before this call. Returns false if
    /// it could not, or if the caller has `heard_enough` first.
    fn settle(&self, heard_enough: impl Fn() -> bool) -> bool {
        let mut deadline = None;
        loop {
            // The probe must come first. After it, each earlier event has at least been read.
            let probe = self.uffd.probe();
            self.log.wait_for_reader();
            self.apply_log();
            if probe != Probe::Changing {
                return probe == Probe::Quiet;
            }
            let now = Instant::now();
            if heard_enough() || now > *deadline.get_or_insert(now + PATIENCE) {
                return false;
            }
            self.log.pause();
        }
    }

    pub fn apply_log(&self) {
        if self.applied.load(SeqCst) != self.log.written() {
            let mut table = self.table();
            let written = self.log.written();
            self.log.replay(self.applied.load(SeqCst)..written, |range| table.invalidate(&range));
            self.applied.store(written, SeqCst);
        }
    }

    pub fn table(&self) -> MutexGuard<'_, Table> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
