//! Collects samples by family, and writes them in Prometheus's text format.

use std::collections::BTreeMap;

use prometheus::TextEncoder;
use prometheus::proto::{Counter, Gauge, LabelPair, Metric, MetricFamily, MetricType};

/// A name and its help. One that ends in `_total` is a counter, and any other a gauge.
pub type Family = (&'static str, &'static str);

#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Labels(Vec<(&'static str, String)>);

impl Labels {
    pub fn with(&self, more: &[(&'static str, &str)]) -> Self {
        let more = more.iter().map(|(name, text)| (*name, (*text).to_owned()));
        Self(self.0.iter().cloned().chain(more).collect())
    }
}

#[derive(Default)]
pub struct Series(BTreeMap<Family, BTreeMap<Labels, f64>>);

impl Series {
    /// An unknown value adds nothing.
    #[expect(clippy::cast_precision_loss, reason = "Prometheus has only floats")]
    pub fn add(&mut self, family: Family, labels: &Labels, value: Option<impl Into<i128>>) {
        if let Some(value) = value {
            self.add_float(family, labels, value.into() as f64);
        }
    }

    /// Of two samples with the same labels the first stays, since Prometheus rejects a second.
    pub fn add_float(&mut self, family: Family, labels: &Labels, value: f64) {
        self.0.entry(family).or_default().entry(labels.clone()).or_insert(value);
    }

    pub fn encode(self) -> prometheus::Result<String> {
        let families = self.0.into_iter().map(|((name, help), samples)| {
            let is_counter = name.ends_with("_total");
            let mut family = MetricFamily::default();
            family.set_name(name.into());
            family.set_help(help.into());
            family.set_field_type(if is_counter { MetricType::COUNTER } else { MetricType::GAUGE });
            family.set_metric(samples.into_iter().map(metric).collect());
            family
        });
        TextEncoder::new().encode_to_string(&families.collect::<Vec<_>>())
    }
}

/// The encoder reads the value of the family's type, and ignores the other.
fn metric((labels, value): (Labels, f64)) -> Metric {
    let pair = |(name, text): (&str, String)| {
        let mut pair = LabelPair::default();
        pair.set_name(name.into());
        pair.set_value(text);
        pair
    };
    let (mut metric, mut counter, mut gauge) =
        (Metric::default(), Counter::default(), Gauge::default());
    counter.set_value(value);
    gauge.set_value(value);
    metric.set_label(labels.0.into_iter().map(pair).collect());
    metric.set_counter(counter);
    metric.set_gauge(gauge);
    metric
}
