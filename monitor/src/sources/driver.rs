//! Holds NVML only while a GPU is in use, since an open handle blocks a driver upgrade, and notices
//! when the driver has come, gone or changed. Its calls can be slow or hang.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use memwarden_protocol::kernel::FileIdentity;
use memwarden_protocol::uuid::Uuid;

use super::device::{self, Control};
use super::nvml::{Card, Nvml, Reading};

/// How long NVML stays open after the last GPU process.
const KEPT_FOR: Duration = Duration::from_secs(2);
/// How long an idle node goes without a look through NVML, while the module's users stay the same.
const TRUSTED_FOR: Duration = Duration::from_secs(30);
/// Counts the driver's open files, and can be read without opening one.
const MODULE_USERS: &str = "/sys/module/nvidia/refcnt";

/// All that a monitor learns of the driver at its start, and relies on.
#[derive(Debug, PartialEq, Eq)]
struct Shape {
    version: String,
    cards: Vec<Uuid>,
    control: Option<FileIdentity>,
    instances: Option<HashMap<u32, Uuid>>,
}

impl Shape {
    fn of(nvml: &Nvml) -> Self {
        let is_known = nvml
            .major_version()
            .is_some_and(|major| memwarden_nvidia_abi::KNOWN_VERSIONS.contains(&major));
        Self {
            version: nvml.version.clone(),
            cards: nvml.cards.iter().map(|card| card.uuid).collect(),
            control: device::identity(device::CONTROL).ok(),
            instances: is_known.then(|| Control::open().ok()?.instances().ok()).flatten(),
        }
    }
}

pub struct Driver {
    root: Option<PathBuf>,
    nvml: Option<Nvml>,
    shape: Option<Shape>,
    /// Only the node's monitor lets go. A private one ends with its command.
    lets_go: bool,
    busy_at: Instant,
    /// When NVML was let go, the module's users then, and the last readings.
    idle: Option<(Instant, String, Vec<Reading>)>,
}

/// The driver is not the one that the monitor started with.
pub struct Changed;

impl Driver {
    /// Also gives the cause if there is no driver.
    pub fn open(root: Option<&Path>, lets_go: bool) -> (Self, Option<String>) {
        let (nvml, cause) = match Nvml::open_under(root) {
            Ok(nvml) => (Some(nvml), None),
            Err(cause) => (None, Some(format!("{cause:#}"))),
        };
        let shape = nvml.as_ref().filter(|_| lets_go).map(Shape::of);
        let root = root.map(Path::to_owned);
        (Self { root, nvml, shape, lets_go, busy_at: Instant::now(), idle: None }, cause)
    }

    pub const fn nvml(&self) -> Option<&Nvml> {
        self.nvml.as_ref()
    }

    /// One reading for each card. `prepare` runs first, if NVML is there. With `in_use`, a tenant's
    /// process is about to use a GPU.
    pub fn read(
        &mut self,
        in_use: bool,
        prepare: impl FnOnce(&Nvml),
    ) -> Result<Vec<Result<Reading>>, Changed> {
        if let Some(readings) = self.undisturbed().filter(|_| !in_use) {
            return Ok(readings.iter().cloned().map(Ok).collect());
        }
        self.idle = None;
        if self.nvml.is_none() && self.lets_go {
            match Nvml::open_under(self.root.as_deref()) {
                Ok(nvml) if Some(Shape::of(&nvml)) == self.shape => self.nvml = Some(nvml),
                Ok(_) => return Err(Changed),
                Err(cause) => {
                    let cards = self.shape.iter().flat_map(|shape| &shape.cards);
                    return Ok(cards.map(|_| Err(anyhow!("{cause:#}"))).collect());
                }
            }
        }
        let Some(nvml) = &self.nvml else { return Ok(Vec::new()) };
        prepare(nvml);
        let readings: Vec<_> = (0..nvml.cards.len()).map(|gpu| nvml.read(gpu)).collect();
        let is_back = |(card, reading): (&Card, &Result<Reading>)| card.is_lost && reading.is_ok();
        if self.lets_go && nvml.cards.iter().zip(&readings).any(is_back) {
            return Err(Changed);
        }
        if in_use || readings.iter().flatten().any(|reading| !reading.processes.is_empty()) {
            self.busy_at = Instant::now();
        } else if self.lets_go && self.busy_at.elapsed() >= KEPT_FOR {
            self.nvml = None;
            let whole = readings.iter().map(|reading| reading.as_ref().ok().cloned());
            self.idle = module_users()
                .zip(whole.collect())
                .map(|(users, readings)| (Instant::now(), users, readings));
        }
        Ok(readings)
    }

    /// Starting NVML can take seconds on a GPU that nobody uses, so it is put off if possible.
    fn undisturbed(&self) -> Option<&[Reading]> {
        let (since, users, readings) = self.idle.as_ref()?;
        (since.elapsed() < TRUSTED_FOR && module_users()? == *users).then_some(readings)
    }
}

fn module_users() -> Option<String> {
    std::fs::read_to_string(MODULE_USERS).ok()
}
