//! `memwarden events`: "why did my job get OOM?"

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use memwarden_tests::puppet::Puppet;
use memwarden_tests::{CONTEXT, GIB, MIB, assert_contains, memwarden, output, wait_until};
use serde_json::{Value, json};

use crate::harness::{Case, World, case};

pub fn cases() -> Vec<Case> {
    vec![
        case!(an_event_says_who_held_what_and_outlives_the_monitor),
        case!(a_full_card_is_told_from_a_limit).simulating("--gpu 2G"),
        case!(a_tenant_sees_only_its_own_events),
        case!(a_follower_misses_nothing_across_a_restart),
    ]
}

pub fn events(options: &str) -> Vec<Value> {
    let lines = output(&mut memwarden(&format!("events --json {options}")));
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn an_event_says_who_held_what_and_outlives_the_monitor(world: &World) {
    let serve = world.serve();
    let mut job = world.job("--name job --gpu-memory 1G");
    let (mut hoarder, mut asker) = (job.cuda(), job.cuda());
    let freed = hoarder.alloc(500 * MIB).unwrap();
    hoarder.free(freed);
    for size in [100, 400, 100] {
        hoarder.alloc(size * MIB).unwrap();
    }
    wait_until("the records are in", || job.status()["processes"][0]["large_allocations"] == 4);
    assert_eq!(asker.alloc(200 * MIB), Err(2));
    let [event] = &events("")[..] else { panic!("{:?}", events("")) };
    assert_eq!((&event["kind"], &event["pid"]), (&json!("refused"), &json!(asker.pid)));
    let holder = |pid, used: u64, largest: &[u64]| json!({"tenant": "job", "pid": pid, "command": "puppet", "used_bytes": used, "largest_bytes": largest});
    let hoard = holder(hoarder.pid, CONTEXT + 600 * MIB, &[400 * MIB, 100 * MIB, 100 * MIB]);
    assert_eq!(event["holders"], json!([hoard, holder(asker.pid, CONTEXT, &[])]));

    drop((hoarder, asker, job, serve));
    let counts = ["--tenant job --since 1h", "--tenant jo", "--until 1h"].map(|o| events(o).len());
    assert_eq!(counts, [1, 0, 0]);
    assert_contains(&output(&mut memwarden("events")), "; largest: 400 MiB, 100 MiB, 100 MiB\n");
}

fn a_full_card_is_told_from_a_limit(world: &World) {
    let _serve = world.serve();
    let (mut job, mut stray) = (world.job("--gpu-memory 1G"), Puppet::spawn(|command| command));
    assert_eq!(stray.start_cuda(0), 0);
    stray.alloc(1500 * MIB).unwrap();
    let mut puppet = job.cuda();
    assert_eq!(puppet.alloc(500 * MIB), Err(2));
    wait_until("it is told", || !events("").is_empty());
    let event = events("").remove(0);
    assert_eq!(
        (&event["kind"], &event["holders"][0]["pid"]),
        (&json!("card-full"), &json!(stray.pid))
    );
    let own = job.memwarden("events").1;
    assert_contains(&own, "within its limit, but 1824 MiB of the card's 2 GiB is in use");
    assert!(!own.contains(&format!("pid {}", stray.pid)), "{own}");
}

fn a_tenant_sees_only_its_own_events(world: &World) {
    let _serve = world.serve();
    let refused = |name| {
        let mut job = world.job(&format!("--name {name} --gpu-memory 1G"));
        assert_eq!(job.cuda().alloc(GIB), Err(2));
        job
    };
    refused("job").finish();
    let (mut job, _other) = (refused("job"), refused("other"));
    assert_eq!([events("").len(), job.memwarden("events --json").1.lines().count()], [3, 1]);
}

fn a_follower_misses_nothing_across_a_restart(world: &World) {
    let mut serve = world.serve();
    let mut job = world.job("--name job --gpu-memory 1G");
    let mut puppet = job.cuda();
    let mut follower = memwarden("events --follow --json").stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(follower.stdout.take().unwrap()).lines();
    for size in 1..=3 {
        assert_eq!(puppet.alloc(size * GIB), Err(2));
        assert_contains(&lines.next().unwrap().unwrap(), &format!("asked for {size} GiB"));
        drop(serve);
        serve = world.serve();
    }
    follower.kill().unwrap();
    follower.wait().unwrap();
}
