//! Which gate a monitor takes, and what `doctor` says of each.

use memwarden_tests::job::Job;
use memwarden_tests::raw::{Failure, Raw};
use memwarden_tests::serve::Serve;
use memwarden_tests::{
    GIB, assert_contains, json, memwarden, outcome, output, run_dir, wait_until,
};
use serde_json::Value;

use crate::harness::{Case, REFUSING_GATES, World, case};
use crate::machine::Need;

pub fn cases() -> Vec<Case> {
    vec![
        case!(auto_takes_the_strongest_gate_that_proves_itself)
            .under(REFUSING_GATES)
            .in_every_guest(),
        case!(a_forced_gate_runs_exactly_where_doctor_says_it_works),
        case!(doctor_without_a_driver_says_so).without_simulator(),
        case!(an_old_driver_is_named_and_only_polled).simulating("--driver-version 525.147.05"),
        case!(trace_is_attached_only_while_there_is_a_tenant).under(&["trace"]),
        case!(doctor_tells_an_ordinary_user_to_be_root)
            .needs(Need::Root)
            .needs(Need::Nodes)
            .needs(Need::Program("setpriv")),
    ]
}

fn check<'a>(diagnosis: &'a Value, gate: &str) -> &'a Value {
    diagnosis["gates"].as_array().unwrap().iter().find(|check| check["name"] == gate).unwrap()
}

/// Where `bpf` is not among the LSMs, the `lsm` gate loads and attaches, and never runs.
fn auto_takes_the_strongest_gate_that_proves_itself(world: &World) {
    let lsms = std::fs::read_to_string("/sys/kernel/security/lsm").unwrap();
    let expected = if lsms.contains("bpf") { "lsm" } else { "fmod-ret" };
    let diagnosis = json(&mut memwarden("doctor --json"));
    assert_eq!(diagnosis["gate"], expected, "{diagnosis}");
    assert_eq!(check(&diagnosis, &world.gate)["why"], "a test call was refused");
    assert_eq!(check(&diagnosis, "trace")["why"], "a test call was seen");

    let mut job = Job::start("--gpu-memory 1G");
    assert_eq!(Raw::new(job.rogue()).alloc(2 * GIB), Err(Failure::Errno(libc::ENOMEM)));
    let (report, _) = job.finish();
    assert_eq!(report["gate"], expected);
    if expected == "fmod-ret" {
        let cause = "its hook attaches but did not refuse a test call";
        assert_contains(&report["notes"].to_string(), &format!("no lsm gate: {cause}"));
        assert_contains(check(&diagnosis, "lsm")["remedy"].as_str().unwrap(), "lsm=");
        let (code, errors) = outcome(&mut memwarden("run --gate lsm --gpu-memory 1G -- true"));
        assert_contains(&errors, &format!("the lsm gate does not work here: {cause}"));
        assert_eq!(code, 125);
    }
}

fn a_forced_gate_runs_exactly_where_doctor_says_it_works(_: &World) {
    let diagnosis = json(&mut memwarden("doctor --json"));
    let has_cgroup = diagnosis["tenants"][0]["works"] == true;
    assert_contains(check(&diagnosis, "driver")["why"].as_str().unwrap(), "keeps no cgroup limits");
    for gate in ["driver", "lsm", "fmod-ret", "trace", "poll"] {
        let check = check(&diagnosis, gate);
        let run = format!("run --gate {gate} --gpu-memory 1G -- touch {gate}");
        let (code, errors) = outcome(&mut memwarden(&run));
        let works = check["works"] == true && (has_cgroup || gate == "poll");
        let has_run = std::path::Path::new(gate).exists();
        assert_eq!((code, has_run), (if works { 0 } else { 125 }, works), "{gate}: {errors}");
        if check["works"] == false {
            assert_contains(&errors, check["why"].as_str().unwrap());
            assert!(check["remedy"].is_string());
        }
    }
}

fn doctor_without_a_driver_says_so(_: &World) {
    if std::path::Path::new("/dev/nvidiactl").exists() {
        return assert_contains(&output(&mut memwarden("doctor")), "NVML of driver");
    }
    let result = memwarden("doctor").output().unwrap();
    let text = String::from_utf8(result.stdout).unwrap();
    for part in ["no NVIDIA driver was found", "memwarden-sim", "--gate auto chooses: none"] {
        assert_contains(&text, part);
    }
    assert_eq!(result.status.code(), Some(1));
}

fn an_old_driver_is_named_and_only_polled(_: &World) {
    let mut job = Job::start("--gpu-memory 1G");
    assert_eq!(job.cuda().alloc(GIB), Err(2));
    let (report, errors) = job.finish();
    assert_contains(&errors, "the ioctl layouts of driver 525.147.05 are unknown");
    assert_eq!(report["gate"], "poll");
    assert!(
        report["tenants"][0]["gpus"][0]["observed_bytes"].is_null() && report["gaps"].is_null()
    );
}

fn trace_is_attached_only_while_there_is_a_tenant(world: &World) {
    // Pinned or held, a link is attached.
    let links = |serve: &Serve| {
        let entries =
            |folder| std::fs::read_dir(folder).unwrap().flatten().map(|entry| entry.path());
        let held = entries(format!("/proc/{}/fd", serve.process.id()).into())
            .filter_map(|path| path.read_link().ok());
        let is_link = |path: &std::path::PathBuf| {
            let name = path.file_name().unwrap().to_string_lossy();
            name.starts_with("link-") || name.ends_with("link")
        };
        entries(run_dir().join("bpf/v1")).chain(held).filter(is_link).count()
    };
    let serve = world.serve();
    for _ in 0..2 {
        wait_until("the hooks are detached", || links(&serve) == 0);
        let mut job = world.job("--gpu-memory 1G");
        assert_eq!(links(&serve), 6);
        assert_eq!(Raw::new(job.rogue()).alloc(2 * GIB), Err(Failure::Died));
        job.finish();
    }
}

fn doctor_tells_an_ordinary_user_to_be_root(_: &World) {
    // The checkout may be closed to that user.
    std::fs::copy(memwarden_tests::program("memwarden"), "memwarden").unwrap();
    let mut doctor = std::process::Command::new("setpriv");
    doctor.args(["--reuid=65534", "--regid=65534", "--clear-groups", "./memwarden"]);
    let diagnosis = json(doctor.args(["doctor", "--json"]));
    assert_eq!(diagnosis["gate"], "poll");
    for gate in ["lsm", "fmod-ret", "trace"] {
        assert_eq!(check(&diagnosis, gate)["why"], "eBPF needs root, or CAP_BPF and CAP_PERFMON");
    }
}
