//! What a program may do to itself, with the preload in it, and come to no harm.

use memwarden_tests::job::Job;
use memwarden_tests::puppet::{Puppet, words};
use memwarden_tests::{CONTEXT, GIB, MIB, OUT_OF_MEMORY, preload};

use super::driver::{assert_room, text};
use super::views::by_nvml;
use crate::harness::{Case, World, case};
use crate::machine::Need;

pub fn cases() -> Vec<Case> {
    vec![
        case!(its_descriptors_may_be_closed_and_reused).needs(Need::Root),
        case!(a_fork_child_has_no_part_in_its_parents_lease),
        case!(setuid_before_or_after_the_first_call_keeps_the_limit).needs(Need::Root),
        case!(no_descriptor_or_file_size_to_spare_is_a_refusal_for_now),
        case!(a_dead_monitor_or_reader_raises_no_sigpipe),
        case!(no_code_page_is_written),
    ]
}

/// The numbers of the page's and the socket's descriptors.
const OURS: [u64; 2] = [56, 57];

fn target(puppet: &Puppet, descriptor: u64) -> String {
    std::fs::read_link(format!("/proc/{}/fd/{descriptor}", puppet.pid))
        .unwrap()
        .display()
        .to_string()
}

fn its_descriptors_may_be_closed_and_reused(world: &World) {
    let mut job = world.job("--gpu-memory 1G");
    let mut puppet = job.cuda();
    let held = puppet.alloc(100 * MIB).unwrap();
    assert!(
        target(&puppet, OURS[0]).contains("memwarden-page")
            && target(&puppet, OURS[1]).contains("socket:")
    );
    let pair = puppet
        .ask(&format!("libc socketpair 1 {} 0 @", libc::SOCK_SEQPACKET | libc::SOCK_NONBLOCK))[1];
    for descriptor in OURS {
        puppet.libc(&format!("dup2 {} {descriptor}", pair >> 32));
    }
    let reused = target(&puppet, OURS[1]);
    assert_room(&mut puppet, GIB - CONTEXT - 100 * MIB);
    puppet.free(held);
    assert_room(&mut puppet, GIB - CONTEXT);
    assert_eq!(
        puppet.libc(&format!("read {} @ 8", pair & 0xffff)),
        u64::MAX,
        "something was written"
    );
    assert_eq!(OURS.map(|descriptor| target(&puppet, descriptor)), [reused.as_str(); 2]);
}

fn a_fork_child_has_no_part_in_its_parents_lease(world: &World) {
    let mut job = world.job("--gpu-memory 1G");
    let mut parent = job.cuda();
    let buffer = parent.alloc(100 * MIB).unwrap();
    let mut child = job.next_of(&mut parent, "fork");
    assert_eq!(child.attempt(&format!("cuMemFree_v2 {buffer}")), Err(3), "the driver's own error");
    assert_eq!(by_nvml(&mut child), [GIB - CONTEXT - 100 * MIB, GIB]);
    assert_ne!(target(&child, OURS[1]), target(&parent, OURS[1]));
    drop(child);
    assert_room(&mut parent, GIB - CONTEXT - 100 * MIB);
}

fn setuid_before_or_after_the_first_call_keeps_the_limit(world: &World) {
    let mut job = world.job("--gpu-memory 1G");
    let mut puppets = [job.puppet(), job.cuda()];
    for puppet in &mut puppets {
        assert_eq!(puppet.libc("setuid 65534"), 0);
        assert_eq!(puppet.start_cuda(0), 0);
    }
    for puppet in &mut puppets {
        assert_room(puppet, GIB - 2 * CONTEXT);
    }
}

fn no_descriptor_or_file_size_to_spare_is_a_refusal_for_now(world: &World) {
    let mut job = world.job("--gpu-memory 1G");
    for resource in [libc::RLIMIT_NOFILE, libc::RLIMIT_FSIZE] {
        let mut puppet = job.puppet();
        puppet.call("cuInit 0");
        let before = puppet.ask(&format!("libc getrlimit {resource} @{}", words(&[0, 0])));
        puppet.libc(&format!("setrlimit {resource} x{}", words(&[0, before[2]])));
        assert_eq!(puppet.start_cuda(0), OUT_OF_MEMORY);
        puppet.libc(&format!("setrlimit {resource} x{}", words(&before[1..])));
        assert_eq!(puppet.start_cuda(0), 0);
        assert_room(&mut puppet, GIB - CONTEXT);
    }
}

/// Rust's runtime has the puppet ignore it.
fn heed_sigpipe(puppet: &mut Puppet) {
    puppet.libc(&format!("signal {} {}", libc::SIGPIPE, libc::SIG_DFL));
}

fn a_dead_monitor_or_reader_raises_no_sigpipe(world: &World) {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut alone = Puppet::spawn(|command| {
        command.env("LD_PRELOAD", preload()).env("CUDA_DEVICE_MEMORY_LIMIT", "1g").stderr(writer)
    });
    heed_sigpipe(&mut alone);
    assert_eq!((alone.start_cuda(0), alone.alloc(GIB)), (0, Err(OUT_OF_MEMORY)));

    let serve = world.serve();
    let mut job: Job = world.job("--gpu-memory 1G");
    let mut puppet = job.cuda();
    heed_sigpipe(&mut puppet);
    let buffer = puppet.alloc(100 * MIB).unwrap();
    drop(serve);
    puppet.free(buffer);
    assert!(puppet.alloc(100 * MIB).is_ok(), "it spends its lease");
    assert_eq!(puppet.info(), [GIB - CONTEXT - 100 * MIB, GIB]);
}

/// A page of a file that a process has written to shows as anonymous memory.
fn no_code_page_is_written(world: &World) {
    let mut job = world.job("--gpu-memory 1G");
    let mut puppet = job.cuda();
    assert_room(&mut puppet, GIB - CONTEXT);
    by_nvml(&mut puppet);
    puppet.call(&format!("cuGetProcAddress {} @ 12000 0", text("cuMemAlloc")));
    let maps = std::fs::read_to_string(format!("/proc/{}/smaps", puppet.pid)).unwrap();
    let (mut code, mut checked) = (None, Vec::new());
    for line in maps.lines() {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            [range, rights, ..] if range.contains('-') => {
                assert!(!rights.contains("wx"), "{line}");
                code = rights.contains('x').then_some(line);
            }
            ["Anonymous:", size, _] => {
                checked.extend(code.inspect(|code| assert_eq!(size, "0", "{code}")));
            }
            _ => {}
        }
    }
    for library in ["libmemwarden", "libcuda.so", "libc.so"] {
        assert!(checked.iter().any(|line| line.contains(library)), "{checked:#?}");
    }
}
