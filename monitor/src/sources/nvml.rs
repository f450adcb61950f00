//! The `driver` witness and the `driver` gate. NVML's calls can be slow or hang, so the node makes
//! them on a thread that holds no lock.

use std::collections::BTreeMap;
use std::ffi::{CString, c_char, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use memwarden_protocol::MAX_GPUS;
use memwarden_protocol::uuid::Uuid;
use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::error::NvmlError;

use crate::ledger::{Gpu, Pid};

const LIBRARY: &str = "libnvidia-ml.so.1";
/// Where the GPU Operator's driver container puts the driver.
const CONTAINER_ROOT: &str = "/run/nvidia/driver";
const FOLDERS: [&str; 5] = ["usr/lib/x86_64-linux-gnu", "usr/lib64", "usr/lib", "lib64", "lib"];
const SET_LIMITS: &str = "nvmlDeviceSetMemoryLimits_v1";

/// What does not change about a GPU.
#[derive(Clone, Debug)]
pub struct Card {
    pub uuid: Uuid,
    pub uuid_text: String,
    pub name: Option<String>,
    pub total_bytes: u64,
    pub has_mig: bool,
    /// NVML could not describe it, as when it has fallen off the bus. The rest is a stand-in.
    pub is_lost: bool,
}

impl Card {
    /// What stands for a lost card's UUID.
    pub fn lost_name(gpu: Gpu) -> String {
        format!("unknown-{gpu}")
    }

    fn lost(gpu: Gpu, total_bytes: u64) -> Self {
        let (uuid, uuid_text) = (Uuid([0xff; 16]), Self::lost_name(gpu));
        Self { uuid, uuid_text, name: None, total_bytes, has_mig: false, is_lost: true }
    }
}

/// One GPU at one moment.
#[derive(Clone, Debug)]
pub struct Reading {
    pub used_bytes: u64,
    /// By NVML's pids. `None` where the driver does not say.
    pub processes: BTreeMap<Pid, Option<u64>>,
}

pub struct Nvml {
    api: nvml_wrapper::Nvml,
    /// The same library, for the calls that the wrapper lacks.
    library: libloading::Library,
    pub version: String,
    pub cards: Vec<Card>,
}

/// `nvmlGetMemoryLimits_v1_t`, which starts as `nvmlSetMemoryLimits_v1_t` does.
#[repr(C)]
struct MemoryLimits {
    cgroup: *const c_char,
    soft_bytes: u64,
    hard_bytes: u64,
    used_bytes: u64,
}

impl Nvml {
    pub fn open() -> Result<Self> {
        Self::open_under(None)
    }

    /// Looks under `root` if there is one, or else as the loader does and then under [`CONTAINER_ROOT`].
    pub fn open_under(root: Option<&Path>) -> Result<Self> {
        let under = |root: &Path| {
            FOLDERS.iter().map(|folder| root.join(folder).join(LIBRARY)).find(|path| path.exists())
        };
        let load = |path: PathBuf| {
            // SAFETY: NVML's initialisers ask nothing of the process.

            unsafe { libloading::Library::new(&path) }.map(|library| (library, path))
        };
        let (library, path) = match root {
            Some(root) => load(
                under(root).with_context(|| format!("no {LIBRARY} under {}", root.display()))?,
            )?,
            None => load(LIBRARY.into())
                .or_else(|cause| under(CONTAINER_ROOT.as_ref()).map_or(Err(cause), load))?,
        };
        let api = nvml_wrapper::Nvml::builder()
            .lib_path(path.as_os_str())
            .init()
            .context("NVML does not start")?;
        let cards = describe_all(&api).context("NVML cannot describe any GPU")?;
        Ok(Self { version: api.sys_driver_version()?, cards, api, library })
    }

    pub fn major_version(&self) -> Option<u32> {
        self.version.split('.').next()?.parse().ok()
    }

    fn device(&self, gpu: Gpu) -> Result<nvml_wrapper::Device<'_>> {
        Ok(self.api.device_by_index(u32::try_from(gpu)?)?)
    }

    /// A process that computes and draws is on both lists, each time with its whole figure.
    pub fn read(&self, gpu: Gpu) -> Result<Reading> {
        let device = self.device(gpu)?;
        if self.cards.get(gpu).is_some_and(|card| card.is_lost) {
            // It is not back until it can be described.
            describe(&self.api, u32::try_from(gpu)?)?;
        }
        let mut processes = BTreeMap::new();
        for process in listed(|| device.running_graphics_processes())?
            .into_iter()
            .chain(listed(|| device.running_compute_processes())?)
        {
            let bytes = match process.used_gpu_memory {
                UsedGpuMemory::Used(bytes) => Some(bytes),
                UsedGpuMemory::Unavailable => None,
            };
            processes.insert(process.pid, bytes);
        }
        Ok(Reading { used_bytes: device.memory_info()?.used, processes })
    }

    pub fn has_limits(&self) -> bool {
        // SAFETY: the symbol is only looked for.
        unsafe { self.library.get::<*const c_void>(SET_LIMITS.as_bytes()) }.is_ok()
    }

    /// Sets a cgroup's limit in the driver, or clears it, and reads it back.
    pub fn set_limit(&self, gpu: Gpu, cgroup: &Path, bytes: Option<u64>) -> Result<()> {
        let path = CString::new(cgroup.as_os_str().as_bytes())?;
        // NVML rejects a limit above the card, which would limit nothing anyway.
        let bytes = bytes
            .filter(|bytes| self.cards.get(gpu).is_some_and(|card| *bytes <= card.total_bytes));
        let wanted = bytes.unwrap_or(u64::MAX);
        let soft_bytes = bytes.unwrap_or(0);
        let mut limits =
            MemoryLimits { cgroup: path.as_ptr(), soft_bytes, hard_bytes: wanted, used_bytes: 0 };
        self.call_with_limits(SET_LIMITS, gpu, &mut limits)?;
        if bytes.is_none() {
            return Ok(());
        }
        limits.hard_bytes = 0;
        self.call_with_limits("nvmlDeviceGetMemoryLimits_v1", gpu, &mut limits)?;
        let found = limits.hard_bytes;
        ensure!(found == wanted, "a limit of {wanted} bytes reads back as {found}");
        Ok(())
    }

    fn call_with_limits(&self, name: &str, gpu: Gpu, limits: &mut MemoryLimits) -> Result<()> {
        type Function = unsafe extern "C" fn(*mut c_void, *mut MemoryLimits) -> u32;
        let device = self.device(gpu)?;
        // SAFETY: both functions have this signature.
        let Ok(function) = (unsafe { self.library.get::<Function>(name.as_bytes()) }) else {
            bail!("driver {} has no {name}", self.version);
        };
        // SAFETY: the handle is this library's, and the path in `limits` outlives the call.
        let status = unsafe { function(device.handle().cast(), limits) };
        nvml_wrapper::error::nvml_try(status).context(name.to_owned())
    }
}

/// A lost card keeps its place, so that the others keep their numbers. For a limit that is a share,
/// it is taken to be as large as the smallest of them.
fn describe_all(api: &nvml_wrapper::Nvml) -> Result<Vec<Card>> {
    let found: Vec<_> = (0..api.device_count()?).take(MAX_GPUS).map(|i| describe(api, i)).collect();
    let smallest = found.iter().flatten().map(|card| card.total_bytes).min();
    let or_lost = |(gpu, card): (Gpu, Result<Card>)| {
        card.or_else(|cause| smallest.map(|bytes| Card::lost(gpu, bytes)).ok_or(cause))
    };
    found.into_iter().enumerate().map(or_lost).collect()
}

fn describe(api: &nvml_wrapper::Nvml, index: u32) -> Result<Card> {
    let device = api.device_by_index(index)?;
    let uuid_text = device.uuid()?;
    Ok(Card {
        uuid: Uuid::parse(uuid_text.as_bytes()).with_context(|| format!("odd UUID {uuid_text}"))?,
        uuid_text,
        name: device.name().ok(),
        total_bytes: device.memory_info()?.total,
        has_mig: device.mig_mode().is_ok_and(|mode| mode.current != 0),
        is_lost: false,
    })
}

/// The list is counted and then fetched, and may grow in between.
fn listed<T>(fetch: impl Fn() -> Result<Vec<T>, NvmlError>) -> Result<Vec<T>, NvmlError> {
    let mut attempts = std::iter::repeat_with(&fetch).take(4);
    attempts
        .find(|list| !matches!(list, Err(NvmlError::InsufficientSize(_))))
        .unwrap_or_else(&fetch)
}
