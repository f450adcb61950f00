//! The end-to-end tests. Each runs in a process of its own, inside a simulator of its own.
#![expect(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod harness;
mod machine;

mod breaches;
mod commands;
mod leases;
mod metrics;
mod traces;

fn main() {
    let cases =
        [breaches::cases(), commands::cases(), leases::cases(), metrics::cases(), traces::cases()];
    harness::main(cases.into_iter().flatten().collect());
}
