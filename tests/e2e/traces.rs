//! Plays captures of the real libcuda to the simulator, with eBPF counting.

use std::collections::HashMap;

use memwarden_tests::raw::{Params, RM_FREE};
use memwarden_tests::{simulator, truth};

use crate::harness::{Case, EBPF_GATES, World, case};
use crate::machine::{self, Need};

pub fn cases() -> Vec<Case> {
    let cases = [case!(a_context_alone), case!(a_context_with_a_buffer_and_teardown)];
    cases
        .map(|case| {
            case.under(EBPF_GATES).simulating("--gpu 24G --gpu 24G --gpu 24G").needs(Need::Traces)
        })
        .into()
}

fn a_context_alone(world: &World) {
    assert_eq!(replay(world, "cu_ctx_create.tsv"), [169_869_312, 169_869_312]);
}

fn a_context_with_a_buffer_and_teardown(world: &World) {
    assert_eq!(replay(world, "cu_mem_alloc.tsv"), [171_966_464, 0]);
}

/// The captures hold nothing behind pointers, so the structs there are made up.
fn parameters(class: u32, bytes: u64, devices_made: u32) -> Option<Params> {
    let memory = |flags, attr| {
        Params::new(128, &[(0, 0x7465_7374), (8, flags), (24, attr)]).with_u64(64, 4096)
    };
    match class {
        0x80 => Some(Params::new(56, &[(0, devices_made)])),
        0x2080 => Some(Params::new(4, &[])),
        0x40 => Some(Params::video_memory(bytes)),
        0x3e => Some(memory(0, 1 << 25)),
        0x50a0 => Some(memory(0x8_0000, 0)),
        _ => None,
    }
}

/// Returns the peak and what is live after the last row.
fn replay(world: &World, file: &str) -> [u64; 2] {
    let mut job = world.job("--gpu-memory 1G --no-preload");
    let mut puppet = job.puppet();
    let nodes: HashMap<_, _> = ["nvidiactl", "nvidia0", "nvidia1", "nvidia2"]
        .map(|name| (name, puppet.open(&format!("/dev/{name}"))))
        .into();
    let (mut clients, mut devices_made) = (HashMap::new(), 0);
    for row in std::fs::read_to_string(machine::traces().join(file)).unwrap().lines().skip(1) {
        let cells: Vec<_> = row.split('\t').collect();
        let number = |index: usize| {
            u32::from_str_radix(cells[index].trim_start_matches("0x"), 16).unwrap_or(0)
        };
        let [client, parent, handle] =
            [2, 3, 4].map(|index| clients.get(&number(index)).copied().unwrap_or(number(index)));
        let (request, class, target) = (number(0), number(5), (nodes[cells[1]], number(0)));
        let size = (request >> 16 & 0x3fff) as usize;
        let mut outer = Params::new(
            size,
            &[(0, client), (4, parent), (8, if class == 0x41 { 0 } else { handle }), (12, class)],
        );
        if class == 0x71 {
            outer = outer
                .with_u64(16, 0x4000_1010)
                .with_u64(24, 1 << 32)
                .with_u64(32, 4095)
                .with_u64(48, u32::MAX.into());
        }
        let inner = parameters(class, cells[7].parse().unwrap_or(0), devices_made);
        let chain: Vec<_> = inner.iter().map(|inner| (16, inner)).collect();
        let status_at = if request == RM_FREE || size == 32 { size - 4 } else { 40 };
        let made = puppet
            .escape(target, &outer, &chain, status_at)
            .unwrap_or_else(|failure| panic!("{row}: {failure:?}"));
        if class == 0x41 {
            clients.insert(handle, made.u32(8));
        }
        devices_made += u32::from(class == 0x80);
    }
    let live = job.figure("observed_bytes");
    assert_eq!(live, truth(0));
    drop(puppet);
    let (report, _) = job.finish();
    let gpu = &report["tenants"][0]["gpus"][0];
    assert_eq!(
        [&gpu["peak_bytes"], &gpu["observed_bytes"]],
        [&simulator(0)["peak_bytes"], &0.into()]
    );
    assert!(report["gaps"].as_object().unwrap().values().all(|count| count == 0), "{report}");
    [gpu["peak_bytes"].as_u64().unwrap(), live]
}
