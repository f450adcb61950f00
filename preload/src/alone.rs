//! A process with no monitor holds itself to its environment's limit, as HAMi-core would.
//!
//! Its only other witness is NVML, which it loads for the purpose. Where NVML does not list the
//! process under its own pid, contexts and modules go uncounted.

use core::ffi::{c_char, c_int};
use core::sync::atomic::Ordering::SeqCst;

use memwarden_protocol::MIB;
use memwarden_protocol::hami::Card;
use memwarden_protocol::message::{Kind, Reply, Verdict};
use memwarden_protocol::overhead::Overhead;

use crate::api::processes::MOST_PROCESSES;
use crate::driver::{self, Handle};
use crate::gpu::Gpu;
use crate::sys::{self, Line, Mapped};
use crate::{elf, environment};

const SPARE_LEASE_BYTES: u64 = 64 * MIB;

/// Valid when zeroed.
pub struct Alone {
    looked_for_nvml: bool,
    /// The GPU's NVML handle, or zero.
    device: Handle,
    index: u32,
    count: u32,
    overhead: Overhead,
    handed: u64,
    refusals: u32,
}

impl Alone {
    pub fn announce() {
        let compute: &[u8] = if environment::has_compute_limit() {
            b" CUDA_DEVICE_SM_LIMIT is not enforced."
        } else {
            b""
        };
        let text = b"no monitor governs this process, so it holds itself alone to CUDA_DEVICE_MEMORY_LIMIT; \
            other processes are not counted.";
        Line::say(|line| line.text(text).text(compute));
    }

    /// The GPU as NVML numbers it. Without NVML, `CUDA_VISIBLE_DEVICES` is the best guide.
    pub fn card(&mut self, gpu: &Gpu) -> Card {
        let uuid = gpu.slot.uuid();
        if self.nvml_device(gpu).is_some() {
            return Card { uuid, index: self.index, count: self.count };
        }
        let ordinal = gpu.device().unsigned_abs();
        let mut visible = environment::variable("CUDA_VISIBLE_DEVICES").split(|c| *c == b',');
        self.index = match visible.nth(ordinal as usize).map(<[u8]>::trim_ascii) {
            Some([ones @ b'0'..=b'9']) => (ones - b'0').into(),
            Some([tens @ b'0'..=b'9', ones @ b'0'..=b'9']) => {
                ((tens - b'0') * 10 + (ones - b'0')).into()
            }
            _ => ordinal,
        };
        Card { uuid, index: self.index, count: 0 }
    }

    fn nvml_device(&mut self, gpu: &Gpu) -> Option<Handle> {
        if !core::mem::replace(&mut self.looked_for_nvml, true) {
            load_nvml()?;
            self.count = driver::get(driver::nvmlDeviceGetCount_v2)?;
            (self.index, self.device) = (0..self.count).find_map(|index| {
                let device = driver::get(|out| driver::nvmlDeviceGetHandleByIndex_v2(index, out))?;
                (driver::nvml_uuid(device)? == gpu.slot.uuid()).then_some((index, device))
            })?;
        }
        Some(self.device).filter(|device| *device != 0)
    }

    /// What NVML says that this process holds.
    fn figure(&mut self, gpu: &Gpu) -> Option<u64> {
        let device = self.nvml_device(gpu)?;
        let (mut list, mut count) =
            (Mapped::<[u64; 3]>::zeroed(MOST_PROCESSES as usize)?, MOST_PROCESSES);
        driver::nvmlDeviceGetComputeRunningProcesses_v3(device, &mut count, list.as_mut_ptr())?;
        let own = sys::pid() as u64;
        let [_, bytes, _] =
            list.iter().take(count as usize).find(|[pid, ..]| pid & 0xffff_ffff == own)?;
        Some(*bytes).filter(|bytes| *bytes != u64::MAX)
    }

    fn measure(&mut self, gpu: &Gpu, with_nvml: bool) {
        let mark = gpu.slot.mark();
        let figure = if with_nvml { self.figure(gpu) } else { None };
        let handed = gpu.slot.handed.load(SeqCst);
        self.overhead.hand_over(handed.wrapping_sub(core::mem::replace(&mut self.handed, handed)));
        match figure {
            Some(figure) => self.overhead.witness(mark, figure, gpu.slot.begun.load(SeqCst)),
            None => self.overhead = Overhead(gpu.slot.pooled.load(SeqCst)),
        }
    }

    pub fn decide(
        &mut self,
        gpu: &Gpu,
        kind: Kind,
        bytes: u64,
        limit: u64,
        with_nvml: bool,
    ) -> Reply {
        self.measure(gpu, with_nvml);
        gpu.slot.lease.revoke();
        let balance = gpu.slot.lease.balance();
        let used = balance.allowed.min(balance.spent).saturating_add(self.overhead.0);
        let room = limit.checked_sub(used.saturating_add(balance.debt()));
        let granted = match kind {
            Kind::ASK | Kind::TRY => room.is_some_and(|room| {
                gpu.slot.lease.grant(balance.debt() + room.min(SPARE_LEASE_BYTES) / MIB * MIB)
            }),
            // The first context is always admitted, and this one is not counted yet.
            Kind::CONTEXT_CREATED => room.is_some() || gpu.slot.contexts.load(SeqCst) == 0,
            _ => true,
        };
        if !granted && kind != Kind::TRY {
            self.say_refusal(bytes, used, limit);
        }
        Reply {
            limit,
            used,
            ..Reply::bare(if granted { Verdict::GRANTED } else { Verdict::REFUSED })
        }
    }

    fn say_refusal(&mut self, bytes: u64, used: u64, limit: u64) {
        const MOST_LINES: u32 = 5;
        self.refusals = self.refusals.saturating_add(1);
        if self.refusals > MOST_LINES {
            return;
        }
        Line::say(|line| {
            line.text(b"refused: pid ").number(sys::pid() as u64).text(b" asked for ");
            match bytes {
                0 => line.text(b"a context"),
                _ => line.number(bytes.div_ceil(MIB)).text(b" MiB"),
            };
            line.text(b" on GPU ").number(self.index.into()).text(b", with ").number(used / MIB);
            line.text(b" MiB in use of its limit of ").number(limit / MIB).text(b" MiB")
        });
    }
}

/// Leaves `errno` as it was, and no error for `dlerror`.
fn load_nvml() -> Option<()> {
    let (open, error) = (elf::next_definition(c"dlopen")?, elf::next_definition(c"dlerror")?);
    // SAFETY: these are the signatures of `dlopen` and `dlerror`, and `errno` is this thread's.
    unsafe {
        let open =
            core::mem::transmute::<usize, extern "C" fn(*const c_char, c_int) -> usize>(open);
        let errno = libc::__errno_location().read();
        if open(c"libnvidia-ml.so.1".as_ptr(), libc::RTLD_LAZY) == 0 {
            core::mem::transmute::<usize, extern "C" fn() -> usize>(error)();
        }
        let started = driver::nvmlInit_v2();
        libc::__errno_location().write(errno);
        started
    }
}
