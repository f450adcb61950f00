//! Chooses the strongest gate that works. Each is proved, and none is assumed.

use std::fmt;
use std::path::Path;
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};

use crate::run_dir::RunDir;
use crate::sources::kernel::{Kernel, Loaded, pins};
use crate::sources::nvml::Nvml;
use crate::tenants::cgroup;

/// From the weakest to the strongest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Gate {
    Poll,
    Trace,
    FmodRet,
    Lsm,
    Driver,
}

impl Gate {
    pub const ALL: [Self; 5] = [Self::Driver, Self::Lsm, Self::FmodRet, Self::Trace, Self::Poll];
    pub const IN_EBPF: [Self; 3] = [Self::Lsm, Self::FmodRet, Self::Trace];

    pub const fn name(self) -> &'static str {
        match self {
            Self::Poll => "poll",
            Self::Trace => "trace",
            Self::FmodRet => "fmod-ret",
            Self::Lsm => "lsm",
            Self::Driver => "driver",
        }
    }

    /// Whether an allocation past the ceiling fails, where under the others it happens.
    pub fn refuses(self) -> bool {
        self > Self::Trace
    }
}

impl fmt::Display for Gate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// The value of `--gate`. `None` is `auto`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Choice(pub Option<Gate>);

impl FromStr for Choice {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let gate = Gate::ALL.into_iter().find(|gate| gate.name() == text);
        if gate.is_none() && text != "auto" {
            return Err(format!("expected auto, {}", Gate::ALL.map(Gate::name).join(", ")));
        }
        Ok(Self(gate))
    }
}

impl TryFrom<String> for Choice {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

/// What stands behind the preload on this node.
#[derive(Default)]
pub struct Gates {
    pub kernel: Option<Kernel>,
    /// For each GPU, whether the driver keeps cgroup limits on it.
    pub driver: Vec<bool>,
    /// Each stronger gate that does not work, with the cause.
    pub passed_over: Vec<(Gate, String)>,
    /// Why the gate will not outlive the monitor, although it should.
    pub unpinned: Option<String>,
}

impl Gates {
    /// With a `pin_in`, the eBPF gate outlives the monitor.
    pub fn choose(nvml: &Nvml, Choice(forced): Choice, pin_in: Option<&RunDir>) -> Result<Self> {
        let mut gates = Self::default();
        if matches!(forced, None | Some(Gate::Driver)) {
            let proofs: Vec<_> = (0..nvml.cards.len()).map(|gpu| prove_driver(nvml, gpu)).collect();
            gates.driver = proofs.iter().map(Result::is_ok).collect();
            gates.passed_over.extend(
                proofs.into_iter().find_map(Result::err).map(|e| (Gate::Driver, format!("{e:#}"))),
            );
        }
        // eBPF goes on counting beside the driver's gate.
        let is_wanted =
            |gate: &Gate| matches!(forced, None | Some(Gate::Driver)) || forced == Some(*gate);
        let wanted: Vec<_> = Gate::IN_EBPF.into_iter().filter(is_wanted).collect();
        if !wanted.is_empty() {
            let folder = pin_in.map(pins::prepare).transpose().unwrap_or_else(|cause| {
                gates.unpinned = Some(format!("{cause:#}"));
                None
            });
            if let Err(cause) = gates.start_kernel(nvml, &wanted, folder.as_deref()) {
                gates.passed_over.extend(wanted.iter().map(|gate| (*gate, format!("{cause:#}"))));
            }
        }
        if let Some((gate, cause)) =
            gates.passed_over.iter().find(|(gate, _)| Some(*gate) == forced)
        {
            bail!("the {gate} gate does not work here: {cause}; `memwarden doctor` says more");
        }
        // A gate that an earlier monitor pinned would go on enforcing bounds that nobody updates.
        if let (None, Some(run_dir)) = (&gates.kernel, pin_in) {
            gates.unpinned = None;
            pins::remove(run_dir)?;
        }
        Ok(gates)
    }

    /// Whether the driver keeps cgroup limits on every GPU.
    pub fn driver_has_all(&self) -> bool {
        !self.driver.is_empty() && !self.driver.contains(&false)
    }

    fn start_kernel(&mut self, nvml: &Nvml, wanted: &[Gate], pins: Option<&Path>) -> Result<()> {
        let mut loaded = Loaded::new(nvml, pins)?;
        for gate in wanted {
            match loaded.attach(*gate) {
                Ok(hooks) => {
                    self.kernel = Some(loaded.start(*gate, hooks)?);
                    break;
                }
                Err(cause) => self.passed_over.push((*gate, format!("{cause:#}"))),
            }
        }
        Ok(())
    }
}

/// Sets a limit on an empty cgroup of its own, and reads it back.
pub fn prove_driver(nvml: &Nvml, gpu: usize) -> Result<()> {
    const FIRST_VERSION: u32 = 615;
    ensure!(
        nvml.has_limits(),
        "driver {} keeps no cgroup limits; {FIRST_VERSION} and later do",
        nvml.version
    );
    ensure!(
        !nvml.cards.get(gpu).ok_or_else(|| anyhow!("no GPU {gpu}"))?.has_mig,
        "GPU {gpu} is in MIG mode"
    );
    let own = cgroup::folder_of(std::process::id())?;
    let probe = tempfile::Builder::new().prefix("memwarden.probe").tempdir_in(&own);
    let probe = probe.with_context(|| format!("cannot make a cgroup in {}", own.display()))?.keep();
    let proof = nvml
        .set_limit(gpu, &probe, Some(64 << 20))
        .and_then(|()| nvml.set_limit(gpu, &probe, None));
    std::fs::remove_dir(&probe)?;
    proof
}
