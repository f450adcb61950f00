//! How the program treats its command and its command line.

use std::{
    io::{BufRead, BufReader},
    path::Path,
    process::Stdio,
};

use crate::harness::simulator;

#[test]
fn the_command_keeps_its_output_and_status_and_leaves_nothing_behind() {
    for transport in ["auto", "socket"] {
        let script = r#"test -d "$MEMWARDEN_RUN_DIR" -a -c /dev/null && printf %s "$MEMWARDEN_RUN_DIR"; exit 7"#;
        let mut command = simulator();
        command.args(["--transport", transport, "--", "sh", "-c", script]);
        let output = command.env_remove("MEMWARDEN_RUN_DIR").output().unwrap();
        let run_folder = String::from_utf8(output.stdout).unwrap();
        assert_eq!(output.status.code(), Some(7));
        assert!(!Path::new(run_folder.strip_suffix("/run").unwrap()).exists());
    }
}

#[test]
fn a_signal_reaches_the_command() {
    let mut command = simulator();
    command.args(["--", "sh", "-c", "echo ready; exec sleep 60"]);
    let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
    BufReader::new(child.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
    // SAFETY: the pid is that of a child that has not been reaped.
    unsafe { libc::kill(child.id().cast_signed(), libc::SIGTERM) };
    assert_eq!(child.wait().unwrap().code(), Some(128 + libc::SIGTERM));
}

#[test]
fn failures_name_their_cause() {
    for (arguments, status, cause) in [
        ("--gpu 80 -- true", 125, "64 KiB"),
        ("--gpu 0 -- true", 125, "above zero"),
        ("--gpu 1G --gpu 1G --instances 0,0 -- true", 125, "from 0 to 1 once"),
        ("--query", 125, "inside a simulation"),
        ("-- /no/such/program", 127, "cannot run /no/such/program"),
        ("-- /", 126, "cannot run /"),
    ] {
        let output =
            simulator().args(arguments.split(' ')).env_remove("LD_LIBRARY_PATH").output().unwrap();
        assert_eq!(output.status.code(), Some(status), "{arguments}");
        assert!(String::from_utf8_lossy(&output.stderr).contains(cause), "{arguments}");
    }
}
