//! `memwarden top`, with tmux as the terminal.

use std::fs;
use std::process::{Child, Command, Stdio};

use memwarden_tests::job::Job;
use memwarden_tests::puppet::Puppet;
use memwarden_tests::{GIB, MIB, assert_contains, memwarden, outcome, output, program, wait_until};
use rustix::process::Signal;

use crate::harness::{Case, World, case};
use crate::machine::Need;

pub fn cases() -> Vec<Case> {
    let cases = [
        case!(it_follows_gpus_tenants_and_processes).simulating("--gpu 8G"),
        case!(it_outlasts_the_monitor_and_gives_the_terminal_back),
        case!(odd_names_stay_text_at_any_size),
    ];
    cases.map(|case| case.needs(Need::Program("tmux"))).into()
}

/// A tmux server of this test's own, with one window.
struct Terminal(Child);

fn tmux(arguments: &[&str]) -> Command {
    let mut tmux = Command::new("tmux");
    tmux.args(["-u", "-f", "/dev/null", "-S", "tmux"]).args(arguments).env("LC_ALL", "C.UTF-8");
    tmux
}

impl Terminal {
    /// When top has ended, the window shows its status and the terminal's modes.
    fn with_top() -> Self {
        let terminal = Self(tmux(&["-D"]).stdin(Stdio::null()).spawn().unwrap());
        wait_until("tmux listens", || outcome(&mut tmux(&["-N", "list-buffers"])).0 == 0);
        let script = r#"sh -c 'echo $$ >pid; exec "$0" top' "$0"; echo "status $?"; stty -a; cat"#;
        let mut window = tmux(&["new-session", "-d", "-x", "130", "-y", "30", "sh", "-c", script]);
        output(window.arg(program("memwarden")));
        terminal
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the screen:\n{}", screen());
        }
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// With each run of spaces as one.
fn screen() -> String {
    let text = output(&mut tmux(&["capture-pane", "-p"]));
    text.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ") + "\n").collect()
}

#[track_caller]
fn sees(part: &str) {
    wait_until(&format!("the screen shows {part:?}"), || screen().contains(part));
}

#[track_caller]
fn sees_in_order(first: &str, second: &str) {
    wait_until(&format!("{first:?} is above {second:?}"), || {
        let screen = screen();
        screen.find(first).zip(screen.find(second)).is_some_and(|(first, second)| first < second)
    });
}

fn press(key: &str) {
    output(&mut tmux(&["send-keys", key]));
}

fn it_follows_gpus_tenants_and_processes(world: &World) {
    let (_serve, _terminal) = (world.serve(), Terminal::with_top());
    sees("no tenants");
    let mut jobs = ["large --gpu-memory 4G", "small --gpu-memory 1G"]
        .map(|options| world.job(&format!("--name {options}")));
    let [mut large, mut small] = jobs.each_mut().map(Job::cuda);
    let mut stranger = Puppet::spawn(|command| command);
    assert_eq!(stranger.start_cuda(0), 0);
    let buffer = large.alloc(2 * GIB - 162 * MIB).unwrap();
    small.fill(2 * MIB);
    sees("─ 50% 2 GiB 4 GiB 2 GiB 0 0 ");
    sees("━ 100% 1 GiB 1 GiB 1 GiB 1 0 ");
    sees("39% 3234 MiB 8 GiB 162 MiB ");
    sees(&format!("no tenant, GPU 0 {} 162 MiB puppet", stranger.pid));

    let processes =
        [format!("large {} 2 GiB yes", large.pid), format!("small {} 1 GiB", small.pid)];
    sees_in_order(&processes[0], &processes[1]);
    press("Down");
    sees_in_order(&processes[1], &processes[0]);
    sees_in_order("large 0", "small 0");
    press("s");
    sees_in_order("small 0", "large 0");

    large.free(buffer);
    sees("3% 162 MiB 4 GiB 2 GiB 0 0 ");
    sees("▄▁▁");
    drop((small, large, jobs));
    sees("no tenants");
}

fn it_outlasts_the_monitor_and_gives_the_terminal_back(world: &World) {
    let is_given_back = || {
        sees("status 0");
        sees(" icanon ");
        assert!(!screen().contains("TENANT"), "the shell's own screen is back");
    };
    let terminal = Terminal::with_top();
    sees("no monitor is serving");
    sees("status 1");
    drop(terminal);

    let (serve, terminal) = (world.serve(), Terminal::with_top());
    assert_contains(&outcome(&mut memwarden("top")).1, "top needs a terminal");
    sees("mode enforce");
    drop(serve);
    sees(" s ago: no monitor is serving");
    let serve = world.serve();
    sees("mode enforce");
    serve.signal(Signal::STOP);
    sees(" s ago: the monitor does not answer");
    press("q");
    is_given_back();
    serve.signal(Signal::CONT);
    drop(terminal);

    let _terminal = Terminal::with_top();
    sees("mode enforce");
    memwarden_tests::signal(
        fs::read_to_string("pid").unwrap().trim().parse().unwrap(),
        Signal::TERM,
    );
    is_given_back();
}

fn odd_names_stay_text_at_any_size(world: &World) {
    let _serve = world.serve();
    let mut run = memwarden("run --name");
    run.arg("\u{1b}[2J\n模型");
    let mut job = Job::start_from(run);
    let _puppet = job.cuda();
    let _terminal = Terminal::with_top();
    sees("\\u{1b}[2J\\n模型 0 162 MiB none");
    for (columns, lines) in [(80, 24), (40, 8), (9, 3), (2, 2), (500, 100), (80, 24)] {
        let size = [columns, lines].map(|figure| figure.to_string());
        output(&mut tmux(&["resize-window", "-x", &size[0], "-y", &size[1]]));
        press("PageDown");
        sees("me");
    }
    sees("162 MiB none 162 MiB 0 0");
    press("C-c");
    sees("status 0");
}
