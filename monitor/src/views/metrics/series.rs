//! Collects samples by family, and writes them in Prometheus's text format.

use std::cell::RefCell;
use std::rc::Rc;

use prometheus::TextEncoder;
use prometheus::proto::{Counter, Gauge, LabelPair, Metric, MetricFamily, MetricType};

/// A name and its help. One that ends in `_total` is a counter, and any other a gauge.
pub type Family = (&'static str, &'static str);

/// Shared by its samples, and lent to the encoder for each. Copies would take most of a scrape.
#[derive(Clone, Default)]
pub struct Labels(Rc<RefCell<Vec<LabelPair>>>);

impl Labels {
    pub fn with(&self, more: &[(&'static str, &str)]) -> Self {
        let more = more.iter().map(|(name, text)| {
            let mut pair = LabelPair::default();
            pair.set_name((*name).into());
            pair.set_value((*text).into());
            pair
        });
        Self(Rc::new(RefCell::new(self.0.borrow().iter().cloned().chain(more).collect())))
    }
}

type Sample = (Labels, f64);

/// A family must not be given the same labels twice, since Prometheus rejects that.
#[derive(Default)]
pub struct Series(foldhash::HashMap<&'static str, (&'static str, Vec<Sample>)>);

impl Series {
    /// An unknown value adds nothing.
    #[expect(clippy::cast_precision_loss, reason = "Prometheus has only floats")]
    pub fn add(&mut self, family: Family, labels: &Labels, value: Option<impl Into<i128>>) {
        if let Some(value) = value {
            self.add_float(family, labels, value.into() as f64);
        }
    }

    pub fn add_float(&mut self, (name, help): Family, labels: &Labels, value: f64) {
        self.0.entry(name).or_insert((help, Vec::new())).1.push((labels.clone(), value));
    }

    pub fn encode(self) -> prometheus::Result<String> {
        let (mut families, mut text) = (Vec::from_iter(self.0), String::new());
        families.sort_unstable_by_key(|(name, _)| *name);
        for (name, (help, samples)) in families {
            let is_counter = name.ends_with("_total");
            let mut family = MetricFamily::default();
            family.set_name(name.into());
            family.set_help(help.into());
            family.set_field_type(if is_counter { MetricType::COUNTER } else { MetricType::GAUGE });
            family.set_metric(samples.iter().map(metric).collect());
            TextEncoder::new().encode_utf8(std::slice::from_ref(&family), &mut text)?;
            for ((labels, _), mut metric) in samples.iter().zip(family.take_metric()) {
                labels.0.replace(metric.take_label());
            }
        }
        Ok(text)
    }
}

/// The encoder reads the value of the family's type, and ignores the other.
fn metric((labels, value): &Sample) -> Metric {
    let (mut metric, mut counter, mut gauge) =
        (Metric::default(), Counter::default(), Gauge::default());
    counter.set_value(*value);
    gauge.set_value(*value);
    metric.set_label(labels.0.take());
    metric.set_counter(counter);
    metric.set_gauge(gauge);
    metric
}
