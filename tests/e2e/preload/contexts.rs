//! Every way to make and end a context, and what goes with it.

use memwarden_tests::puppet::Puppet;
use memwarden_tests::{CONTEXT, GIB, MIB, OUT_OF_MEMORY};

use super::driver::{array, assert_holds, assert_room, device, physical};
use crate::harness::{Case, SIGNALLING_GATES, World, case};
use crate::machine::{Need, checkout};

pub fn cases() -> Vec<Case> {
    [
        case!(each_way_to_make_one_is_refused_when_it_does_not_fit),
        case!(each_way_to_end_one_refunds_its_buffers),
        case!(a_context_takes_only_its_own_with_it),
        case!(small_buffers_go_with_their_own_context),
        case!(small_buffers_in_an_unseen_context_go_to_its_gpu)
            .simulating("--gpu 8G --gpu 8G")
            .needs(Need::Program("python3")),
    ]
    .map(|case| case.under(SIGNALLING_GATES))
    .into()
}

const RETAIN: &str = "cuDevicePrimaryCtxRetain @ 0";
const GREEN: &str = "cuGreenCtxCreate @ 0 0 1";

/// The call that makes one, and the call that ends it. `{}` stands for its handle.
const LIVES: &[(&str, &str)] = &[
    ("cuCtxCreate @ 0 0", "cuCtxDestroy {}"),
    ("cuCtxCreate_v2 @ 0 0", "cuCtxDestroy_v2 {}"),
    ("cuCtxCreate_v3 @ 0 0 0 0", "cuCtxDetach {}"),
    ("cuCtxCreate_v4 @ 0 0 0", "cuCtxDestroy_v2 {}"),
    ("cuGLCtxCreate_v2 @ 0 0", "cuCtxDestroy_v2 {}"),
    ("cuVDPAUCtxCreate_v2 @ 0 0 0 0", "cuCtxDestroy_v2 {}"),
    (GREEN, "cuGreenCtxDestroy {}"),
    (RETAIN, "cuDevicePrimaryCtxRelease 0"),
    (RETAIN, "cuDevicePrimaryCtxRelease_v2 0"),
    (RETAIN, "cuDevicePrimaryCtxReset 0"),
    (RETAIN, "cuDevicePrimaryCtxReset_v2 0"),
];

fn each_way_to_make_one_is_refused_when_it_does_not_fit(world: &World) {
    let mut job = world.job("--gpu-memory 300M --grace 0");
    let (_first, mut second) = (job.cuda(), job.puppet());
    second.call("cuInit 0");
    for (make, _) in LIVES {
        assert_eq!(second.attempt(make), Err(OUT_OF_MEMORY), "{make}");
    }
    assert_holds(&mut job, CONTEXT);
}

/// Takes 300 MiB of video memory in three ways, and some managed memory.
fn furnish(puppet: &mut Puppet) {
    puppet.alloc(198 * MIB).unwrap();
    puppet.alloc(1024).unwrap();
    puppet.call(&array(16384, 1600));
    puppet.call("cuMemAllocManaged @ 4096 1");
}

fn each_way_to_end_one_refunds_its_buffers(world: &World) {
    let mut job = world.job("--gpu-memory 1G --grace 0");
    let (mut sibling, mut puppet) = (job.cuda(), job.puppet());
    puppet.call("cuInit 0");
    for (make, end) in LIVES {
        let made = puppet.call(make)[0];
        let context = if *make == GREEN {
            puppet.call(&format!("cuCtxFromGreenCtx @ {made}"))[0]
        } else {
            made
        };
        puppet.call(&format!("cuCtxSetCurrent {context}"));
        furnish(&mut puppet);
        assert_eq!(job.figure("used_bytes"), 2 * CONTEXT + 302 * MIB, "{make}");
        puppet.call(&end.replace("{}", &made.to_string()));
        assert_room(&mut sibling, GIB - CONTEXT);
        assert_holds(&mut job, CONTEXT);
    }
}

fn a_context_takes_only_its_own_with_it(world: &World) {
    let mut job = world.job("--gpu-memory 2G --grace 0");
    let mut puppet = job.cuda();
    puppet.call(RETAIN);
    furnish(&mut puppet);
    puppet.call(&physical(100 * MIB, device(0)));
    puppet.call(&format!("cuMemAllocAsync @ {} 0", 64 * MIB));
    let second = puppet.call("cuCtxCreate_v2 @ 0 0")[0];
    puppet.alloc(50 * MIB).unwrap();

    puppet.call("cuDevicePrimaryCtxRelease_v2 0");
    assert_room(&mut puppet, 2 * GIB - 2 * CONTEXT - 516 * MIB);
    puppet.call("cuDevicePrimaryCtxRelease_v2 0");
    assert_holds(&mut job, CONTEXT + 214 * MIB);
    assert_eq!(job.figure("reported_bytes"), 214 * MIB);
    puppet.call(&format!("cuCtxDestroy_v2 {second}"));
    assert_holds(&mut job, 164 * MIB);
}

fn small_buffers_go_with_their_own_context(world: &World) {
    let mut job = world.job("--gpu-memory 1G --grace 0");
    let mut puppet = job.cuda();
    let first = puppet.alloc(512).unwrap();
    puppet.alloc(512).unwrap();
    let second = puppet.call("cuCtxCreate_v2 @ 0 0")[0];
    for _ in 0..5 {
        puppet.alloc(MIB).unwrap();
    }
    puppet.free(first);
    assert_eq!(job.figure("reported_bytes"), 8 * MIB);
    puppet.call(&format!("cuCtxDestroy_v2 {second}"));
    assert_eq!(job.figure("reported_bytes"), 2 * MIB);
    puppet.call("cuCtxSetCurrent 0");
    assert_eq!(puppet.alloc(512), Err(201), "with no context, the driver's own error");
    puppet.call("cuDevicePrimaryCtxReset_v2 0");
    assert_eq!(job.figure("reported_bytes"), 0);
}

fn small_buffers_in_an_unseen_context_go_to_its_gpu(world: &World) {
    let mut job = world.job("--gpu-memory 0=1G --gpu-memory 1=164M");
    let script = checkout().join("tests/python/unseen_context.py");
    let (code, said) = job.shell(&format!("python3 '{}'", script.display()));
    assert_eq!(code, 0, "{}", job.stderr());
    assert!(said.starts_with("2 "), "{said}");
    let gpus = job.finish().0["tenants"][0]["gpus"].take();
    assert_eq!([0, 1].map(|gpu| gpus[gpu]["refusals"].as_u64().unwrap()), [0, 1]);
    assert_eq!(gpus[0]["peak_bytes"], CONTEXT + 2 * MIB);
}
