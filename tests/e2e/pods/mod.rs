//! Containers and Kubernetes, against the real runtimes, API server, helm and kubelet.

mod cluster;
mod containerd;
mod image;
mod sandbox;

mod chart;
mod hook;
mod kubelet;
mod nri;

use crate::harness::Case;
use crate::machine::Need;

pub fn cases() -> Vec<Case> {
    let all = [nri::cases(), hook::cases(), chart::cases(), kubelet::cases()];
    all.into_iter().flatten().collect()
}

/// Adds what every test with a container needs.
fn in_containers(case: Case, runtime: &'static str) -> Case {
    case.needs(Need::Root)
        .needs(Need::Nodes)
        .needs(Need::Program("busybox"))
        .needs(Need::Fixture(runtime))
}
