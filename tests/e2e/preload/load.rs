//! Nobody waits for a sibling: not for a dead one, a stopped one, or three hundred that start.

use std::time::Duration;

use memwarden_tests::puppet::Puppet;
use memwarden_tests::{GIB, MIB, simulator, truth};
use rustix::process::Signal;

use super::driver::{assert_holds, assert_room};
use crate::harness::{Case, World, case};

pub fn cases() -> Vec<Case> {
    vec![
        case!(a_thousand_kills_and_stops_hold_nobody_up).simulating("--context 2M"),
        case!(three_hundred_start_together_with_no_queue).simulating("--context 2M"),
    ]
}

/// A stopped victim is not woken until the sibling has had its answer, so a wait would be a hang.
fn a_thousand_kills_and_stops_hold_nobody_up(world: &World) {
    let mut job = world.job("--gpu-memory 1G");
    let (mut sibling, mut parent) = (job.cuda(), job.puppet());
    parent.libc(&format!("signal {} {}", libc::SIGCHLD, libc::SIG_IGN));
    let mut random = fastrand::Rng::with_seed(1);
    for round in 0..1000 {
        let mut victim = job.next_of(&mut parent, "fork");
        victim.tell(&format!("cuda 0\ncycle 1000000 {}", 200 * MIB));
        // Half are hit as they start, and half once they have a context and are allocating.
        if round % 4 < 2 {
            victim.reply();
        }
        std::thread::sleep(Duration::from_micros(random.u64(..3000)));
        victim.signal(if round % 2 == 0 { Signal::KILL } else { Signal::STOP });
        let buffer =
            sibling.alloc(800 * MIB).unwrap_or_else(|error| panic!("{error} in round {round}"));
        sibling.free(buffer);
    }
    assert_room(&mut sibling, GIB - 2 * MIB);
    assert_holds(&mut job, 2 * MIB);
    assert!(simulator(0)["peak_bytes"].as_u64().unwrap() <= GIB);
}

#[track_caller]
fn assert_all_succeed(puppets: &mut [Puppet]) {
    let statuses: Vec<_> = puppets.iter_mut().map(|puppet| puppet.reply().unwrap()[0]).collect();
    assert!(statuses.iter().all(|status| *status == 0), "{statuses:?}");
}

/// Some are stopped as they start. A queue would have the others wait behind them.
fn three_hundred_start_together_with_no_queue(world: &World) {
    let mut job = world.job("--gpu-memory 600M --grace 0");
    let mut parent = job.puppet();
    let mut puppets: Vec<_> = (0..300).map(|_| job.next_of(&mut parent, "fork")).collect();
    for puppet in &mut puppets {
        puppet.tell("call cuInit 0");
    }
    assert_all_succeed(&mut puppets);
    assert_eq!(simulator(0)["peak_bytes"], 0, "cuInit makes no context");
    for puppet in &mut puppets {
        puppet.tell("cuda 0");
    }
    let (running, stopped) = puppets.split_at_mut(270);
    for puppet in &*stopped {
        puppet.signal(Signal::STOP);
    }
    assert_all_succeed(running);
    for puppet in &*stopped {
        puppet.signal(Signal::CONT);
    }
    assert_all_succeed(stopped);
    assert_eq!([truth(0), simulator(0)["peak_bytes"].as_u64().unwrap()], [600 * MIB; 2]);
}
