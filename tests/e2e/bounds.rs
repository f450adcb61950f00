//! Past each bound of `docs/reference.md` comes a clear refusal, from a monitor whose memory and
//! processor time are capped.

use std::process::Command;

use memwarden_tests::group::{self, Group};
use memwarden_tests::serve::{self, Serve};
use memwarden_tests::{MIB, OUT_OF_MEMORY, assert_contains, outcome, program, wait_until};
use serde_json::json;

use crate::harness::{Case, World, case};
use crate::machine::{Need, checkout};
use crate::preload::pinned::{mapped, register};

pub fn cases() -> Vec<Case> {
    [
        case!(sizes),
        case!(nesting_and_depth).under(&["trace"]),
        case!(tenants_within_one).needs(Need::Program("python3")),
        case!(tenants_on_the_node).under(&["trace"]),
        case!(watched_processes).simulating("--context 2M"),
    ]
    .map(|case| case.needs(Need::Program("prlimit")))
    .into()
}

fn capped(words: &str) -> Command {
    let mut command = Command::new("prlimit");
    command.args([&format!("--data={}", 256 * MIB), "--cpu=300"]).arg(program("memwarden"));
    command.args(words.split_whitespace());
    command
}

fn serve(world: &World, config: &str) -> Serve {
    std::fs::write("config.toml", config).unwrap();
    Serve::start_from(capped(&format!("serve --gate {} --config config.toml", world.gate)))
}

#[track_caller]
fn assert_refused(command: &mut Command, cause: &str) {
    let (code, said) = outcome(command);
    assert!(code > 0, "{code}: {said}");
    assert_contains(&said, cause);
}

fn sizes(world: &World) {
    assert_refused(&mut capped("serve --config /dev/zero"), "larger than 1 MiB");
    let _serve = serve(world, "");
    let named = |length| capped(&format!("run --name {} -- true", "n".repeat(length)));
    assert_eq!(outcome(&mut named(400)).0, 0);
    assert_refused(&mut named(401), "name has 1 to 400 bytes");
    assert_refused(&mut named(17_000), "longer than 16384 bytes");
    let long = json!({"request": "status", "padding": "p".repeat(100_000)});
    assert_contains(
        &serve::request("clients/socket", &long).to_string(),
        "longer than 16384 bytes",
    );

    let mut job = world.job("");
    let mut puppet = job.cuda();
    let mut managed = |bytes: u64| puppet.attempt(&format!("cuMemAllocManaged @ {bytes} 1"));
    assert!(managed(1 << 43).is_ok());
    assert_eq!([1 << 43, u64::MAX].map(managed), [Err(OUT_OF_MEMORY); 2]);
}

fn nesting_and_depth(world: &World) {
    let _serve = serve(world, "");
    let nested = |depth: usize| {
        let inner = format!("{} run -- ", program("memwarden").display()).repeat(depth - 1);
        capped(&format!("run -- {inner} true"))
    };
    assert_eq!(outcome(&mut nested(4)).0, 0);
    assert_refused(&mut nested(5), "nest at most 4 deep");

    let below_base = 23 - group::base().matches('/').count();
    let [deep, deeper] = [0, 1].map(|more| Group::make(&vec!["d"; below_base + more].join("/")));
    assert_eq!(outcome(deep.enter(&mut nested(1))).0, 0);
    assert_refused(deeper.enter(&mut nested(1)), "deeper than 24 levels");
}

fn tenants_within_one(world: &World) {
    let _serve = serve(world, "");
    let request = json!({
        "request": "enrol", "name_is_chosen": true, "limits": [], "watches_pinned": false,
        "environment": [], "grace": 0, "policy": "kill", "cgroup": {"Err": "it has none"},
    });
    let script = checkout().join("tests/python/tenants.py");
    let (_, said) = world.job("").shell(&format!("python3 '{}' '{request}'", script.display()));
    assert_contains(&said, "after 511: one user or tenant may have at most 512 tenants");
    assert_eq!(world.job("--gpu-memory 512M").cuda().info()[1], 512 * MIB);
}

fn tenants_on_the_node(world: &World) {
    let _groups: Vec<_> = (0..4096).map(|number| Group::make(&format!("job-{number}"))).collect();
    let rule = format!("[[rule]]\ncgroup = \"{}/job-*\"\ngpu_memory = \"1G\"", group::base());
    let serve = serve(world, &rule);
    assert_refused(&mut capped("run -- true"), "the node has 4096 tenants already");
    assert_contains(&serve.scrape(), "memwarden_tenants 4096\n");
}

fn watched_processes(world: &World) {
    let serve = serve(world, "");
    let mut job = world.job("--watch-pinned");
    let (mut parent, notes) = (job.puppet(), || serve.status()["notes"].to_string());
    let mut watched = |_| {
        let mut puppet = job.next_of(&mut parent, "fork");
        puppet.start_cuda(0);
        let address = mapped(&mut puppet, MIB);
        puppet.call(&register(address, MIB));
        puppet
    };
    let _within: Vec<_> = (0..512).map(&mut watched).collect();
    assert!(!notes().contains("runs unwatched"), "{}", notes());
    let _beyond = watched(512);
    wait_until("status says so", || notes().contains("its tenant has 512 watched processes"));
}
