//! What a preload adds to each of CUDA's calls.

use rustix::process::Pid;

use crate::client::{self, Client};
use crate::rivals::{BARE, OURS, PEER, Rivals};
use crate::samples::{Samples, heading, in_turns, row};

const ROUNDS: usize = 201;

/// Puts a process's threads on one CPU. Those that they start will be there too.
pub fn pin_process(pid: u32, place: usize) {
    for thread in std::fs::read_dir(format!("/proc/{pid}/task")).unwrap() {
        let thread = thread.unwrap().file_name().to_string_lossy().parse().unwrap();
        client::pin(Pid::from_raw(thread), place);
    }
}

/// The simulator answers on its caller's CPU, which makes its own cost steady enough to subtract.
pub fn pin_simulator() {
    pin_process(std::os::unix::process::parent_id(), 0);
}

fn show(case: &str, times: &[Samples]) {
    let added = |rival: usize| times[rival].less(&times[BARE]);
    let mut cells = vec![times[BARE].as_time(), added(OURS).as_time()];
    if times.len() > PEER {
        // Where the spread includes zero, a ratio would only show noise.
        let is_measurable = added(OURS).percentile(25) > 1.0;
        let ratio = is_measurable.then(|| added(PEER).over(&added(OURS)).as_ratio());
        cells.extend([added(PEER).as_time(), ratio.unwrap_or_default()]);
    }
    row(case, cells);
}

fn compare(case: &str, clients: &mut [Client], order: &str) {
    show(case, &in_turns(ROUNDS, clients.len(), |rival| clients[rival].ask(order)));
}

pub fn measure(rivals: &Rivals) {
    let start = |place: usize| -> Vec<_> {
        let ready = |rival| {
            let mut client = rivals.client(rival);
            for order in ["cuda", "hold 1", &format!("pin {place}")] {
                client.ask(order);
            }
            client
        };
        (0..rivals.count()).map(ready).collect()
    };
    let mut clients = start(0);
    pin_simulator();
    pin_process(rivals.serve.process.id(), 1);
    let case = format!("Under the {} gate", rivals.serve.status()["gate"].as_str().unwrap());
    let titles = [&case, "Bare", "memwarden adds", "The peer adds", "Ratio"];
    heading(&titles[..if clients.len() > PEER { 5 } else { 3 }]);

    compare("kernel launch", &mut clients, "launch");
    compare("`cuMemGetInfo`, one process", &mut clients, "info");
    compare("64 MiB allocate + free", &mut clients, "large 64");
    compare("small allocate + free, 1 live", &mut clients, "small 100");
    compare("the same, 2 threads", &mut clients, "threads");
    let mut seconds = start(1);
    let together = |rival: usize| {
        seconds[rival].tell("small 1000");
        f64::midpoint(clients[rival].ask("small 1000"), seconds[rival].reply())
    };
    show("the same, 2 processes", &in_turns(ROUNDS, rivals.count(), together));
    drop(seconds);
    for (case, more) in [("the same, 10,000 live", 9_999), ("the same, 1,000,000 live", 990_000)] {
        for client in &mut clients {
            client.ask(&format!("hold {more}"));
        }
        // A peer may take milliseconds for each.
        let small =
            |rival: usize| clients[rival].ask(if rival == PEER { "small 1" } else { "small 100" });
        show(case, &in_turns(ROUNDS, rivals.count(), small));
    }
}
