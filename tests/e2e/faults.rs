//! The machine fails the monitor, or changes under it.

use memwarden_tests::group::{self, Group};
use memwarden_tests::job::Job;
use memwarden_tests::serve::Serve;
use memwarden_tests::soak::{self, Soak};
use memwarden_tests::{
    CONTEXT, GIB, MIB, NvmlFault, assert_contains, output, program, run_dir, truth, wait_until,
};
use rustix::process::{Pid, Resource, Rlimit, Signal, prlimit};
use serde_json::{Value, json};

use crate::harness::{Case, EVERY_GATE, SIGNALLING_GATES, World, case};
use crate::machine::Need;

pub fn cases() -> Vec<Case> {
    vec![
        case!(a_brief_soak).under(SIGNALLING_GATES).simulating(soak::SIMULATOR),
        case!(an_nvml_that_fails_or_hangs_is_named_and_the_limit_is_exact).under(EVERY_GATE),
        case!(an_old_figure_makes_no_peak).under(SIGNALLING_GATES),
        case!(a_lost_gpu_leaves_the_others_alone).simulating("--gpu 8G --gpu 8G"),
        case!(with_no_descriptors_left_nobody_gains_and_nothing_is_lost).under(SIGNALLING_GATES),
        case!(a_greeting_from_the_dead_holds_nothing).under(&["trace"]),
        case!(a_reused_pid_inherits_nothing)
            .under(SIGNALLING_GATES)
            .without_simulator()
            .needs(Need::Root),
        case!(cgroups_that_vanish_under_a_scrape_harm_nothing).under(&["trace"]),
        case!(no_state_file_keeps_the_monitor_from_serving).under(&["poll"]),
    ]
}

fn a_brief_soak(world: &World) {
    let mut soak = Soak::start(7, 4, &world.gate);
    for _ in 0..150 {
        soak.round();
    }
    let tally = &soak.tally;
    let counts = [tally.refusals, tally.process_kills, tally.process_stops, tally.monitor_kills];
    assert!(!counts.contains(&0), "{tally:?}");
}

fn an_nvml_that_fails_or_hangs_is_named_and_the_limit_is_exact(world: &World) {
    let serve = world.serve();
    let mut job = world.job("--name job --gpu-memory 1G");
    let (mut puppet, driver) =
        (job.cuda(), || serve.tenant("job")["gpus"][0]["driver_bytes"].take());
    for (fault, note) in [("error", "NVML fails on GPU 0"), ("hang", "has not answered in time")] {
        wait_until("NVML's figure is known", || driver() == CONTEXT);
        let _fault = NvmlFault::set(fault);
        wait_until("status says so", || serve.status()["notes"].to_string().contains(note));
        assert_eq!(driver(), Value::Null);
        assert!(!serve.scrape().contains("witness=\"driver\""));
        let buffer = puppet.alloc(GIB - CONTEXT).unwrap();
        assert_eq!(puppet.alloc(2 * MIB), Err(2), "{fault}");
        puppet.free(buffer);
    }
    wait_until("NVML is heard again", || driver() == CONTEXT);
}

fn an_old_figure_makes_no_peak(world: &World) {
    let serve = world.serve();
    let mut job = world.job("--name job --gpu-memory 2G");
    let (mut first, mut second) = (job.cuda(), job.cuda());
    let figure = |name: &str| serve.tenant("job")["gpus"][0][name].take();
    let most = 2 * CONTEXT + 400 * MIB;
    first.alloc(400 * MIB).unwrap();
    wait_until("NVML's figure is known", || figure("driver_bytes") == most);

    // The dead process stays charged until NVML says that its memory is gone.
    let _fault = NvmlFault::set("hang");
    wait_until("NVML is silent", || figure("driver_bytes").is_null());
    first.signal(Signal::KILL);
    job.wait_for(&first);
    second.alloc(400 * MIB).unwrap();
    assert_eq!(figure("peak_bytes"), most);
}

fn a_lost_gpu_leaves_the_others_alone(world: &World) {
    let serve = world.serve();
    let mut job = world.job("--name job --gpu-memory 1G");
    let mut puppet = job.cuda();
    let _fault = NvmlFault::set("lost 1");
    let notes = || serve.status()["notes"].to_string();
    wait_until("status says so", || notes().contains("NVML fails on GPU 1"));
    assert_contains(&notes(), "fell off the bus");
    assert_eq!(puppet.fill(2 * MIB), GIB - CONTEXT);
    wait_until("the other GPU is read", || serve.tenant("job")["gpus"][0]["driver_bytes"] == GIB);

    // A monitor that starts now must still hold the tenant to its limit.
    drop(serve);
    let serve = world.serve();
    wait_until("the other GPU is read", || serve.tenant("job")["gpus"][0]["driver_bytes"] == GIB);
    assert_eq!(puppet.alloc(2 * MIB), Err(2));
}

fn with_no_descriptors_left_nobody_gains_and_nothing_is_lost(world: &World) {
    let serve = world.serve();
    let mut job = world.job("--name job --gpu-memory 1G");
    let (mut old, mut new) = (job.cuda(), job.puppet());
    let mut idle = world.job("--name idle --gpu-memory 1G");
    let set =
        |limit| prlimit(Pid::from_raw(serve.process.id().cast_signed()), Resource::Nofile, limit);
    let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
    let before = set(Rlimit { current: Some(3), maximum }).unwrap();

    old.alloc(512 * MIB).unwrap();
    assert_eq!(old.alloc(512 * MIB), Err(2));
    assert_eq!(new.start_cuda(0), 2);
    assert_contains(&serve.log(), "cannot accept a connection: Too many open files");

    // Now it can take a connection, and nothing more.
    let entry = |number: &u64| format!("/proc/{}/fd/{number}", serve.process.id());
    let free = (0..1024).find(|number| std::fs::symlink_metadata(entry(number)).is_err());
    set(Rlimit { current: free.map(|number| number + 1), maximum }).unwrap();
    let asks_again = std::time::Instant::now();
    while asks_again.elapsed().as_secs() < 3 {
        assert_eq!(new.start_cuda(0), 2);
    }

    set(before).unwrap();
    wait_until("it is served", || new.start_cuda(0) == 0);
    assert_eq!(new.fill(2 * MIB), 512 * MIB - 2 * CONTEXT);
    assert_eq!(idle.cuda().info()[1], GIB);
}

fn a_greeting_from_the_dead_holds_nothing(world: &World) {
    let serve = world.serve();
    let mut job = world.job("--name job --gpu-memory 1G");
    let mut puppet = job.cuda();
    puppet.alloc(512 * MIB).unwrap();
    drop(serve);
    // The new monitor knows the process, which has yet to connect.
    let serve = world.serve();
    serve.signal(Signal::STOP);
    puppet.tell(&format!("call cuMemAlloc_v2 @ {}", 256 * MIB));
    puppet.wait_for_system_call(libc::SYS_poll);
    puppet.kill();
    job.wait_for(&puppet);
    serve.signal(Signal::CONT);
    wait_until("nothing is held", || job.figure("used_bytes") == 0);
    assert_eq!(job.cuda().fill(2 * MIB), GIB - CONTEXT);
}

/// Runs again in a pid namespace of its own, where it may choose the next pid.
fn a_reused_pid_inherits_nothing(world: &World) {
    if !memwarden_tests::is_simulated() {
        let mut unshare = std::process::Command::new("unshare");
        unshare.args(["--pid", "--fork", "--mount-proc", "--kill-child"]);
        unshare.arg(program("memwarden-sim")).arg("--").arg(std::env::current_exe().unwrap());
        output(unshare.args(std::env::args_os().skip(1)).env_remove("MEMWARDEN_RUN_DIR"));
        return;
    }
    let serve = world.serve();
    let [mut small, mut large] = ["small --gpu-memory 1G", "large --gpu-memory 4G"]
        .map(|options| world.job(&format!("--name {options}")));
    let mut first = small.cuda();
    first.alloc(512 * MIB).unwrap();

    // The monitor sees the death and the new process at once.
    serve.signal(Signal::STOP);
    first.kill();
    small.wait_for(&first);
    wait_until("its memory is free", || truth(0) == 0);
    let mut second =
        large.puppet_with(&format!("echo {} >/proc/sys/kernel/ns_last_pid;", first.pid - 1));
    assert_eq!(second.pid, first.pid);
    second.tell("cuda 0");
    serve.signal(Signal::CONT);
    assert_eq!(second.reply(), Some(vec![0]));
    assert_eq!(second.fill(2 * MIB), 4 * GIB - CONTEXT);
    assert_eq!(small.cuda().fill(2 * MIB), GIB - CONTEXT);
    assert_eq!(["small", "large"].map(|name| serve.tenant(name)["breaches"].take()), [0, 0]);
}

fn cgroups_that_vanish_under_a_scrape_harm_nothing(world: &World) {
    let steady = Group::make("job-steady");
    let rule = format!("[[rule]]\ncgroup = \"{}/job-*\"\ngpu_memory = \"1G\"", group::base());
    let serve = Serve::configured(&format!("--gate {}", world.gate), &rule);
    let mut puppet = steady.cuda();
    std::thread::scope(|scope| {
        let churn = scope.spawn(|| {
            for round in 0..300 {
                let group = Group::make(&format!("job-{}", round % 3));
                if round % 10 == 0 {
                    assert_eq!(group.cuda().info()[1], GIB, "round {round}");
                }
            }
        });
        while !churn.is_finished() {
            assert_contains(&serve.scrape(), "job-steady");
        }
    });
    wait_until("only one is left", || serve.status()["tenants"].as_array().unwrap().len() == 1);
    assert_eq!(puppet.fill(2 * MIB), GIB - CONTEXT);
    assert!(!serve.log().contains("ERROR"));
}

/// The pointer to each value in `value`.
fn pointers(value: &Value, path: &str) -> Vec<String> {
    let inner: Vec<(String, _)> = match value {
        Value::Array(items) => items.iter().enumerate().map(|(i, v)| (i.to_string(), v)).collect(),
        Value::Object(fields) => fields.iter().map(|(key, v)| (key.clone(), v)).collect(),
        _ => Vec::new(),
    };
    let below = inner.into_iter().flat_map(|(key, v)| pointers(v, &format!("{path}/{key}")));
    below.chain([path.to_owned()]).collect()
}

/// Most changes keep a value's type, so that the file is read and its absurd terms are taken up.
fn no_state_file_keeps_the_monitor_from_serving(world: &World) {
    let (serve, file) = (world.serve(), run_dir().join("state.json"));
    let mut jobs = ["a", "b"].map(|name| world.job(&format!("--name {name} --gpu-memory 1G")));
    let _puppets = jobs.each_mut().map(Job::cuda);
    serve.status();
    drop(serve);
    let sound: Value = serde_json::from_slice(&std::fs::read(&file).unwrap()).unwrap();
    let (places, mut random) = (pointers(&sound, ""), fastrand::Rng::with_seed(7));
    let mut taken_up = 0;
    for _ in 0..120 {
        let (mut state, place) = (sound.clone(), random.choice(&places).unwrap());
        let value = state.pointer_mut(place).unwrap();
        let others = match &*value {
            Value::Number(_) => json!([0, u32::MAX, u64::MAX, -1]),
            Value::String(_) => json!(["", "a", "b", "\0", "x".repeat(100_000)]),
            Value::Bool(flag) => json!([!flag]),
            Value::Array(items) => json!([[], ([&items[..], items].concat())]),
            _ => json!([null, "a", "b", u64::MAX, {}]),
        };
        *value = random.choice(others.as_array().unwrap()).unwrap().clone();
        println!("{place} is {:.40}", value.to_string());
        let mut bytes = state.to_string().into_bytes();
        if random.u8(..8) == 0 {
            bytes.truncate(random.usize(..bytes.len()));
        }
        std::fs::write(&file, bytes).unwrap();
        let serve = world.serve();
        assert_eq!(serve.status()["version"], 1);
        assert_contains(&serve.scrape(), "memwarden_card_memory_size_bytes");
        taken_up += usize::from(!serve.log().contains("is damaged"));
    }
    assert!((30..110).contains(&taken_up), "{taken_up}");
}
