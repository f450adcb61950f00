//! `cargo xtask soak`: runs [`Soak`] for a while, in a simulator of its own.

use std::time::{Duration, Instant};

use clap::Parser;
use memwarden_tests::soak::{SIMULATOR, Soak};

/// Many tenants allocate at random while processes and the monitor are killed and stopped.
#[derive(Parser)]
#[command(bin_name = "cargo xtask soak")]
struct Options {
    #[arg(long, default_value_t = 30)]
    minutes: u64,
    /// It decides the orders and the harm, and not who wins a race [default: a random one]
    #[arg(long)]
    seed: Option<u64>,
    #[arg(long, default_value_t = 16, value_parser = clap::value_parser!(u8).range(1..=24))]
    tenants: u8,
    #[arg(long, default_value = "auto")]
    gate: String,
}

fn main() {
    let options = Options::parse();
    if !memwarden_tests::is_simulated() {
        std::process::exit(memwarden_tests::run_again_simulated(SIMULATOR, &[]));
    }
    let seed = options.seed.unwrap_or_else(|| fastrand::u64(..1_000_000));
    println!("seed {seed}");
    let (mut soak, started) =
        (Soak::start(seed, options.tenants.into(), &options.gate), Instant::now());
    for minute in 1..=options.minutes {
        while started.elapsed() < Duration::from_mins(minute) {
            soak.round();
        }
        println!("after {minute} min: {:?}", soak.tally);
    }
    println!("no overshoot, false refusal, wait on a sibling or drift");
}
