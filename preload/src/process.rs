//! All that the preload keeps for one process, and how it starts.
//!
//! It lies in a mapping that a fork child finds zeroed, and zeros are the state of a process that
//! has not begun. So a child inherits no held lock and no lease, with no fork handler needed.

use core::ptr::NonNull;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicPtr, AtomicU8, AtomicUsize};

use memwarden_protocol::hami::Limits;
use memwarden_protocol::page::{self, Page};
use memwarden_protocol::uuid::Uuid;
use memwarden_protocol::{CLIENT_SOCKET, MAX_GPUS};

use crate::books::Books;
use crate::driver::{self, Device};
use crate::environment::{self, RunDir};
use crate::gpu::{Gpu, Private};
use crate::link::{self, Link};
use crate::lock::Lock;
use crate::sys::{self, Fd, OnFork};

/// Why a call is not charged.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Uncharged {
    /// There is no limit to keep, or the driver will reject the call. It goes to the driver.
    Passes,
    /// There is a limit, but it cannot be kept. The call is refused.
    Blocked,
}

/// Every field must be valid when zeroed.
pub struct Process {
    /// Set only on kernels that cannot zero a mapping on fork (before 4.14, and gVisor).
    pid: AtomicUsize,
    stage: AtomicU8,
    page: AtomicPtr<Page>,
    /// For each CUDA ordinal, its slot plus one.
    ordinals: [AtomicU8; MAX_GPUS],
    private: [Private; MAX_GPUS],
    pub books: Lock<Books>,
    pub link: Lock<Session>,
}

/// What is read once at the start, and the connection.
pub struct Session {
    pub run_dir: RunDir,
    pub limits: Limits,
    pub has_monitor: bool,
    pub said_alone: bool,
    pub link: Link,
}

const NOT_BEGUN: u8 = 0;
const CHARGING: u8 = 1;
const PASSING: u8 = 2;
const BLOCKING: u8 = 3;

static PROCESS: AtomicPtr<Process> = AtomicPtr::new(core::ptr::null_mut());

impl Process {
    fn current() -> Option<&'static Self> {
        // SAFETY: the pointer is null or a mapping that is never unmapped, and zeros are valid.
        let process = unsafe { PROCESS.load(Acquire).as_ref() }?;
        let pid = process.pid.load(Relaxed);
        (pid == 0 || pid == sys::pid()).then_some(process)
    }

    /// The process, if it has charged anything. A call that only gives memory back needs no more.
    pub fn charging() -> Option<&'static Self> {
        Self::current().filter(|process| process.stage.load(Acquire) == CHARGING)
    }

    pub fn begin() -> Result<&'static Self, Uncharged> {
        let process = Self::current().or_else(Self::create).ok_or(Uncharged::Blocked)?;
        if process.stage.load(Acquire) == NOT_BEGUN {
            process.link.with(|session| process.start(session));
        }
        match process.stage.load(Acquire) {
            CHARGING => Ok(process),
            PASSING => Err(Uncharged::Passes),
            _ => Err(Uncharged::Blocked),
        }
    }

    #[cold]
    fn create() -> Option<&'static Self> {
        let before = PROCESS.load(Acquire);
        if let Some(process) = Self::current() {
            return Some(process);
        }
        let mapping = sys::map(size_of::<Self>(), None)?;
        let fresh = mapping.cast::<Self>();
        if !sys::on_fork(mapping, size_of::<Self>(), OnFork::Zeros) {
            // SAFETY: zeros are a valid `Process`.
            unsafe { fresh.as_ref() }.pid.store(sys::pid(), Relaxed);
        }
        if PROCESS.compare_exchange(before, fresh.as_ptr(), AcqRel, Acquire).is_err() {
            // SAFETY: another thread won, and nobody has seen this mapping.
            unsafe { sys::unmap(mapping, size_of::<Self>()) };
        }
        Self::current()
    }

    /// If the page cannot be made, for want of descriptors say, the next call tries again.
    #[cold]
    fn start(&self, session: &mut Session) {
        if self.stage.load(Acquire) != NOT_BEGUN {
            return;
        }
        link::close_inherited();
        session.run_dir.read();
        let socket = session.run_dir.look_for(CLIENT_SOCKET);
        session.has_monitor = !matches!(socket, Err(libc::ENOENT | libc::ENOTDIR));
        let stage = if !environment::read_limits(&mut session.limits) {
            BLOCKING
        } else if !session.has_monitor && !session.limits.any() {
            PASSING
        } else if let Some(page) = make_page(session.has_monitor) {
            self.page.store(page.as_ptr(), Release);
            CHARGING
        } else {
            NOT_BEGUN
        };
        self.stage.store(stage, Release);
    }

    pub fn page(&self) -> Option<&'static Page> {
        // SAFETY: the pointer is null or a mapping that is never unmapped, and any bits are valid.
        unsafe { self.page.load(Acquire).as_ref() }
    }

    /// The GPU in a slot that is in use.
    pub fn gpu(&'static self, number: u8) -> Option<Gpu> {
        let index = usize::from(number);
        Some(Gpu {
            process: self,
            number,
            slot: self.page()?.slots.get(index)?,
            private: self.private.get(index)?,
        })
    }

    pub fn gpus(&'static self) -> impl Iterator<Item = Gpu> {
        let count = self.page().map_or(0, |page| page.slot_count.load(SeqCst));
        (0..u8::try_from(count).unwrap_or(0)).filter_map(|number| self.gpu(number))
    }

    pub fn gpu_of_device(&'static self, device: Device) -> Option<Gpu> {
        let cell = self.ordinals.get(usize::try_from(device).ok()?)?;
        if let Some(number) = cell.load(Acquire).checked_sub(1) {
            return self.gpu(number);
        }
        let gpu =
            self.gpu_of_uuid(Uuid(driver::get(|out| driver::cuDeviceGetUuid(out, device))?))?;
        driver::remember_addresses(true);
        gpu.private.device.store(device, Relaxed);
        cell.store(gpu.number + 1, Release);
        Some(gpu)
    }

    pub fn gpu_of_uuid(&'static self, uuid: Uuid) -> Option<Gpu> {
        self.link.with(|_| {
            self.gpus().find(|gpu| gpu.slot.uuid() == uuid).or_else(|| {
                let count = &self.page()?.slot_count;
                let gpu = self.gpu(u8::try_from(count.load(SeqCst)).ok()?)?;
                gpu.slot.set_uuid(uuid);
                count.fetch_add(1, SeqCst);
                Some(gpu)
            })
        })
    }
}

fn make_page(shared: bool) -> Option<NonNull<Page>> {
    let file = if shared { Some(Fd::sealed(page::NAME, page::BYTES)?.moved(None)?) } else { None };
    let mapping = sys::map(page::BYTES, file);
    match (file, mapping) {
        (Some(file), Some(_)) => link::PAGE_FILE.keep(file),
        (Some(file), None) => file.close(),
        (None, _) => {}
    }
    sys::on_fork(mapping?, page::BYTES, OnFork::Nothing);
    let page = mapping?.cast::<Page>();
    // SAFETY: the mapping is large enough, and any bits are valid.
    unsafe { page.as_ref() }.magic.store(page::MAGIC, SeqCst);
    Some(page)
}
