//! The memory metrics of HAMi's vGPUmonitor, under its names and labels, for its dashboards.
//!
//! Its figures for contexts, modules and utilisation are unknown here, and have no series.

use std::collections::HashSet;

use super::series::{Family, Labels, Series};
use crate::views::document::Document;

const CARD_USED: &str = "What everyone holds on a GPU, under HAMi's name.";
const USED: &str = "A container's footprint on a GPU, under HAMi's name.";
const LIMIT: &str = "A container's limit on a GPU, under HAMi's name.";

/// One generation of names.
pub struct Names {
    card_used: Family,
    used: &'static [Family],
    limit: Family,
    card_labels: [&'static str; 4],
    container_labels: [&'static str; 5],
}

pub const CURRENT: Names = Names {
    card_used: ("hami_host_gpu_memory_used_bytes", CARD_USED),
    used: &[("hami_vgpu_memory_used_bytes", USED), ("hami_container_device_memory_bytes", USED)],
    limit: ("hami_vgpu_memory_limit_bytes", LIMIT),
    card_labels: ["node", "device_index", "device_uuid", "device_type"],
    container_labels: ["namespace", "pod", "container", "vdevice_index", "device_uuid"],
};

pub const LEGACY: Names = Names {
    card_used: ("HostGPUMemoryUsage", CARD_USED),
    used: &[("vGPU_device_memory_usage_in_bytes", USED), ("Device_memory_desc_of_container", USED)],
    limit: ("vGPU_device_memory_limit_in_bytes", LIMIT),
    card_labels: ["nodeid", "deviceidx", "deviceuuid", "devicetype"],
    container_labels: ["podnamespace", "podname", "ctrname", "vdeviceid", "deviceuuid"],
};

fn labels<const N: usize>(names: [&'static str; N], texts: [&str; N]) -> Labels {
    let pairs: Vec<_> = names.into_iter().zip(texts).chain([("zone", "vGPU")]).collect();
    Labels::default().with(&pairs)
}

fn node_name() -> String {
    let host = || rustix::system::uname().nodename().to_string_lossy().into_owned();
    std::env::var("NODE_NAME").unwrap_or_else(|_| host())
}

impl Names {
    pub fn add(&self, series: &mut Series, document: &Document) {
        let node = node_name();
        for card in &document.cards {
            let kind = card.name.as_ref().map(|name| format!("NVIDIA-{name}")).unwrap_or_default();
            let labels =
                labels(self.card_labels, [&node, &card.index.to_string(), &card.uuid, &kind]);
            series.add(self.card_used, &labels, card.used_bytes);
        }
        // A container may overlap with its successor, and these labels cannot tell them apart.
        let mut seen = HashSet::new();
        for tenant in document.tenants.iter().filter(|tenant| !tenant.ended) {
            let pod = tenant.pod.as_ref();
            let Some(pod) = pod.filter(|p| seen.insert((&p.namespace, &p.name, &p.container)))
            else {
                continue;
            };
            // HAMi numbers a container's own GPUs from 0.
            let own =
                tenant.gpus.iter().filter(|gpu| gpu.limit_bytes.is_some() || gpu.peak_bytes > 0);
            for (position, gpu) in own.enumerate() {
                let labels = labels(
                    self.container_labels,
                    [&pod.namespace, &pod.name, &pod.container, &position.to_string(), &gpu.uuid],
                );
                for family in self.used {
                    series.add(*family, &labels, gpu.used_bytes);
                }
                series.add(self.limit, &labels, gpu.limit_bytes);
            }
        }
    }
}
