//! The kernel's perf records of executable mappings, forks and execs, from every CPU.
//!
//! `/proc` cannot stand in for them: a short process is gone before anyone could read its maps.

use std::ffi::{CStr, OsStr};
use std::io;
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result};
use aya_obj::generated::{perf_event_attr, perf_event_mmap_page};
use rustix::mm::{MapFlags, ProtFlags};
use rustix::time::ClockId;

use super::module::Mapping;

const HEADER_BYTES: usize = 4096;
const DATA_BYTES: usize = 256 << 10;

pub struct Record {
    pub time: u64,
    pub pid: u32,
    pub change: Change,
}

pub enum Change {
    Fork { parent: u32 },
    Exec { name: String },
    Map(Mapping),
}

/// The clock of both the records and the eBPF events.
pub fn now() -> u64 {
    let time = rustix::time::clock_gettime(ClockId::Monotonic);
    (time.tv_sec * 1_000_000_000 + time.tv_nsec).cast_unsigned()
}

/// One CPU's ring. The mapping keeps its event open.
struct Ring(*mut perf_event_mmap_page);

impl Ring {
    fn open(cpu: u32) -> io::Result<Self> {
        const SOFTWARE: u32 = 1;
        const COUNTS_NOTHING: u64 = 9;
        const SAMPLE_TIME: u64 = 4;
        const CLOSE_ON_EXEC: u64 = 8;
        // SAFETY: it is a struct of integers.
        let mut wanted: perf_event_attr = unsafe { std::mem::zeroed() };
        wanted.size = u32::try_from(size_of_val(&wanted)).unwrap_or(0);
        (wanted.type_, wanted.config, wanted.sample_type) = (SOFTWARE, COUNTS_NOTHING, SAMPLE_TIME);
        wanted.clockid = libc::CLOCK_MONOTONIC;
        wanted.set_use_clockid(1);
        wanted.set_sample_id_all(1);
        wanted.set_mmap(1);
        wanted.set_mmap2(1);
        wanted.set_comm(1);
        wanted.set_task(1);
        // SAFETY: the call reads the struct and returns a new descriptor, and the kernel chooses a
        // free address for the mapping.
        unsafe {
            let result = libc::syscall(
                libc::SYS_perf_event_open,
                &raw const wanted,
                -1,
                cpu,
                -1,
                CLOSE_ON_EXEC,
            );
            let descriptor = i32::try_from(result).ok().filter(|descriptor| *descriptor >= 0);
            let event = OwnedFd::from_raw_fd(descriptor.ok_or_else(io::Error::last_os_error)?);
            let (length, access) = (HEADER_BYTES + DATA_BYTES, ProtFlags::READ | ProtFlags::WRITE);
            let ring =
                rustix::mm::mmap(std::ptr::null_mut(), length, access, MapFlags::SHARED, event, 0)?;
            Ok(Self(ring.cast()))
        }
    }

    /// All that is new, which is whole records.
    fn take(&mut self) -> Vec<u8> {
        // SAFETY: the mapping is live, and the kernel leaves the bytes from tail to head alone.
        unsafe {
            let head = AtomicU64::from_ptr(&raw mut (*self.0).data_head).load(Ordering::Acquire);
            let tail = AtomicU64::from_ptr(&raw mut (*self.0).data_tail);
            let data = self.0.cast::<u8>().add(HEADER_BYTES);
            let byte = |at: u64| data.add(usize::try_from(at).unwrap_or(0) % DATA_BYTES).read();
            let bytes = (tail.load(Ordering::Relaxed)..head).map(byte).collect();
            tail.store(head, Ordering::Release);
            bytes
        }
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        // SAFETY: nothing else points into the mapping.
        let _ = unsafe { rustix::mm::munmap(self.0.cast(), HEADER_BYTES + DATA_BYTES) };
    }
}

pub struct Sideband {
    rings: Vec<Ring>,
    pub lost: u64,
}

impl Sideband {
    pub fn open() -> Result<Self> {
        let cpus = aya::util::online_cpus().map_err(|(_, cause)| cause);
        let rings = cpus.context("cannot list the CPUs")?.into_iter().map(Ring::open);
        let rings = rings.collect::<Result<_, _>>();
        Ok(Self { rings: rings.context("cannot follow libraries with perf_event_open")?, lost: 0 })
    }

    pub fn read(&mut self, mut found: impl FnMut(Record)) {
        for ring in &mut self.rings {
            let bytes = ring.take();
            let mut rest = &bytes[..];
            while let Some(size) = field::<2>(rest, 6).map(u16::from_ne_bytes)
                && let Some((record, after)) = rest.split_at_checked(size.max(8).into())
            {
                parse(record, &mut self.lost).map(&mut found);
                rest = after;
            }
        }
    }
}

fn field<const BYTES: usize>(record: &[u8], at: usize) -> Option<[u8; BYTES]> {
    record.get(at..)?.first_chunk().copied()
}

/// The layouts are those of `linux/perf_event.h`, each with the time at its end.
fn parse(record: &[u8], lost: &mut u64) -> Option<Record> {
    const LOST: u32 = 2;
    const COMM: u32 = 3;
    const FORK: u32 = 7;
    const MMAP2: u32 = 10;
    const COMM_IS_EXEC: u32 = 1 << 13;
    let int = |at| field(record, at).map(u32::from_ne_bytes);
    let long = |at| field(record, at).map(u64::from_ne_bytes);
    let text = |at| CStr::from_bytes_until_nul(record.get(at..)?).ok();
    let pid = int(8)?;
    let change = match int(0)? {
        FORK if int(12)? != pid => Change::Fork { parent: int(12)? },
        COMM if int(4)? & COMM_IS_EXEC != 0 => {
            Change::Exec { name: text(16)?.to_string_lossy().into() }
        }
        MMAP2 => Change::Map(Mapping {
            range: long(16)?..long(16)?.saturating_add(long(24)?),
            offset: long(32)?,
            inode: long(48)?,
            path: OsStr::from_bytes(text(72)?.to_bytes()).into(),
        }),
        LOST => {
            *lost += long(16)?;
            return None;
        }
        _ => return None,
    };
    Some(Record { time: long(record.len() - 8)?, pid, change })
}
