//! Preloaded processes under one budget: the limit is exact both ways.

use memwarden_tests::job::Job;
use memwarden_tests::puppet::Puppet;
use memwarden_tests::raw::Raw;
use memwarden_tests::{
    CONTEXT, GIB, MIB, OUT_OF_MEMORY, assert_contains, memwarden, output, program, simulator, truth,
};
use rustix::process::Signal;

use crate::harness::{Case, EBPF_GATES, EVERY_GATE, World, case};
use crate::machine::{self, Need};

pub fn cases() -> Vec<Case> {
    vec![
        case!(cuda_bindings_sees_its_limit_and_recovers).needs(Need::Fixture("python")),
        case!(four_processes_share_one_budget_to_the_last_block).under(EVERY_GATE),
        case!(a_killed_process_frees_its_memory_at_once).under(EVERY_GATE),
        case!(a_stopped_process_gives_up_its_lease).under(EVERY_GATE),
        case!(small_buffers_make_no_system_call).needs(Need::Program("strace")),
        case!(scattered_small_buffers_stop_at_the_limit).under(EVERY_GATE),
        case!(what_fits_is_granted_ten_thousand_times),
        case!(a_raw_client_leaves_room_for_one_of_two).under(EBPF_GATES),
        case!(a_first_context_larger_than_the_ceiling_lives)
            .under(EVERY_GATE)
            .simulating("--context 600M"),
        case!(contexts_that_start_together_do_not_pass_the_limit)
            .under(EVERY_GATE)
            .simulating("--delay 20000"),
        case!(a_lowered_limit_kills_no_one).under(EVERY_GATE),
        case!(each_gpu_has_its_own_limit)
            .under(EVERY_GATE)
            .simulating("--gpu 8G --gpu 8G --gpu 8G --instances 2,0,1"),
        case!(every_enclosing_limit_applies).under(EVERY_GATE),
        case!(an_exec_frees_what_the_old_program_held).under(EVERY_GATE),
        case!(a_full_card_is_not_a_refusal).simulating("--gpu 1G"),
    ]
}

fn cuda_bindings_sees_its_limit_and_recovers(_: &World) {
    let python = machine::python();
    let mut run = memwarden("run --gpu-memory 1G --report r.json -- python3");
    run.envs(python.get_envs().map(|(name, value)| (name, value.unwrap())));
    let result = run.arg(machine::checkout().join("tests/python/job.py")).output().unwrap();
    let stderr = String::from_utf8_lossy(&result.stderr);
    assert!(result.status.success(), "{stderr}");
    assert_eq!(
        String::from_utf8_lossy(&result.stdout),
        "total 1024 MiB, free 862 MiB\nerror 2 after 862 MiB\nagain: 0\n"
    );
    assert_contains(
        &stderr,
        "of tenant \"python3\" asked for 2 MiB on GPU 0, with 1 GiB in use of its limit of 1 GiB\n",
    );

    let report: serde_json::Value =
        serde_json::from_slice(&std::fs::read("r.json").unwrap()).unwrap();
    let (tenant, gpu) = (&report["tenants"][0], &report["tenants"][0]["gpus"][0]);
    assert_eq!(
        [&report["version"], &tenant["breaches"], &gpu["used_bytes"], &gpu["refusals"]],
        [1, 0, 0, 1]
    );
    assert_eq!([&gpu["limit_bytes"], &gpu["peak_bytes"]], [GIB, GIB]);
    assert_eq!(tenant["processes"][0]["preloaded"], true);
}

fn four_processes_share_one_budget_to_the_last_block(world: &World) {
    let mut job = world.job("--gpu-memory 1G");
    let mut puppets: Vec<_> = (0..4).map(|_| job.cuda()).collect();
    for puppet in &mut puppets {
        puppet.tell(&format!("fill {}", 2 * MIB));
    }
    let got: u64 = puppets.iter_mut().map(|puppet| puppet.reply().unwrap()[1]).sum();
    assert_eq!(got, GIB - 4 * CONTEXT);
    assert_eq!(simulator(0)["peak_bytes"], GIB);
    assert_eq!(
        [job.figure("used_bytes"), job.figure("reported_bytes"), job.figure("refusals")],
        [GIB, got, 4]
    );
    assert_eq!(puppets[0].info(), [0, GIB]);
}

fn a_killed_process_frees_its_memory_at_once(world: &World) {
    let mut job = world.job("--gpu-memory 2G");
    let mut sibling = job.cuda();
    for _ in 0..3 {
        let mut victim = job.cuda();
        victim.alloc(1536 * MIB).unwrap();
        victim.kill();
        let all = sibling.alloc(2 * GIB - CONTEXT).unwrap();
        sibling.free(all);
    }
    let status = job.status();
    assert_eq!(status["processes"].as_array().unwrap().len(), 1);
    assert_eq!([&status["gpus"][0]["used_bytes"], &status["gpus"][0]["refusals"]], [CONTEXT, 0]);
}

fn a_stopped_process_gives_up_its_lease(world: &World) {
    let mut job = world.job("--gpu-memory 1G");
    let (mut stopped, mut sibling) = (job.cuda(), job.cuda());
    let buffer = stopped.alloc(100 * MIB).unwrap();
    stopped.free(buffer);
    assert_eq!(job.figure("used_bytes"), 2 * CONTEXT, "a lease is never shown as used");
    stopped.signal(Signal::STOP);
    sibling.alloc(GIB - 2 * CONTEXT).unwrap();
    stopped.signal(Signal::CONT);
    assert_eq!(stopped.alloc(1), Err(OUT_OF_MEMORY));
}

fn small_buffers_make_no_system_call(world: &World) {
    let mut job = world.job("--gpu-memory 1G");
    let mut puppet = job.puppet_with("strace -o calls");
    puppet.start_cuda(0);
    puppet.alloc(1024).unwrap();
    // The first round makes the tables and the lookups. Each order is one read and one write.
    for _ in 0..3 {
        assert_eq!(puppet.ask("cycle 10000 1024"), [0]);
    }
    let calls = std::fs::read_to_string("calls").unwrap();
    let second: Vec<_> = calls.split("cycle 10000").nth(2).unwrap().lines().collect();
    assert_eq!(second.len(), 3, "{second:#?}");
}

fn scattered_small_buffers_stop_at_the_limit(world: &World) {
    let mut job = world.job("--gpu-memory 200M --grace 0");
    let mut puppet = job.cuda();
    // Each round keeps one buffer of each block, and asks for a size that the gaps cannot hold.
    let mut kept = Vec::new();
    for bytes in [256 << 10, 700 << 10, MIB] {
        let mut buffers: Vec<_> = std::iter::from_fn(|| puppet.alloc(bytes).ok()).collect();
        assert_eq!(truth(0), 200 * MIB);
        buffers.retain(|address| {
            let is_first = !kept.contains(&(address / (2 * MIB)));
            kept.push(address / (2 * MIB));
            !is_first
        });
        for address in buffers {
            puppet.free(address);
        }
    }
    assert_eq!(puppet.alloc(2 * MIB), Err(OUT_OF_MEMORY));
    assert!(puppet.alloc(1024).is_ok(), "what fits in a paid block is granted");
    assert_eq!([job.figure("used_bytes"), job.figure("breaches")], [200 * MIB, 0]);
}

fn what_fits_is_granted_ten_thousand_times(world: &World) {
    let mut job = world.job("--gpu-memory 1G");
    let mut puppet = job.cuda();
    for _ in 0..20 {
        assert_eq!(puppet.ask(&format!("cycle 500 {}", 716 * MIB)), [0]);
    }
    drop(puppet);
    let (report, _) = job.finish();
    assert_eq!(report["tenants"][0]["gpus"][0]["peak_bytes"], 716 * MIB + CONTEXT);
}

fn race(puppets: &mut [Puppet], order: &str) -> Vec<u64> {
    for puppet in &mut *puppets {
        puppet.tell(order);
    }
    let mut statuses: Vec<_> =
        puppets.iter_mut().map(|puppet| puppet.reply().unwrap()[0]).collect();
    statuses.sort_unstable();
    statuses
}

fn a_raw_client_leaves_room_for_one_of_two(world: &World) {
    let mut job = world.job("--gpu-memory 10G");
    let (mut siblings, mut raw) = ([job.cuda(), job.cuda()], Raw::new(job.rogue()));
    raw.alloc(5 * GIB).unwrap();
    assert_eq!(
        race(&mut siblings, &format!("call cuMemAlloc_v2 @ {}", 4 * GIB)),
        [0, OUT_OF_MEMORY]
    );
}

fn a_first_context_larger_than_the_ceiling_lives(world: &World) {
    let mut job = world.job("--gpu-memory 128M");
    let mut puppet = job.cuda();
    assert_eq!(puppet.info(), [0, 128 * MIB]);
    assert_eq!(puppet.alloc(1), Err(OUT_OF_MEMORY));
    assert_eq!(job.puppet().start_cuda(0), OUT_OF_MEMORY);
    assert_eq!([job.figure("used_bytes"), job.figure("breaches")], [600 * MIB, 0]);
}

fn contexts_that_start_together_do_not_pass_the_limit(world: &World) {
    let mut job = world.job("--gpu-memory 1G");
    let mut puppets: Vec<_> = (0..10).map(|_| job.puppet()).collect();
    assert_eq!(race(&mut puppets, "cuda 0"), [0, 0, 0, 0, 0, 0, 2, 2, 2, 2]);
    assert_eq!([truth(0), job.figure("breaches")], [6 * CONTEXT, 0]);
}

fn a_lowered_limit_kills_no_one(world: &World) {
    let _serve = world.serve();
    let mut job = world.job("--name job --gpu-memory 2G");
    let mut puppet = job.cuda();
    let old = puppet.alloc(GIB).unwrap();
    puppet.call(&format!("cuMemsetD8_v2 {old} 7 8"));
    output(&mut memwarden("limit job --gpu-memory 256M"));
    assert_eq!((puppet.info(), puppet.alloc(2 * MIB)), ([0, 256 * MIB], Err(OUT_OF_MEMORY)));
    assert_eq!(job.figure("ceiling_bytes"), GIB + CONTEXT + 256 * MIB);
    assert_eq!(puppet.call(&format!("cuMemcpyDtoH_v2 @ {old} 1")), [7]);
    output(&mut memwarden("limit job --gpu-memory 4G"));
    assert!(puppet.alloc(2 * GIB).is_ok());
    assert_eq!(job.figure("breaches"), 0);
}

fn each_gpu_has_its_own_limit(world: &World) {
    let uuid = simulator(2)["uuid"].as_str().unwrap().to_owned();
    let mut job = world.job(&format!("--gpu-memory 1=1G --gpu-memory {uuid}=25%"));
    for (visible, gpu, limit) in [("1", 1, GIB), (&uuid, 2, 2 * GIB), ("0", 0, 8 * GIB)] {
        let mut puppet = job.puppet_with(&format!("CUDA_VISIBLE_DEVICES={visible}"));
        puppet.call("nvmlInit_v2");
        puppet.start_cuda(0);
        assert_eq!(puppet.call("cuDeviceTotalMem_v2 @ 0"), [limit]);
        assert_eq!(puppet.fill(GIB / 4) + GIB / 4, limit);
        let figures = job.status()["gpus"][gpu].take();
        assert_eq!(figures["used_bytes"], truth(gpu));
        assert_eq!(figures["observed_bytes"].as_u64(), (world.gate != "poll").then(|| truth(gpu)));
    }
}

fn every_enclosing_limit_applies(world: &World) {
    let mut outer: Job = world.job("--name outer --gpu-memory 1G");
    let run = format!("'{}' run --name inner --gpu-memory 4G --", program("memwarden").display());
    let (mut sibling, mut inner) = (outer.cuda(), outer.puppet_with(&run));
    sibling.alloc(200 * MIB).unwrap();
    inner.start_cuda(0);
    assert_eq!(inner.info(), [500 * MIB, GIB]);
    assert_eq!(inner.fill(2 * MIB), 500 * MIB);
    assert_eq!(outer.figure("used_bytes"), GIB);
    memwarden_tests::wait_until("the inner job's owner is told", || {
        outer.stderr().contains("of the enclosing tenant \"outer\"'s limit of 1 GiB")
    });
}

fn an_exec_frees_what_the_old_program_held(world: &World) {
    let mut job = world.job("--gpu-memory 1G");
    let (mut sibling, mut before) = (job.cuda(), job.cuda());
    before.alloc(600 * MIB).unwrap();
    let mut after = job.next_of(&mut before, "exec");
    let all = sibling.alloc(GIB - CONTEXT).unwrap();
    sibling.free(all);
    assert_eq!(after.start_cuda(0), 0);
    assert_eq!(after.fill(2 * MIB), GIB - 2 * CONTEXT);
}

fn a_full_card_is_not_a_refusal(world: &World) {
    let mut job = world.job("--gpu-memory 2G");
    let mut puppet = job.cuda();
    assert_eq!(puppet.info(), [GIB - CONTEXT, GIB], "a limit above the card shows the card");
    assert_eq!(puppet.alloc(GIB), Err(OUT_OF_MEMORY));
    assert_eq!(puppet.fill(2 * MIB), GIB - CONTEXT, "a failed call leaves no charge");
    assert_eq!(job.figure("refusals"), 0);
}
