//! All that the preload keeps for one process, and how it starts.
//!
//! It lies in a mapping that a fork child finds zeroed, and zeros are the state of a process that
//! has not begun. So a child inherits no held lock and no lease, with no fork handler needed.

use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8, AtomicU64, AtomicUsize};

use memwarden_protocol::hami::Limits;
use memwarden_protocol::message::{Reply, Request};
use memwarden_protocol::page::{self, MAX_SLOTS, Page};
use memwarden_protocol::uuid::Uuid;
use memwarden_protocol::{CLIENT_SOCKET, MAX_GPUS};

use crate::books::Books;
use crate::call::{Stop, pass_unless};
use crate::driver::{self, Device};
use crate::environment::{self, RunDir};
use crate::gpu::Gpu;
use crate::link::{self, Link};
use crate::lock::Lock;
use crate::sys::{self, Fd, OnFork};
use crate::table::{Entry, Kind};
use crate::watch::Watch;

/// A reference to something that is never unmapped. This module binds each before it lets anyone
/// reach it.
pub struct Bound<T>(AtomicPtr<T>);

impl<T> Bound<T> {
    fn bind(&self, to: &'static T) {
        self.0.store(core::ptr::from_ref(to).cast_mut(), Relaxed);
    }
}

impl<T> core::ops::Deref for Bound<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: see the type.
        unsafe { &*self.0.load(Relaxed) }
    }
}

/// Every field must be valid when zeroed.
#[repr(C)]
pub struct Process {
    /// Set only on kernels that cannot zero a mapping on fork (before 4.14, and gVisor).
    pid: AtomicUsize,
    pub page: Bound<Page>,
    stage: AtomicU8,
    has_monitor: AtomicBool,
    /// How many of `gpus` are in use. The page's count is not ours alone to write.
    gpu_count: AtomicU8,
    /// A bit for each slot on whose GPU there has been a context.
    with_contexts: AtomicU64,
    /// For each CUDA ordinal and then for the host, its slot plus one.
    ordinals: [AtomicU8; MAX_SLOTS],
    pub books: Lock<Books>,
    pub link: Lock<Session>,
    gpus: [Gpu; MAX_SLOTS],
}

/// What is read once at the start, and the connection.
#[repr(C)]
pub struct Session {
    pub link: Link,
    pub watch: Watch,
    /// Whether the monitor has ever answered, and the flags of its last answer.
    pub has_heard: bool,
    pub flags: u64,
    pub said_alone: bool,
    pub run_dir: RunDir,
    pub limits: Limits,
}

impl Session {
    /// The monitor's reply, or `None` if it is away. Only a `patient` request waits for a restart.
    pub fn ask(
        &mut self,
        process: &Process,
        request: Request,
        patient: bool,
        passed: Option<Fd>,
    ) -> Option<Reply> {
        let reply = self.link.ask(&self.run_dir, &process.page, request, patient, passed)?;
        (self.has_heard, self.flags) = (true, reply.flags);
        Some(reply)
    }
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
    pub fn charging() -> Result<&'static Self, Stop> {
        Self::current().filter(|process| process.stage() == CHARGING).ok_or(Stop::PASS)
    }

    fn stage(&self) -> u8 {
        self.stage.load(Acquire)
    }

    /// With no limit to keep, a call is passed on. With one that cannot be kept, it is refused.
    pub fn begin() -> Result<&'static Self, Stop> {
        let process = Self::current().or_else(Self::create).ok_or(Stop::REFUSED)?;
        if process.stage() == NOT_BEGUN {
            process.link.with(|session| process.start(session));
        }
        match process.stage() {
            CHARGING => Ok(process),
            PASSING => Err(Stop::PASS),
            _ => Err(Stop::REFUSED),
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
        if self.stage() != NOT_BEGUN {
            return;
        }
        link::close_inherited();
        session.run_dir.read();
        let socket = session.run_dir.look_for(CLIENT_SOCKET);
        let has_monitor = !matches!(socket, Err(libc::ENOENT | libc::ENOTDIR));
        let stage = if !environment::read_limits(&mut session.limits) {
            BLOCKING
        } else if !has_monitor && !session.limits.any() {
            PASSING
        } else if let Some(page) = make_page(has_monitor) {
            self.page.bind(page);
            self.has_monitor.store(has_monitor, Relaxed);
            CHARGING
        } else {
            NOT_BEGUN
        };
        self.stage.store(stage, Release);
    }

    /// Whether a monitor's socket was there at the start.
    pub fn has_monitor(&self) -> bool {
        self.has_monitor.load(Relaxed)
    }

    fn used_gpus(&self) -> &[Gpu] {
        self.gpus.get(..self.gpu_count.load(Acquire).into()).unwrap_or_default()
    }

    /// The GPU in a slot that is in use.
    pub fn gpu(&self, number: u8) -> Option<&Gpu> {
        self.used_gpus().get(usize::from(number))
    }

    /// Those that the process has dealt with.
    pub fn gpus() -> &'static [Gpu] {
        Self::current().map_or(&[], Self::used_gpus)
    }

    pub fn note_context_on(&self, gpu: &Gpu) {
        let bit = 1 << gpu.number();
        if self.with_contexts.load(Relaxed) & bit == 0 {
            self.with_contexts.fetch_or(bit, Release);
        }
    }

    /// The GPU that all contexts so far have been on, if there is one.
    pub fn sole_gpu() -> Option<&'static Gpu> {
        let process = Self::current()?;
        let bits = process.with_contexts.load(Acquire);
        process.gpus.get(bits.trailing_zeros() as usize).filter(|_| bits.is_power_of_two())
    }

    fn known(ordinal: usize) -> Option<&'static Gpu> {
        let process = Self::current()?;
        process.gpu(process.ordinals.get(ordinal)?.load(Acquire).wrapping_sub(1))
    }

    #[cold]
    fn learn(ordinal: usize, uuid: Uuid) -> Result<&'static Gpu, Stop> {
        let process = Self::begin()?;
        let cell = process.ordinals.get(ordinal).ok_or(Stop::PASS)?;
        // Only a monitor has a limit for pinned memory.
        pass_unless(ordinal != MAX_GPUS || process.has_monitor())?;
        let gpu = process.gpu_of_uuid(uuid).ok_or(Stop::PASS)?;
        driver::remember_addresses(true);
        gpu.device.store(Device::try_from(ordinal).unwrap_or(0), Relaxed);
        gpu.is_host.store(ordinal == MAX_GPUS, Relaxed);
        cell.store(gpu.number() + 1, Release);
        Ok(gpu)
    }

    /// A call for a device that the driver does not know, before `cuInit` say, is passed on.
    pub fn gpu_of_device(device: Device) -> Result<&'static Gpu, Stop> {
        let ordinal = device.cast_unsigned() as usize;
        pass_unless(ordinal < MAX_GPUS && Self::current().is_none_or(|p| p.stage() != PASSING))?;
        Self::known(ordinal).map_or_else(
            || {
                let uuid = driver::get(|out| driver::cuDeviceGetUuid(out, device));
                Self::learn(ordinal, Uuid(uuid.ok_or(Stop::PASS)?))
            },
            Ok,
        )
    }

    /// What pinned host memory is charged to.
    pub fn host() -> Result<&'static Gpu, Stop> {
        Self::known(MAX_GPUS).map_or_else(
            || {
                driver::get(driver::cuDeviceGetCount).ok_or(Stop::PASS)?;
                Self::learn(MAX_GPUS, page::HOST)
            },
            Ok,
        )
    }

    pub fn gpu_of_uuid(&'static self, uuid: Uuid) -> Option<&'static Gpu> {
        let _held = self.link.hold();
        self.used_gpus().iter().find(|gpu| gpu.slot.uuid() == uuid).or_else(|| {
            let number = self.gpu_count.load(Relaxed);
            let index = usize::from(number);
            let (gpu, slot) = (self.gpus.get(index)?, self.page.slots.get(index)?);
            gpu.process.bind(self);
            gpu.slot.bind(slot);
            gpu.number.store(number, Relaxed);
            slot.set_uuid(uuid);
            self.page.slot_count.store(index as u64 + 1, SeqCst);
            self.gpu_count.store(number + 1, Release);
            Some(gpu)
        })
    }

    /// A copy of a record in the books.
    #[inline(never)]
    pub fn look_up(&self, kind: Kind, key: u64) -> Option<Entry> {
        self.books.with(|books| books.table.get(kind, key).copied())
    }

    /// Keeps a record that carries no charge. False if the host is out of memory.
    #[inline(never)]
    pub fn note(&self, entry: &Entry) -> bool {
        self.books.with(|books| books.table.insert(entry))
    }

    /// Undoes [`Process::note`].
    #[inline(never)]
    pub fn forget(&self, kind: Kind, key: u64) -> Option<Entry> {
        self.books.with(|books| books.table.remove(kind, key))
    }
}

fn make_page(shared: bool) -> Option<&'static Page> {
    let file =
        if shared { Some(Fd::sealed(page::NAME, page::BYTES)?.moved(None).ok()?) } else { None };
    let mapping = sys::map(page::BYTES, file);
    match (file, mapping) {
        (Some(file), Some(_)) => link::PAGE_FILE.keep(file),
        (Some(file), None) => file.close(),
        (None, _) => {}
    }
    sys::on_fork(mapping?, page::BYTES, OnFork::Nothing);
    // SAFETY: the mapping is large enough and is never unmapped, and any bits are valid.
    let page = unsafe { mapping?.cast::<Page>().as_ref() };
    page.magic.store(page::MAGIC, SeqCst);
    Some(page)
}
