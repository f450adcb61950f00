//! The limits that annotations and variables give a container, in each system's own words.
//!
//! Every limit that is found applies, so the lowest wins and none can raise another.

#[cfg(test)]
mod tests;
mod units;

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow};
use memwarden_protocol::size::Size;
use memwarden_protocol::uuid::Uuid;
use memwarden_protocol::{MAX_GPUS, MIB, hami};

use crate::Card;
use crate::container::Container;

const PREFIX: &str = "memwarden.io/";
const GPU_MEMORY: &str = "memwarden.io/gpu-memory";
const PINNED_MEMORY: &str = "memwarden.io/pinned-memory";
/// The tenant's name, for a container that has no pod.
pub const NAME: &str = "memwarden.io/name";
const HAMI_PLACEMENT: &str = "hami.io/vgpu-devices-allocated";

/// A message quotes no more than this many characters of a name or a value.
const LONGEST_QUOTE: usize = 128;

type Unit = fn(&str) -> Result<Size>;

#[derive(Debug, Default)]
pub struct Terms {
    /// Limits that hold on every card.
    sizes: Vec<Size>,
    /// HAMi's variables, and the list whose positions they count.
    hami: hami::Limits,
    device_list: String,
    /// What HAMi's scheduler gave the pod's containers.
    placed: Vec<(Uuid, u64)>,
    pub pinned_limit: Option<u64>,
    pub wants_compute_limit: bool,
    /// The first value that could not be read. The others hold all the same.
    pub fault: Option<String>,
}

impl Terms {
    pub fn of(container: &Container) -> Self {
        let mut terms = Self::default();
        let name = container.pod.as_ref().map_or("", |pod| &pod.container);
        terms.read_ours(&container.annotations, name);
        terms.read_fractions(container, name);
        terms.read_hami(container);
        terms
    }

    pub fn limits_gpus(&self) -> bool {
        !self.sizes.is_empty() || self.hami.any() || !self.placed.is_empty()
    }

    pub fn limits_anything(&self) -> bool {
        self.limits_gpus() || self.pinned_limit.is_some()
    }

    pub fn on(&self, cards: &[Card]) -> Vec<Option<u64>> {
        let count = u32::try_from(cards.len()).unwrap_or(u32::MAX);
        let on = |(index, card): (u32, &Card)| {
            // The record does not say which entry is this container's, so it is the largest.
            let placed = self.placed.iter().filter(|(uuid, _)| *uuid == card.uuid);
            let sizes = self.sizes.iter().map(|size| size.of(card.total_bytes).max(MIB));
            sizes
                .chain(placed.map(|(_, bytes)| *bytes).max())
                .chain(self.hami_limit(hami::Card { uuid: card.uuid, index, count }))
                .min()
        };
        (0..).zip(cards).map(on).collect()
    }

    /// CDI takes the device list away. Then any position may be this card's, and the largest counts.
    fn hami_limit(&self, card: hami::Card) -> Option<u64> {
        let is_gpu =
            |entry: &str| Uuid::parse(entry.as_bytes()).is_some() || entry.parse::<u8>().is_ok();
        let list = &self.device_list;
        if list == "all" || list.split(',').map(str::trim).all(is_gpu) {
            return self.hami.on(card, list.as_bytes());
        }
        let positions = (0..).take(MAX_GPUS);
        positions.filter_map(|index| self.hami.on(hami::Card { index, ..card }, b"all")).max()
    }

    fn keep<T>(&mut self, name: &str, value: &str, outcome: Result<T>) -> Option<T> {
        let describe = |cause| {
            let [name, value] =
                [name, value].map(|text| text.chars().take(LONGEST_QUOTE).collect::<String>());
            format!("{}={value:?}: {cause}", name.escape_debug())
        };
        outcome.map_err(|cause| self.fault.get_or_insert_with(|| describe(cause))).ok()
    }

    /// Returns whether `name` is there.
    fn read(&mut self, from: &BTreeMap<String, String>, name: &str, unit: Unit) -> bool {
        let Some(value) = from.get(name) else { return false };
        let size = self.keep(name, value, unit(value.trim()));
        self.sizes.extend(size);
        true
    }

    fn read_ours(&mut self, annotations: &BTreeMap<String, String>, container: &str) {
        for (name, value) in annotations.iter().filter(|(name, _)| name.starts_with(PREFIX)) {
            let (key, target) = name[PREFIX.len()..].split_once('.').unzip();
            match key.map_or(name.as_str(), |key| &name[..PREFIX.len() + key.len()]) {
                GPU_MEMORY | PINNED_MEMORY if target.is_some_and(|name| name != container) => {}
                GPU_MEMORY => drop(self.read(annotations, name, units::size)),
                PINNED_MEMORY => {
                    let bytes = units::size(value).and_then(|size| Ok(size.bytes()?));
                    let bytes = self.keep(name, value, bytes);
                    self.pinned_limit = self.pinned_limit.into_iter().chain(bytes).min();
                }
                NAME => {}
                _ => {
                    let cause = anyhow!("no such annotation; use {GPU_MEMORY} or {PINNED_MEMORY}");
                    self.keep::<()>(name, value, Err(cause));
                }
            }
        }
    }

    /// KAI, Run:ai and NVIDIA's toolkit. A request is a limit only where the pod states no limit.
    fn read_fractions(&mut self, container: &Container, name: &str) {
        let (annotations, variables) = (&container.annotations, &container.environment);
        let absolute = format!("nvidia.com/container.{name}.gpu-memory");
        let portion = format!("kai.scheduler/container.{name}.gpu-memory.portion.limit");
        let has_limit = self.read(annotations, &format!("{absolute}.limit"), units::quantity)
            | self.read(annotations, &portion, units::fraction);
        if !has_limit {
            self.read(annotations, &format!("{absolute}.request"), units::quantity);
            // KAI's default is the first container, but no runtime says which that is.
            if annotations.get("gpu-fraction-container-name").is_none_or(|chosen| chosen == name) {
                self.read(annotations, "gpu-memory", units::mebibytes);
                self.read(annotations, "gpu-fraction", units::fraction);
            }
        }
        self.read(variables, "NVIDIA_GPU_MEMORY_LIMIT", units::mebibytes);
        self.read(variables, "NVIDIA_GPU_MEMORY_LIMITS", units::mebibytes);
        self.read(variables, "RUNAI_GPU_MEMORY_LIMIT", units::fraction_or_quantity);
    }

    /// HAMi and Volcano. A pod's spec can override the variables, but not the scheduler's record.
    fn read_hami(&mut self, container: &Container) {
        self.device_list = container.variable(hami::DEVICE_LIST).unwrap_or_default().into();
        for (name, value) in &container.environment {
            let outcome = self.hami.read(name.as_bytes(), value.as_bytes());
            self.keep(name, value, outcome.map_err(Into::into));
            self.wants_compute_limit |= hami::limits_compute(name.as_bytes(), value.as_bytes());
        }
        let record = container.annotations.get(HAMI_PLACEMENT).map_or("", String::as_str);
        for device in record.split([':', ';']).map(str::trim).filter(|device| !device.is_empty()) {
            let placed = self.keep(HAMI_PLACEMENT, device, placement(device));
            self.placed.extend(placed.flatten());
        }
    }
}

/// Reads `UUID,type,MiB,cores`. A MIG slice has a limit of its own, and a size of 0 is none.
fn placement(device: &str) -> Result<Option<(Uuid, u64)>> {
    let mut fields = device.split(',');
    let uuid = fields.next().and_then(|uuid| Uuid::parse(uuid.as_bytes()));
    match fields.nth(1).context("expected UUID,type,MiB,cores")? {
        "0" => Ok(None),
        size => Ok(uuid.zip(Some(units::mebibytes(size)?.bytes()?))),
    }
}
