//! Every way to pin host memory, under `--pinned-memory`.

use memwarden_tests::job::Job;
use memwarden_tests::puppet::Puppet;
use memwarden_tests::{CONTEXT, MIB, OUT_OF_MEMORY};

use super::driver::{HOST, PINNED, assert_holds, keeping_pool, physical};
use crate::harness::{Case, EBPF_GATES, SIGNALLING_GATES, World, case};

pub fn cases() -> Vec<Case> {
    vec![
        case!(each_way_stops_at_the_one_limit).under(SIGNALLING_GATES),
        case!(ebpf_sees_what_is_pinned_without_the_preload).under(EBPF_GATES),
        case!(a_context_or_a_process_takes_its_pinned_memory_with_it),
        case!(with_the_monitor_away_only_a_limit_refuses),
    ]
}

pub fn mapped(puppet: &mut Puppet, bytes: u64) -> u64 {
    let (rights, flags) =
        (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    puppet.libc(&format!("mmap 0 {bytes} {rights} {flags} 0 0"))
}

pub fn register(address: u64, bytes: u64) -> String {
    format!("cuMemHostRegister_v2 {address} {bytes} 0")
}

fn pinned(job: &mut Job) -> u64 {
    job.status()["pinned_bytes"].as_u64().unwrap()
}

fn pin(puppet: &mut Puppet, bytes: u64) -> Result<u64, u64> {
    puppet.attempt(&format!("cuMemHostAlloc @ {bytes} 0"))
}

fn ebpf_sees_what_is_pinned_without_the_preload(world: &World) {
    let mut job = world.job("--gpu-memory 1G --pinned-memory 100M");
    let mut rogue = job.rogue();
    assert_eq!(rogue.start_cuda(0), 0);
    let mut observed = || job.status()["pinned_observed_bytes"].as_u64().unwrap();
    let of_context = observed();
    let (buffer, address) = (pin(&mut rogue, 64 * MIB).unwrap(), mapped(&mut rogue, 8 * MIB));
    rogue.call(&register(address, 8 * MIB));
    assert_eq!(observed() - of_context, 72 * MIB);
    rogue.call(&format!("cuMemFreeHost {buffer}"));
    assert_eq!(observed() - of_context, 8 * MIB);
}

fn each_way_stops_at_the_one_limit(world: &World) {
    const PIECE: u64 = 60 * MIB;
    let mut job = world.job("--gpu-memory 1G --pinned-memory 100M");
    let (mut puppet, mut sibling) = (job.cuda(), job.cuda());
    let (address, pool) = (mapped(&mut puppet, PIECE), keeping_pool(&mut puppet, PINNED, HOST));
    for (call, free) in [
        (format!("cuMemHostAlloc @ {PIECE} 0"), "cuMemFreeHost"),
        (format!("cuMemAllocHost @ {PIECE}"), "cuMemFreeHost"),
        (format!("cuMemAllocHost_v2 @ {PIECE}"), "cuMemFreeHost"),
        (format!("cuMemHostRegister {address} {PIECE} 0"), "cuMemHostUnregister"),
        (register(address + 1, PIECE - 2), "cuMemHostUnregister"),
        (physical(PIECE, HOST), "cuMemRelease"),
        (format!("cuMemAllocFromPoolAsync @ {PIECE} {pool} 0"), "cuMemFreeAsync"),
    ] {
        let blocker = pin(&mut sibling, 40 * MIB + 1).unwrap();
        assert_eq!(puppet.attempt(&call), Err(OUT_OF_MEMORY), "{call}");
        sibling.call(&format!("cuMemFreeHost {blocker}"));
        let made = puppet.call(&call).first().map(u64::to_string);
        assert_eq!(pinned(&mut job), PIECE, "{call}");
        puppet.call(&format!("{free} {} 0", made.as_deref().or(call.split(' ').nth(1)).unwrap()));
        assert_eq!(pinned(&mut job), 0, "{call}");
    }
    puppet.call(&register(address, PIECE));
    assert_eq!(puppet.attempt(&register(address, PIECE)), Err(712), "already registered");
    pin(&mut sibling, 40 * MIB).unwrap();
    assert_eq!(pin(&mut puppet, 1), Err(OUT_OF_MEMORY));
    assert_holds(&mut job, 2 * CONTEXT);
}

fn a_context_or_a_process_takes_its_pinned_memory_with_it(world: &World) {
    let mut job = world.job("");
    let mut puppet = job.cuda();
    let address = mapped(&mut puppet, MIB);
    puppet.call(&register(address, MIB));
    pin(&mut puppet, 2 * MIB).unwrap();
    puppet.call(&physical(4 * MIB, HOST));
    let second = puppet.call("cuCtxCreate_v2 @ 0 0")[0];
    pin(&mut puppet, 8 * MIB).unwrap();
    assert_eq!(pinned(&mut job), 15 * MIB);
    puppet.call("cuDevicePrimaryCtxReset_v2 0");
    assert_eq!(pinned(&mut job), 12 * MIB);
    puppet.call(&format!("cuCtxDestroy_v2 {second}"));
    assert_eq!(pinned(&mut job), 4 * MIB);
    puppet.kill();
    assert_eq!(pinned(&mut job), 0);
}

fn with_the_monitor_away_only_a_limit_refuses(world: &World) {
    let serve = world.serve();
    let mut jobs = ["--gpu-memory 1G", "--pinned-memory 100M"].map(|options| world.job(options));
    let mut puppets = jobs.each_mut().map(Job::cuda);
    drop(serve);
    assert_eq!(
        puppets.each_mut().map(|puppet| pin(puppet, 200 * MIB).map(drop)),
        [Ok(()), Err(OUT_OF_MEMORY)]
    );
}
