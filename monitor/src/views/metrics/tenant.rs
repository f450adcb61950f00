//! The metrics of one tenant.

use clap::ValueEnum;

use super::series::{Family, Labels, Series};
use crate::views::document::{Budget, Tenant};

const INFO: Family =
    ("memwarden_tenant_info", "Always 1. The labels give a tenant's mode, policy and parent.");
const ENDED: Family = ("memwarden_tenant_ended", "1 in the last scrape of a dead tenant.");
const FROZEN: Family = ("memwarden_tenant_frozen", "1 while a tenant is frozen for a breach.");
const COMPUTE: Family = (
    "memwarden_tenant_wants_compute_limit",
    "1 if a tenant asks for a compute limit, which memwarden does not enforce.",
);
const PROCESSES: Family = ("memwarden_processes", "A tenant's GPU processes.");
const BARE: Family =
    ("memwarden_processes_without_preload", "A tenant's GPU processes that have no preload.");

const PINNED: Family = ("memwarden_pinned_memory_used_bytes", "A tenant's page-locked memory.");
const PINNED_OBSERVED: Family = (
    "memwarden_pinned_memory_observed_bytes",
    "The page-locked memory that eBPF has seen a tenant take, that of its contexts included.",
);
const PINNED_LIMIT: Family =
    ("memwarden_pinned_memory_limit_bytes", "A tenant's limit on page-locked memory.");
const PINNED_UNMAPPED: Family = (
    "memwarden_pinned_memory_unmapped_bytes",
    "Page-locked buffers that were unmapped while still registered.",
);
const HOST: Family = ("memwarden_host_memory_used_bytes", "A tenant's host memory.");
const HOST_PEAK: Family =
    ("memwarden_host_memory_peak_bytes", "The most host memory that a tenant has held.");
const HOST_LIMIT: Family = ("memwarden_host_memory_limit_bytes", "A tenant's host memory limit.");

const USED: Family = (
    "memwarden_gpu_memory_used_bytes",
    "A tenant's footprint on a GPU, contexts and managed memory included.",
);
const LIMIT: Family = ("memwarden_gpu_memory_limit_bytes", "A tenant's limit on a GPU.");
const CEILING: Family =
    ("memwarden_gpu_memory_ceiling_bytes", "Where the gate stands: the limit plus the grace.");
const PEAK: Family =
    ("memwarden_gpu_memory_peak_bytes", "The most that a tenant has held on a GPU.");
const MANAGED: Family =
    ("memwarden_gpu_memory_managed_bytes", "The managed memory in a tenant's footprint.");
const WITNESS: Family = (
    "memwarden_gpu_memory_witness_bytes",
    "What one witness sees of a tenant: reported, observed or driver.",
);
const DIFFERENCE: Family = (
    "memwarden_gpu_memory_witness_difference_bytes",
    "What NVML sees of a tenant, less what eBPF sees.",
);
const REFUSALS: Family =
    ("memwarden_refusals_total", "Allocations refused, by the preload or by an eBPF gate.");
const BREACHES: Family =
    ("memwarden_breaches_total", "Growths past the ceiling that no one admitted.");
const WOULD_REFUSE: Family =
    ("memwarden_would_refuse_total", "Times that an audited tenant has grown past its limit.");

/// A value as the command line spells it.
fn word(value: &impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
}

pub fn add(series: &mut Series, tenant: &Tenant) {
    let mut labels = Labels::default().with(&[("tenant", &tenant.name)]);
    if let Some(pod) = &tenant.pod {
        labels = labels.with(&[
            ("namespace", &pod.namespace),
            ("pod", &pod.name),
            ("container", &pod.container),
        ]);
    }
    let info = labels.with(&[
        ("mode", &word(&tenant.mode)),
        ("on_breach", &word(&tenant.on_breach)),
        ("parent", tenant.parent.as_deref().unwrap_or_default()),
    ]);
    series.add(INFO, &info, Some(1));
    let bare = tenant.processes.iter().filter(|process| !process.preloaded).count();
    for (family, value) in [
        (ENDED, Some(tenant.ended.into())),
        (FROZEN, Some(tenant.frozen.into())),
        (COMPUTE, Some(tenant.wants_compute_limit.into())),
        (PROCESSES, u64::try_from(tenant.processes.len()).ok()),
        (BARE, u64::try_from(bare).ok()),
        (PINNED, tenant.pinned_bytes),
        (PINNED_OBSERVED, tenant.pinned_observed_bytes),
        (PINNED_LIMIT, tenant.pinned_limit_bytes),
        (PINNED_UNMAPPED, tenant.pinned_unmapped_bytes),
        (HOST, tenant.host_bytes),
        (HOST_PEAK, tenant.host_peak_bytes),
        (HOST_LIMIT, tenant.host_limit_bytes),
    ] {
        series.add(family, &labels, value);
    }
    for gpu in &tenant.gpus {
        let labels = labels.with(&[("gpu", &gpu.index.to_string()), ("gpu_uuid", &gpu.uuid)]);
        add_budget(series, &labels, gpu);
    }
}

fn add_budget(series: &mut Series, labels: &Labels, gpu: &Budget) {
    for (family, value) in [
        (USED, gpu.used_bytes),
        (LIMIT, gpu.limit_bytes),
        (CEILING, gpu.ceiling_bytes),
        (PEAK, Some(gpu.peak_bytes)),
        (MANAGED, Some(gpu.managed_bytes)),
        (REFUSALS, Some(gpu.refusals)),
        (BREACHES, Some(gpu.breaches)),
        (WOULD_REFUSE, Some(gpu.would_refuse)),
    ] {
        series.add(family, labels, value);
    }
    for (witness, bytes) in [
        ("reported", Some(gpu.reported_bytes)),
        ("observed", gpu.observed_bytes),
        ("driver", gpu.driver_bytes),
    ] {
        series.add(WITNESS, &labels.with(&[("witness", witness)]), bytes);
    }
    let both = gpu.driver_bytes.zip(gpu.observed_bytes);
    series.add(DIFFERENCE, labels, both.map(|(nvml, ebpf)| i128::from(nvml) - i128::from(ebpf)));
}
