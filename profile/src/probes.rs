//! Loads and attaches the eBPF program, and reads its events.

use std::fs;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result, anyhow};
use aya::maps::{MapData, PerCpuArray, RingBuf};
use aya::programs::RawTracePoint;
use aya::{Ebpf, EbpfLoader};
use memwarden_profile_ebpf::{Config, Event, RING_BYTES};
use zerocopy::{FromBytes, IntoBytes};

/// Each program is named after its tracepoint. Those that see memory go come before those that see
/// it come, so that nothing is counted whose end could be missed.
const HOOKS: [&str; 8] = [
    "sched_process_exit",
    "sched_process_exec",
    "task_newtask",
    "sys_enter",
    "sys_exit",
    "mm_page_alloc",
    "page_fault_kernel",
    "page_fault_user",
];

const INITIAL_PID_NAMESPACE: u64 = 0xefff_fffc;

pub struct Probes {
    ebpf: Ebpf,
    ring: RingBuf<MapData>,
}

/// The driver's major version, or else zero, which reads every allocation as most versions mean it.
fn driver_major() -> u32 {
    let version = fs::read_to_string("/sys/module/nvidia/version").unwrap_or_default();
    version.split('.').next().and_then(|major| major.parse().ok()).unwrap_or(0)
}

impl Probes {
    /// Prepares to follow `pid`, whose threads are in `space`, and all that it starts.
    pub fn load(pid: u32, space: u64) -> Result<Self> {
        let namespace = fs::metadata("/proc/self/ns/pid").context("/proc is not mounted")?;
        let (device, inode) = (namespace.dev(), namespace.ino());
        let config = Config {
            namespace_device: u64::from(libc::major(device)) << 20 | u64::from(libc::minor(device)),
            namespace_inode: if inode == INITIAL_PID_NAMESPACE { 0 } else { inode },
            space,
            pid,
            driver_major: driver_major(),
        };
        Self::load_with(&config).map_err(|error| {
            let mut causes = error.chain().filter_map(|cause| cause.downcast_ref::<io::Error>());
            if causes.any(|cause| cause.raw_os_error() == Some(libc::EPERM)) {
                anyhow!("the kernel refuses eBPF: profiling needs root, or CAP_BPF and CAP_PERFMON")
            } else {
                error.context("cannot load the profiler's eBPF program, which needs Linux 5.15")
            }
        })
    }

    fn load_with(config: &Config) -> Result<Self> {
        let mut ebpf = EbpfLoader::new()
            .btf(None)
            .override_global("CONFIG", config.as_bytes(), true)
            .load(aya::include_bytes_aligned!("../ebpf/profile.bpf.o"))?;
        for hook in HOOKS {
            program(&mut ebpf, hook)?.load()?;
        }
        let ring = ebpf.take_map("EVENTS").context("no EVENTS map")?.try_into()?;
        Ok(Self { ebpf, ring })
    }

    pub fn attach(&mut self) -> Result<()> {
        for hook in HOOKS {
            let attached = program(&mut self.ebpf, hook)?.attach(hook);
            attached.with_context(|| format!("cannot hook the tracepoint {hook}"))?;
        }
        Ok(())
    }

    /// Gives each waiting event with its stack bytes. It stops after a ringful, so that a busy
    /// process cannot keep the profiler from its signals. Returns whether none is left.
    pub fn drain(&mut self, mut apply: impl FnMut(&Event, &[u8])) -> bool {
        let mut bytes = 0;
        while bytes < RING_BYTES as usize
            && let Some(record) = self.ring.next()
        {
            bytes += record.len();
            if let Ok((event, stack)) = Event::ref_from_prefix(&record) {
                apply(event, stack);
            }
        }
        bytes < RING_BYTES as usize
    }

    /// Detaches, and returns the number of events that were lost.
    pub fn finish(self) -> Result<u64> {
        let lost = PerCpuArray::<_, u64>::try_from(self.ebpf.map("LOST").context("no LOST map")?)?;
        Ok(lost.get(&0, 0)?.iter().sum())
    }
}

impl AsFd for Probes {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ring.as_fd()
    }
}

fn program<'a>(ebpf: &'a mut Ebpf, name: &str) -> Result<&'a mut RawTracePoint> {
    Ok(ebpf.program_mut(name).with_context(|| format!("no program {name}"))?.try_into()?)
}
