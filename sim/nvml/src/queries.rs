//! NVML's structs, and the questions to the driver that fill them.

use std::{
    ffi::{CStr, c_char},
    mem::MaybeUninit,
    sync::atomic::{AtomicU32, Ordering::SeqCst},
};

use memwarden_sim_wire::{
    GpuUse, In, Limit, Link, Out, Request, Snapshot, Wire,
    abi::{Fields, pci_bus, saturate, status},
};

/// A device handle is this plus the index.
const FIRST_HANDLE: u64 = 0x6e76_0000;
const MEMORY_V2_VERSION: u32 = 0x0200_0028;

static INITS: AtomicU32 = AtomicU32::new(0);

/// `nvmlReturn_t`.
#[derive(Clone, Copy)]
pub enum Error {
    Uninitialized = 1,
    InvalidArgument = 2,
    NotSupported = 3,
    NoPermission = 4,
    NotFound = 6,
    InsufficientSize = 7,
    DriverNotLoaded = 9,
    GpuIsLost = 15,
    VersionMismatch = 25,
    Unknown = 999,
}

type Result<T = ()> = std::result::Result<T, Error>;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Memory {
    total: u64,
    free: u64,
    used: u64,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct MemoryV2 {
    version: u32,
    total: u64,
    reserved: u64,
    free: u64,
    used: u64,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct ProcessV1 {
    pid: u32,
    used: u64,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Process {
    base: ProcessV1,
    gpu_instance: u32,
    compute_instance: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct SetLimits {
    cgroup: *const c_char,
    soft: u64,
    hard: u64,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct GetLimits {
    limits: SetLimits,
    used: u64,
}

impl From<ProcessV1> for Process {
    fn from(base: ProcessV1) -> Self {
        Self { base, gpu_instance: u32::MAX, compute_instance: u32::MAX }
    }
}

pub fn put<T: Copy>(out: &Out<T>, value: T) -> Result {
    out.put(value).ok_or(Error::InvalidArgument)
}

pub fn put_text(out: &Out<u8>, capacity: u32, text: &str) -> Result {
    if text.len() >= capacity as usize {
        return Err(Error::InsufficientSize);
    }
    out.put_all(format!("{text}\0").as_bytes(), capacity as usize).ok_or(Error::InvalidArgument)
}

pub fn init() -> Result {
    Link::find().and_then(|link| link.snapshot().ok()).ok_or(Error::DriverNotLoaded)?;
    INITS.fetch_add(1, SeqCst);
    Ok(())
}

pub fn shutdown() -> Result {
    let before = INITS.try_update(SeqCst, SeqCst, |inits| inits.checked_sub(1));
    before.map(drop).map_err(|_| Error::Uninitialized)
}

fn ask<T: Wire>(request: &Request) -> Result<T> {
    if INITS.load(SeqCst) == 0 {
        return Err(Error::Uninitialized);
    }
    Link::find().and_then(|link| link.call_settled(request).ok()).ok_or(Error::GpuIsLost)
}

pub fn snapshot() -> Result<Snapshot> {
    ask(&Request::Snapshot {})
}

pub fn count() -> Result<u32> {
    Ok(saturate(snapshot()?.gpus.len()))
}

pub fn by_index(index: u32) -> Result<u64> {
    suffer_fault(index)?;
    (index < count()?).then_some(FIRST_HANDLE + u64::from(index)).ok_or(Error::InvalidArgument)
}

pub fn by_uuid(uuid: &In<c_char>) -> Result<u64> {
    let (gpus, uuid) = (snapshot()?.gpus, uuid.text().ok_or(Error::InvalidArgument)?);
    let index = gpus.iter().position(|gpu| gpu.uuid.as_bytes() == uuid.to_bytes());
    Ok(FIRST_HANDLE + index.ok_or(Error::NotFound)? as u64)
}

/// Does as the file that a test may have written says.
fn suffer_fault(index: u32) -> Result {
    let path = std::env::var_os(memwarden_sim_wire::NVML_FAULT_VARIABLE).unwrap_or_default();
    loop {
        match std::fs::read_to_string(&path).unwrap_or_default().trim() {
            "hang" => std::thread::sleep(std::time::Duration::from_millis(20)),
            "error" => return Err(Error::Unknown),
            fault if fault == format!("lost {index}") => return Err(Error::GpuIsLost),
            _ => return Ok(()),
        }
    }
}

/// The index and the count of the GPU behind a handle.
pub fn gpu(device: u64) -> Result<(u32, GpuUse)> {
    let index = saturate(device.wrapping_sub(FIRST_HANDLE));
    suffer_fault(index)?;
    Ok((index, snapshot()?.gpus.into_iter().nth(index as usize).ok_or(Error::InvalidArgument)?))
}

/// An `nvmlPciInfo_t`.
pub fn pci_info(device: u64) -> Result<[u8; 68]> {
    let (bus, mut info) = (pci_bus(gpu(device)?.0), [0; 68]);
    info.put(0, format!("0000:{bus:02X}:00.0").as_bytes()).put32(20, bus).put32(28, 0x10de);
    info.put(36, format!("00000000:{bus:02X}:00.0").as_bytes());
    Ok(info)
}

pub fn memory(device: u64) -> Result<Memory> {
    let GpuUse { total_bytes: total, used_bytes: used, .. } = gpu(device)?.1;
    Ok(Memory { total, free: total - used, used })
}

pub fn memory_v2(device: u64, out: &Out<MemoryV2>) -> Result {
    let Memory { total, free, used } = memory(device)?;
    match out.get().ok_or(Error::InvalidArgument)?.version {
        version @ MEMORY_V2_VERSION => {
            put(out, MemoryV2 { version, total, reserved: 0, free, used })
        }
        _ => Err(Error::VersionMismatch),
    }
}

/// Lists processes. `count` goes in as the room in `out`, and comes back as the room needed.
pub fn list<T: Copy + From<ProcessV1>>(
    processes: &[(u32, u64)],
    count: &Out<u32>,
    out: &Out<T>,
) -> Result {
    let room = count.get().ok_or(Error::InvalidArgument)? as usize;
    put(count, saturate(processes.len()))?;
    if processes.len() > room {
        return Err(Error::InsufficientSize);
    }
    let records: Vec<T> =
        processes.iter().map(|&(pid, used)| ProcessV1 { pid, used }.into()).collect();
    out.put_all(&records, room).or(records.is_empty().then_some(())).ok_or(Error::InvalidArgument)
}

/// The id of the cgroup whose folder the caller named.
fn cgroup_id(limits: &SetLimits) -> Result<u64> {
    if limits.cgroup.is_null() {
        return Err(Error::InvalidArgument);
    }
    let (mut system, mut folder) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: NVML's contract makes the field a C string. Each buffer is read only once it is
    // filled.
    unsafe {
        let path = CStr::from_ptr(limits.cgroup).as_ptr();
        if libc::statfs(path, system.as_mut_ptr()) != 0
            || libc::stat(path, folder.as_mut_ptr()) != 0
        {
            return Err(Error::NotFound);
        }
        let is_cgroup = system.assume_init().f_type == libc::CGROUP2_SUPER_MAGIC;
        is_cgroup.then_some(folder.assume_init().st_ino).ok_or(Error::InvalidArgument)
    }
}

fn ask_about_limits<T: Wire>(request: &Request) -> Result<T> {
    ask::<std::result::Result<T, u32>>(request)?.map_err(|status| match status {
        status::NOT_SUPPORTED => Error::NotSupported,
        status::INSUFFICIENT_PERMISSIONS => Error::NoPermission,
        _ => Error::InvalidArgument,
    })
}

pub fn set_limits(device: u64, limits: &In<SetLimits>) -> Result {
    let (gpu, limits) = (gpu(device)?.0, limits.get().ok_or(Error::InvalidArgument)?);
    let limit = Limit { soft_bytes: limits.soft, hard_bytes: limits.hard };
    ask_about_limits(&Request::SetLimit { gpu, cgroup: cgroup_id(&limits)?, limit })
}

pub fn get_limits(device: u64, out: &Out<GetLimits>) -> Result {
    let (gpu, asked) = (gpu(device)?.0, out.get().ok_or(Error::InvalidArgument)?.limits);
    let (limit, used): (Limit, u64) =
        ask_about_limits(&Request::GetLimit { gpu, cgroup: cgroup_id(&asked)? })?;
    put(
        out,
        GetLimits {
            limits: SetLimits { soft: limit.soft_bytes, hard: limit.hard_bytes, ..asked },
            used,
        },
    )
}
