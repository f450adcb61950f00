//! The preload's side of `--watch-pinned`, against a stand-in for the monitor that reads no event.

use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use memwarden_tests::puppet::{Puppet, words};
use memwarden_tests::{MIB, wait_until};

use super::pinned::{mapped, register};
use super::stand_in::{Request, StandIn, granted};
use crate::harness::{Case, World, case};
use crate::machine::Need;

pub fn cases() -> Vec<Case> {
    vec![
        case!(nothing_is_watched_unless_the_monitor_asks),
        case!(the_standby_frees_a_thread_that_the_monitor_leaves_waiting),
        case!(a_partly_registered_mapping_can_still_grow),
        case!(a_mapping_is_watched_until_its_last_range_goes),
        case!(a_new_monitor_is_told_everything_again),
        case!(where_the_call_is_forbidden_it_says_why).needs(Need::Root),
    ]
}

const WATCHES_PINNED: u64 = 1;
const WATCHING: u64 = 13;
const REGISTERED: u64 = 14;
const UNREGISTERED: u64 = 15;
const UNWATCHED: u64 = 16;
const UNMAPPED: u64 = 17;
const ALL: &[u64] = &[WATCHING, REGISTERED, UNREGISTERED, UNWATCHED, UNMAPPED];

fn start(flags: u64) -> (StandIn, Puppet) {
    let (monitor, mut puppet) =
        (StandIn::start(move |request| granted(request, flags)), StandIn::client());
    puppet.start_cuda(0);
    (monitor, puppet)
}

fn brief(requests: &[Request]) -> Vec<[u64; 3]> {
    requests.iter().map(|request| [request.kind, request.address, request.bytes]).collect()
}

fn threads(puppet: &Puppet) -> usize {
    std::fs::read_dir(format!("/proc/{}/task", puppet.pid)).unwrap().count()
}

fn is_watched(puppet: &Puppet) -> bool {
    let maps = std::fs::read_to_string(format!("/proc/{}/smaps", puppet.pid)).unwrap();
    maps.lines().any(|line| line.starts_with("VmFlags:") && line.contains(" uw"))
}

#[track_caller]
fn expect_event(monitor: &StandIn, address: u64, bytes: u64) {
    wait_until("the standby reports", || {
        brief(&monitor.take(&[UNMAPPED])).contains(&[UNMAPPED, address, bytes])
    });
}

fn nothing_is_watched_unless_the_monitor_asks(_: &World) {
    let (monitor, mut puppet) = start(0);
    let address = mapped(&mut puppet, MIB);
    puppet.call(&register(address, MIB));
    assert_eq!(
        (brief(&monitor.take(ALL)), threads(&puppet), is_watched(&puppet)),
        (vec![], 1, false)
    );
}

fn the_standby_frees_a_thread_that_the_monitor_leaves_waiting(_: &World) {
    let (monitor, mut puppet) = start(WATCHES_PINNED);
    assert_eq!(threads(&puppet), 1);
    let address = mapped(&mut puppet, 2 * MIB);
    puppet.call(&register(address, MIB));
    puppet.call(&register(address + MIB, MIB));
    let heard = monitor.take(ALL);
    assert_eq!(
        brief(&heard),
        [[WATCHING, 0, 0], [REGISTERED, address, MIB], [REGISTERED, address + MIB, MIB]]
    );
    let file = std::fs::read_link(format!(
        "/proc/self/fd/{}",
        heard[0].file.as_ref().unwrap().as_raw_fd()
    ));
    assert_eq!((file.unwrap().to_str(), threads(&puppet)), (Some("anon_inode:[userfaultfd]"), 2));

    assert_eq!(puppet.libc(&format!("madvise {address} 4096 {}", libc::MADV_DONTNEED)), 0);
    expect_event(&monitor, address, 4096);
    assert_eq!(puppet.libc(&format!("munmap {} {MIB}", address + MIB)), 0);
    expect_event(&monitor, address + MIB, MIB);

    // It takes none of the program's signals, and does not keep libc from reaching every thread.
    puppet.libc(&format!(
        "sigprocmask {} x{} 0",
        libc::SIG_BLOCK,
        words(&[1 << (libc::SIGUSR1 - 1); 16])
    ));
    puppet.signal(rustix::process::Signal::USR1);
    assert_eq!(puppet.libc(&format!("setuid {}", rustix::process::getuid().as_raw())), 0);
}

fn a_partly_registered_mapping_can_still_grow(_: &World) {
    let (monitor, mut puppet) = start(WATCHES_PINNED);
    let address = mapped(&mut puppet, 4 * MIB);
    puppet.call(&register(address + MIB + 100, 5000));
    assert!(is_watched(&puppet));
    let moved = puppet.libc(&format!(
        "mremap {address} {} {} {}",
        4 * MIB,
        400 * MIB,
        libc::MREMAP_MAYMOVE
    ));
    assert!(moved != u64::MAX && moved != address);
    expect_event(&monitor, address, 4 * MIB);
}

fn a_mapping_is_watched_until_its_last_range_goes(_: &World) {
    let (monitor, mut puppet) = start(WATCHES_PINNED);
    let address = mapped(&mut puppet, 2 * MIB);
    puppet.call(&register(address, MIB));
    puppet.call(&register(address + MIB, MIB));
    monitor.take(ALL);
    puppet.call(&format!("cuMemHostUnregister {address}"));
    assert!(is_watched(&puppet));
    puppet.call("cuDevicePrimaryCtxReset_v2 0");
    assert!(!is_watched(&puppet));
    assert_eq!(
        brief(&monitor.take(ALL)),
        [[UNREGISTERED, address, 0], [UNREGISTERED, address + MIB, 0]]
    );
}

fn a_new_monitor_is_told_everything_again(_: &World) {
    static HANGS_UP: AtomicBool = AtomicBool::new(false);
    let monitor = StandIn::start(|request| {
        let hangs_up = request.sequence != 0 && HANGS_UP.swap(false, SeqCst);
        if hangs_up { Vec::new() } else { granted(request, WATCHES_PINNED) }
    });
    let mut puppet = StandIn::client();
    puppet.start_cuda(0);
    let address = mapped(&mut puppet, 2 * MIB);
    puppet.call(&register(address, MIB));
    puppet.call(&register(address + MIB, MIB));
    let first = brief(&monitor.take(ALL));
    HANGS_UP.store(true, SeqCst);
    puppet.info();
    let second = monitor.take(ALL);
    assert_eq!((brief(&second), second[0].file.is_some(), threads(&puppet)), (first, true, 2));
}

fn where_the_call_is_forbidden_it_says_why(_: &World) {
    let (monitor, mut puppet) = start(WATCHES_PINNED);
    // As a container's seccomp profile does: load the number, compare, and fail or allow.
    let call = libc::SYS_userfaultfd.unsigned_abs();
    let filter =
        words(&[0x20, call << 32 | 0x0100_0015, 0x0005_0001 << 32 | 6, 0x7fff_0000 << 32 | 6]);
    let place = puppet.libc("malloc 32");
    puppet.libc(&format!("memcpy {place} x{filter} 32"));
    assert_eq!(
        puppet.libc(&format!("prctl {} 2 x{}", libc::PR_SET_SECCOMP, words(&[4, place]))),
        0
    );
    // Root could open the device instead.
    puppet.libc("setuid 65534");
    let address = mapped(&mut puppet, MIB);
    puppet.call(&register(address, MIB));
    let expected =
        [[WATCHING, 0, 0], [REGISTERED, address, MIB], [UNWATCHED, address, libc::EPERM as u64]];
    assert_eq!((brief(&monitor.take(ALL)), threads(&puppet)), (expected.into(), 1));
}
