//! The `driver` gate, on a simulated driver that has cgroup limits of its own.

use memwarden_tests::job::Job;
use memwarden_tests::raw::{Failure, Raw};
use memwarden_tests::serve::Serve;
use memwarden_tests::{CONTEXT, GIB, MIB, json, memwarden, output, truth, wait_until};

use super::CEILING;
use crate::harness::{Case, World, case};
use crate::machine::Need;

const OVER_HARD_LIMIT: Failure = Failure::Status(0x8d);

pub fn cases() -> Vec<Case> {
    let cases = [
        case!(the_driver_refuses_at_the_ceiling_while_ebpf_counts),
        case!(the_drivers_limit_follows_the_tenants),
        case!(the_preload_calls_the_drivers_refusal_out_of_memory),
        case!(a_reported_tenant_gets_no_limit_in_the_driver),
    ];
    let prepare = |case: Case| case.under(&["driver"]).needs(Need::Gate("trace"));
    cases.map(|case| prepare(case).simulating("--driver-limits --gpu 8G --gpu 8G")).into()
}

fn the_driver_refuses_at_the_ceiling_while_ebpf_counts(_: &World) {
    assert_eq!(json(&mut memwarden("doctor --json"))["gate"], "driver");
    let _serve = Serve::start("");
    let (mut job, mut other) = (Job::start("--gpu-memory 1G"), Job::start("--gpu-memory 1=2G"));
    let mut raw = Raw::new(job.rogue());
    raw.alloc(CEILING).unwrap();
    assert_eq!([raw.alloc(1), raw.alloc(64 * MIB)], [Err(OVER_HARD_LIMIT); 2]);
    assert_eq!([job.figure("observed_bytes"), job.figure("breaches")], [CEILING, 0]);

    let mut neighbours = [0, 1].map(|gpu| Raw::on(other.rogue(), gpu, gpu));
    assert!(neighbours[0].alloc(4 * GIB).is_ok() && neighbours[1].alloc(GIB + CEILING).is_ok());
    assert_eq!(neighbours[1].alloc(1), Err(OVER_HARD_LIMIT));
    drop(raw);
    assert_eq!(job.finish().0["gate"], "driver");
}

fn the_drivers_limit_follows_the_tenants(world: &World) {
    let serve = world.serve();
    let mut job = world.job("--name job --gpu-memory 1G");
    let mut raw = Raw::new(job.rogue());
    assert_eq!(raw.alloc(2 * GIB), Err(OVER_HARD_LIMIT));
    output(&mut memwarden("limit job --gpu-memory 2G"));
    let block = raw.alloc(2 * GIB).unwrap();

    // NVML takes no limit above the card.
    output(&mut memwarden("limit job --gpu-memory 9G"));
    let surplus = raw.alloc(5 * GIB).unwrap();
    raw.free(surplus);

    output(&mut memwarden("limit job --gpu-memory 1G"));
    raw.alloc(256 * MIB).unwrap();
    assert_eq!(raw.alloc(1), Err(OVER_HARD_LIMIT));
    raw.free(block);
    wait_until("the ceiling has fallen", || job.figure("ceiling_bytes") == CEILING);
    // The driver is told at the next reading, which `status` waits for if NVML is quick.
    wait_until("the driver knows", || serve.tenant("job")["gpus"][0]["driver_bytes"].is_u64());
    drop(serve);
    assert_eq!(raw.alloc(GIB + 2 * MIB), Err(OVER_HARD_LIMIT));
    raw.alloc(GIB).unwrap();
}

fn the_preload_calls_the_drivers_refusal_out_of_memory(world: &World) {
    let mut job = world.job("--gpu-memory 1G");
    let image = format!("// module-bytes: {}\n\0", 2 * GIB);
    let order =
        format!("call cuModuleLoadData @ x{}", memwarden_tests::puppet::hex(image.as_bytes()));
    let mut puppet = job.cuda();
    // The room that the driver was given for the first context goes at the next reading.
    wait_until("NVML has been read", || job.status()["gpus"][0]["driver_bytes"] == CONTEXT);
    assert_eq!(puppet.ask(&order)[0], 2);
    assert_eq!([puppet.fill(2 * MIB), truth(0)], [GIB - CONTEXT, GIB]);
}

fn a_reported_tenant_gets_no_limit_in_the_driver(world: &World) {
    let mut job = world.job("--gpu-memory 1G --on-breach report");
    let mut raw = Raw::new(job.rogue());
    raw.alloc(4 * GIB).unwrap();
    assert!(job.figure("breaches") >= 1);
}
