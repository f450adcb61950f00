//! Tenants that the monitor did not start: by a rule of the config file, or as a container.

use memwarden_tests::group::{self, Group};
use memwarden_tests::job::Job;
use memwarden_tests::puppet::Puppet;
use memwarden_tests::raw::Raw;
use memwarden_tests::serve::{self, Serve};
use memwarden_tests::{
    CONTEXT, GIB, MIB, assert_contains, json, memwarden, outcome, output, wait_until,
};
use serde_json::{Value, json};

use crate::harness::{Case, EVERY_GATE, World, case};
use crate::machine::{self, Need};

pub fn cases() -> Vec<Case> {
    let cases = [
        case!(the_recipe_gives_each_user_a_budget).under(EVERY_GATE).needs(Need::Nodes),
        case!(memory_from_before_the_monitor_counts_and_is_no_breach).under(EVERY_GATE),
        case!(a_reload_changes_adds_and_drops_budgets),
        case!(a_new_rule_encloses_a_running_tenant),
        case!(a_container_is_a_tenant_until_its_last_scrape),
        case!(audit_refuses_nothing_and_says_what_it_would).under(EVERY_GATE),
        case!(a_container_that_started_in_audit_stays_there),
    ];
    cases.map(|case| case.needs(Need::Root).needs(Need::Gate("trace"))).into()
}

fn rule(pattern: &str, limit: &str) -> String {
    format!("[[rule]]\ncgroup = '{}/{pattern}'\ngpu_memory = '{limit}'\n", group::base())
}

fn figures(serve: &Serve, name: &str) -> Value {
    serve.tenant(name)["gpus"][0].take()
}

/// Whichever the gate does: refuse it, or kill it.
fn assert_is_stopped(mut rogue: Raw, bytes: u64, world: &World) {
    let outcome = rogue.alloc(bytes);
    if matches!(&world.gate[..], "trace" | "poll") {
        rogue.puppet.wait_for_death();
    } else {
        assert!(outcome.is_err());
    }
}

fn the_recipe_gives_each_user_a_budget(world: &World) {
    let page = std::fs::read_to_string(machine::checkout().join("docs/shared-server.md")).unwrap();
    let recipe = page.split("```toml\n").nth(1).and_then(|rest| rest.split("```").next()).unwrap();
    let config = recipe.replace("cgroup = \"/", &format!("cgroup = \"{}/", group::base()));
    let serve = Serve::configured(&format!("--gate {}", world.gate), &config);
    let sessions = ["1000.slice/session-1.scope", "1000.slice/session-2.scope", "1001.slice/s"]
        .map(|name| Group::make(&format!("user.slice/user-{name}")));
    let mut first = sessions[0].cuda();
    assert_eq!(first.info(), [20 * GIB - CONTEXT, 20 * GIB]);
    first.alloc(15 * GIB).unwrap();
    assert_eq!(sessions[1].cuda().alloc(5 * GIB), Err(2), "both sessions are one user's");
    assert!(sessions[2].cuda().alloc(15 * GIB).is_ok());
    assert_is_stopped(Raw::new(sessions[1].rogue()), 6 * GIB, world);

    // The administrator's `sudo` runs in a user's slice too.
    output(sessions[2].enter(&mut memwarden("limit user-1000.slice --gpu-memory 40G")));
    assert!(first.alloc(20 * GIB).is_ok());
    let job = Group::make("system.slice/slurmstepd.scope/job_7");
    wait_until("the job is a tenant", || serve.status().to_string().contains("job_7"));
    assert_eq!(figures(&serve, "job_7")["limit_bytes"], 16 * GIB);
    drop(job);
    wait_until("it has ended", || !serve.status().to_string().contains("job_7"));
}

fn memory_from_before_the_monitor_counts_and_is_no_breach(world: &World) {
    let group = Group::make("early");
    let mut early = group.rogue();
    assert_eq!(early.start_cuda(0), 0);
    let buffer = early.alloc(3 * GIB).unwrap();
    let serve = Serve::configured(&format!("--gate {}", world.gate), &rule("early", "1G"));
    let found = figures(&serve, "early");
    assert_eq!([&found["used_bytes"], &found["breaches"]], [3 * GIB + CONTEXT, 0]);
    assert!(found["observed_bytes"].is_null(), "eBPF never saw it: {found}");
    early.free(buffer);
    assert_eq!(group.cuda().fill(2 * MIB), GIB - 2 * CONTEXT);
    early.tell(&format!("call cuMemAlloc_v2 @ {}", 2 * GIB));
    early.wait_for_death();
}

fn a_reload_changes_adds_and_drops_budgets(_: &World) {
    let groups = ["a", "b", "c"].map(Group::make);
    let serve = Serve::configured("", &(rule("a", "1G") + &rule("b", "1G")));
    let [mut a, mut b, mut c] = groups.each_ref().map(Group::cuda);
    assert_eq!([a.info()[1], b.info()[1], c.info()[1]], [GIB, GIB, 80 * GIB]);
    c.alloc(2 * GIB).unwrap();

    let log = serve.reload(&rule("a", "2Q"));
    assert_contains(&log, "config.toml: line 3, at `gpu_memory = '2Q'`: unknown unit");
    assert_eq!(b.alloc(GIB), Err(2), "the running config stays");

    let log = serve.reload(&format!("gate = 'poll'\n{}{}", rule("a", "2G"), rule("c", "1G")));
    assert_contains(&log, "the new value of gate takes effect at the next start");
    assert!(a.alloc(GIB).is_ok() && b.alloc(10 * GIB).is_ok());
    assert_eq!((c.alloc(256 * MIB), c.info()), (Err(2), [0, GIB]));
    wait_until("b is no tenant", || serve.status()["others"][0]["pid"] == b.pid);

    output(&mut memwarden("limit a --gpu-memory 5G"));
    drop(serve);
    let _serve = Serve::configured("", &rule("a", "2G"));
    assert_eq!(a.info()[1], 5 * GIB, "a limit set by hand stays");
}

fn a_new_rule_encloses_a_running_tenant(_: &World) {
    let (group, serve) = (Group::make("user"), Serve::configured("", ""));
    let mut run = memwarden("run --name job --gpu-memory 4G");
    group.enter(&mut run);
    let mut job = Job::start_from(run);
    let mut puppet = job.cuda();
    serve.reload(&rule("user", "1G"));
    assert_eq!(puppet.fill(2 * MIB), GIB - CONTEXT);
    drop(serve);
    let serve = Serve::configured("", &rule("user", "1G"));
    assert_eq!(serve.tenant("job")["parent"], "user");
    assert_contains(&job.memwarden("mode audit").1, "not from inside a tenant");
}

fn a_container_is_a_tenant_until_its_last_scrape(world: &World) {
    let (serve, group) = (world.serve(), Group::make("container"));
    let mut puppet = group.puppet();
    for limit in [GIB, 2 * GIB] {
        group.bind(["lab", "notebook", "main"], &[Some(limit)], &json!({}));
    }
    assert_eq!((puppet.start_cuda(0), puppet.alloc(GIB)), (0, Err(2)));
    // Only a count that has been shown is sure to outlive SIGKILL.
    assert_eq!(figures(&serve, "lab/notebook/main")["refusals"], 1);
    drop(serve);
    let serve = world.serve();
    assert_eq!(serve.tenant("lab/notebook/main")["pod"]["name"], "notebook");
    drop(puppet);
    wait_until("it has ended", || serve.status()["tenants"] == json!([]));
    assert!(group.folder.exists(), "the cgroup is the runtime's");
    let scrape = || serve::request("control.sock", &json!({"request": "scrape"}));
    let last = scrape()["document"]["tenants"][0].take();
    assert_eq!((&last["ended"], &last["gpus"][0]["refusals"]), (&json!(true), &json!(1)));
    assert_eq!(scrape()["document"]["tenants"], json!([]));
}

fn audit_refuses_nothing_and_says_what_it_would(world: &World) {
    let serve = world.serve();
    let mut job = world.job("--name job --gpu-memory 1G");
    let (mut polite, mut rogue) = (job.cuda(), job.rogue());
    assert_eq!(polite.alloc(GIB), Err(2));
    output(&mut memwarden("mode audit"));
    drop(serve);
    let serve = world.serve();
    assert_eq!(rogue.start_cuda(0), 0);
    assert!(polite.alloc(2 * GIB).is_ok() && rogue.alloc(2 * GIB).is_ok());
    let found = figures(&serve, "job");
    assert_eq!([&found["would_refuse"], &found["refusals"], &found["breaches"]], [1, 1, 0]);
    assert_contains(&output(&mut memwarden("status")), "\"job\" would be refused on GPU 0");
    assert_contains(
        &output(&mut memwarden("events")),
        "would have been refused at its limit of 1 GiB",
    );

    output(&mut memwarden("mode enforce"));
    assert_eq!(polite.alloc(2 * MIB), Err(2));
    assert_eq!([job.figure("used_bytes"), job.figure("breaches")], [4 * GIB + 2 * CONTEXT, 0]);
}

fn a_container_that_started_in_audit_stays_there(_: &World) {
    let (serve, group) = (Serve::configured("", "mode = 'audit'"), Group::make("container"));
    let mut puppet: Puppet = group.rogue();
    group.bind(
        ["a", "b", "c"],
        &[Some(GIB)],
        &json!({"mode": "audit", "wants_compute_limit": true}),
    );
    assert_contains(&outcome(&mut memwarden("mode enforce")).1, "1 container(s) started in audit");
    assert_eq!(puppet.start_cuda(0), 0);
    assert!(puppet.alloc(4 * GIB).is_ok());
    assert_contains(&output(&mut memwarden("status")), "\"a/b/c\" asks for a compute limit");
    drop(serve);
    let _serve = Serve::configured("", "mode = 'audit'");
    let status = json(&mut memwarden("status --json"));
    assert_eq!([&status["mode"], &status["tenants"][0]["mode"]], ["enforce", "audit"]);
}
