//! Runs each case under each gate that it is for, and skips what the machine cannot do.
//!
//! The gates that refuse are tested in guests. Emulation is slow, so a case runs in only one of
//! them unless it asks for all.

mod guest;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use libtest_mimic::{Arguments, Failed, Trial};
use memwarden_tests::job::Job;
use memwarden_tests::serve::Serve;
use rustix::process::{Pid, Signal};

use self::guest::{GUESTS, Guest};
use crate::machine::{self, Need};

/// Ends a test that hangs.
const TIME_LIMIT: Duration = Duration::from_mins(15);

/// Variables that hold lists, and their defaults: the gates to test outside the guests, and where
/// to run (`host`, `guests` or `every-guest`).
const HOST_GATES: [&str; 2] = ["MEMWARDEN_TEST_GATES", "driver,trace,poll"];
const PLACES: [&str; 2] = ["MEMWARDEN_TEST_PLACES", "host"];
/// In a guest, the version of its kernel.
const GUEST_VARIABLE: &str = "MEMWARDEN_TEST_GUEST";

pub const EVERY_GATE: &[&str] = &["lsm", "fmod-ret", "trace", "poll"];
pub const EBPF_GATES: &[&str] = &["lsm", "fmod-ret", "trace"];
/// Those that refuse in the kernel.
pub const REFUSING_GATES: &[&str] = &["lsm", "fmod-ret"];
/// Those under which a breach happens, and the policy acts.
pub const SIGNALLING_GATES: &[&str] = &["trace", "poll"];

/// What a test runs under.
pub struct World {
    pub gate: String,
    is_emulated: bool,
}

impl World {
    pub fn job(&self, options: &str) -> Job {
        Job::start(&format!("--gate {} {options}", self.gate))
    }

    pub fn serve(&self) -> Serve {
        Serve::start(&format!("--gate {}", self.gate))
    }

    /// How often to repeat something: fewer times in a guest, which is some twenty times slower.
    pub fn rounds(&self, on_host: u64, in_guest: u64) -> u64 {
        if self.is_emulated { in_guest } else { on_host }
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
    reach: Reach,
}

/// Which guests a case runs in.
#[derive(Clone, Copy, PartialEq)]
enum Reach {
    One,
    Every,
    Own,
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
            reach: Reach::One,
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

    /// For what depends on the kernel's version or on its list of LSMs.
    pub fn in_every_guest(self) -> Self {
        Self { reach: Reach::Every, ..self }
    }

    /// For what must not touch this machine. It runs as root, in a guest booted for it alone.
    pub fn only_in_guest(self) -> Self {
        Self { reach: Reach::Own, ..self }
    }

    /// The gates to run it under, each with its guest if it has one.
    fn places(&self) -> Vec<(&'static str, Option<&'static Guest>)> {
        let own_gates = if self.gates.is_empty() { &["auto"] } else { self.gates };
        if self.reach == Reach::Own {
            let guest = |gate| GUESTS.iter().rfind(|guest| guest.has(gate)).or(GUESTS.last());
            return own_gates.iter().map(|gate| (*gate, guest(gate))).collect();
        }
        let on_host = own_gates
            .iter()
            .filter(|gate| lists(PLACES, "host") && (**gate == "auto" || lists(HOST_GATES, gate)))
            .map(|gate| (*gate, None));
        let is_wide = self.reach == Reach::Every || lists(PLACES, "every-guest");
        let gates = own_gates.iter().filter(|gate| is_wide || REFUSING_GATES.contains(gate));
        let mut in_guests: Vec<_> = gates
            .flat_map(|gate| GUESTS.iter().filter(|g| g.has(gate)).map(|g| (*gate, Some(g))))
            .filter(|_| lists(PLACES, "guests") || lists(PLACES, "every-guest"))
            .collect();
        if !is_wide && !in_guests.is_empty() {
            // The name decides, so that a new case moves no other.
            let choice = self.name.bytes().map(usize::from).sum::<usize>() % in_guests.len();
            in_guests = vec![in_guests[choice]];
        }
        on_host.chain(in_guests).collect()
    }

    fn trial(&self, gate: &'static str, guest: Option<&'static Guest>) -> Trial {
        let name = match (gate, guest) {
            (_, Some(guest)) => format!("{}[{gate} on {}]", self.name, guest.kernel),
            ("auto", None) => self.name.clone(),
            (_, None) => format!("{}[{gate}]", self.name),
        };
        let mut needs = self.needs.clone();
        if let Some(guest) = guest {
            needs.retain(|need| !matches!(need, Need::Root | Need::Nodes | Need::Gate(_)));
            needs.extend(guest.needs());
        } else if gate != "auto" {
            needs.push(Need::Gate(gate));
        }
        let lacks: Vec<_> = needs.iter().filter_map(|need| Some((need, need.lack()?))).collect();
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
                let is_alone = self.reach == Reach::Own;
                Trial::test(name, move || match guest {
                    Some(guest) => guest.run(&case, gate, is_alone),
                    None => run_apart(&case, gate, simulator),
                })
            }
        }
    }
}

/// A guest runs one case at a time, so the trials of each are spread evenly over the run. Those with
/// a boot of their own are the longest, and go first.
fn trials(cases: &[Case]) -> Vec<Trial> {
    let mut lanes = BTreeMap::<_, Vec<_>>::new();
    for case in cases {
        for (gate, guest) in case.places() {
            let lane = (case.reach != Reach::Own, guest.map(std::ptr::from_ref));
            lanes.entry(lane).or_default().push(case.trial(gate, guest));
        }
    }
    let mut spread = Vec::new();
    for ((is_shared, _), lane) in lanes {
        let step = usize::from(is_shared) * 1_000_000 / lane.len();
        spread.extend(lane.into_iter().enumerate().map(|(place, trial)| (place * step, trial)));
    }
    spread.sort_by_key(|(time, _)| *time);
    spread.into_iter().map(|(_, trial)| trial).collect()
}

fn lists([variable, default]: [&str; 2], item: &str) -> bool {
    std::env::var(variable).as_deref().unwrap_or(default).split(',').any(|listed| listed == item)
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
    show(&log);
    if status.success() { Ok(()) } else { Err(format!("{status}\n{log}").into()) }
}

/// Prints a case's output as it ends, if asked to.
fn show(log: &str) {
    if std::env::var_os("MEMWARDEN_TEST_VERBOSE").is_some() {
        eprint!("{log}");
    }
}

pub fn main(cases: Vec<Case>) {
    if let [_, flag, name, gate] = &std::env::args().collect::<Vec<_>>()[..]
        && matches!(flag.as_str(), "--case" | "--apart")
    {
        let case = cases.into_iter().find(|case| case.name == *name).unwrap();
        if flag == "--case" {
            let is_emulated = std::env::var_os(GUEST_VARIABLE).is_some();
            return (case.body)(&World { gate: gate.clone(), is_emulated });
        }
        machine::prepare();
        let outcome = run_apart(name, gate, case.simulator);
        machine::clean_up();
        if let Err(failure) = outcome {
            eprintln!("{}", failure.message().unwrap_or_default());
            std::process::exit(1);
        }
        return;
    }
    machine::prepare();
    let trials = trials(&cases);
    if lists(PLACES, "host") {
        eprintln!("{}", machine::summary());
    }
    let conclusion = libtest_mimic::run(&Arguments::from_args(), trials);
    GUESTS.iter().for_each(Guest::shut_down);
    machine::clean_up();
    conclusion.exit();
}
