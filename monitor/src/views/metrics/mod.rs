//! The document as Prometheus reads it. An unknown figure has no series.

mod hami;
mod node;
mod series;
mod tenant;

use std::collections::BTreeSet;
use std::time::Duration;

use self::series::Series;
use super::document::Document;

/// The `[metrics]` table of the config file.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Options {
    /// Adds HAMi's memory metrics, under their `hami_` names.
    pub hami: bool,
    /// Adds them under their older names, such as `vGPU_device_memory_usage_in_bytes`.
    pub hami_legacy: bool,
}

/// `waited` is how long the monitor took to give the document.
pub fn render(
    document: &Document,
    waited: Duration,
    options: &Options,
) -> prometheus::Result<String> {
    let mut series = Series::default();
    node::add(&mut series, document);
    node::add_cost(&mut series, waited);

    // A container that is killed comes back under the same name, often before the next scrape. The
    // dead one is shown only this once, so it has the name now, and the living one from the next.
    let mut tenants: Vec<_> = document.tenants.iter().collect();
    tenants.sort_by_key(|one| !one.ended);
    let mut names = BTreeSet::new();
    for one in tenants.into_iter().filter(|one| names.insert(&one.name)) {
        tenant::add(&mut series, one);
    }

    if options.hami {
        hami::CURRENT.add(&mut series, document);
    }
    if options.hami_legacy {
        hami::LEGACY.add(&mut series, document);
    }
    series.encode()
}
