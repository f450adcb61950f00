//! What the preload tells the monitor, and what it makes of nonsense in return.

use std::os::unix::fs::FileExt;
use std::process::Command;
use std::time::Duration;

use memwarden_tests::{GIB, MIB, OUT_OF_MEMORY, PATIENCE, output, run_dir};

use super::driver::{array, device, physical};
use super::stand_in::{StandIn, granted};
use crate::harness::{Case, World, case};

pub fn cases() -> Vec<Case> {
    vec![
        case!(each_large_allocation_and_its_free_are_reported_alike).simulating("--gpu 1G"),
        case!(a_busy_monitor_is_waited_for_and_a_silent_one_is_not),
        case!(random_replies_and_a_scribbled_page_crash_nothing),
    ]
}

const ALLOCATED: u64 = 9;
const FREED: u64 = 10;
const CARD_FULL: u64 = 18;

fn each_large_allocation_and_its_free_are_reported_alike(_: &World) {
    let monitor = StandIn::start(|request| granted(request, 0));
    let mut puppet = StandIn::client();
    puppet.start_cuda(0);
    puppet.alloc(MIB).unwrap();
    puppet.alloc(3 * MIB).unwrap();
    puppet.call(&array(1024, 1024));
    puppet.call(&format!("cuMemAllocHost_v2 @ {}", 5 * MIB));
    let handle = puppet.call(&physical(6 * MIB, device(0)))[0];
    let pooled = puppet.call(&format!("cuMemAllocAsync @ {} 0", 7 * MIB))[0];
    assert_eq!(puppet.alloc(GIB), Err(OUT_OF_MEMORY));
    puppet.call(&format!("cuMemRelease {handle}"));
    puppet.call(&format!("cuMemFreeAsync {pooled} 0"));
    // It ends with a question, so every record has arrived when it returns.
    puppet.call("cuDevicePrimaryCtxReset_v2 0");
    let sizes = |kind| {
        let mut sizes: Vec<_> =
            monitor.take(&[kind]).iter().map(|record| record.bytes / MIB).collect();
        sizes.sort_unstable();
        sizes
    };
    assert_eq!([sizes(ALLOCATED), sizes(FREED)], [[3, 4, 5, 6, 7]; 2]);
    assert_eq!(sizes(CARD_FULL), [1024]);
}

fn a_busy_monitor_is_waited_for_and_a_silent_one_is_not(_: &World) {
    const BUSY: u64 = 200 * MIB;
    const SILENT: u64 = 400 * MIB;
    StandIn::start(|request| {
        if request.bytes == BUSY && request.sequence != 0 {
            // Longer than a process waits for one that shows no sign of life.
            for _ in 0..14 {
                output(Command::new("touch").arg(run_dir().join("clients/socket")));
                std::thread::sleep(Duration::from_millis(500));
            }
        } else if request.bytes == SILENT {
            std::thread::sleep(PATIENCE * 2);
        }
        let mut reply = granted(request, 0);
        reply[16..24].copy_from_slice(&GIB.to_le_bytes());
        reply
    });
    let mut puppet = StandIn::client();
    puppet.start_cuda(0);
    assert!(puppet.alloc(BUSY).is_ok());
    assert_eq!(puppet.alloc(SILENT), Err(OUT_OF_MEMORY));
}

fn random_replies_and_a_scribbled_page_crash_nothing(_: &World) {
    let (mut random, mut page) = (fastrand::Rng::with_seed(1), None);
    StandIn::start(move |request| {
        let mut word =
            || [0, 1, 1, 2, 3, u64::MAX, random.u64(..), random.u64(..GIB)][random.usize(..8)];
        let mut reply = [request.sequence, word(), word(), word(), word(), word()]
            .map(u64::to_le_bytes)
            .concat();
        let scribble = word().to_le_bytes();
        if let (1, Some(file)) = (request.kind, &request.file) {
            page = Some(std::fs::File::from(file.try_clone().unwrap()));
        }
        page.as_ref().unwrap().write_all_at(&scribble, 8 * random.u64(..48)).unwrap();
        reply.truncate(if random.u8(..20) == 0 { random.usize(..40) } else { 48 });
        reply
    });
    let mut puppet = StandIn::client();
    assert!((0..100).any(|_| puppet.start_cuda(0) == 0));
    let mut statuses = std::collections::BTreeSet::new();
    for _ in 0..200 {
        for (call, free) in [
            (format!("cuMemAlloc_v2 @ {}", 200 * MIB), "cuMemFree_v2"),
            ("cuMemAlloc_v2 @ 4096".into(), "cuMemFree_v2"),
            (format!("cuMemAllocAsync @ {} 0", 40 * MIB), "cuMemFreeAsync"),
            ("cuMemAllocHost_v2 @ 4096".into(), "cuMemFreeHost"),
        ] {
            let outcome =
                puppet.attempt(&call).map(|made| puppet.call(&format!("{free} {made} 0")));
            statuses.insert(outcome.err());
        }
        let [free, total] = puppet.info();
        assert!(free <= total && total <= 80 * GIB);
    }
    assert_eq!(statuses, [None, Some(OUT_OF_MEMORY)].into());
}
