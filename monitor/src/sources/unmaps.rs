//! Reads a process's userfaultfd, which tells when watched memory is unmapped, moved or discarded.
//!
//! Each has a thread, because the process shares the descriptor's flags and can make a read block.

use std::fs::{self, File};
use std::io::{self, Read};
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, ensure};
use rustix::event::{PollFd, PollFlags};
use tokio::sync::mpsc;

use crate::ledger::Pid;

const EVENT_FORK: u8 = 0x13;
const EVENT_REMAP: u8 = 0x14;
const EVENT_REMOVE: u8 = 0x15;
const EVENT_UNMAP: u8 = 0x16;

pub struct Unmap {
    pub pid: Pid,
    pub range: Range<u64>,
    /// When the call was under way. It returns only once the event has been read, which is later.
    pub at: Instant,
}

/// Dropping it ends the thread, and closes the monitor's copy of the descriptor.
pub struct Reader {
    _alive: io::PipeWriter,
}

impl Reader {
    /// The thread holds `ticket` for as long as it lives.
    pub fn start(
        pid: Pid,
        file: OwnedFd,
        unmaps: mpsc::Sender<Unmap>,
        ticket: Arc<()>,
    ) -> Result<Self> {
        let kind = fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
        ensure!(kind.as_os_str() == "anon_inode:[userfaultfd]", "what it sent is no userfaultfd");
        let (dropped, alive) = io::pipe()?;
        let read = move || {
            let (_ticket, file) = (ticket, File::from(file));
            while let Some((at, range)) = next(&file, &dropped) {
                if range
                    .is_some_and(|range| unmaps.blocking_send(Unmap { pid, range, at }).is_err())
                {
                    return;
                }
            }
        };
        std::thread::Builder::new().name("unmaps".into()).stack_size(128 << 10).spawn(read)?;
        Ok(Self { _alive: alive })
    }
}

/// `None` at the end. The range is missing if the process's standby reader was first.
fn next(mut file: &File, dropped: &io::PipeReader) -> Option<(Instant, Option<Range<u64>>)> {
    let mut watched = [PollFd::new(file, PollFlags::IN), PollFd::new(dropped, PollFlags::IN)];
    rustix::io::retry_on_intr(|| rustix::event::poll(&mut watched, None)).ok()?;
    if watched.map(|one| one.revents()) != [PollFlags::IN, PollFlags::empty()] {
        return None;
    }
    let (at, mut message) = (Instant::now(), [0_u8; 32]);
    if let Err(error) = file.read(&mut message) {
        return (error.kind() == io::ErrorKind::WouldBlock).then_some((at, None));
    }
    let [_, first, second, third]: [u64; 4] = zerocopy::transmute!(message);
    match message[0] {
        EVENT_REMOVE | EVENT_UNMAP => Some((at, Some(first..second))),
        EVENT_REMAP => Some((at, Some(first..first.saturating_add(third)))),
        EVENT_FORK => {
            // SAFETY: the read has just made this descriptor, and nothing else knows of it.
            unsafe { libc::close(i32::try_from(first & 0x7fff_ffff).ok()?) };
            None
        }
        // The preload asks for nothing else.
        _ => None,
    }
}
