//! The process that is profiled: a command that starts here, or one that is running already.

use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command};

use anyhow::{Context, Result, bail, ensure};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::process::{self, Pid, PidfdFlags, Resource, Signal};

/// They end the profile of a running process, and are passed on to a command.
const SIGNALS: [Signal; 4] = [Signal::HUP, Signal::INT, Signal::QUIT, Signal::TERM];

pub struct Target {
    pidfd: OwnedFd,
    child: Option<Child>,
}

impl Target {
    pub fn running(pid: u32) -> Result<Self> {
        ensure!(pid != std::process::id(), "the profiler cannot follow itself");
        let id = Pid::from_raw(pid.cast_signed()).context("no process has pid 0")?;
        match process::pidfd_open(id, PidfdFlags::empty()) {
            Ok(pidfd) => Ok(Self { pidfd, child: None }),
            Err(Errno::SRCH) => bail!("no process has pid {pid}"),
            Err(Errno::INVAL | Errno::NOENT) => bail!("{pid} is a thread; give its process's pid"),
            Err(errno) => Err(errno).with_context(|| format!("cannot open pid {pid}")),
        }
    }

    /// `words` is not empty.
    pub fn start(words: &[OsString]) -> io::Result<Self> {
        // SAFETY: it installs no handler. While SIGCHLD is ignored, no child can be waited for.
        unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };
        let child = Command::new(&words[0]).args(&words[1..]).spawn()?;
        let pidfd = process::pidfd_open(Pid::from_child(&child), PidfdFlags::empty())?;
        Ok(Self { pidfd, child: Some(child) })
    }

    /// The exit code, once it is time to stop.
    pub fn ending(&mut self) -> Result<Option<u8>> {
        let signal = pending_signal();
        let Some(child) = &mut self.child else {
            let mut ended = [PollFd::new(&self.pidfd, PollFlags::IN)];
            let has_ended = rustix::event::poll(&mut ended, Some(&Timespec::default())) == Ok(1);
            return Ok((has_ended || signal.is_some()).then_some(0));
        };
        if let Some((signal, false)) = signal {
            let _ = process::pidfd_send_signal(&self.pidfd, signal);
        }
        let status = child.try_wait().context("cannot wait for the command")?;
        let code = status.and_then(|status| status.code().or_else(|| Some(128 + status.signal()?)));
        Ok(code.map(|code| u8::try_from(code).unwrap_or(1)))
    }
}

impl AsFd for Target {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pidfd.as_fd()
    }
}

fn signal_set() -> libc::sigset_t {
    // SAFETY: zeros are a valid set, and the pointer is to a local.
    unsafe {
        let mut set = std::mem::zeroed();
        for signal in SIGNALS {
            libc::sigaddset(&raw mut set, signal.as_raw());
        }
        set
    }
}

/// Blocks the signals, and makes room for a descriptor of each library. The command has started
/// by now, and so inherits neither.
pub fn prepare_to_follow() {
    // SAFETY: the set is valid.
    unsafe { libc::pthread_sigmask(libc::SIG_BLOCK, &signal_set(), std::ptr::null_mut()) };
    let mut files = process::getrlimit(Resource::Nofile);
    files.current = files.maximum;
    let _ = process::setrlimit(Resource::Nofile, files);
}

/// A signal, and whether the terminal sent it, in which case the command has had it too.
fn pending_signal() -> Option<(Signal, bool)> {
    // SAFETY: zeros are a valid record and a valid time, and the pointers are to locals.
    unsafe {
        let (mut details, at_once): (libc::siginfo_t, libc::timespec) = std::mem::zeroed();
        let number = libc::sigtimedwait(&signal_set(), &raw mut details, &raw const at_once);
        let signal = SIGNALS.into_iter().find(|signal| signal.as_raw() == number)?;
        Some((signal, details.si_code == libc::SI_KERNEL && signal != Signal::HUP))
    }
}
