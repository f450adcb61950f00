//! Keeps one monitor for each process, and starts the library's threads.
//!
//! A userfaultfd stays tied to the address space that made it, so a fork child needs its own. The
//! pointer to the monitor lies in a page that the kernel wipes in a child. That also covers a raw
//! `clone`, and costs a check no system call.

use std::ptr;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI32, AtomicPtr, AtomicU32};
use std::thread::JoinHandle;

use rustix::mm::Advice;
use rustix::thread::futex;

use crate::Error;
use crate::monitor::Monitor;

/// All zeros in a new process.
struct State {
    monitor: AtomicPtr<Monitor>,
    /// A futex, which is 1 while a thread starts the monitor.
    starting: AtomicU32,
    /// The errno of a start that was forbidden, so that each watch does not try again.
    forbidden: AtomicI32,
}

/// No `Once`: a fork while another thread held it would leave the child waiting for ever.
static STATE: AtomicPtr<State> = AtomicPtr::new(ptr::null_mut());

fn state() -> Result<&'static State, Error> {
    if STATE.load(SeqCst).is_null() {
        let (page, length) = (crate::uffd::map_page()?, rustix::param::page_size());
        // SAFETY: the page is this function's own until it is published.
        unsafe {
            let advised = rustix::mm::madvise(page, length, Advice::LinuxWipeOnFork);
            let publish = || STATE.compare_exchange(ptr::null_mut(), page.cast(), SeqCst, SeqCst);
            if advised.is_err() || publish().is_err() {
                let _ = rustix::mm::munmap(page, length);
            }
            advised.map_err(Error::of("MADV_WIPEONFORK"))?;
        }
    }
    // SAFETY: the page is never unmapped, and zeros are a valid state.
    Ok(unsafe { &*STATE.load(SeqCst) })
}

impl State {
    fn outcome(&self) -> Option<Result<&'static Monitor, Error>> {
        match self.forbidden.load(SeqCst) {
            // SAFETY: it is null or a monitor, and those are never freed.
            0 => unsafe { self.monitor.load(SeqCst).as_ref() }.map(Ok),
            errno => Some(Err(Error::Unavailable(std::io::Error::from_raw_os_error(errno)))),
        }
    }

    fn start(&self) -> Result<&'static Monitor, Error> {
        let outcome = Monitor::start();
        match &outcome {
            Ok(monitor) => self.monitor.store(ptr::from_ref(*monitor).cast_mut(), SeqCst),
            Err(error) if matches!(error.errno(), libc::EPERM | libc::EACCES | libc::ENOSYS) => {
                self.forbidden.store(error.errno(), SeqCst);
            }
            Err(_) => {}
        }
        outcome
    }
}

/// This process's monitor, which the first call starts.
pub fn monitor() -> Result<&'static Monitor, Error> {
    let state = state()?;
    state.outcome().unwrap_or_else(|| {
        while state.starting.swap(1, SeqCst) == 1 {
            let _ = futex::wait(&state.starting, futex::Flags::PRIVATE, 1, None);
        }
        let outcome = state.outcome().unwrap_or_else(|| state.start());
        state.starting.store(0, SeqCst);
        let _ = futex::wake(&state.starting, futex::Flags::PRIVATE, i32::MAX.cast_unsigned());
        outcome
    })
}

/// False in a fork child, for its parent's monitor.
pub fn owns(monitor: &Monitor) -> bool {
    state().is_ok_and(|state| ptr::eq(state.monitor.load(SeqCst), monitor))
}

/// Starts a thread that none of the program's signal handlers will run on.
pub fn spawn<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<JoinHandle<T>, Error> {
    // SAFETY: zeros are a valid set, and the pointers are to locals.
    unsafe {
        let (mut all, mut before) = std::mem::zeroed();
        libc::sigfillset(&raw mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &raw const all, &raw mut before);
        let thread = std::thread::Builder::new().name(name.into()).spawn(work);
        libc::pthread_sigmask(libc::SIG_SETMASK, &raw const before, ptr::null_mut());
        thread.map_err(Error::of("pthread_create"))
    }
}
