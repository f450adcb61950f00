//! Every way to get memory, against the simulator's own count.

use memwarden_tests::puppet::{Puppet, words};
use memwarden_tests::{CONTEXT, GIB, MIB, OUT_OF_MEMORY, simulator, truth};

use super::driver::{
    Graph, MANAGED, PINNED, array, assert_holds, assert_room, device, image, keeping_pool, physical,
};
use super::programs::{compile, simulated};
use crate::harness::{Case, EVERY_GATE, SIGNALLING_GATES, World, case};
use crate::machine::Need;

pub fn cases() -> Vec<Case> {
    vec![
        case!(each_stops_at_the_limit_of_its_own_gpu)
            .under(EVERY_GATE)
            .simulating("--gpu 8G --gpu 8G"),
        case!(one_of_eight_wins_by_each)
            .under(SIGNALLING_GATES)
            .simulating("--context 2M --delay 3000"),
        case!(one_of_eight_threads_wins_and_a_modest_one_always_does).needs(Need::Program("cc")),
        case!(absurd_sizes_are_refused_and_wrap_nothing),
        case!(what_the_driver_rejects_gets_its_error_and_no_charge),
        case!(a_context_a_module_and_an_array_all_count)
            .under(SIGNALLING_GATES)
            .simulating("--context 300M"),
        case!(scattered_small_arrays_stop_at_the_limit).under(SIGNALLING_GATES),
        case!(a_library_counts_once_it_takes_memory).under(SIGNALLING_GATES),
    ]
}

/// A name, the call that frees, and what prepares the call that takes some bytes on a device. That
/// also gives the key to free by, unless the call itself will.
type Way = (&'static str, &'static str, fn(&mut Puppet, u64, u64) -> (String, Option<u64>));

fn narrow_array(call: &str, fields: &[u64]) -> (String, Option<u64>) {
    let pairs: Vec<_> = fields.chunks(2).map(|pair| pair[1] << 32 | pair[0]).collect();
    (format!("{call} @ x{}", words(&pairs)), None)
}

fn volume(bytes: u64) -> String {
    words(&[4096, bytes >> 16, 4, 1 << 32 | 0x20, 0])
}

fn from_pool(
    puppet: &mut Puppet,
    suffix: &str,
    bytes: u64,
    sort: u64,
    location: u64,
) -> (String, Option<u64>) {
    let pool = keeping_pool(puppet, sort, location);
    (format!("cuMemAllocFromPoolAsync{suffix} @ {bytes} {pool} 0"), None)
}

const FREE: &str = "cuMemFree_v2";

const WAYS: &[Way] = &[
    ("plain", FREE, |_, bytes, _| (format!("cuMemAlloc_v2 @ {bytes}"), None)),
    ("plain, 32-bit", "cuMemFree", |_, bytes, _| (format!("cuMemAlloc @ {bytes}"), None)),
    ("4 bytes wide", FREE, |_, bytes, _| {
        (format!("cuMemAllocPitch_v2 @ @ 4 {} 4", bytes / 512), None)
    }),
    ("pitched, 32-bit", "cuMemFree", |_, bytes, _| {
        (format!("cuMemAllocPitch @ @ 1000 {} 4", bytes / 1024), None)
    }),
    ("managed", FREE, |_, bytes, _| (format!("cuMemAllocManaged @ {bytes} 1"), None)),
    ("managed pool", "cuMemFreeAsync", |p, bytes, gpu| {
        from_pool(p, "", bytes, MANAGED, device(gpu))
    }),
    ("managed pool of no device", FREE, |puppet, bytes, _| {
        let pool = puppet.call(&format!("cuMemGetDefaultMemPool @ x{} {MANAGED}", words(&[0])))[0];
        (format!("cuMemAllocFromPoolAsync @ {bytes} {pool} 0"), None)
    }),
    ("async", "cuMemFreeAsync", |_, bytes, _| (format!("cuMemAllocAsync @ {bytes} 0"), None)),
    ("async, per thread", "cuMemFreeAsync_ptsz", |_, bytes, _| {
        (format!("cuMemAllocAsync_ptsz @ {bytes} 0"), None)
    }),
    ("pool", "cuMemFreeAsync", |p, bytes, gpu| from_pool(p, "", bytes, PINNED, device(gpu))),
    ("pool, per thread", FREE, |p, bytes, gpu| from_pool(p, "_ptsz", bytes, PINNED, device(gpu))),
    ("physical", "cuMemRelease", |_, bytes, gpu| (physical(bytes, device(gpu)), None)),
    ("array", "cuArrayDestroy", |_, bytes, _| (array(16384, bytes >> 16), None)),
    ("array, one wide", "cuArrayDestroy", |_, bytes, _| (array(1, bytes / 64), None)),
    ("array, 32-bit", "cuArrayDestroy", |_, bytes, _| {
        narrow_array("cuArrayCreate", &[16384, bytes >> 16, 0x10, 2])
    }),
    ("volume", "cuArrayDestroy", |_, bytes, _| {
        (format!("cuArray3DCreate_v2 @ x{}", volume(bytes)), None)
    }),
    ("volume, 32-bit", "cuArrayDestroy", |_, bytes, _| {
        narrow_array("cuArray3DCreate", &[4096, bytes >> 16, 4, 0x01, 4, 0])
    }),
    ("mipmap", "cuMipmappedArrayDestroy", |_, bytes, _| {
        (format!("cuMipmappedArrayCreate @ x{} 3", volume(bytes)), None)
    }),
    ("graph", FREE, |puppet, bytes, gpu| {
        let graph = Graph::allocating(puppet, bytes, gpu);
        (graph.launch(puppet, 0), Some(graph.address))
    }),
    ("graph, per thread", "cuMemFreeAsync", |puppet, bytes, gpu| {
        let graph = Graph::allocating(puppet, bytes, gpu);
        (graph.launch(puppet, 0).replacen(' ', "_ptsz ", 1), Some(graph.address))
    }),
];

fn each_stops_at_the_limit_of_its_own_gpu(world: &World) {
    const PIECE: u64 = 256 * MIB;
    let mut job = world.job("--gpu-memory 0=4G --gpu-memory 1=1G --grace 0");
    let mut puppet = job.puppet();
    assert_eq!(puppet.start_cuda(1), 0);
    for (name, free, prepare) in WAYS {
        let (mut keys, mut before) = (Vec::new(), 0);
        let error = loop {
            let (call, key) = prepare(&mut puppet, PIECE, 1);
            before = if keys.len() < 2 { before } else { truth(1) };
            match puppet.attempt(&call) {
                Ok(made) if keys.len() < 4 => keys.push(key.unwrap_or(made)),
                outcome => break outcome,
            }
        };
        // A mipmap's lower levels add a seventh.
        let (fits, unseen) = (3 - usize::from(*name == "mipmap"), name.starts_with("managed"));
        assert_eq!((error, keys.len()), (Err(OUT_OF_MEMORY), fits), "{name}");
        assert_eq!(truth(1), before, "{name}: the refusal left something behind");
        let used = job.status()["gpus"][1]["used_bytes"].as_u64().unwrap();
        if unseen {
            // A mapping that is not aligned to a block lies in one more.
            assert!((0..=6 * MIB).contains(&(used - truth(1) - 3 * PIECE)), "{name}: {used}");
        } else {
            assert_eq!(used, truth(1), "{name}");
        }
        for key in keys {
            puppet.call(&format!("{free} {key} 0"));
        }
        assert_room(&mut puppet, GIB - CONTEXT);
    }
    assert_eq!([&simulator(0)["peak_bytes"], &simulator(1)["peak_bytes"]], [0, GIB]);
    assert_eq!(job.status()["breaches"], 0);
}

fn one_of_eight_wins_by_each(world: &World) {
    let mut job = world.job("--gpu-memory 1G --grace 0");
    let mut puppets: Vec<_> = (0..8).map(|_| job.cuda()).collect();
    for (name, free, prepare) in WAYS {
        let calls: Vec<_> =
            puppets.iter_mut().map(|puppet| prepare(puppet, 608 * MIB, 0)).collect();
        for (puppet, (call, _)) in puppets.iter_mut().zip(&calls) {
            puppet.tell(&format!("call {call}"));
        }
        let replies: Vec<_> = puppets.iter_mut().map(|puppet| puppet.reply().unwrap()).collect();
        let mut statuses: Vec<_> = replies.iter().map(|reply| reply[0]).collect();
        let winner = statuses.iter().position(|status| *status == 0);
        statuses.sort_unstable();
        assert_eq!(statuses, [0, 2, 2, 2, 2, 2, 2, 2], "{name}");
        let winner = winner.unwrap();
        let key = calls[winner].1.unwrap_or_else(|| replies[winner][1]);
        puppets[winner].call(&format!("{free} {key} 0"));
        // Only its own process can empty a pool.
        assert_room(&mut puppets[winner], GIB - 16 * MIB);
    }
    assert_eq!(simulator(0)["peak_bytes"], GIB);
}

fn one_of_eight_threads_wins_and_a_modest_one_always_does(world: &World) {
    compile("race.c", "race", &format!("-pthread {}/libcuda.so.1", simulated()));
    assert_eq!(world.job("--gpu-memory 1G").shell("./race"), (0, "2 GiB: 2\n".into()));
}

fn absurd_sizes_are_refused_and_wrap_nothing(world: &World) {
    let mut job = world.job("--gpu-memory 1G");
    let mut puppet = job.cuda();
    for bytes in [u64::MAX, u64::MAX - 2 * MIB + 1, 1 << 63, 1 << 44] {
        for call in [
            format!("cuMemAlloc_v2 @ {bytes}"),
            format!("cuMemAllocManaged @ {bytes} 1"),
            format!("cuMemAllocPitch_v2 @ @ {bytes} {bytes} 4"),
            format!("cuMemAllocAsync @ {bytes} 0"),
            physical(bytes, device(0)),
            array(bytes, bytes),
        ] {
            assert_eq!(puppet.attempt(&call), Err(OUT_OF_MEMORY), "{call}");
        }
    }
    assert_room(&mut puppet, GIB - CONTEXT);
}

fn what_the_driver_rejects_gets_its_error_and_no_charge(world: &World) {
    let mut job = world.job("--gpu-memory 1G");
    let (mut preloaded, mut bare) = (job.cuda(), Puppet::spawn(|command| command));
    bare.start_cuda(0);
    for call in [
        "cuMemAlloc_v2 0 4096",
        "cuMemAlloc_v2 @ 0",
        "cuMemAllocManaged @ 104857600 77",
        "cuMemAllocPitch_v2 @ 0 4 4 4",
        "cuMemAllocPitch_v2 @ @ 4096 4096 3",
        "cuMemAllocAsync @ 4096 12345",
        "cuMemAllocFromPoolAsync @ 4096 12345 0",
        "cuMemCreate @ 2097152 0 0",
        &physical(3 * MIB, device(0)),
        &physical(2 * MIB, device(7)),
        "cuArrayCreate_v2 @ 0",
        "cuMemFree_v2 123456",
        "cuMemFreeAsync 123456 0",
        "cuMemFreeHost 123456",
        "cuMemHostRegister_v2 4096 4096 0",
        "cuMemHostUnregister 4096",
        "cuMemRelease 123456",
        "cuMemUnmap 2097152 2097152",
        "cuMemPoolDestroy 123456",
        "cuArrayDestroy 123456",
        "cuCtxCreate_v2 @ 0 7",
        "cuCtxCreate_v2 @ 4096 0",
        "cuCtxDestroy_v2 123456",
        "cuDevicePrimaryCtxRelease_v2 4294967295",
        "cuGraphInstantiateWithFlags @ 123456 0",
        "cuGraphLaunch 123456 0",
    ] {
        let expected = bare.attempt(call);
        assert!(expected.is_err(), "{call}");
        assert_eq!(preloaded.attempt(call), expected, "{call}");
    }
    assert_eq!(job.figure("refusals"), 0);
    assert_room(&mut preloaded, GIB - CONTEXT);
}

fn a_context_a_module_and_an_array_all_count(world: &World) {
    let mut job = world.job("--gpu-memory 1000M");
    let mut puppet = job.cuda();
    puppet.call(&array(16384, 4800));
    let module = puppet.call(&format!("cuModuleLoadData @ {}", image(300 * MIB)))[0];
    assert_eq!(puppet.alloc(250 * MIB), Err(OUT_OF_MEMORY));
    assert_holds(&mut job, 900 * MIB);
    puppet.call(&format!("cuModuleUnload {module}"));
    assert_room(&mut puppet, 400 * MIB);
}

fn scattered_small_arrays_stop_at_the_limit(world: &World) {
    let mut job = world.job("--gpu-memory 200M");
    let mut puppet = job.cuda();
    // Eight fill a block, and one of the eight stays.
    let arrays: Vec<_> = std::iter::from_fn(|| puppet.attempt(&array(256, 256)).ok()).collect();
    assert_holds(&mut job, 200 * MIB);
    for array in arrays.chunks(8).flat_map(|block| &block[1..]) {
        puppet.call(&format!("cuArrayDestroy {array}"));
    }
    assert_eq!(puppet.alloc(2 * MIB), Err(OUT_OF_MEMORY));
    assert_holds(&mut job, 200 * MIB);
}

fn a_library_counts_once_it_takes_memory(world: &World) {
    let mut job = world.job("--gpu-memory 1G");
    let mut puppet = job.cuda();
    let library = puppet.call(&format!("cuLibraryLoadData @ {} 0 0 0 0 0 0", image(200 * MIB)))[0];
    assert_holds(&mut job, CONTEXT);
    puppet.call(&format!("cuLibraryGetModule @ {library}"));
    assert_holds(&mut job, CONTEXT + 200 * MIB);
    assert_room(&mut puppet, GIB - CONTEXT - 200 * MIB);
    puppet.call(&format!("cuLibraryUnload {library}"));
    assert_room(&mut puppet, GIB - CONTEXT);
}
