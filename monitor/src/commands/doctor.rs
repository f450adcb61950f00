//! `memwarden doctor`: tries each witness and gate, as a monitor would, and keeps none.

use anyhow::{Result, anyhow, ensure};
use serde::Serialize;

use super::child::OwnCgroup;
use crate::gate::{self, Gate};
use crate::library;
use crate::sources::kernel::Loaded;
use crate::sources::nvml::Nvml;
use crate::views::table;

#[derive(Serialize)]
struct Diagnosis {
    version: u32,
    /// The gate that `--gate auto` would choose.
    gate: Option<Gate>,
    witnesses: Vec<Check>,
    gates: Vec<Check>,
    tenants: Vec<Check>,
}

#[derive(Serialize)]
struct Check {
    name: &'static str,
    works: bool,
    why: String,
    /// What would turn it on.
    remedy: Option<&'static str>,
}

impl Check {
    fn new(name: &'static str, outcome: Result<String>, remedy: &'static str) -> Self {
        let works = outcome.is_ok();
        Self {
            name,
            works,
            why: outcome.unwrap_or_else(|cause| format!("{cause:#}")),
            remedy: (!works).then_some(remedy),
        }
    }
}

const NEEDS_DRIVER: &str =
    "install NVIDIA's driver with libnvidia-ml.so.1, or try memwarden under memwarden-sim";
const NEEDS_EBPF: &str =
    "run as root, on Linux 5.13 or later with BTF, with a driver whose layouts are known";

const fn remedy(gate: Gate) -> &'static str {
    match gate {
        Gate::Driver => "run as root, with driver 615 or later, cgroup v2 and no MIG",
        Gate::Lsm => {
            "run as root, on a kernel with CONFIG_BPF_LSM, booted with bpf in its lsm= list"
        }
        Gate::FmodRet => {
            "run as root, on a kernel that allows fentry programs (CONFIG_DYNAMIC_FTRACE_WITH_DIRECT_CALLS)"
        }
        Gate::Trace => NEEDS_EBPF,
        Gate::Poll => NEEDS_DRIVER,
    }
}

fn read_all(nvml: &Nvml) -> Result<String> {
    ensure!(!nvml.cards.is_empty(), "driver {} sees no GPU", nvml.version);
    (0..nvml.cards.len()).try_for_each(|gpu| nvml.read(gpu).map(drop))?;
    Ok(format!("NVML of driver {} answers for {} GPU(s)", nvml.version, nvml.cards.len()))
}

fn diagnose() -> Diagnosis {
    let opened = Nvml::open();
    let nvml = || opened.as_ref().map_err(|cause| anyhow!("no NVIDIA driver was found: {cause:#}"));
    let mut loaded = nvml().and_then(|nvml| Loaded::new(nvml, None));
    let gates = Gate::ALL.map(|gate| {
        let outcome = nvml().and_then(|nvml| match (gate, &mut loaded) {
            (Gate::Poll, _) => read_all(nvml),
            (Gate::Driver, _) => {
                read_all(nvml)?;
                (0..nvml.cards.len()).try_for_each(|gpu| gate::prove_driver(nvml, gpu))?;
                Ok("a test limit was set and read back".into())
            }
            (_, Err(cause)) => Err(anyhow!("{cause:#}")),
            (_, Ok(loaded)) => loaded.attach(gate).map(|_| {
                format!("a test call was {}", if gate.refuses() { "refused" } else { "seen" })
            }),
        });
        (
            gate,
            Check::new(
                gate.name(),
                outcome,
                if opened.is_ok() { remedy(gate) } else { NEEDS_DRIVER },
            ),
        )
    });
    let in_ebpf =
        || gates.iter().filter(|(gate, _)| Gate::IN_EBPF.contains(gate)).map(|(_, check)| check);
    let observed = match in_ebpf().find(|check| check.works) {
        Some(check) => Ok(format!("eBPF counts through the {} gate", check.name)),
        None => Err(anyhow!("{}", in_ebpf().next_back().map_or("", |check| &check.why))),
    };
    let preload = library::install().map(|path| format!("the preload is {}", path.display()));
    let cgroup = OwnCgroup::make().map(|_| "run can make a cgroup".to_owned());
    Diagnosis {
        version: 1,
        gate: gates
            .iter()
            .find(|(gate, check)| check.works && (cgroup.is_ok() || *gate == Gate::Poll))
            .map(|(gate, _)| *gate),
        witnesses: vec![
            Check::new(
                "reported",
                preload,
                "point TMPDIR at a folder that is writable and not noexec",
            ),
            Check::new(
                "observed",
                observed,
                if opened.is_ok() { NEEDS_EBPF } else { NEEDS_DRIVER },
            ),
            Check::new("driver", nvml().and_then(read_all), NEEDS_DRIVER),
        ],
        gates: gates.into_iter().map(|(_, check)| check).collect(),
        tenants: vec![Check::new(
            "cgroup",
            cgroup,
            "run as root, or under `systemd-run --user --scope`; without one, run gets the poll gate",
        )],
    }
}

/// Exits with 1 where no gate works at all.
pub fn doctor(json: bool) -> Result<u8> {
    let diagnosis = diagnose();
    if json {
        super::print(&(serde_json::to_string_pretty(&diagnosis)? + "\n"))?;
    } else {
        let mut rows = Vec::new();
        for (kind, checks) in [
            ("witness", &diagnosis.witnesses),
            ("gate", &diagnosis.gates),
            ("tenants", &diagnosis.tenants),
        ] {
            for check in checks {
                rows.push(
                    [kind, check.name, if check.works { "yes" } else { "no" }, &check.why]
                        .map(String::from),
                );
                rows.extend(check.remedy.map(|remedy| {
                    ["", "", "", &format!("to turn it on: {remedy}")].map(String::from)
                }));
            }
        }
        let gate = diagnosis.gate.map_or("none", Gate::name);
        super::print(&format!(
            "{}\n--gate auto chooses: {gate}\n",
            table::columns(["KIND", "NAME", "WORKS", "WHY"], &rows)
        ))?;
    }
    Ok(diagnosis.gate.is_none().into())
}
