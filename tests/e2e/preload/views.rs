//! What a tenant is shown: a card as large as its limit, and its own processes.

use memwarden_tests::job::Job;
use memwarden_tests::puppet::{Puppet, words};
use memwarden_tests::{CONTEXT, GIB, MIB, memwarden, output};

use super::programs::{compile, source};
use crate::harness::{Case, SIGNALLING_GATES, World, case};
use crate::machine::{self, Need};

pub fn cases() -> Vec<Case> {
    vec![
        case!(every_query_agrees_on_the_limit_and_the_use).under(SIGNALLING_GATES),
        case!(a_repeated_query_misses_no_change).under(SIGNALLING_GATES),
        case!(nvidias_python_packages_agree_too).needs(Need::Fixture("python")),
        case!(a_neighbour_moves_the_free_figure_only_by_filling_the_card).simulating("--gpu 4G"),
        case!(no_limit_or_a_large_one_shows_the_card).simulating("--gpu 3G"),
        case!(a_container_lists_its_own_processes_under_its_own_pids)
            .under(SIGNALLING_GATES)
            .needs(Need::Root)
            .needs(Need::Program("unshare")),
        case!(every_kind_of_list_is_narrowed).needs(Need::Program("cc")),
    ]
}

fn nvml_device(puppet: &mut Puppet) -> u64 {
    puppet.call("nvmlInit_v2");
    puppet.call("nvmlDeviceGetHandleByIndex_v2 0 @")[0]
}

/// Free and total by both forms of NVML's query, which must agree.
pub fn by_nvml(puppet: &mut Puppet) -> [u64; 2] {
    const VERSION: u64 = 0x0200_0028;
    let device = nvml_device(puppet);
    let first = puppet.call(&format!("nvmlDeviceGetMemoryInfo {device} @{}", words(&[0; 3])));
    let [total, free, used] = first.try_into().unwrap();
    let second = format!("nvmlDeviceGetMemoryInfo_v2 {device} @{}", words(&[VERSION, 0, 0, 0, 0]));
    assert_eq!(puppet.call(&second), [VERSION, total, 0, free, used]);
    assert!(used + free <= total);
    [free, total]
}

/// Free and total by every query, which must agree.
#[track_caller]
pub fn by_all(puppet: &mut Puppet) -> [u64; 2] {
    let [free, total] = puppet.info();
    assert_eq!(puppet.call("cuMemGetInfo @ @"), [free, total]);
    assert_eq!(puppet.call("cuMemGetInfo_v2 0 @"), [total]);
    assert_eq!(puppet.call("cuDeviceTotalMem @ 0"), [total]);
    assert_eq!(puppet.call("cuDeviceTotalMem_v2 @ 0"), [total]);
    assert_eq!(by_nvml(puppet), [free, total]);
    [free, total]
}

fn every_query_agrees_on_the_limit_and_the_use(world: &World) {
    let mut job = world.job("--gpu-memory 1G");
    let (mut first, mut second, mut onlooker) = (job.cuda(), job.cuda(), job.puppet());
    let buffer = first.alloc(100 * MIB).unwrap();
    second.call(&format!("cuMemAllocAsync @ {MIB} 0"));
    second.call("cuMemAllocManaged @ 4096 1");
    let free = GIB - 2 * CONTEXT - 134 * MIB;
    assert_eq!([by_all(&mut first), by_all(&mut second), by_nvml(&mut onlooker)], [[free, GIB]; 3]);
    first.free(buffer);
    assert_eq!([by_all(&mut second), by_nvml(&mut onlooker)], [[free + 100 * MIB, GIB]; 2]);
}

/// A tenant's only process may answer itself. Neither a limit nor managed memory moves the card.
fn a_repeated_query_misses_no_change(world: &World) {
    let _serve = world.serve();
    let mut job = world.job("--name job --gpu-memory 2G");
    let mut first = job.cuda();
    let sees = |first: &mut Puppet, used: u64, limit: u64| {
        assert_eq!([(); 3].map(|()| first.info()), [[limit - used, limit]; 3]);
    };
    sees(&mut first, CONTEXT, 2 * GIB);
    output(&mut memwarden("limit job --gpu-memory 1G"));
    sees(&mut first, CONTEXT, GIB);
    let managed = format!("cuMemAllocManaged @ {} 1", 2 * MIB);
    for blocks in 1..=3 {
        first.call(&managed);
        sees(&mut first, CONTEXT + blocks * 2 * MIB, GIB);
    }
    let mut second = job.cuda();
    for blocks in 4..=6 {
        second.call(&managed);
        sees(&mut first, 2 * CONTEXT + blocks * 2 * MIB, GIB);
    }
}

fn nvidias_python_packages_agree_too(_: &World) {
    let mut run = memwarden("run --gpu-memory 1G -- python3");
    run.envs(machine::python().get_envs().map(|(name, value)| (name, value.unwrap())));
    let mut outsider = Puppet::spawn(|command| command);
    outsider.start_cuda(0);
    assert_eq!(
        output(run.arg(source("views.py"))),
        "cuda: 606 of 1024\nnvml: 606 of 1024, 418 used\nprocesses: [True]\n"
    );
}

fn a_neighbour_moves_the_free_figure_only_by_filling_the_card(world: &World) {
    let _serve = world.serve();
    let (mut job, mut other) = (world.job("--gpu-memory 1G"), world.job("--gpu-memory 4G"));
    let (mut server, mut neighbour) = (job.cuda(), other.cuda());
    neighbour.tell(&format!("churn {}", 16 * MIB));
    for _ in 0..20 {
        assert_eq!(server.info(), [GIB - CONTEXT, GIB]);
    }
    drop(neighbour);
    let mut neighbour = other.cuda();
    neighbour.alloc(4 * GIB - 2 * CONTEXT - 100 * MIB).unwrap();
    assert_eq!(by_all(&mut server), [100 * MIB, GIB]);
}

fn no_limit_or_a_large_one_shows_the_card(world: &World) {
    let mut outsider = Puppet::spawn(|command| command);
    outsider.start_cuda(0);
    for (options, variable) in [("--gpu-memory 9G", "0m"), ("", "0m"), ("", "9g")] {
        let mut run = memwarden(&format!("run --gate {} {options}", world.gate));
        run.env("CUDA_DEVICE_MEMORY_LIMIT", variable);
        assert_eq!(by_all(&mut Job::start_from(run).cuda()), [3 * GIB - 2 * CONTEXT, 3 * GIB]);
    }
}

/// The pids and sizes on one of NVML's lists, whose records are `length` words long.
fn listed(puppet: &mut Puppet, call: &str, length: usize) -> Vec<[u64; 2]> {
    let device = nvml_device(puppet);
    let sizing = puppet.ask(&format!("call {call} {device} @ 0"));
    assert_eq!(sizing[0], if sizing[1] == 0 { 0 } else { 7 }, "{call}");
    let exact = words(&vec![0; usize::try_from(sizing[1]).unwrap() * length + 1]);
    let reply = puppet.call(&format!("{call} {device} @{} @{exact}", words(&sizing[1..])));
    assert_eq!([reply[0], *reply.last().unwrap()], [sizing[1], 0], "{call}");
    let mut records: Vec<_> = reply[1..]
        .chunks_exact(length)
        .map(|record| [record[0] & 0xffff_ffff, record[1]])
        .collect();
    records.sort_unstable();
    records
}

const VERSIONS: [(&str, usize); 3] = [("", 2), ("_v2", 3), ("_v3", 3)];

fn a_container_lists_its_own_processes_under_its_own_pids(world: &World) {
    let _serve = world.serve();
    let (mut job, mut other) = (world.job("--gpu-memory 1G"), world.job("--gpu-memory 1G"));
    let mut neighbour = other.cuda();
    let mut first = job.puppet_with("unshare --pid --fork");
    let mut second = job.next_of(&mut first, "fork");
    let mut onlooker = job.next_of(&mut first, "fork");
    let compute = "nvmlDeviceGetComputeRunningProcesses";
    assert!(listed(&mut onlooker, compute, 2).is_empty());
    assert_eq!([first.start_cuda(0), second.start_cuda(0)], [0, 0]);
    second.alloc(10 * MIB).unwrap();
    for (version, length) in VERSIONS {
        let call = format!("{compute}{version}");
        assert_eq!(listed(&mut onlooker, &call, length), [[1, CONTEXT], [2, CONTEXT + 10 * MIB]]);
        let own = [neighbour.pid.into(), CONTEXT];
        assert_eq!(listed(&mut neighbour, &call, length), [own]);
    }
}

/// The simulator has only the compute list, so a stand-in for NVML gives the others.
fn every_kind_of_list_is_narrowed(world: &World) {
    compile("lists.c", "libnvidia-ml.so.1", "-shared -fPIC");
    let mut job = world.job("--gpu-memory 1G");
    let (mut outsider, sibling) = (Puppet::spawn(|command| command), job.cuda());
    outsider.start_cuda(0);
    let own = u64::from(sibling.pid);
    let stand_in = |pids: &str| format!("LD_LIBRARY_PATH=. PIDS='{pids}'");
    let mut onlooker = job.puppet_with(&stand_in(&format!("{} {own}", outsider.pid)));
    for (version, length) in VERSIONS {
        for kind in ["Compute", "Graphics", "MPSCompute"] {
            let call = format!("nvmlDeviceGet{kind}RunningProcesses{version}");
            assert_eq!(listed(&mut onlooker, &call, length), [[own, 2]], "{call}");
        }
    }
    let samples =
        format!("nvmlDeviceGetProcessUtilization 1 @{} @{} 0", words(&[0; 8]), words(&[2]));
    let reply = onlooker.call(&samples);
    assert_eq!([reply[0], reply[1], reply[8]], [own, 2, 1]);

    let records = onlooker.libc("malloc 64");
    let reply = onlooker
        .call(&format!("nvmlDeviceGetRunningProcessDetailList 1 @{}", words(&[0, 2, records])));
    assert_eq!(reply[1], 1);
    assert_eq!(
        onlooker.ask(&format!("libc memcpy @{} {records} 16", words(&[0; 2])))[1..],
        [own, 2]
    );

    let mut lonely = job.puppet_with(&stand_in(&outsider.pid.to_string()));
    assert_eq!(lonely.attempt(&samples), Err(6));
}
