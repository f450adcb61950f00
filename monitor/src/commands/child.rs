//! The command under `memwarden run`: its cgroup, its start, and the signals passed on to it.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use rustix::fs::Access;
use rustix::process::{self, Pid, Signal, WaitOptions};

use crate::tenants::cgroup::{self, Cgroup, RUN_PREFIX};
use crate::tenants::process::Handle;

/// A cgroup below the caller's, so that the command escapes no limit of the caller's.
pub struct OwnCgroup {
    pub cgroup: Cgroup,
    pub leaf: String,
}

impl OwnCgroup {
    pub fn make() -> Result<Self> {
        let parent = cgroup::folder_of(std::process::id())?;
        let failed = || format!("this user cannot make a cgroup in {}", parent.display());
        // Moving a process takes the right to write here, in the common ancestor.
        rustix::fs::access(parent.join("cgroup.procs"), Access::WRITE_OK).with_context(failed)?;
        // Pids repeat across the pid namespaces that may share a cgroup.
        let prefix = format!("{RUN_PREFIX}{}-", std::process::id());
        let folder = tempfile::Builder::new()
            .prefix(&prefix)
            .tempdir_in(&parent)
            .with_context(failed)?
            .keep();
        let leaf = folder.file_name().unwrap_or_default().to_string_lossy().into_owned();
        Ok(Self { cgroup: Cgroup::open(folder)?, leaf })
    }

    /// With no monitor left to hold them, the command's daemons go back to the caller's cgroup.
    pub fn release_processes(&self) {
        let _ = self.cgroup.set_frozen(false);
        self.cgroup.release_processes();
    }
}

impl Drop for OwnCgroup {
    /// One that is still in use stays, and its monitor removes it later.
    fn drop(&mut self) {
        if !self.cgroup.is_populated() {
            let _ = self.cgroup.remove();
        }
    }
}

/// The signals that `run` takes in turn, blocked in all its threads.
pub struct Signals {
    taken: libc::sigset_t,
    before: libc::sigset_t,
    child_action: libc::sighandler_t,
}

impl Signals {
    /// Call it before any thread is started.
    pub fn block() -> Self {
        use libc::{
            SIGALRM, SIGCHLD, SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH,
        };
        let passed =
            [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGWINCH, SIGCONT];
        // SAFETY: zeros are a valid set, and the pointers are to locals.
        unsafe {
            let (mut taken, mut before) = std::mem::zeroed();
            for signal in
                passed.into_iter().chain([SIGCHLD]).chain(libc::SIGRTMIN()..=libc::SIGRTMAX())
            {
                libc::sigaddset(&raw mut taken, signal);
            }
            libc::pthread_sigmask(libc::SIG_BLOCK, &raw const taken, &raw mut before);
            // While SIGCHLD is ignored, no child can be waited for.
            Self { taken, before, child_action: libc::signal(SIGCHLD, libc::SIG_DFL) }
        }
    }

    /// The next signal, and whether the terminal sent it to the whole process group.
    fn next(&self) -> (libc::c_int, bool) {
        // SAFETY: zeros are a valid record, and the pointers are to live values.
        unsafe {
            let mut details: libc::siginfo_t = std::mem::zeroed();
            let signal = libc::sigwaitinfo(&raw const self.taken, &raw mut details);
            (signal, details.si_code == libc::SI_KERNEL && signal != libc::SIGHUP)
        }
    }
}

pub struct Child {
    pid: Pid,
    handle: Option<Handle>,
}

impl Child {
    /// The command is in its cgroups, with the signals as `run` found them, before it starts.
    pub fn spawn(
        words: &[OsString],
        variables: &[(&str, OsString)],
        cgroups: &[&Path],
        signals: &Signals,
    ) -> io::Result<Self> {
        let (program, arguments) = words.split_first().ok_or(io::ErrorKind::InvalidInput)?;
        let open = |folder: &&Path| File::options().write(true).open(folder.join("cgroup.procs"));
        let lists = cgroups.iter().map(open).collect::<io::Result<Vec<_>>>()?;
        let (mask, child_action) = (signals.before, signals.child_action);
        let mut command = Command::new(program);
        command.args(arguments).envs(variables.iter().cloned());
        let prepare = move || {
            lists.iter().try_for_each(|mut members| members.write_all(b"0"))?;
            // SAFETY: the mask is a valid set, and the action is "default" or "ignore".
            unsafe {
                libc::signal(libc::SIGCHLD, child_action);
                libc::sigprocmask(libc::SIG_SETMASK, &raw const mask, std::ptr::null_mut());
            }
            Ok(())
        };
        // SAFETY: `prepare` makes only system calls that are safe after a fork.
        let pid = Pid::from_child(&unsafe { command.pre_exec(prepare) }.spawn()?);
        Ok(Self { pid, handle: Handle::open(pid.as_raw_pid().cast_unsigned()) })
    }

    /// Passes signals on and reaps orphans until the command ends. Returns its status as a shell
    /// gives it. `asked_to_end` is called for each signal that asks a program to end.
    pub fn wait(&self, signals: &Signals, asked_to_end: impl Fn()) -> u8 {
        loop {
            let (signal, from_terminal) = signals.next();
            if signal == libc::SIGCHLD {
                while let Ok(Some((pid, status))) = process::wait(WaitOptions::NOHANG) {
                    if pid == self.pid {
                        let code = status
                            .exit_status()
                            .or(status.terminating_signal().map(|signal| 128 + signal));
                        return code.and_then(|code| u8::try_from(code).ok()).unwrap_or(1);
                    }
                }
            } else if signal > 0 {
                if let Some(handle) = self.handle.as_ref().filter(|_| !from_terminal) {
                    // SAFETY: it is one of the signals that `block` names, none of which libc reserves.
                    let _ = handle.signal(unsafe { Signal::from_raw_unchecked(signal) });
                }
                if [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM].contains(&signal) {
                    asked_to_end();
                }
            }
        }
    }
}
