//! What a preload adds to the start of a process.

use std::path::Path;
use std::process::Command;
use std::time::Instant;

use memwarden_tests::{output, preload};

use crate::client::{self, Client};
use crate::rivals::{BARE, Rivals, under_peer};
use crate::samples::{Samples, heading, in_turns, row};

const CROWD: usize = 300;

pub fn of_true(peer: Option<&Path>) {
    let folder = tempfile::tempdir().unwrap();
    let [empty, ours] = ["empty.so", "ours.so"].map(|name| folder.path().join(name));
    output(Command::new("cc").args(["-shared", "-xc", "/dev/null", "-o"]).arg(&empty));
    std::fs::copy(preload(), &ours).unwrap();
    let mut commands = [(); 4].map(|()| Command::new("/bin/true"));
    for command in &mut commands {
        // The simulator's folder is slow to search.
        command.env_remove("LD_LIBRARY_PATH");
    }
    commands[1].env("LD_PRELOAD", empty);
    commands[2].env("LD_PRELOAD", ours);
    peer.map(|peer| under_peer(&mut commands[3], peer, folder.path()));
    client::pin(None, 0);
    let times = in_turns(2001, 3 + usize::from(peer.is_some()), |which| {
        let started = Instant::now();
        assert!(commands[which].status().unwrap().success());
        started.elapsed().as_secs_f64() * 1e9
    });
    heading(&["Start of `true`", "Time", "Over an empty library's"]);
    for (name, own) in ["bare", "an empty library", "memwarden", "the peer"].iter().zip(&times) {
        row(name, [own.as_time(), own.over(&times[1]).as_ratio()]);
    }
}

pub fn of_a_crowd(rivals: &Rivals) {
    let slowest = |rival| {
        let mut clients: Vec<_> = (0..CROWD).map(|_| rivals.client(rival)).collect();
        for client in &mut clients {
            client.ask("ready");
        }
        for client in &mut clients {
            client.tell("cuda");
        }
        let time = Samples(clients.iter_mut().map(Client::reply).collect()).percentile(99);
        drop(clients);
        memwarden_tests::wait_until("the card is empty", || memwarden_tests::truth(0) == 0);
        time
    };
    // A peer that queues takes minutes, so it gets one turn.
    let mut times = in_turns(5, 2, slowest);
    times.extend((2..rivals.count()).map(|rival| Samples(vec![slowest(rival)])));
    heading(&["300 processes make contexts of 300 ms", "p99", "Over bare"]);
    for (name, own) in ["bare", "memwarden", "the peer"].iter().zip(&times) {
        row(name, [own.as_time(), own.over(&times[BARE]).as_ratio()]);
    }
}
