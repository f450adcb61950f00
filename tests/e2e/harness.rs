//! Runs each case under each gate that it is for, and skips what the machine cannot do.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use libtest_mimic::{Arguments, Failed, Trial};
use memwarden_tests::job::Job;
use memwarden_tests::serve::Serve;
use rustix::process::{Pid, Signal};

use crate::machine::{self, Need};

/// Ends a test that hangs.
const TIME_LIMIT: Duration = Duration::from_mins(15);

/// The gates that this machine is to be tested under. The guests name theirs.
const GATES_VARIABLE: &str = "MEMWARDEN_TEST_GATES";
const HOST_GATES: &str = "trace,poll";

pub const EVERY_GATE: &[&str] = &["lsm", "fmod-ret", "trace", "poll"];
pub const EBPF_GATES: &[&str] = &["lsm", "fmod-ret", "trace"];
/// Those under which a breach happens, and the policy acts.
pub const SIGNALLING_GATES: &[&str] = &["trace", "poll"];

/// What a test runs under.
pub struct World {
    pub gate: String,
}

impl World {
    pub fn job(&self, options: &str) -> Job {
        Job::start(&format!("--gate {} {options}", self.gate))
    }

    pub fn serve(&self) -> Serve {
        Serve::start(&format!("--gate {}", self.gate))
    }
}

pub struct Case {
    name: String,
    body: fn(&World),
    /// Empty for a test that runs once, with the gate `auto`.
    gates: &'static [&'static str],
    /// The simulator's options, or `None` for no simulator.
    simulator: Option<&'static str>,
    needs: Vec<Need>,
}

macro_rules! case {
    ($body:ident) => {
        $crate::harness::Case::new(concat!(module_path!(), "::", stringify!($body)), $body)
    };
}
pub(crate) use case;

impl Case {
    pub fn new(path: &str, body: fn(&World)) -> Self {
        Self {
            name: path.trim_start_matches("e2e::").into(),
            body,
            gates: &[],
            simulator: Some(""),
            needs: Vec::new(),
        }
    }

    pub fn under(self, gates: &'static [&'static str]) -> Self {
        Self { gates, ..self }
    }

    pub fn simulating(self, options: &'static str) -> Self {
        Self { simulator: Some(options), ..self }
    }

    pub fn without_simulator(self) -> Self {
        Self { simulator: None, ..self }
    }

    pub fn needs(mut self, need: Need) -> Self {
        self.needs.push(need);
        self
    }

    fn trial(&self, gate: &'static str) -> Trial {
        let name =
            if gate == "auto" { self.name.clone() } else { format!("{}[{gate}]", self.name) };
        let needs = self.needs.iter().copied().chain((gate != "auto").then_some(Need::Gate(gate)));
        let lacks: Vec<_> = needs.filter_map(|need| Some((need, need.lack()?))).collect();
        match lacks.first() {
            Some((_, cause))
                if std::env::var_os("CI").is_some()
                    && lacks.iter().any(|(need, _)| !need.may_lack_in_ci()) =>
            {
                let message = format!("CI may not skip this: {cause}");
                Trial::test(name, || Err(message.into()))
            }
            Some((_, cause)) => {
                Trial::test(format!("{name} (skipped: {cause})"), || Ok(())).with_ignored_flag(true)
            }
            None => {
                let (case, simulator) = (self.name.clone(), self.simulator);
                Trial::test(name, move || run_apart(&case, gate, simulator))
            }
        }
    }
}

fn run_apart(case: &str, gate: &str, simulator: Option<&str>) -> Result<(), Failed> {
    let (this, folder) = (std::env::current_exe()?, memwarden_tests::puppet::open_folder());
    let mut command = simulator.map_or_else(|| Command::new("env"), machine::simulator);
    if simulator.is_none() {
        command.env("MEMWARDEN_RUN_DIR", folder.path().join("run"));
    }
    let log = File::create(folder.path().join("log"))?;
    command
        .arg(this)
        .args(["--case", case, gate])
        .current_dir(folder.path())
        .env("RUST_BACKTRACE", "0");
    let mut child = command
        .stdin(Stdio::null())
        .stdout(log.try_clone()?)
        .stderr(log)
        .process_group(0)
        .spawn()?;
    let (group, started) = (Pid::from_child(&child), Instant::now());
    // The child is not reaped until its group has been killed, so the group's id is still its own.
    let options = rustix::process::WaitIdOptions::EXITED
        | rustix::process::WaitIdOptions::NOHANG
        | rustix::process::WaitIdOptions::NOWAIT;
    while rustix::process::waitid(rustix::process::WaitId::Pid(group), options)?.is_none()
        && started.elapsed() < TIME_LIMIT
    {
        std::thread::sleep(Duration::from_millis(20));
    }
    let _ = rustix::process::kill_process_group(group, Signal::KILL);
    let (status, log) = (
        child.wait()?,
        String::from_utf8_lossy(&fs::read(folder.path().join("log"))?).into_owned(),
    );
    if status.success() { Ok(()) } else { Err(format!("{status}\n{log}").into()) }
}

pub fn main(cases: Vec<Case>) {
    if let [_, flag, name, gate] = &std::env::args().collect::<Vec<_>>()[..]
        && flag == "--case"
    {
        let case = cases.into_iter().find(|case| case.name == *name).unwrap();
        return (case.body)(&World { gate: gate.clone() });
    }
    machine::prepare();
    let chosen = std::env::var(GATES_VARIABLE).ok();
    let is_chosen =
        |gate: &&str| chosen.as_deref().unwrap_or(HOST_GATES).split(',').any(|name| name == *gate);
    let trials = cases.iter().flat_map(|case| {
        let auto = (case.gates.is_empty() && chosen.is_none()).then_some("auto");
        case.gates.iter().copied().filter(is_chosen).chain(auto).map(|gate| case.trial(gate))
    });
    let trials = trials.collect();
    eprintln!("{}", machine::summary());
    let conclusion = libtest_mimic::run(&Arguments::from_args(), trials);
    machine::clean_up();
    conclusion.exit();
}
