//! The end-to-end tests. Each runs in a process of its own, inside a simulator of its own.
#![expect(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod harness;
mod machine;

mod bounds;
mod breaches;
mod clients;
mod commands;
mod events;
mod faults;
mod gates;
mod host;
mod host_memory;
mod leases;
mod metrics;
mod operations;
mod pods;
mod preload;
mod restarts;
mod rules;
mod service;
mod traces;

fn main() {
    let cases = [
        breaches::cases(),
        commands::cases(),
        leases::cases(),
        metrics::cases(),
        traces::cases(),
        events::cases(),
        clients::cases(),
        bounds::cases(),
        faults::cases(),
        host_memory::cases(),
        restarts::cases(),
        rules::cases(),
        service::cases(),
        preload::cases(),
        gates::cases(),
        pods::cases(),
        operations::cases(),
        host::cases(),
    ];
    harness::main(cases.into_iter().flatten().collect());
}
