//! What `memwarden profile` and heaptrack add to a loop of `malloc` and `free`.

use std::process::Command;
use std::time::Instant;

use memwarden_tests::{memwarden, output};

use crate::samples::{Samples, heading, in_turns, row};

pub fn measure() {
    let folder = tempfile::tempdir().unwrap();
    let [source, program] = ["mallocs.c", "mallocs"].map(|name| folder.path().join(name));
    std::fs::write(&source, include_str!("../../../c/mallocs.c")).unwrap();
    output(Command::new("cc").arg("-O2").arg(&source).arg("-o").arg(&program));

    let mut rivals =
        vec![("bare", Command::new("env")), ("memwarden", memwarden("profile -o folded --"))];
    if Command::new("heaptrack").arg("--version").output().is_ok() {
        rivals.push(("heaptrack", Command::new("heaptrack")));
    } else {
        eprintln!("bench: heaptrack is not installed, so it is left out");
    }
    for (_, command) in &mut rivals {
        command.arg(&program).current_dir(folder.path());
    }
    let mut loops = vec![Samples::default(); rivals.len()];
    let wholes = in_turns(7, rivals.len(), |rival| {
        let started = Instant::now();
        let printed = output(&mut rivals[rival].1);
        let own = printed.lines().find_map(|line| line.strip_prefix("loop: "));
        loops[rival].0.push(own.unwrap().parse().unwrap());
        started.elapsed().as_secs_f64() * 1e9
    });
    heading(&["30 million `malloc` + `free`", "The loop", "Over bare", "The command", "Over bare"]);
    for (rival, (name, _)) in rivals.iter().enumerate() {
        let cells =
            |times: &[Samples]| [times[rival].as_time(), times[rival].over(&times[0]).as_ratio()];
        row(name, [cells(&loops), cells(&wholes)].concat());
    }
}
