//! Memory that pools and graphs keep after it is freed.

use memwarden_tests::puppet::{Puppet, words};
use memwarden_tests::{CONTEXT, GIB, MIB, OUT_OF_MEMORY, simulator, truth};

use super::driver::{Graph, PINNED, assert_holds, assert_room, device, keeping_pool};
use crate::harness::{Case, SIGNALLING_GATES, World, case};

pub fn cases() -> Vec<Case> {
    let two_gpus = "--gpu 8G --gpu 8G";
    [
        case!(a_pool_reuses_what_it_keeps_ten_thousand_times),
        case!(what_a_pool_keeps_counts_until_it_is_trimmed),
        case!(either_free_serves_either_allocation),
        case!(small_async_buffers_stop_at_the_last_step),
        case!(gaps_in_a_pool_are_not_taken_for_room),
        case!(a_destroyed_pool_counts_while_its_buffers_live),
        case!(a_pool_or_a_stream_decides_the_gpu).simulating(two_gpus),
        case!(graphs_share_their_memory),
        case!(what_a_graph_leaves_allocated_is_not_for_others),
        case!(a_captured_allocation_is_admitted_at_launch),
        case!(an_upload_is_admitted_like_a_launch),
        case!(a_child_graph_counts_for_its_parent),
    ]
    .map(|case| case.under(SIGNALLING_GATES))
    .into()
}

const STRICT: &str = "--gpu-memory 1G --grace 0";
const LARGE: u64 = 704 * MIB;

fn take(puppet: &mut Puppet, pool: u64, bytes: u64) -> Result<u64, u64> {
    puppet.attempt(&format!("cuMemAllocFromPoolAsync @ {bytes} {pool} 0"))
}

fn give(puppet: &mut Puppet, address: u64) {
    puppet.call(&format!("cuMemFreeAsync {address} 0"));
}

fn a_pool_reuses_what_it_keeps_ten_thousand_times(world: &World) {
    let mut job = world.job(STRICT);
    let mut puppet = job.cuda();
    let pool = keeping_pool(&mut puppet, PINNED, device(0));
    for round in 0..10_000 {
        let address = take(&mut puppet, pool, LARGE).unwrap();
        give(&mut puppet, address);
        if round % 1000 == 0 {
            assert_holds(&mut job, CONTEXT + LARGE);
        }
    }
    assert_eq!([job.figure("refusals"), job.figure("peak_bytes")], [0, CONTEXT + LARGE]);
}

fn what_a_pool_keeps_counts_until_it_is_trimmed(world: &World) {
    let mut job = world.job(STRICT);
    let (mut owner, mut sibling) = (job.cuda(), job.cuda());
    let pool = keeping_pool(&mut owner, PINNED, device(0));
    let address = take(&mut owner, pool, 512 * MIB).unwrap();
    give(&mut owner, address);
    owner.call("cuCtxSynchronize");
    assert_holds(&mut job, 2 * CONTEXT + 512 * MIB);
    assert_room(&mut sibling, 512 * MIB - 2 * CONTEXT);
    owner.call(&format!("cuMemPoolTrimTo {pool} {}", 128 * MIB));
    assert_room(&mut sibling, 896 * MIB - 2 * CONTEXT);
    assert_room(&mut owner, GIB - 2 * CONTEXT);

    // The default pool keeps nothing past a synchronisation, which no hook sees.
    let address = owner.call(&format!("cuMemAllocAsync @ {} 0", 512 * MIB))[0];
    give(&mut owner, address);
    owner.call("cuStreamSynchronize 0");
    assert_room(&mut sibling, GIB - 2 * CONTEXT);
    assert_holds(&mut job, 2 * CONTEXT);
}

fn either_free_serves_either_allocation(world: &World) {
    let mut job = world.job(STRICT);
    let mut puppet = job.cuda();
    for bytes in [1024, LARGE] {
        let pooled = puppet.call(&format!("cuMemAllocAsync @ {bytes} 0"))[0];
        puppet.free(pooled);
        let plain = puppet.alloc(bytes).unwrap();
        give(&mut puppet, plain);
        puppet.call("cuCtxSynchronize");
        assert_eq!(puppet.info()[0], GIB - CONTEXT);
        assert_holds(&mut job, CONTEXT);
        assert_eq!(job.figure("reported_bytes"), 0);
    }
    assert_room(&mut puppet, GIB - CONTEXT);
}

fn small_async_buffers_stop_at_the_last_step(world: &World) {
    let mut job = world.job("--gpu-memory 250M --grace 0");
    let mut puppet = job.cuda();
    let call = format!("cuMemAllocAsync @ {MIB} 0");
    assert_eq!(std::iter::from_fn(|| puppet.attempt(&call).ok()).count(), 64);
    assert_holds(&mut job, CONTEXT + 64 * MIB);
    assert_room(&mut puppet, 24 * MIB);
    assert_eq!(simulator(0)["peak_bytes"], 250 * MIB);
}

fn gaps_in_a_pool_are_not_taken_for_room(world: &World) {
    let mut job = world.job("--gpu-memory 1G");
    let mut puppet = job.cuda();
    let pool = keeping_pool(&mut puppet, PINNED, device(0));
    // Each step of the pool keeps one small buffer, so nearly all is idle and none can be trimmed.
    let mut pair = |_| [MIB, 31 * MIB].map(|bytes| take(&mut puppet, pool, bytes).unwrap())[1];
    for address in (0..24).map(&mut pair).collect::<Vec<_>>() {
        give(&mut puppet, address);
    }
    for bytes in [LARGE, 160 * MIB, 128 * MIB] {
        assert_eq!(take(&mut puppet, pool, bytes), Err(OUT_OF_MEMORY), "{bytes}");
        assert_holds(&mut job, CONTEXT + 768 * MIB);
    }
    assert!(take(&mut puppet, pool, 30 * MIB).is_ok(), "what fits in a gap is granted");
}

fn a_destroyed_pool_counts_while_its_buffers_live(world: &World) {
    let mut job = world.job(STRICT);
    let mut puppet = job.cuda();
    let pool = keeping_pool(&mut puppet, PINNED, device(0));
    let address = take(&mut puppet, pool, LARGE).unwrap();
    puppet.call(&format!("cuMemPoolDestroy {pool}"));
    assert_room(&mut puppet, GIB - CONTEXT - LARGE);
    give(&mut puppet, address);
    assert_room(&mut puppet, GIB - CONTEXT);
}

fn a_pool_or_a_stream_decides_the_gpu(world: &World) {
    let mut job = world.job("--gpu-memory 0=4G --gpu-memory 1=1G --grace 0");
    let mut puppet = job.puppet();
    puppet.start_cuda(1);
    let stream = puppet.call("cuStreamCreate @ 0")[0];
    puppet.start_cuda(0);
    let default = puppet.call("cuDeviceGetDefaultMemPool @ 1")[0];
    for pool in [default, keeping_pool(&mut puppet, PINNED, device(1))] {
        assert_eq!(take(&mut puppet, pool, GIB), Err(OUT_OF_MEMORY));
    }
    assert_eq!(puppet.attempt(&format!("cuMemAllocAsync @ {GIB} {stream}")), Err(OUT_OF_MEMORY));
    puppet.call(&format!("cuMemAllocAsync @ {LARGE} {stream}"));
    assert_eq!(puppet.call("cuCtxGetDevice @"), [0], "the current context is as it was");
    let used = [0, 1].map(|gpu| job.status()["gpus"][gpu]["used_bytes"].as_u64().unwrap());
    assert_eq!([used, [truth(0), truth(1)]], [[CONTEXT, CONTEXT + LARGE]; 2]);
}

fn graphs_share_their_memory(world: &World) {
    let mut job = world.job(STRICT);
    let mut puppet = job.cuda();
    let launches = [0, 1].map(|_| Graph::borrowing(&mut puppet, LARGE).launch(&mut puppet, 0));
    for launch in launches.iter().cycle().take(6) {
        puppet.call(launch);
        assert_holds(&mut job, CONTEXT + LARGE);
    }
    let all = puppet.alloc(GIB - CONTEXT).expect("idle graph memory is given back");
    assert_eq!(puppet.attempt(&launches[0]), Err(OUT_OF_MEMORY));
    puppet.free(all);
    puppet.call(&launches[0]);
    assert_eq!([job.figure("refusals"), job.figure("peak_bytes")], [1, GIB]);
}

fn what_a_graph_leaves_allocated_is_not_for_others(world: &World) {
    const FREE_ON_LAUNCH: u64 = 1;
    let mut job = world.job(STRICT);
    let mut puppet = job.cuda();
    let borrower = Graph::borrowing(&mut puppet, 640 * MIB).launch(&mut puppet, 0);
    puppet.call(&borrower);
    let keepers = [0, 1].map(|_| Graph::allocating(&mut puppet, 384 * MIB, 0));
    let launches = keepers.each_ref().map(|graph| graph.launch(&mut puppet, FREE_ON_LAUNCH));
    for launch in launches.iter().cycle().take(6) {
        puppet.call(launch);
    }
    assert_eq!(puppet.attempt(&borrower), Err(OUT_OF_MEMORY));
    assert_holds(&mut job, CONTEXT + 768 * MIB);
    for graph in keepers {
        puppet.free(graph.address);
    }
    puppet.call(&borrower);
}

fn a_captured_allocation_is_admitted_at_launch(world: &World) {
    let mut job = world.job(STRICT);
    let mut puppet = job.cuda();
    let (stream, plain) = (puppet.call("cuStreamCreate @ 0")[0], puppet.alloc(LARGE).unwrap());
    puppet.call(&format!("cuStreamBeginCapture_v2 {stream} 0"));
    // The two never live together.
    for _ in 0..2 {
        let address = puppet.call(&format!("cuMemAllocAsync @ {LARGE} {stream}"))[0];
        puppet.call(&format!("cuMemFreeAsync {address} {stream}"));
    }
    let graph = puppet.call(&format!("cuStreamEndCapture {stream} @"))[0];
    let executable = puppet.call(&format!("cuGraphInstantiate_v2 @ {graph} 0 0 0"))[0];
    let launch = format!("cuGraphLaunch {executable} {stream}");
    assert_eq!(puppet.attempt(&launch), Err(OUT_OF_MEMORY));
    puppet.free(plain);
    puppet.call(&launch);
    assert_holds(&mut job, CONTEXT + LARGE);
    puppet.call(&format!("cuGraphExecDestroy {executable}"));
    assert_room(&mut puppet, GIB - CONTEXT);
}

fn an_upload_is_admitted_like_a_launch(world: &World) {
    let mut job = world.job(STRICT);
    let mut puppet = job.cuda();
    for (bytes, outcome) in [(GIB, Err(OUT_OF_MEMORY)), (LARGE, Ok(()))] {
        for suffix in ["", "_ptsz"] {
            let launch = Graph::borrowing(&mut puppet, bytes).launch(&mut puppet, 0);
            let graph = Graph::borrowing(&mut puppet, bytes).handle;
            for call in [
                launch.replace("Launch", &format!("Upload{suffix}")),
                format!("cuGraphInstantiateWithParams{suffix} @ {graph} x{}", words(&[2, 0, 0, 0])),
            ] {
                assert_eq!(puppet.attempt(&call).map(drop), outcome, "{call}");
                assert_holds(&mut job, CONTEXT + outcome.map_or(0, |()| bytes));
                puppet.call("cuDeviceGraphMemTrim 0");
            }
        }
    }
}

fn a_child_graph_counts_for_its_parent(world: &World) {
    let mut job = world.job(STRICT);
    let mut puppet = job.cuda();
    let parent = Graph::allocating(&mut puppet, 256 * MIB, 0);
    let child = Graph::borrowing(&mut puppet, LARGE);
    let mut node = [0; 32];
    [node[0], node[2], node[3]] = [4, child.handle, 1];
    puppet.call(&format!("cuGraphAddNode @ {} 0 0 x{}", parent.handle, words(&node)));
    let launch = parent.launch(&mut puppet, 0);
    assert_eq!(puppet.attempt(&launch), Err(OUT_OF_MEMORY));
    assert_holds(&mut job, CONTEXT);
}
