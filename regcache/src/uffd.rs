//! The userfaultfd itself. Memory is registered for write protection and never protected, so
//! events arrive and page faults do not.
//!
//! The `userfaultfd` crate is not used: it needs libclang to build, and allocates as it reads.

use std::ffi::c_void;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::time::Duration;

use linux_raw_sys::general::{
    UFFD_API, UFFD_EVENT_REMAP, UFFD_FEATURE_EVENT_REMAP, UFFD_FEATURE_EVENT_REMOVE,
    UFFD_FEATURE_EVENT_UNMAP, UFFD_USER_MODE_ONLY, uffdio_api, uffdio_range, uffdio_register,
};
use linux_raw_sys::ioctl::{UFFDIO_API, UFFDIO_REGISTER};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::mm::{MapFlags, ProtFlags, UserfaultfdFlags};

use crate::Error;

const UFFDIO_WRITEPROTECT: u32 = 0xc018_aa06;
const UFFDIO_REGISTER_MODE_WP: u64 = 2;
const USERFAULTFD_IOC_NEW: u32 = 0xaa00;
const MESSAGE_BYTES: usize = 32;

/// The most events that one read gives.
const BATCH: usize = 32;

pub struct Uffd {
    descriptor: OwnedFd,
    identity: (u64, u64),
}

#[derive(PartialEq, Eq)]
pub enum Probe {
    /// The event of every change so far has been read.
    Quiet,
    Changing,
    /// The descriptor is no longer a userfaultfd.
    Lost,
}

/// # Safety
/// `T` is the struct of `request`, and what it points to is live.
pub unsafe fn ioctl<T>(file: &OwnedFd, request: u32, argument: &mut T) -> Result<(), Errno> {
    // SAFETY: the caller's promise.
    if unsafe { libc::ioctl(file.as_raw_fd(), request.into(), &raw mut *argument) } == 0 {
        return Ok(());
    }
    Err(last_errno())
}

fn last_errno() -> Errno {
    Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO)
}

/// A fresh page of zeros.
pub fn map_page() -> Result<*mut c_void, Error> {
    let (length, access) = (rustix::param::page_size(), ProtFlags::READ | ProtFlags::WRITE);
    // SAFETY: the kernel chooses a free address.
    unsafe { rustix::mm::mmap_anonymous(std::ptr::null_mut(), length, access, MapFlags::PRIVATE) }
        .map_err(Error::of("mmap"))
}

/// By the system call, or else by the device that an operator can offer in its place.
fn create() -> Result<OwnedFd, Error> {
    let flags = (libc::O_CLOEXEC | libc::O_NONBLOCK).cast_unsigned() | UFFD_USER_MODE_ONLY;
    // SAFETY: no page fault is ever handled through this descriptor.
    let refusal =
        match unsafe { rustix::mm::userfaultfd(UserfaultfdFlags::from_bits_retain(flags)) } {
            Ok(descriptor) => return Ok(descriptor),
            Err(Errno::INVAL) => return Err(Error::Unsupported("serve ordinary users")),
            Err(errno @ (Errno::MFILE | Errno::NFILE | Errno::NOMEM)) => {
                return Err(Error::of("userfaultfd")(errno));
            }
            Err(errno) => Error::Unavailable(errno.into()),
        };
    let Ok(device) = File::options().read(true).write(true).open("/dev/userfaultfd") else {
        return Err(refusal);
    };
    // SAFETY: the request takes flags, and returns a new descriptor.
    unsafe {
        match libc::ioctl(device.as_raw_fd(), USERFAULTFD_IOC_NEW.into(), u64::from(flags)) {
            ..0 => Err(refusal),
            descriptor => Ok(OwnedFd::from_raw_fd(descriptor)),
        }
    }
}

fn identify(descriptor: &OwnedFd) -> Result<(u64, u64), Errno> {
    rustix::fs::fstat(descriptor).map(|status| (status.st_dev, status.st_ino))
}

impl Uffd {
    pub fn open() -> Result<Self, Error> {
        // A program that has closed a standard stream expects that number from its next `open`.
        let descriptor =
            rustix::io::fcntl_dupfd_cloexec(create()?, 3).map_err(Error::of("fcntl"))?;
        let events =
            UFFD_FEATURE_EVENT_UNMAP | UFFD_FEATURE_EVENT_REMOVE | UFFD_FEATURE_EVENT_REMAP;
        let mut api = uffdio_api { api: UFFD_API.into(), features: events.into(), ioctls: 0 };
        // SAFETY: it is the request's struct.
        unsafe { ioctl(&descriptor, UFFDIO_API, &mut api) }
            .map_err(|_| Error::Unsupported("report unmapping"))?;
        Ok(Self { identity: identify(&descriptor).map_err(Error::of("fstat"))?, descriptor })
    }

    /// False if the program has closed the descriptor, whose number may now be another file's.
    pub fn is_open(&self) -> bool {
        identify(&self.descriptor) == Ok(self.identity)
    }

    pub fn register(&self, range: &Range<u64>) -> Result<(), Errno> {
        let range = uffdio_range { start: range.start, len: range.end - range.start };
        let mut request = uffdio_register { range, mode: UFFDIO_REGISTER_MODE_WP, ioctls: 0 };
        // SAFETY: it is the request's struct.
        unsafe { ioctl(&self.descriptor, UFFDIO_REGISTER, &mut request) }
    }

    /// The kernel counts a change from before its address is free until its event has been read.
    /// It refuses to write-protect meanwhile, and says so before it finds that the range is empty.
    pub fn probe(&self) -> Probe {
        // SAFETY: the request's struct is three words: start, length and mode.
        match unsafe { ioctl(&self.descriptor, UFFDIO_WRITEPROTECT, &mut [0_u64; 3]) } {
            Err(Errno::INVAL) => Probe::Quiet,
            Err(Errno::AGAIN) => Probe::Changing,
            _ => Probe::Lost,
        }
    }

    /// Proves [`Self::probe`], which rests on the order of the kernel's checks, on a real unmap.
    /// On a failure the descriptor closes, which lets the unmapping thread go.
    pub fn prove(self) -> Result<Self, Error> {
        let (page, length) = (map_page()?.expose_provenance(), rustix::param::page_size());
        // SAFETY: the page is this function's own.
        let unmap = move || unsafe { rustix::mm::munmap(page as *mut c_void, length) };
        if self.register(&(page as u64..(page + length) as u64)).is_err() {
            let _ = unmap();
            return Err(Error::Unsupported("watch memory without trapping faults"));
        }
        let unmapper = crate::process::spawn("memwarden-proof", unmap)?;
        self.wait(Some(&Timespec { tv_sec: 30, tv_nsec: 0 }));
        let saw_change = self.probe() == Probe::Changing;
        let mut events = 0;
        self.read(|_| events += 1);
        if saw_change && events == 1 && unmapper.join().is_ok() && self.probe() == Probe::Quiet {
            return Ok(self);
        }
        Err(Error::Unsupported("tell when a change is under way"))
    }

    /// Gives the calling thread a table with this descriptor alone. The program can then close and
    /// reuse any number, and this thread neither loses events nor reads the program's files.
    pub fn keep_apart(&self) -> Result<(), Errno> {
        let own = self.descriptor.as_raw_fd().cast_unsigned();
        for (first, last) in [(own + 1, u32::MAX), (0, own - 1)] {
            // SAFETY: it closes only copies, and this thread uses no other descriptor.
            let result = unsafe {
                libc::syscall(libc::SYS_close_range, first, last, libc::CLOSE_RANGE_UNSHARE)
            };
            if result != 0 {
                return Err(last_errno());
            }
        }
        Ok(())
    }

    /// Sleeps until there is an event to read.
    pub fn wait(&self, limit: Option<&Timespec>) {
        let mut wanted = [PollFd::new(&self.descriptor, PollFlags::IN)];
        if rustix::io::retry_on_intr(|| rustix::event::poll(&mut wanted, limit)).is_err() {
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    /// Gives the range of each waiting event, and so lets the threads behind them go on.
    pub fn read(&self, mut changed: impl FnMut(Range<u64>)) {
        let mut buffer = [0; BATCH * MESSAGE_BYTES];
        let length = rustix::io::read(&self.descriptor, &mut buffer).unwrap_or(0);
        for message in buffer[..length].as_chunks::<MESSAGE_BYTES>().0 {
            let word = |index: usize| u64::from_ne_bytes(message.as_chunks().0[index]);
            // A move is (from, to, length). An unmap or a discard is (start, end).
            let is_move = u32::from(message[0]) == UFFD_EVENT_REMAP;
            changed(word(1)..if is_move { word(1).saturating_add(word(3)) } else { word(2) });
        }
    }
}
