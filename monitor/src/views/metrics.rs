//! The document as Prometheus reads it. An unknown figure has no series.

use std::collections::BTreeMap;

use prometheus::TextEncoder;
use prometheus::proto::{Counter, Gauge, LabelPair, Metric, MetricFamily, MetricType};

use super::document::{Budget, Document};

/// The `[metrics]` table of the config file.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Options {}

type Labels<'a> = &'a [(&'a str, &'a str)];

/// Each family's name after `memwarden_`, and its help. One that ends in `_total` is a counter.
const FAMILIES: [(&str, &str); 14] = [
    ("build_info", "Always 1. The labels give memwarden's version and the driver's."),
    ("gate_info", "Always 1. The label names the weakest gate in use."),
    ("ebpf_gaps_total", "Calls that the eBPF program could not read or store."),
    ("card_memory_size_bytes", "The memory of a GPU."),
    ("card_memory_used_bytes", "What everyone holds on a GPU, by NVML."),
    (
        "gpu_memory_used_bytes",
        "A tenant's footprint on a GPU, contexts and managed memory included.",
    ),
    ("gpu_memory_limit_bytes", "A tenant's limit on a GPU."),
    ("gpu_memory_peak_bytes", "The most that a tenant has held on a GPU."),
    (
        "gpu_memory_witness_bytes",
        "What one witness sees of a tenant: reported, observed or driver.",
    ),
    ("gpu_memory_witness_difference_bytes", "What NVML sees of a tenant, less what eBPF sees."),
    ("refusals_total", "Allocations refused, by the preload or by an eBPF gate."),
    ("breaches_total", "Growths past the ceiling that no one admitted."),
    ("tenant_frozen", "1 while a tenant is frozen for a breach."),
    ("processes_without_preload", "A tenant's GPU processes that have no preload."),
];

#[derive(Default)]
struct Series(BTreeMap<&'static str, Vec<Metric>>);

impl Series {
    #[expect(clippy::cast_precision_loss, reason = "Prometheus has only floats")]
    fn add(&mut self, family: &'static str, labels: Labels<'_>, value: Option<impl Into<i128>>) {
        let Some(value) = value.map(|value| value.into() as f64) else { return };
        let pair = |(name, text): &(&str, &str)| {
            let mut pair = LabelPair::default();
            pair.set_name((*name).into());
            pair.set_value((*text).into());
            pair
        };
        let (mut metric, mut counter, mut gauge) =
            (Metric::default(), Counter::default(), Gauge::default());
        counter.set_value(value);
        gauge.set_value(value);
        metric.set_label(labels.iter().map(pair).collect());
        metric.set_counter(counter);
        metric.set_gauge(gauge);
        self.0.entry(family).or_default().push(metric);
    }

    fn add_budget(&mut self, tenant: &str, gpu: &Budget) {
        let index = gpu.index.to_string();
        let labels = [("tenant", tenant), ("gpu", &index), ("gpu_uuid", &gpu.uuid)];
        self.add("gpu_memory_used_bytes", &labels, gpu.used_bytes);
        self.add("gpu_memory_limit_bytes", &labels, gpu.limit_bytes);
        self.add("gpu_memory_peak_bytes", &labels, Some(gpu.peak_bytes));
        self.add("refusals_total", &labels, Some(gpu.refusals));
        self.add("breaches_total", &labels, Some(gpu.breaches));
        let difference =
            gpu.driver_bytes.zip(gpu.observed_bytes).map(|(a, b)| i128::from(a) - i128::from(b));
        self.add("gpu_memory_witness_difference_bytes", &labels, difference);
        let witnesses = [
            ("reported", Some(gpu.reported_bytes)),
            ("observed", gpu.observed_bytes),
            ("driver", gpu.driver_bytes),
        ];
        for (witness, bytes) in witnesses {
            self.add(
                "gpu_memory_witness_bytes",
                &[&labels[..], &[("witness", witness)]].concat(),
                bytes,
            );
        }
    }
}

pub fn render(document: &Document) -> prometheus::Result<String> {
    let mut series = Series::default();
    let driver = document.driver_version.as_deref().unwrap_or_default();
    series.add(
        "build_info",
        &[("version", env!("CARGO_PKG_VERSION")), ("driver_version", driver)],
        Some(1),
    );
    series.add("gate_info", &[("gate", document.gate.name())], Some(1));
    for (cause, count) in document.gaps.iter().flatten() {
        series.add("ebpf_gaps_total", &[("cause", cause)], Some(*count));
    }
    for card in &document.cards {
        let index = card.index.to_string();
        let labels = [("gpu", index.as_str()), ("gpu_uuid", &card.uuid)];
        series.add("card_memory_size_bytes", &labels, Some(card.total_bytes));
        series.add("card_memory_used_bytes", &labels, card.used_bytes);
    }
    for tenant in &document.tenants {
        let labels = [("tenant", tenant.name.as_str())];
        let bare = tenant.processes.iter().filter(|process| !process.preloaded).count();
        series.add("tenant_frozen", &labels, Some(tenant.frozen));
        series.add("processes_without_preload", &labels, u64::try_from(bare).ok());
        for gpu in &tenant.gpus {
            series.add_budget(&tenant.name, gpu);
        }
    }
    let families = FAMILIES.iter().filter_map(|(name, help)| {
        let mut family = MetricFamily::default();
        family.set_metric(series.0.remove(name)?);
        family.set_name(format!("memwarden_{name}"));
        family.set_help((*help).into());
        family.set_field_type(if name.ends_with("_total") {
            MetricType::COUNTER
        } else {
            MetricType::GAUGE
        });
        Some(family)
    });
    TextEncoder::new().encode_to_string(&families.collect::<Vec<_>>())
}
