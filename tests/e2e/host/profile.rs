//! What `memwarden profile` finds in programs whose memory is known. They are in `c/leaks.c`.

use std::fs;
use std::path::Path;
use std::process::Command;

use memwarden_tests::{CONTEXT, MIB, assert_contains, memwarden, outcome};

use super::compile;
use crate::harness::{Case, World, case};
use crate::machine::{Need, fixture};

pub fn cases() -> Vec<Case> {
    let on_the_host = [
        case!(a_planted_leak_is_named_and_sized_however_it_is_built),
        case!(every_way_to_take_and_return_memory_counts),
        case!(threads_handlers_forks_and_execs_are_followed),
        case!(it_works_inside_a_pid_namespace).needs(Need::Program("unshare")),
        case!(cut_stacks_are_marked_and_frame_pointers_mend_them),
        case!(lost_events_are_reported),
        case!(pytorch_with_openmp_runs_to_a_clean_exit).needs(Need::Fixture("pytorch")),
    ];
    let gpu = case!(gpu_and_host_memory_are_in_one_picture).needs(Need::Nodes);
    on_the_host.map(Case::without_simulator).into_iter().chain([gpu]).map(profiling).collect()
}

pub fn profiling(case: Case) -> Case {
    case.needs(Need::Root).needs(Need::Program("gcc"))
}

/// Builds `./leaks`, by default as distributions do: optimised, and with no frame pointers.
pub fn build(flags: &str) {
    let flags = format!("-O2 -fomit-frame-pointer {flags}");
    compile("leaks", &flags.split_whitespace().map(Into::into).collect::<Vec<_>>());
}

/// Folded stacks.
pub struct Stacks(String);

impl Stacks {
    pub fn read(path: impl AsRef<Path>) -> Self {
        Self(fs::read_to_string(path).unwrap())
    }

    /// The bytes of the stacks that have these frames in a row.
    pub fn bytes(&self, frames: &str) -> u64 {
        let lines = self.0.lines().map(|line| line.rsplit_once(' ').unwrap());
        let own = lines.filter(|(stack, _)| format!(";{stack};").contains(&format!(";{frames};")));
        own.map(|(_, bytes)| bytes.parse::<u64>().unwrap()).sum()
    }

    /// Each within 5%, or within a few pages of nothing.
    #[track_caller]
    pub fn assert_mib(&self, expected: &[(&str, u64)]) {
        for (frames, mib) in expected {
            let (found, slack) = (self.bytes(frames), (mib * MIB / 20).max(MIB / 8));
            assert!(found.abs_diff(mib * MIB) <= slack, "{frames} has {found}:\n{}", self.0);
        }
    }
}

pub struct Profile {
    pub end: Stacks,
    pub peak: Stacks,
    pub stderr: String,
}

impl Profile {
    /// `words` follow `memwarden profile`.
    pub fn of(words: &str) -> Self {
        Self::by(&mut memwarden(&format!("profile --output out.folded {words}")))
    }

    fn by(command: &mut Command) -> Self {
        let (code, stderr) = outcome(command);
        assert_eq!(code, 0, "{stderr}");
        Self { end: Stacks::read("out.folded"), peak: Stacks::read("out.peak.folded"), stderr }
    }
}

fn a_planted_leak_is_named_and_sized_however_it_is_built(_: &World) {
    for flags in ["", "-O0", "-g0 -no-pie", "-static"] {
        build(flags);
        let Profile { end, peak, stderr } = Profile::of("-- ./leaks planted");
        let leaks = [("planted;serve_request;leak_buffer", 64), ("main;planted;leak_nodes", 32)];
        end.assert_mib(&leaks);
        end.assert_mib(&[("spike", 0), ("host;leaks", 96)]);
        peak.assert_mib(&leaks);
        peak.assert_mib(&[("spike", 100)]);
        assert!(!stderr.contains("lost"), "{stderr}");
        assert!(end.bytes("[cut short]") < MIB, "{}", end.0);
    }
}

fn every_way_to_take_and_return_memory_counts(_: &World) {
    let resident_and_mapped = [
        ("untouched", 0, 16),
        ("only_read", 0, 16),
        ("populated", 16, 16),
        ("filled_by_kernel", 16, 16),
        ("half_unmapped", 8, 8),
        ("discarded", 0, 16),
        ("replaced", 0, 0),
        ("half_committed", 0, 8),
        ("half_of_heap", 8, 8),
        ("moved", 16, 16),
        ("grower", 0, 32),
        ("in_huge_pages", 16, 16),
    ];
    build("");
    let (resident, mapped) =
        (Profile::of("-- ./leaks every_way"), Profile::of("--mapped -- ./leaks every_way"));
    resident.end.assert_mib(&resident_and_mapped.map(|(name, mib, _)| (name, mib)));
    mapped.end.assert_mib(&resident_and_mapped.map(|(name, _, mib)| (name, mib)));
}

const FAMILY: [(&str, u64); 7] = [
    ("shared_with_child", 16),
    ("rewriter", 0),
    ("family;signalled", 16),
    ("in_handler", 16),
    ("in_thread", 16),
    ("main;family;in_child", 16),
    ("before_exec", 0),
];

fn threads_handlers_forks_and_execs_are_followed(_: &World) {
    build("");
    let mut command = memwarden("profile --output out.folded -- sh -c");
    Profile::by(command.arg("./leaks family; true")).end.assert_mib(&FAMILY);
}

fn it_works_inside_a_pid_namespace(_: &World) {
    build("");
    let mut unshare = Command::new("unshare");
    unshare.args(["--pid", "--fork", "--mount-proc"]).arg(memwarden_tests::program("memwarden"));
    unshare.args(["profile", "--output", "out.folded", "--", "./leaks", "family"]);
    Profile::by(&mut unshare).end.assert_mib(&FAMILY);
}

fn cut_stacks_are_marked_and_frame_pointers_mend_them(_: &World) {
    build("-g0 -fno-asynchronous-unwind-tables");
    let cut = Profile::of("-- ./leaks planted");
    assert_contains(&cut.stderr, "stacks are cut short for up to 100% of the memory");
    assert_contains(&cut.stderr, "no frame pointers");
    cut.end.assert_mib(&[("host;leaks;[cut short];leak_buffer", 64)]);

    build("-g0 -fno-asynchronous-unwind-tables -fno-omit-frame-pointer");
    let whole = Profile::of("-- ./leaks planted").end;
    whole.assert_mib(&[("main;planted;serve_request;leak_buffer", 64), ("[cut short]", 0)]);
}

fn lost_events_are_reported(_: &World) {
    build("");
    let stderr = Profile::of("-- ./leaks flood").stderr;
    assert_contains(&stderr, " events were lost, so figures may be wrong");
    assert_contains(&stderr, "the profiler fell behind");
}

fn gpu_and_host_memory_are_in_one_picture(_: &World) {
    build("");
    let Profile { end, peak, stderr } = Profile::of("-- ./leaks gpu");
    let exact = |stacks: &Stacks| {
        ["main;gpu;make_context", "leak_tensor", "free_tensor"].map(|frames| {
            let on_gpu = stacks.0.lines().filter(|line| line.starts_with("gpu;leaks;"));
            Stacks(on_gpu.collect::<Vec<_>>().join("\n")).bytes(frames)
        })
    };
    assert_eq!(exact(&end), [CONTEXT, 300 * MIB, 0], "{}", end.0);
    assert_eq!(exact(&peak), [CONTEXT, 300 * MIB, 500 * MIB]);
    end.assert_mib(&[("in_child", 16)]);
    assert_contains(&stderr, "300.0 MiB    300.0 MiB  leaks: leak_tensor (leaks.c:");
}

fn pytorch_with_openmp_runs_to_a_clean_exit(_: &World) {
    let script = "
import ctypes, torch
torch.set_num_threads(4)
assert 'OpenMP' in torch.__config__.parallel_info()
kept = torch.full((64 << 20,), 2.0)
ctypes.pythonapi.Py_IncRef(ctypes.py_object(kept))
layer = torch.nn.Linear(256, 256)
for _ in range(5):
    layer(torch.ones(256, 256)).sum().backward()
assert kept.max() == 2";
    let mut command = memwarden("profile --output out.folded --");
    command
        .arg(fixture("pytorch/bin/python"))
        .args(["-Bc", script])
        .env("OMP_WAIT_POLICY", "passive");
    let end = Profile::by(&mut command).end;
    let filled =
        end.0.lines().filter(|line| line.contains("at::TensorIteratorBase::serial_for_each"));
    let filled = Stacks(filled.collect::<Vec<_>>().join("\n"));
    filled.assert_mib(&[("host", 256)]);
    let by_workers = filled
        .0
        .lines()
        .filter(|line| !line.contains("Py_BytesMain") && line.to_lowercase().contains("gomp"));
    assert!(by_workers.count() > 0, "{}", filled.0);
}
