//! Lets the monitor learn when memory that is registered with CUDA is unmapped.
//!
//! The monitor gets a userfaultfd, and is told of each range. A thread that unmaps watched memory
//! sleeps until somebody reads the event, so a standby thread reads whatever the monitor has left.

use core::ffi::c_int;

use memwarden_protocol::message::{Kind, Reply, Request};

use crate::elf;
use crate::gpu::Gpu;
use crate::link::{self, USERFAULTFD};
use crate::process::{Process, Session};
use crate::sys::userfault::{self, Event};
use crate::sys::{self, Errno, Fd};
use crate::table::{self, Entry};

/// How long the standby leaves an event to the monitor.
const STANDBY_MS: i64 = 20;

/// Valid when zeroed, and guarded by the session's lock.
pub struct Watch {
    /// The host's slot, once the program has registered something.
    slot: Option<core::num::NonZeroU8>,
    /// Zero until it has been tried, then -1 or the `errno`.
    started: Errno,
    /// The connection on which the monitor was last told everything.
    introduced_on: u32,
}

/// A range has been registered, and is in the books.
pub fn begin(host: &Gpu, range: &Entry) {
    host.process.link.with(|session| {
        session.watch.slot = core::num::NonZeroU8::new(host.number() + 1);
        if !introduce(&host.process, session) && is_on(session) {
            announce(&host.process, session, range);
        }
    });
}

/// A range is registered no more, and is out of the books.
pub fn end(host: &Gpu, range: &Entry) {
    let process = &*host.process;
    process.link.with(|session| {
        if session.watch.started == 0 {
            return;
        }
        report(process, session, Kind::UNREGISTERED, range.key, 0, None);
        let (Some(file), Ok((start, end))) = (USERFAULTFD.get(), mappings_of(range)) else {
            return;
        };
        let overlaps = |other: &Entry| {
            other.kind == table::Kind::Registered && other.key < end && start < other.end()
        };
        let is_needed = process.books.with(|books| books.table.entries().iter().any(overlaps));
        // Some kernels let one userfaultfd end another's watch. Watching first proves it ours.
        if !is_needed && userfault::watch(file, start, end).is_ok() {
            userfault::unwatch(file, start, end);
        }
    });
}

fn is_on(session: &Session) -> bool {
    session.watch.slot.is_some() && session.flags & Reply::WATCHES_PINNED != 0
}

/// Tells a monitor that has not heard of them the descriptor and every range, and says if it did.
pub fn introduce(process: &Process, session: &mut Session) -> bool {
    if !is_on(session) || session.watch.introduced_on == session.link.connections {
        return false;
    }
    if session.watch.started == 0 {
        let slot = session.watch.slot.map_or(0, |slot| slot.get() - 1);
        session.watch.started = start(slot).err().unwrap_or(-1);
    }
    let is_heard = report(process, session, Kind::WATCHING, 0, 0, USERFAULTFD.get());
    session.watch.introduced_on = session.link.connections;
    // Other threads move entries about, so the walk goes by address.
    let mut after = 0;
    while let Some(range) = process.books.with(|books| {
        let entries = books.table.entries().iter();
        let later =
            entries.filter(|entry| entry.kind == table::Kind::Registered && entry.key > after);
        later.min_by_key(|entry| entry.key).copied().filter(|_| is_heard)
    }) {
        announce(process, session, &range);
        after = range.key;
    }
    is_heard
}

fn announce(process: &Process, session: &mut Session, range: &Entry) {
    let lost = if session.watch.started > 0 { session.watch.started } else { libc::EBADF };
    let watched = USERFAULTFD.get().ok_or(lost).and_then(|file| {
        let (start, end) = mappings_of(range)?;
        userfault::watch(file, start, end)
    });
    if report(process, session, Kind::REGISTERED, range.key, range.bytes, None)
        && let Err(errno) = watched
    {
        report(process, session, Kind::UNWATCHED, range.key, errno.unsigned_abs().into(), None);
    }
}

/// Waits for the answer, so that the monitor has the record before the program's next `munmap`.
fn report(
    process: &Process,
    session: &mut Session,
    kind: Kind,
    address: u64,
    bytes: u64,
    passed: Option<Fd>,
) -> bool {
    let slot = session.watch.slot.map_or(0, |slot| slot.get() - 1);
    let request = Request { address, ..Request::new(kind, slot.into(), bytes) };
    session.ask(process, request, false, passed).is_some()
}

/// Watching part of a mapping would split it, and the program's `mremap` of the whole would fail.
fn mappings_of(range: &Entry) -> Result<(u64, u64), Errno> {
    userfault::mappings_around(range.key, range.end())
}

/// Nothing is watched unless the standby runs. It is libc's thread, so that `setuid` reaches it.
fn start(slot: u8) -> Result<(), Errno> {
    type Create = extern "C" fn(&mut usize, usize, extern "C" fn(u8) -> usize, usize) -> c_int;
    let create = elf::next_definition(c"pthread_create").ok_or(libc::ENOSYS)?;
    // SAFETY: this is its signature.
    let create = unsafe { core::mem::transmute::<usize, Create>(create) };
    let file = userfault::open()?;
    USERFAULTFD.keep(file);
    // The thread inherits the mask. Signals 32 to 34 are libc's own.
    let mask = sys::mask_signals(libc::SIG_BLOCK, !(0b111 << 31));
    let errno = create(&mut 0, 0, stand_by, slot.into());
    sys::mask_signals(libc::SIG_SETMASK, mask);
    if errno != 0 {
        USERFAULTFD.close();
        return Err(errno);
    }
    Ok(())
}

/// It takes no lock and calls no library, since a thread that waits for it may hold anything.
extern "C" fn stand_by(slot: u8) -> usize {
    sys::name_thread(c"memwarden");
    while let Some(file) = USERFAULTFD.get() {
        file.wait(libc::POLLIN, sys::FOR_EVER);
        sys::sleep_ms(STANDBY_MS);
        while let Some(Event { address, bytes }) = USERFAULTFD.get().and_then(userfault::next_event)
        {
            link::tell(&Request { address, ..Request::new(Kind::UNMAPPED, slot.into(), bytes) });
        }
    }
    0
}
