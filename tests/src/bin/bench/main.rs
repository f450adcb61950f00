//! `cargo xtask bench`: what memwarden and a peer add to the bare simulator. `docs/performance.md`
//! has the method.
#![expect(clippy::unwrap_used, reason = "a panic is how a benchmark fails")]
#![expect(clippy::cast_precision_loss, reason = "counts and times are far below 2^53")]

mod calls;
mod client;
mod node;
mod profilers;
mod rivals;
mod samples;
mod starts;

use std::path::PathBuf;

use clap::{Parser, ValueEnum};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Measures the bare simulator, memwarden and a peer preload in turns. It needs root.
#[derive(Parser)]
#[command(bin_name = "cargo xtask bench")]
struct Options {
    /// A preload that takes its limit from HAMi's variables, such as HAMi-core's libvgpu.so
    #[arg(long, value_name = "LIBRARY.so")]
    peer: Option<PathBuf>,
    /// The gate to measure
    #[arg(long, default_value = "auto")]
    gate: String,
    /// What to measure [default: all]
    parts: Vec<Part>,
    /// Set when it runs itself again, inside that part's simulator.
    #[arg(long, hide = true)]
    inside: Option<Part>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Part {
    /// CUDA's calls
    Calls,
    /// The start of `true`
    Start,
    /// 300 processes that start together
    Crowd,
    /// System calls of processes in no tenant
    Bystanders,
    /// A grant, beside hostile clients and a hung NVML
    Grants,
    /// The monitor's memory, CPU and scrapes
    Footprint,
    /// The profiler, beside heaptrack
    Profile,
}

impl Part {
    fn simulator(self) -> String {
        match self {
            // A context makes 13 allocations.
            Self::Crowd => "--delay 23077".into(),
            Self::Footprint => "--gpu 80G ".repeat(node::GPUS) + "--context 2M",
            _ => String::new(),
        }
    }
}

fn main() {
    if std::env::args().nth(1).is_some_and(|word| word == client::WORD) {
        return client::obey();
    }
    let options = Options::parse();
    let peer = options.peer.as_ref().map(|peer| {
        peer.canonicalize().unwrap_or_else(|cause| fail(&format!("{}: {cause}", peer.display())))
    });
    if !rustix::process::geteuid().is_root() {
        fail("the benchmarks need root, for eBPF and cgroups");
    }
    let Some(part) = options.inside else {
        let most = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }).unwrap();
        let all = Part::value_variants();
        for part in if options.parts.is_empty() { all } else { &options.parts } {
            let name = part.to_possible_value().unwrap();
            let words = ["--inside", name.get_name()];
            if memwarden_tests::run_again_simulated(&part.simulator(), &words) != 0 {
                fail(&format!("the part {} has failed", name.get_name()));
            }
        }
        return;
    };
    let rivals = || rivals::Rivals::start(&options.gate, peer.clone());
    match part {
        Part::Calls => calls::measure(&rivals()),
        Part::Start => starts::of_true(peer.as_deref()),
        Part::Crowd => starts::of_a_crowd(&rivals()),
        Part::Bystanders => node::bystanders(&options.gate),
        Part::Grants => node::grants(&options.gate),
        Part::Footprint => node::footprint(&options.gate),
        Part::Profile => profilers::measure(),
    }
}

fn fail(cause: &str) -> ! {
    eprintln!("bench: {cause}");
    std::process::exit(1)
}
