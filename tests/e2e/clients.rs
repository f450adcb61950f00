//! A client that misbehaves harms only its own tenant.

use std::fs;
use std::io::Write;
use std::os::unix::fs::FileExt;

use memwarden_tests::job::Job;
use memwarden_tests::serve::{self, Serve};
use memwarden_tests::{CONTEXT, GIB, MIB, assert_contains, run_dir, truth, wait_until};
use serde_json::json;

use crate::harness::{Case, EVERY_GATE, World, case};
use crate::machine::Need;

const CLIENTS: &str = "clients/socket";

pub fn cases() -> Vec<Case> {
    vec![
        case!(rubbish_on_the_socket_harms_no_one),
        case!(the_clients_socket_gives_no_power),
        case!(a_scribbled_page_gains_nothing).under(EVERY_GATE),
        case!(a_crowd_of_connections_is_turned_away).needs(Need::Program("python3")),
        case!(a_full_disk_is_named_and_the_limit_holds).needs(Need::Root).needs(Need::Nodes),
    ]
}

/// A tenant that must still get exactly its limit.
fn assert_is_served(world: &World, serve: &Serve) {
    let mut job = world.job("--name bystander --gpu-memory 1G");
    let mut puppet = job.cuda();
    assert_eq!([puppet.alloc(GIB - CONTEXT).is_ok(), puppet.alloc(2 * MIB).is_ok()], [true, false]);
    assert_eq!(serve.tenant("bystander")["gpus"][0]["used_bytes"], GIB);
}

fn rubbish_on_the_socket_harms_no_one(world: &World) {
    let (serve, mut random) = (world.serve(), fastrand::Rng::with_seed(7));
    let hello = [1_u64 << 32 | 1, 0, 0, u64::MAX, 0].map(u64::to_le_bytes).concat();
    let request = br#"{"request":"limit","name":"a","limits":[{"gpu":"0","size":"1G"}]}"#;
    for _ in 0..300 {
        let mut connection = serve::connect(CLIENTS).unwrap();
        for _ in 0..5 {
            let mut packet =
                random.choice([&hello[..], request, &vec![b'{'; 40_000]]).unwrap().to_vec();
            for _ in 0..random.usize(..4) {
                let at = random.usize(..packet.len());
                packet[at] = random.u8(..);
            }
            packet.truncate(if random.u8(..4) == 0 { random.usize(1..50) } else { usize::MAX });
            let _ = connection.write_all(&packet);
        }
    }
    // This one asks and never reads.
    let mut deaf = serve::connect(CLIENTS).unwrap();
    deaf.set_nonblocking(true).unwrap();
    deaf.write_all(&hello).unwrap();
    while deaf.write_all(&[2_u64, 1, 0, u64::MAX, 0].map(u64::to_le_bytes).concat()).is_ok() {}
    assert_is_served(world, &serve);
}

fn the_clients_socket_gives_no_power(world: &World) {
    let _serve = world.serve();
    let _job = world.job("--name job --gpu-memory 1G");
    for request in [
        json!({"request": "status"}),
        json!({"request": "scrape"}),
        json!({"request": "events", "filter": {}, "follow": false}),
        json!({"request": "limit", "name": "job", "limits": [{"size": "2G"}]}),
        json!({"request": "mode", "mode": "audit"}),
        json!({"request": "bind", "name": "a", "cgroup": "/", "limits": [null], "mode": "audit", "wants_compute_limit": false, "notes": []}),
        json!({"request": "stop"}),
    ] {
        let error = serve::request(CLIENTS, &request)["error"].to_string();
        assert!(error.contains("monitor's owner") || error.contains("no tenant named"), "{error}");
    }
    let shown = fs::read_dir(run_dir().join("clients")).unwrap().map(|entry| entry.unwrap());
    assert!(shown.into_iter().all(|entry| entry.metadata().unwrap().len() == 0));
}

/// Overwrites the counts of the first slot, and leaves its UUID.
fn scribble(pid: u32, words: impl Iterator<Item = u64>) {
    let mut files =
        fs::read_dir(format!("/proc/{pid}/fd")).unwrap().map(|file| file.unwrap().path());
    let page = files
        .find(|file| fs::read_link(file).unwrap().to_string_lossy().contains("memwarden-page"));
    let bytes: Vec<_> = words.take(9).flat_map(u64::to_le_bytes).collect();
    fs::File::options().write(true).open(page.unwrap()).unwrap().write_all_at(&bytes, 144).unwrap();
}

fn a_scribbled_page_gains_nothing(world: &World) {
    let (serve, mut random) = (world.serve(), fastrand::Rng::with_seed(7));
    let mut job: Job = world.job("--name job --gpu-memory 1G");
    let mut liar = job.cuda();
    for _ in 0..world.rounds(50, 5) {
        let mut pick = || [0, u64::MAX, random.u64(..), random.u64(..GIB)][random.usize(..4)];
        scribble(liar.pid, std::iter::repeat_with(&mut pick));
        serve.status();
    }
    // It claims a vast lease, and to have freed all.
    scribble(liar.pid, [1 << 60].into_iter().chain(std::iter::repeat(0)));
    liar.tell(&format!("call cuMemAlloc_v2 @ {}", 4 * GIB));
    if liar.reply().is_some_and(|reply| reply[0] == 0) {
        liar.wait_for_death();
    }
    wait_until("it holds no more than its limit", || truth(0) <= GIB);
    assert_is_served(world, &serve);
}

fn a_crowd_of_connections_is_turned_away(world: &World) {
    let serve = world.serve();
    let descriptors = || fs::read_dir(format!("/proc/{}/fd", serve.process.id())).unwrap().count();
    let (mut job, before) = (world.job("--gpu-memory 1G"), descriptors());
    let script = crate::machine::checkout().join("tests/python/crowd.py");
    let (code, answer) = job.shell(&format!("python3 '{}' 3000", script.display()));
    assert_eq!(code, 0);
    assert_contains(&answer, "has 32 connections to the monitor already");
    assert!(descriptors() < before + 100);
    assert_is_served(world, &serve);
}

fn a_full_disk_is_named_and_the_limit_holds(world: &World) {
    // The simulator's mount namespace is private.
    fs::create_dir_all(run_dir()).unwrap();
    let mut mount = std::process::Command::new("mount");
    memwarden_tests::output(mount.args(["-t", "tmpfs", "-o", "size=64k", "tmpfs"]).arg(run_dir()));
    let serve = world.serve();
    assert!(fs::write(run_dir().join("filler"), vec![1; 1 << 20]).is_err());
    assert_is_served(world, &serve);
    let _job = world.job("--name job --gpu-memory 1G");
    for note in ["cannot write", "cannot keep events in"] {
        wait_until("status says so", || serve.status()["notes"].to_string().contains(note));
    }
    fs::remove_file(run_dir().join("filler")).unwrap();
    wait_until("it saves again", || !serve.status()["notes"].to_string().contains("cannot write"));
    drop(serve);
    assert_eq!(world.serve().tenant("job")["gpus"][0]["limit_bytes"], GIB);
}
