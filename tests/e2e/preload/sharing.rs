//! Memory with more than one name: mapped, retained, exported, or opened by a peer. It counts once,
//! for its owner, and for as long as it lives.

use memwarden_tests::puppet::{Puppet, words};
use memwarden_tests::{CONTEXT, GIB, MIB, OUT_OF_MEMORY, truth};

use super::driver::{HOST, assert_holds, assert_room, device, map, physical};
use crate::harness::{Case, SIGNALLING_GATES, World, case};
use crate::machine::Need;

pub fn cases() -> Vec<Case> {
    let two_gpus = "--gpu 8G --gpu 8G";
    [
        case!(a_released_handle_is_charged_until_it_is_unmapped),
        case!(physical_memory_needs_no_context_and_names_its_gpu).simulating(two_gpus),
        case!(an_export_stays_its_owners).needs(Need::Nodes),
        case!(an_ipc_buffer_stays_its_owners),
        case!(peers_and_multicast_take_nothing_more).simulating(two_gpus),
    ]
    .map(|case| case.under(SIGNALLING_GATES))
    .into()
}

const STRICT: &str = "--gpu-memory 1G --grace 0";
const PIECE: u64 = 100 * MIB;

fn a_released_handle_is_charged_until_it_is_unmapped(world: &World) {
    let mut job = world.job(STRICT);
    let mut puppet = job.cuda();
    let handles = [0; 3].map(|_| puppet.call(&physical(PIECE, device(0)))[0]);
    let (start, again) =
        (map(&mut puppet, &handles, PIECE), map(&mut puppet, &handles[..1], PIECE));
    for handle in handles {
        puppet.call(&format!("cuMemRelease {handle}"));
    }
    let retained = puppet.call(&format!("cuMemRetainAllocationHandle @ {}", start + PIECE))[0];
    for (step, pieces) in [
        ("cuCtxSynchronize".into(), 3),
        (format!("cuMemUnmap {start} {}", 3 * PIECE), 2),
        (format!("cuMemUnmap {again} {PIECE}"), 1),
        (format!("cuMemRelease {retained}"), 0),
    ] {
        puppet.call(&step);
        assert_room(&mut puppet, GIB - CONTEXT - pieces * PIECE);
        assert_holds(&mut job, CONTEXT + pieces * PIECE);
        assert_eq!(job.figure("reported_bytes"), pieces * PIECE, "{step}");
    }
}

fn physical_memory_needs_no_context_and_names_its_gpu(world: &World) {
    let mut job = world.job("--gpu-memory 0=4G --gpu-memory 1=1G --grace 0");
    let mut puppet = job.puppet();
    puppet.call("cuInit 0");
    puppet.call(&physical(2 * GIB, HOST));
    puppet.call(&physical(GIB, device(1)));
    puppet.start_cuda(0);
    assert_eq!(puppet.attempt(&physical(2 * MIB, device(1))), Err(OUT_OF_MEMORY));
    assert_holds(&mut job, CONTEXT);
    assert_eq!([job.status()["gpus"][1]["used_bytes"].as_u64().unwrap(), truth(1)], [GIB; 2]);
}

/// Gives `importer` a copy of a descriptor of `owner`'s.
fn pass(owner: &Puppet, descriptor: u64, importer: &mut Puppet) -> u64 {
    let pidfd = importer.libc(&format!("syscall {} {} 0", libc::SYS_pidfd_open, owner.pid));
    importer.libc(&format!("syscall {} {pidfd} {descriptor} 0", libc::SYS_pidfd_getfd))
}

fn an_export_stays_its_owners(world: &World) {
    let _serve = world.serve();
    let (mut job, mut other) = (world.job(STRICT), world.job("--gpu-memory 200M --grace 0"));
    let (mut owner, mut importer) = (job.cuda(), other.cuda());
    let handle = owner.call(&physical(PIECE, device(0)))[0];
    let exported = owner.call(&format!("cuMemExportToShareableHandle @ {handle} 1 0"))[0];
    let copy = pass(&owner, exported, &mut importer);
    let twin = importer.call(&format!("cuMemImportFromShareableHandle @ {copy} 1"))[0];
    let address = map(&mut importer, &[twin], PIECE);
    owner.ask(&format!("close {exported}"));
    importer.ask(&format!("close {copy}"));
    assert_room(&mut importer, 200 * MIB - CONTEXT);

    let rest = owner.alloc(GIB - CONTEXT - PIECE).unwrap();
    owner.call(&format!("cuMemRelease {handle}"));
    assert_eq!(owner.alloc(2 * MIB), Err(OUT_OF_MEMORY), "the importer keeps it alive");
    assert_eq!([job.figure("used_bytes"), other.figure("used_bytes")], [GIB, CONTEXT]);
    importer.call(&format!("cuMemUnmap {address} {PIECE}"));
    importer.call(&format!("cuMemRelease {twin}"));
    owner.free(rest);
    assert_room(&mut owner, GIB - CONTEXT);
}

fn an_ipc_buffer_stays_its_owners(world: &World) {
    let mut job = world.job(STRICT);
    let (mut owner, mut guest) = (job.cuda(), job.cuda());
    let buffer = owner.alloc(5 * PIECE).unwrap();
    let handle = owner.call(&format!("cuIpcGetMemHandle @{} {buffer}", words(&[0; 8])));
    // A struct that is passed by value comes after the six registers.
    let by_value: Vec<_> = handle.iter().map(u64::to_string).collect();
    let opened =
        guest.call(&format!("cuIpcOpenMemHandle_v2 @ 1 0 0 0 0 {}", by_value.join(" ")))[0];
    assert_holds(&mut job, 2 * CONTEXT + 5 * PIECE);
    guest.call(&format!("cuIpcCloseMemHandle {opened}"));
    assert_room(&mut guest, GIB - 2 * CONTEXT - 5 * PIECE);
    owner.free(buffer);
    assert_room(&mut guest, GIB - 2 * CONTEXT);
}

/// As NCCL does it: memory on each GPU, open to the other, and bound into one multicast object.
fn peers_and_multicast_take_nothing_more(world: &World) {
    let mut job = world.job(STRICT);
    let mut puppet = job.puppet();
    puppet.start_cuda(1);
    let (peer, buffer) = (puppet.call("cuCtxGetCurrent @")[0], puppet.alloc(PIECE).unwrap());
    puppet.start_cuda(0);
    puppet.call(&format!("cuCtxEnablePeerAccess {peer} 0"));
    let team = puppet.call(&format!("cuMulticastCreate @ x{}", words(&[2, PIECE, 0, 0])))[0];
    for gpu in [0, 1] {
        let memory = puppet.call(&physical(PIECE, device(gpu)))[0];
        let address = map(&mut puppet, &[memory], PIECE);
        let access = words(&[device(1 - gpu), 3]);
        puppet.call(&format!("cuMemSetAccess {address} {PIECE} x{access} 1"));
        puppet.call(&format!("cuMulticastAddDevice {team} {gpu}"));
        puppet.call(&match gpu {
            0 => format!("cuMulticastBindAddr {team} 0 {address} {PIECE} 0"),
            _ => format!("cuMulticastBindMem_v2 {team} 1 0 {memory} 0 {PIECE} 0"),
        });
        puppet.call(&format!("cuMemUnmap {address} {PIECE}"));
        puppet.call(&format!("cuMemRelease {memory}"));
    }
    assert_holds(&mut job, CONTEXT + PIECE);
    assert_room(&mut puppet, GIB - CONTEXT - PIECE);
    assert_eq!(job.status()["gpus"][1]["used_bytes"], CONTEXT + 2 * PIECE);
    puppet.free(buffer);
    puppet.call(&format!("cuMemRelease {team}"));
    assert_room(&mut puppet, GIB - CONTEXT);
    assert_eq!(job.status()["gpus"][1]["used_bytes"], CONTEXT);
}
