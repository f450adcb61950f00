//! The project's chores: `cargo xtask --help`.

mod build;
mod bundle;
mod ebpf;
mod fixtures;
mod guest;
mod package;
mod shell;
mod test;

use anyhow::Result;
use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Show two tenants on one simulated GPU
    Demo,
    /// Run the tests; those that need what this machine lacks say so and count as skipped
    Test {
        /// Run only the end-to-end tests whose names contain this
        filter: Option<String>,
    },
    /// Build the programs that the end-to-end tests run, and print their folder
    #[command(hide = true)]
    Stage,
    /// Run tests on Debian's kernels, in QEMU
    Guest(guest::Options),
    /// Measure what memwarden, and a peer, add to the bare simulator
    #[command(disable_help_flag = true)]
    Bench(test::Words),
    /// Run many tenants under random kills and stops
    #[command(disable_help_flag = true)]
    Soak(test::Words),
    /// Make the folder that checks memwarden on a machine with a real GPU
    GpuBundle(bundle::Options),
    /// Make release builds, a tarball and a .deb in target/dist
    Dist(package::Options),
    /// Rebuild the checked-in eBPF object, setting up its toolchain first
    Ebpf {
        /// Fail if the checked-in object is stale or the program has lints, and change nothing
        #[arg(long)]
        check: bool,
    },
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Demo => test::demo(),
        Task::Test { filter } => test::test(filter.as_deref()),
        Task::Stage => test::stage().map(|folder| println!("{}", folder.display())),
        Task::Guest(options) => guest::run(&options),
        Task::Bench(words) => test::released("bench", &words),
        Task::Soak(words) => test::released("soak", &words),
        Task::GpuBundle(options) => bundle::run(&options),
        Task::Dist(options) => package::run(&options),
        Task::Ebpf { check } => ebpf::rebuild(check),
    }
}
