//! In place of HAMi-core: its variables, under a monitor and with none.

use memwarden_tests::job::Job;
use memwarden_tests::puppet::Puppet;
use memwarden_tests::{
    CONTEXT, GIB, MIB, OUT_OF_MEMORY, assert_contains, memwarden, outcome, preload, simulator,
    truth,
};

use super::driver::{PINNED, assert_room, device, image, keeping_pool, physical};
use super::views::by_all;
use crate::harness::{Case, World, case};

pub fn cases() -> Vec<Case> {
    let six = "--gpu 8G --gpu 8G --gpu 8G --gpu 8G --gpu 8G --gpu 8G";
    vec![
        case!(alone_it_holds_its_process_to_the_limit_and_says_so_once),
        case!(sizes_mean_what_a_person_meant),
        case!(nonsense_names_its_variable_and_grants_nothing),
        case!(with_no_limit_it_is_silent_and_passes_everything),
        case!(a_number_is_a_place_in_the_containers_list).simulating(six),
        case!(the_environment_can_only_lower_the_operators_limit),
        case!(an_emptied_environment_shares_the_one_budget),
        case!(a_compute_limit_is_said_to_be_ignored),
    ]
}

const LIMIT: &str = "CUDA_DEVICE_MEMORY_LIMIT";

/// A preloaded process outside any tenant. Its standard error goes to the file `stderr`.
fn alone(variables: &[(&str, &str)]) -> Puppet {
    let stderr = std::fs::File::create("stderr").unwrap();
    Puppet::spawn(|command| {
        command.env("LD_PRELOAD", preload()).envs(variables.iter().copied()).stderr(stderr)
    })
}

fn said() -> String {
    std::fs::read_to_string("stderr").unwrap()
}

fn alone_it_holds_its_process_to_the_limit_and_says_so_once(_: &World) {
    let mut puppet = alone(&[(LIMIT, "1g")]);
    puppet.start_cuda(0);
    puppet.call(&format!("cuModuleLoadData @ {}", image(100 * MIB)));
    let room = GIB - CONTEXT - 100 * MIB;
    assert_eq!(by_all(&mut puppet), [room, GIB]);
    let pool = keeping_pool(&mut puppet, PINNED, device(0));
    for (call, free) in [
        (format!("cuMemAllocFromPoolAsync @ {} {pool} 0", 512 * MIB), "cuMemFreeAsync"),
        (physical(512 * MIB, device(0)), "cuMemRelease"),
    ] {
        let key = puppet.call(&call)[0];
        assert_room(&mut puppet, room - 512 * MIB);
        puppet.call(&format!("{free} {key} 0"));
        assert_room(&mut puppet, room);
    }
    assert_eq!(puppet.fill(2 * MIB), room);
    assert_eq!(puppet.attempt("cuCtxCreate_v2 @ 0 0"), Err(OUT_OF_MEMORY));
    assert_eq!(truth(0), GIB);

    let said = said();
    assert_eq!(said.matches("holds itself alone").count(), 1, "{said}");
    let line = "asked for 251 MiB on GPU 0, with 774 MiB in use of its limit of 1024 MiB\n";
    assert_contains(&said, &format!("memwarden: refused: pid {} {line}", puppet.pid));
    assert_eq!(said.lines().count(), 6, "refusals cannot flood the log:\n{said}");
}

fn sizes_mean_what_a_person_meant(_: &World) {
    for (value, mib) in [
        ("1Gi", 1024),
        ("1GB", 1024),
        ("0.5g", 512),
        ("1.5g", 1536),
        ("1g ", 1024),
        ("2027m", 2027),
    ] {
        let mut run = memwarden("run");
        run.env(LIMIT, value);
        let mut job = Job::start_from(run);
        assert_eq!(job.cuda().info()[1], mib * MIB, "{value}");
        drop(job);
        let mut puppet = alone(&[(LIMIT, value), ("MEMWARDEN_RUN_DIR", "none")]);
        puppet.start_cuda(0);
        assert_eq!(puppet.info()[1], mib * MIB, "{value}");
    }
}

fn nonsense_names_its_variable_and_grants_nothing(_: &World) {
    let name = "CUDA_DEVICE_MEMORY_LIMIT_1";
    for (value, cause) in
        [("lots", "expected a size"), ("", "expected a size"), ("4096", "forgotten unit")]
    {
        let mut puppet = alone(&[(name, value)]);
        assert_eq!([puppet.start_cuda(0), puppet.start_cuda(0)], [OUT_OF_MEMORY; 2]);
        assert_eq!(puppet.attempt(&physical(2 * MIB, device(0))), Err(OUT_OF_MEMORY));
        assert_eq!(said().lines().count(), 1);
        let (code, message) = outcome(memwarden("run -- true").env(name, value));
        assert_eq!(code, 125);
        for text in [said(), message] {
            assert_contains(&text, name);
            assert_contains(&text, cause);
        }
    }
}

fn with_no_limit_it_is_silent_and_passes_everything(_: &World) {
    for variables in [&[][..], &[(LIMIT, "0m")]] {
        let mut puppet = alone(variables);
        puppet.start_cuda(0);
        puppet.alloc(70 * GIB).unwrap();
        assert_eq!(puppet.info(), [10 * GIB - CONTEXT, 80 * GIB]);
        assert_eq!(said(), "");
    }
}

fn a_number_is_a_place_in_the_containers_list(_: &World) {
    let by_uuid = [5, 2].map(|gpu| simulator(gpu)["uuid"].as_str().unwrap().to_owned()).join(",");
    for list in ["5,2", &by_uuid] {
        let variables = [
            ("NVIDIA_VISIBLE_DEVICES", list),
            ("CUDA_VISIBLE_DEVICES", "2,5"),
            ("CUDA_DEVICE_MEMORY_LIMIT_0", "1g"),
            (LIMIT, "2g"),
        ];
        let mut run = memwarden("run");
        run.envs(variables);
        let mut job = Job::start_from(run);
        let lone = alone(&[&variables[..], &[("MEMWARDEN_RUN_DIR", "none")]].concat());
        for mut puppet in [job.puppet(), lone] {
            puppet.call("nvmlInit_v2");
            for (ordinal, limit) in [(0, 2 * GIB), (1, GIB)] {
                puppet.start_cuda(ordinal);
                assert_room(&mut puppet, limit - CONTEXT);
            }
        }
    }
}

fn the_environment_can_only_lower_the_operators_limit(world: &World) {
    let mut job = world.job("--gpu-memory 1G");
    for (variables, limit) in [
        ("CUDA_DISABLE_CONTROL=true CUDA_OVERSUBSCRIBE=true", GIB),
        ("CUDA_DEVICE_MEMORY_LIMIT=8g", GIB),
        ("CUDA_DEVICE_MEMORY_LIMIT=0 CUDA_DEVICE_MEMORY_LIMIT_0=8g", GIB),
        ("CUDA_DEVICE_MEMORY_LIMIT_0=512m", 512 * MIB),
    ] {
        let mut puppet = job.puppet_with(variables);
        puppet.start_cuda(0);
        assert_eq!(puppet.info()[1], limit, "{variables}");
        assert_room(&mut puppet, limit - CONTEXT);
    }
    assert!(!job.stderr().contains("alone"));
}

/// In a container the library comes by `/etc/ld.so.preload`, and the folder is the default one.
fn an_emptied_environment_shares_the_one_budget(world: &World) {
    let mut run = memwarden(&format!("run --gate {}", world.gate));
    run.env(LIMIT, "1g");
    let mut job = Job::start_from(run);
    let kept = ["LD_PRELOAD", "LD_LIBRARY_PATH", "MEMWARDEN_RUN_DIR"]
        .map(|name| format!("{name}=\"${name}\""));
    let mut login = job.puppet_with(&format!("env -i {}", kept.join(" ")));
    login.start_cuda(0);
    login.alloc(500 * MIB).unwrap();
    assert_eq!([job.cuda().fill(2 * MIB), login.info()[1]], [524 * MIB - 2 * CONTEXT, GIB]);
}

fn a_compute_limit_is_said_to_be_ignored(_: &World) {
    let variables = [(LIMIT, "1g"), ("CUDA_DEVICE_SM_LIMIT", "30")];
    alone(&variables).start_cuda(0);
    assert_contains(&said(), "CUDA_DEVICE_SM_LIMIT is not enforced");
    let (code, message) = outcome(memwarden("run -- true").envs(variables));
    assert_eq!(code, 0);
    assert_contains(&message, "CUDA_DEVICE_SM_LIMIT");
}
