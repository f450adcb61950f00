//! Processes that go round the preload, and what each policy does with them.

use memwarden_tests::job::Job;
use memwarden_tests::puppet::Puppet;
use memwarden_tests::raw::{Failure, Raw};
use memwarden_tests::{CONTEXT, GIB, MIB, assert_contains, memwarden, output, truth, wait_until};

use crate::harness::{Case, EBPF_GATES, EVERY_GATE, SIGNALLING_GATES, World, case};
use crate::machine::Need;

const KILLED: i32 = 137;

pub fn cases() -> Vec<Case> {
    vec![
        case!(a_raw_client_is_counted_exactly_and_stopped_at_the_ceiling)
            .under(EBPF_GATES)
            .in_every_guest(),
        case!(only_the_process_that_grew_is_killed).under(SIGNALLING_GATES),
        case!(a_frozen_tenant_thaws_when_its_limit_is_raised).under(SIGNALLING_GATES),
        case!(a_signal_ends_a_frozen_tenant).under(SIGNALLING_GATES),
        case!(a_reported_breach_stops_nothing).under(EVERY_GATE),
        case!(a_process_in_a_child_cgroup_is_the_tenants).under(&["trace"]),
        case!(closing_the_file_frees_its_memory).under(EBPF_GATES),
        case!(a_job_that_starts_again_at_once_is_not_killed).under(EVERY_GATE),
        case!(a_process_outside_every_tenant_is_left_alone).under(EBPF_GATES),
        case!(an_unreadable_preload_is_flagged_and_the_limit_holds).under(SIGNALLING_GATES),
        case!(the_limit_holds_for_an_ordinary_user)
            .needs(Need::Root)
            .needs(Need::Program("setpriv")),
    ]
}

/// A process with no preload, which has asked for `bytes` and may not live to hear the answer.
fn rogue_asking(job: &mut Job, prefix: &str, bytes: u64) -> Puppet {
    let mut rogue = job.puppet_with(prefix);
    assert_eq!(rogue.start_cuda(0), 0);
    rogue.tell(&format!("call cuMemAlloc_v2 @ {bytes}"));
    rogue
}

const NO_PRELOAD: &str = "env -u LD_PRELOAD";

fn a_raw_client_is_counted_exactly_and_stopped_at_the_ceiling(world: &World) {
    let mut job = world.job("--gpu-memory 1G");
    let mut raw = Raw::new(job.rogue());
    for bytes in [1, 4096, 65537, 2 * MIB + 1, 300 * MIB] {
        let handle = raw.alloc(bytes).unwrap();
        raw.alloc(bytes).unwrap();
        raw.free(handle);
        assert_eq!([job.figure("observed_bytes"), job.figure("used_bytes")], [truth(0); 2]);
    }
    assert_eq!(job.status()["processes"][0]["preloaded"], false);
    raw.alloc((1280 * MIB - truth(0)) / (2 * MIB) * (2 * MIB)).unwrap();
    raw.alloc(1280 * MIB - truth(0)).unwrap();
    assert_eq!([job.figure("observed_bytes"), job.figure("breaches")], [1280 * MIB, 0]);
    if world.gate == "trace" {
        assert_eq!(raw.alloc(1), Err(Failure::Died), "the call must not return");
        assert_eq!(job.wait_for(&raw.puppet), KILLED);
        assert_eq!([job.figure("breaches"), job.figure("used_bytes")], [1, 0]);
    } else {
        assert_eq!(raw.alloc(1), Err(Failure::Errno(libc::ENOMEM)));
        assert_eq!([job.figure("refusals"), truth(0)], [1, 1280 * MIB]);
    }
}

fn only_the_process_that_grew_is_killed(world: &World) {
    let serve = world.serve();
    let (mut job, mut other) =
        (world.job("--name job --gpu-memory 1G"), world.job("--gpu-memory 1G"));
    let (mut sibling, mut neighbour) = (job.cuda(), other.cuda());
    let rogue = rogue_asking(&mut job, NO_PRELOAD, 2 * GIB);
    assert_eq!(job.wait_for(&rogue), KILLED);
    assert!(sibling.alloc(GIB - CONTEXT).is_ok() && neighbour.alloc(GIB - CONTEXT).is_ok());
    assert_eq!([job.figure("breaches"), other.figure("breaches")], [1, 0]);
    assert_eq!(job.figure("peak_bytes"), 2 * GIB + 2 * CONTEXT);
    let line = format!("breach: puppet (pid {}) of tenant \"job\" took ", rogue.pid);
    assert_contains(&serve.log(), &line);
    drop(sibling);
    assert_contains(&job.finish().1, &line);
}

fn a_frozen_tenant_thaws_when_its_limit_is_raised(world: &World) {
    let serve = world.serve();
    let mut job = world.job("--name job --gpu-memory 1G --on-breach freeze");
    let mut bystander = job.puppet();
    let mut rogue = rogue_asking(&mut job, NO_PRELOAD, 2 * GIB);
    wait_until("it is frozen", || serve.tenant("job")["frozen"] == true);
    bystander.tell("cuda 0");
    std::thread::sleep(std::time::Duration::from_millis(300));
    assert_eq!(truth(0), 2 * GIB + CONTEXT, "nobody runs, and nobody has died");
    output(&mut memwarden("limit job --gpu-memory 4G"));
    assert_eq!([rogue.reply().unwrap()[0], bystander.reply().unwrap()[0]], [0, 0]);
    assert_eq!((job.status()["frozen"].as_bool(), job.figure("breaches")), (Some(false), 1));
}

fn a_signal_ends_a_frozen_tenant(world: &World) {
    let mut job = world.job("--gpu-memory 1G --on-breach freeze");
    let _rogue = rogue_asking(&mut job, NO_PRELOAD, 2 * GIB);
    wait_until("it is frozen", || job.stderr().contains("froze the tenant"));
    memwarden_tests::signal(job.run.id(), rustix::process::Signal::TERM);
    assert!(matches!(job.run.wait().unwrap().code(), Some(KILLED | 143)));
    wait_until("its memory is free", || truth(0) == 0);
}

fn a_reported_breach_stops_nothing(world: &World) {
    let mut job = world.job("--gpu-memory 1G --on-breach report");
    let mut rogue = rogue_asking(&mut job, NO_PRELOAD, 2 * GIB);
    assert_eq!(rogue.reply().unwrap()[0], 0);
    assert!(job.figure("breaches") >= 1);
    assert!(rogue.alloc(GIB).is_ok());
    assert_eq!([job.figure("used_bytes"), job.figure("refusals")], [3 * GIB + CONTEXT, 0]);
}

fn a_process_in_a_child_cgroup_is_the_tenants(world: &World) {
    let mut job = world.job("--gpu-memory 1G");
    let own = "$(findmnt -nft cgroup2 -o TARGET)$(sed -n 's/^0:://p' /proc/self/cgroup)";
    let prefix = format!(
        "mkdir {own}/child; env -u LD_PRELOAD sh -c 'echo 0 >\"$0\" && exec \"$@\"' {own}/child/cgroup.procs"
    );
    let rogue = rogue_asking(&mut job, &prefix, 2 * GIB);
    assert_eq!([job.wait_for(&rogue), job.figure("breaches").try_into().unwrap()], [KILLED, 1]);
}

fn closing_the_file_frees_its_memory(world: &World) {
    let mut job = world.job("--gpu-memory 1G");
    let mut puppet = job.rogue();
    for _ in 0..5 {
        let mut raw = Raw::new(puppet);
        raw.alloc(GIB).unwrap();
        for file in [raw.control, raw.node] {
            raw.puppet.ask(&format!("close {file}"));
        }
        assert_eq!(truth(0), 0);
        puppet = raw.puppet;
    }
    assert_eq!([job.figure("observed_bytes"), job.figure("breaches")], [0, 0]);
}

fn a_job_that_starts_again_at_once_is_not_killed(world: &World) {
    let mut job = world.job("--gpu-memory 2G");
    for _ in 0..world.rounds(10, 3) {
        assert_eq!(rogue_asking(&mut job, NO_PRELOAD, 1536 * MIB).reply().unwrap()[0], 0);
    }
    assert_eq!([job.figure("breaches"), job.figure("refusals")], [0, 0]);
}

fn a_process_outside_every_tenant_is_left_alone(world: &World) {
    let mut job = world.job("--gpu-memory 1G");
    let mut outsider = Raw::new(Puppet::spawn(|command| command));
    outsider.alloc(10 * GIB).unwrap();
    assert_eq!(job.figure("observed_bytes"), 0);
    assert_eq!(job.cuda().info(), [GIB - CONTEXT, GIB]);
}

fn an_unreadable_preload_is_flagged_and_the_limit_holds(world: &World) {
    let mut job = world.job("--gpu-memory 1G");
    let mut rogue = rogue_asking(&mut job, "LD_PRELOAD=/missing/libmemwarden.so", 100 * MIB);
    rogue.reply();
    assert_eq!(job.status()["processes"][0]["preloaded"], false);
    rogue.tell(&format!("call cuMemAlloc_v2 @ {}", 2 * GIB));
    assert_eq!(job.wait_for(&rogue), KILLED);
}

/// With no cgroup and no eBPF, the tenant is a process tree under the poll gate.
fn the_limit_holds_for_an_ordinary_user(_: &World) {
    let folder = memwarden_tests::puppet::open_folder();
    std::fs::create_dir(folder.path().join("bin")).unwrap();
    for name in ["memwarden", "puppet"] {
        std::fs::copy(memwarden_tests::program(name), folder.path().join("bin").join(name))
            .unwrap();
    }
    // SAFETY: the test has one thread. The checkout may be closed to that user.
    unsafe { std::env::set_var("MEMWARDEN_TEST_STAGE", folder.path()) };
    let mut run = std::process::Command::new("setpriv");
    run.args(["--reuid=65534", "--regid=65534", "--clear-groups"])
        .arg(memwarden_tests::program("memwarden"));
    run.args(["run", "--gpu-memory", "1G"]).env("TMPDIR", folder.path());
    let mut job = Job::start_from(run);
    assert_eq!(job.cuda().fill(2 * MIB), GIB - CONTEXT);
    let mut orphan = rogue_asking(&mut job, "env -u LD_PRELOAD setsid --fork", 2 * GIB);
    orphan.wait_for_death();
    let (report, stderr) = job.finish();
    assert_contains(&stderr, "weaker mode: the poll gate");
    assert_eq!((&report["gate"], &report["tenants"][0]["breaches"]), (&"poll".into(), &1.into()));
    assert!(report["tenants"][0]["gpus"][0]["observed_bytes"].is_null());
}
