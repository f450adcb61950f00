//! `memwarden profile` as a command: its targets, its outputs, its exit codes and its errors.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, Command, Stdio};

use memwarden_tests::{assert_contains, memwarden, outcome, output, program, signal};
use rustix::process::Signal;

use super::profile::{Profile, Stacks, build, profiling};
use crate::harness::{Case, World, case};
use crate::machine::{Need, fixture};

pub fn cases() -> Vec<Case> {
    let cases = [
        case!(the_top_list_names_the_leak_and_its_line),
        case!(the_flame_graph_and_the_pprof_file_agree_with_the_stacks)
            .needs(Need::Fixture("pprof")),
        case!(a_running_process_is_followed_until_a_signal_or_its_end),
        case!(the_command_keeps_its_streams_signals_and_status),
        case!(bad_input_is_named_before_anything_runs).needs(Need::Program("setpriv")),
    ];
    cases.map(Case::without_simulator).map(profiling).into()
}

fn the_top_list_names_the_leak_and_its_line(_: &World) {
    build("");
    let list = output(&mut memwarden("profile -- ./leaks planted"));
    let source = fs::read_to_string(super::source("leaks")).unwrap();
    let line = 1 + source.lines().position(|line| line.contains("void leak_buffer")).unwrap();
    let figures = |site: &str| -> Vec<f64> {
        let row = list.lines().find(|row| row.contains(site)).unwrap_or_else(|| panic!("{list}"));
        row.split_whitespace().filter_map(|word| word.parse().ok()).collect()
    };
    // `malloc` is the first to write to some of the pages.
    let (filled, headed) = (figures("< leak_buffer < serve_request"), figures(": leak_buffer ("));
    assert!(matches!(filled[1] + headed[1], 61.0..67.0), "{list}");
    assert!(matches!(figures("< spike <")[..], [95.0..105.0, 0.0]), "{list}");
    assert_contains(
        &list,
        &format!("leaks: leak_buffer (leaks.c:{line}) < serve_request < planted"),
    );
    assert_contains(&list, "GPU memory, by who allocated it: no growth seen");
}

/// Google's pprof reads the one, and Python's XML parser the other.
fn the_flame_graph_and_the_pprof_file_agree_with_the_stacks(_: &World) {
    build("");
    fs::rename("leaks", "<a&b;\u{1b}").unwrap();
    let profile = Profile::of("-o out.svg -o out.pb.gz -- ./<a&b;\u{1b} planted");
    for (kind, stacks) in [("resident_end", profile.end), ("resident_peak", profile.peak)] {
        let mut pprof = Command::new(fixture("pprof/pprof"));
        pprof.args(["-top", "-nodefraction=0", "-symbolize=none", "-unit=byte"]);
        pprof.args(["-sample_index", kind, "out.pb.gz"]);
        let table = output(&mut pprof);
        for name in ["<a&b__", "leak_buffer", "spike"] {
            let row = table.lines().find(|row| row.ends_with(&format!(" {name}")));
            let cumulative = row.and_then(|row| row.split_whitespace().nth(3)).unwrap_or("0B");
            assert_eq!(cumulative, format!("{}B", stacks.bytes(name)), "{table}");
        }
    }
    let script = "
import xml.etree.ElementTree as xml
for group in xml.parse('out.svg').iterfind('{*}g'):
    print(group.find('{*}title').text, group.find('{*}rect').get('width'))";
    let boxes = output(Command::new("python3").args(["-c", script]));
    let widths = |name: &str| -> Vec<f64> {
        let own = boxes.lines().filter(|line| line.starts_with(&format!("{name} (")));
        own.map(|line| line.rsplit(' ').next().unwrap().parse().unwrap()).collect()
    };
    // A row is 1,180 pixels for the peak's 196 MiB.
    assert!(matches!(widths("<a&b__")[..], [1179.0..=1180.0, 550.0..610.0]), "{boxes}");
    assert!(matches!(widths("spike")[..], [570.0..630.0]), "{boxes}");
}

fn next_line(stream: &mut Option<impl Read>) -> String {
    let mut line = String::new();
    BufReader::with_capacity(1, stream.as_mut().unwrap()).read_line(&mut line).unwrap();
    line
}

fn piped(command: &mut Command) -> Child {
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

fn a_running_process_is_followed_until_a_signal_or_its_end(_: &World) {
    build("");
    let mut target = piped(Command::new("./leaks").arg("on_request"));
    assert_eq!(next_line(&mut target.stdout), "ready\n");
    fs::remove_file("leaks").unwrap();
    for by_signal in [true, false] {
        let mut profiler = piped(&mut memwarden(&format!("profile -o out --pid {}", target.id())));
        assert_contains(&next_line(&mut profiler.stderr), "profiling pid");
        writeln!(target.stdin.as_ref().unwrap()).unwrap();
        assert_eq!(next_line(&mut target.stdout), "leaked\n");
        if by_signal {
            signal(profiler.id(), Signal::INT);
        } else {
            drop(target.stdin.take());
        }
        assert!(profiler.wait_with_output().unwrap().status.success());
        Stacks::read("out").assert_mib(&[("on_each_line;leak_buffer", 16), ("host;leaks", 16)]);
    }
    assert!(target.wait().unwrap().success());
}

fn the_command_keeps_its_streams_signals_and_status(_: &World) {
    let shell = |script| {
        let mut command = memwarden("profile -o out -- sh -c");
        command.arg(script);
        command
    };
    let state =
        "env | sort; ls /proc/self/fd; ulimit -n; exec grep -E 'SigBlk|SigIgn' /proc/self/status";
    assert_eq!(output(&mut shell(state)), output(Command::new("sh").args(["-c", state])));
    assert_eq!(outcome(&mut shell("exit 7")).0, 7);

    let mut profiler = piped(&mut shell("read word; echo $word; exec sleep 600"));
    writeln!(profiler.stdin.as_ref().unwrap(), "hello").unwrap();
    assert_eq!(next_line(&mut profiler.stdout), "hello\n");
    signal(profiler.id(), Signal::TERM);
    assert_eq!(profiler.wait_with_output().unwrap().status.code(), Some(143));
    assert!(Stacks::read("out").bytes("host") > 0);
}

fn bad_input_is_named_before_anything_runs(_: &World) {
    fs::write("old", "an earlier profile").unwrap();
    for (words, code, message) in [
        ("", 2, "--pid"),
        ("--pid 1 -- touch ran", 2, "cannot be used with"),
        ("--pid 0", 2, "invalid value '0'"),
        ("--pid 2000000000", 1, "no process has pid 2000000000"),
        ("-o missing/out.svg -- touch ran", 1, "cannot write missing/out.svg"),
        ("-o old -- ./missing", 127, "cannot run ./missing"),
        ("-- ./old", 126, "cannot run ./old"),
    ] {
        let (found, stderr) = outcome(&mut memwarden(&format!("profile {words}")));
        assert_contains(&stderr, message);
        assert_eq!(found, code, "{words}");
    }
    let mut powerless = Command::new("setpriv");
    powerless.arg("--bounding-set=-all").arg(program("memwarden"));
    let (code, stderr) = outcome(powerless.args(["profile", "--", "touch", "ran"]));
    assert_contains(&stderr, "profiling needs root, or CAP_BPF and CAP_PERFMON");
    assert_eq!((code, fs::exists("ran").unwrap()), (1, false));
    assert_eq!(fs::read_to_string("old").unwrap(), "an earlier profile");
}
