//! The test's end of a puppet: a process that makes the CUDA calls and ioctls that it is told to.

use std::fmt::Write as _;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, PidfdFlags, Signal};
use tempfile::TempDir;

fn open_to_all(path: &Path) {
    std::fs::set_permissions(path, std::fs::Permissions::from_mode(0o777)).unwrap();
}

/// A temporary folder that a process of another user can use too.
pub fn open_folder() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    open_to_all(folder.path());
    folder
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().fold(String::new(), |mut text, byte| {
        write!(text, "{byte:02x}").unwrap();
        text
    })
}

/// A struct of 64-bit words, in hex.
pub fn words(words: &[u64]) -> String {
    hex(&words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>())
}

pub fn unhex(text: &str) -> Vec<u8> {
    (0..text.len())
        .step_by(2)
        .map(|at| u8::from_str_radix(&text[at..at + 2], 16).unwrap())
        .collect()
}

fn becomes_readable(file: &impl std::os::fd::AsFd) -> bool {
    let patience = crate::PATIENCE.try_into().unwrap();
    poll(&mut [PollFd::new(file, PollFlags::IN)], Some(&patience)) == Ok(1)
}

/// Where puppets call in.
pub struct Stage(UnixListener, TempDir);

impl Default for Stage {
    fn default() -> Self {
        let folder = open_folder();
        let stage = Self(UnixListener::bind(folder.path().join("stage")).unwrap(), folder);
        stage.0.set_nonblocking(true).unwrap();
        open_to_all(&stage.address());
        stage
    }
}

impl Stage {
    pub fn address(&self) -> PathBuf {
        self.1.path().join("stage")
    }

    pub fn accept(&self) -> Puppet {
        assert!(becomes_readable(&self.0), "no puppet calls in");
        let stream = self.0.accept().unwrap().0;
        stream.set_read_timeout(Some(crate::PATIENCE)).unwrap();
        let pid = rustix::net::sockopt::socket_peercred(&stream).unwrap().pid;
        let pidfd = rustix::process::pidfd_open(pid, PidfdFlags::empty()).unwrap();
        Puppet {
            line: BufReader::new(stream),
            pid: Pid::as_raw_pid(pid).cast_unsigned(),
            pidfd,
            child: None,
        }
    }
}

/// It is killed when dropped.
pub struct Puppet {
    line: BufReader<UnixStream>,
    pub pid: u32,
    pidfd: std::os::fd::OwnedFd,
    child: Option<Child>,
}

impl Puppet {
    /// Starts one outside any tenant.
    pub fn spawn(prepare: impl FnOnce(&mut Command) -> &mut Command) -> Self {
        let stage = Stage::default();
        let child =
            prepare(Command::new(crate::program("puppet")).arg(stage.address())).spawn().unwrap();
        let mut puppet = stage.accept();
        puppet.child = Some(child);
        puppet
    }

    /// Gives an order without waiting. `src/bin/puppet.rs` lists them.
    pub fn tell(&mut self, order: &str) {
        let _ = self.line.get_mut().write_all(format!("{order}\n").as_bytes());
    }

    /// The words of the next reply, or `None` if the puppet has died.
    pub fn words(&mut self) -> Option<Vec<String>> {
        let mut reply = String::new();
        if let Err(error) = self.line.read_line(&mut reply) {
            assert_eq!(
                error.kind(),
                std::io::ErrorKind::ConnectionReset,
                "puppet {} hangs",
                self.pid
            );
        }
        reply.ends_with('\n').then(|| reply.split_whitespace().map(Into::into).collect())
    }

    pub fn reply(&mut self) -> Option<Vec<u64>> {
        Some(self.words()?.iter().map(|word| word.parse().unwrap()).collect())
    }

    #[track_caller]
    pub fn ask(&mut self, order: &str) -> Vec<u64> {
        self.tell(order);
        let Some(reply) = self.reply() else { panic!("the puppet died of: {order}") };
        reply
    }

    /// A call that must succeed. Returns what it wrote to each `@`.
    #[track_caller]
    pub fn call(&mut self, call: &str) -> Vec<u64> {
        let reply = self.ask(&format!("call {call}"));
        assert_eq!(reply[0], 0, "{call}");
        reply[1..].to_vec()
    }

    /// What a call wrote to its first `@`, or the error.
    #[track_caller]
    pub fn attempt(&mut self, call: &str) -> Result<u64, u64> {
        match self.ask(&format!("call {call}"))[..] {
            [0] => Ok(0),
            [0, first, ..] => Ok(first),
            [error, ..] => Err(error),
            [] => panic!("no status for {call}"),
        }
    }

    /// The result of a function of the C library.
    #[track_caller]
    pub fn libc(&mut self, call: &str) -> u64 {
        self.ask(&format!("libc {call}"))[0]
    }

    /// Makes a device's primary context current, and returns the status.
    pub fn start_cuda(&mut self, ordinal: u32) -> u64 {
        self.ask(&format!("cuda {ordinal}"))[0]
    }

    /// The address, or the error.
    #[track_caller]
    pub fn alloc(&mut self, bytes: u64) -> Result<u64, u64> {
        self.attempt(&format!("cuMemAlloc_v2 @ {bytes}"))
    }

    #[track_caller]
    pub fn free(&mut self, address: u64) {
        self.call(&format!("cuMemFree_v2 {address}"));
    }

    /// Allocates `bytes` again and again until error 2, and returns the sum that it got.
    #[track_caller]
    pub fn fill(&mut self, bytes: u64) -> u64 {
        let reply = self.ask(&format!("fill {bytes}"));
        assert_eq!(reply[0], crate::OUT_OF_MEMORY);
        reply[1]
    }

    /// Free and total, by `cuMemGetInfo`.
    pub fn info(&mut self) -> [u64; 2] {
        self.call("cuMemGetInfo_v2 @ @").try_into().unwrap()
    }

    pub fn signal(&self, signal: Signal) {
        let _ = rustix::process::pidfd_send_signal(&self.pidfd, signal);
    }

    /// Returns when it has died.
    pub fn kill(&mut self) {
        self.signal(Signal::KILL);
        self.wait_for_death();
    }

    pub fn wait_for_system_call(&self, number: i64) {
        let call = || std::fs::read_to_string(format!("/proc/{}/syscall", self.pid)).unwrap();
        crate::wait_until("it is in that call", || call().starts_with(&format!("{number} ")));
    }

    pub fn wait_for_death(&mut self) {
        assert!(becomes_readable(&self.pidfd), "it lives on");
    }
}

impl Drop for Puppet {
    fn drop(&mut self) {
        self.kill();
        self.child.as_mut().map(Child::wait);
    }
}
