//! Runs the command, passes signals on to it, and gives its exit status.

use std::{
    io,
    mem::MaybeUninit,
    os::unix::process::{CommandExt, ExitStatusExt},
    process::{Child, Command},
    ptr,
};

/// Signals that stay with this process: faults, and those that stop a whole job.
const KEPT: [i32; 9] = [
    libc::SIGABRT,
    libc::SIGBUS,
    libc::SIGFPE,
    libc::SIGILL,
    libc::SIGPIPE,
    libc::SIGSEGV,
    libc::SIGTSTP,
    libc::SIGTTIN,
    libc::SIGTTOU,
];

pub struct Signals {
    blocked: libc::sigset_t,
    before: libc::sigset_t,
}

impl Signals {
    /// Must come before the first thread starts, so that every thread inherits the mask.
    pub fn block() -> Self {
        let (mut blocked, mut before) = (MaybeUninit::uninit(), MaybeUninit::zeroed());
        // SAFETY: `sigfillset` initialises `blocked`, and zero is a valid set. No handler is set.
        unsafe {
            libc::sigfillset(blocked.as_mut_ptr());
            for signal in KEPT {
                libc::sigdelset(blocked.as_mut_ptr(), signal);
            }
            // If it was inherited as ignored, the command's status would be lost.
            libc::signal(libc::SIGCHLD, libc::SIG_DFL);
            libc::pthread_sigmask(libc::SIG_BLOCK, blocked.as_ptr(), before.as_mut_ptr());
            Self { blocked: blocked.assume_init(), before: before.assume_init() }
        }
    }

    /// Starts the command with the mask that this process was given. It dies if this process does.
    pub fn spawn(&self, command: &mut Command) -> io::Result<Child> {
        let before = self.before;
        // SAFETY: the closure makes two system calls, both safe between fork and exec.
        unsafe {
            command.pre_exec(move || {
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
                libc::pthread_sigmask(libc::SIG_SETMASK, &raw const before, ptr::null_mut());
                Ok(())
            });
        }
        command.spawn()
    }

    /// Forwards signals until the child ends. Gives its status, or 128 plus the signal that killed
    /// it.
    pub fn wait(&self, mut child: Child) -> io::Result<i32> {
        loop {
            if let Some(status) = child.try_wait()? {
                return Ok(status.code().unwrap_or(128 + status.signal().unwrap_or(0)));
            }
            let mut info = MaybeUninit::zeroed();
            // SAFETY: both pointers are valid, and zero is a valid `siginfo_t`. The child has not
            // been reaped, so its pid is still its own.
            unsafe {
                let signal = libc::sigwaitinfo(&raw const self.blocked, info.as_mut_ptr());
                // The terminal signals the whole job, except that a hangup goes to the leader
                // alone.
                let from_process = info.assume_init().si_code <= 0;
                let hangup = signal == libc::SIGHUP && libc::getsid(0) == libc::getpid();
                if signal > 0 && signal != libc::SIGCHLD && (from_process || hangup) {
                    libc::kill(child.id().cast_signed(), signal);
                }
            }
        }
    }
}
