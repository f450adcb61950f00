//! The metrics of the node: its cards, its gate, and the monitor's own health and cost.

use std::collections::BTreeMap;
use std::time::Duration;

use procfs::WithCurrentSystemInfo;
use procfs::process::Process;
use rustix::process::Resource;

use super::series::{Family, Labels, Series};
use crate::views::document::{Document, Mode};

const BUILD: Family =
    ("memwarden_build_info", "Always 1. The labels give memwarden's version and the driver's.");
const GATE: Family = ("memwarden_gate_info", "Always 1. The label names the weakest gate in use.");
const STRENGTH: Family = (
    "memwarden_gate_strength",
    "The weakest gate in use: 0 poll, 1 trace, 2 fmod-ret, 3 lsm, 4 driver.",
);
const REFUSES: Family =
    ("memwarden_gate_refuses", "1 if every gate in use can fail an allocation before it happens.");
const ENFORCING: Family =
    ("memwarden_enforcing", "1 if the node's mode is enforce, and 0 if it is audit.");
const DRIVER: Family = ("memwarden_driver_found", "1 if the monitor has found NVIDIA's driver.");
const NOTES: Family =
    ("memwarden_notes", "Ways in which the monitor is weaker than it could be; status names them.");
const TENANTS: Family = ("memwarden_tenants", "Tenants that have not ended.");
const GAPS: Family =
    ("memwarden_ebpf_gaps_total", "Calls that the eBPF program could not read or store.");

const CARD_SIZE: Family = ("memwarden_card_memory_size_bytes", "The memory of a GPU.");
const CARD_USED: Family =
    ("memwarden_card_memory_used_bytes", "What everyone holds on a GPU, by NVML.");
const CARD_UNOWNED: Family =
    ("memwarden_card_memory_unowned_bytes", "The part of a GPU's use that no tenant holds.");

const OTHERS: Family = (
    "memwarden_cgroup_gpu_memory_used_bytes",
    "What the processes of a cgroup that is in no tenant hold on a GPU.",
);

const WAITED: Family = (
    "memwarden_status_duration_seconds",
    "How long the monitor took to answer this scrape, a reading of NVML included.",
);
const CPU: Family = ("process_cpu_seconds_total", "The monitor's user and system time.");
const RESIDENT: Family = ("process_resident_memory_bytes", "The monitor's resident memory.");
const STARTED: Family = ("process_start_time_seconds", "When the monitor started, in Unix time.");
const OPEN_FILES: Family = ("process_open_fds", "The monitor's open descriptors.");
const MOST_FILES: Family = ("process_max_fds", "How many descriptors the monitor may open.");

pub fn add(series: &mut Series, document: &Document) {
    let none = Labels::default();
    let driver = document.driver_version.as_deref();
    let versions =
        [("version", env!("CARGO_PKG_VERSION")), ("driver_version", driver.unwrap_or_default())];
    let living = document.tenants.iter().filter(|tenant| !tenant.ended).count();
    series.add(BUILD, &none.with(&versions), Some(1));
    series.add(GATE, &none.with(&[("gate", document.gate.name())]), Some(1));
    series.add(STRENGTH, &none, Some(document.gate as u8));
    series.add(REFUSES, &none, Some(document.gate.refuses()));
    series.add(ENFORCING, &none, Some(document.mode == Mode::Enforce));
    series.add(DRIVER, &none, Some(driver.is_some()));
    series.add(NOTES, &none, u64::try_from(document.notes.len()).ok());
    series.add(TENANTS, &none, u64::try_from(living).ok());
    for (cause, count) in document.gaps.iter().flatten() {
        series.add(GAPS, &none.with(&[("cause", cause)]), Some(*count));
    }
    for card in &document.cards {
        let labels = none.with(&[("gpu", &card.index.to_string()), ("gpu_uuid", &card.uuid)]);
        series.add(CARD_SIZE, &labels, Some(card.total_bytes));
        series.add(CARD_USED, &labels, card.used_bytes);
        series.add(CARD_UNOWNED, &labels, card.unowned_bytes);
        let mut cgroups: BTreeMap<_, Option<u64>> = BTreeMap::new();
        for other in document.others.iter().filter(|other| other.gpu == card.index) {
            let sum = cgroups.entry(other.cgroup.as_deref().unwrap_or_default()).or_insert(Some(0));
            *sum = sum.zip(other.used_bytes).map(|(sum, more)| sum.saturating_add(more));
        }
        for (cgroup, bytes) in cgroups {
            series.add(OTHERS, &labels.with(&[("cgroup", cgroup)]), bytes);
        }
    }
}

/// The `process_` names are those of Prometheus's own client libraries.
pub fn add_cost(series: &mut Series, waited: Duration) {
    let none = Labels::default();
    series.add_float(WAITED, &none, waited.as_secs_f64());
    series.add(MOST_FILES, &none, rustix::process::getrlimit(Resource::Nofile).current);
    let Ok(process) = Process::myself() else { return };
    series.add(OPEN_FILES, &none, process.fd_count().ok().and_then(|n| u64::try_from(n).ok()));
    let Ok(stat) = process.stat() else { return };
    let ticks = procfs::ticks_per_second();
    let busy = Duration::from_millis((stat.utime + stat.stime) * 1000 / ticks);
    series.add_float(CPU, &none, busy.as_secs_f64());
    series.add(RESIDENT, &none, Some(stat.rss_bytes().get()));
    let started = procfs::boot_time_secs().map(|boot| boot + stat.starttime / ticks);
    series.add(STARTED, &none, started.ok());
}
