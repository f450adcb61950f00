//! Loads and attaches a gate's hooks.
//!
//! aya has no `fmod_ret` programs, so the entry hook is relocated with `aya-obj` and loaded here.

use std::collections::HashSet;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use anyhow::{Context, Result, bail, ensure};
use aya::maps::Map;
use aya::programs::{Program, ProgramError};
use aya_obj::btf::BtfKind;
use aya_obj::generated::{bpf_attach_type, bpf_prog_type};

use super::hooks::Hooks;
use super::pins::PROOF_PREFIX;
use super::trials::Trials;
use super::{Loaded, OBJECT, sys};
use crate::gate::Gate;

const ENTRY: &str = "gate_enter";

/// Each program with its hook.
const TRACE: [(&str, &str); 3] = [
    ("trace_exit", "sched_process_exit"),
    ("trace_exec", "sched_process_exec"),
    ("trace_return", "sys_exit"),
];
const COUNTING: [(&str, &str); 4] = [
    ("gate_release", "security_file_free"),
    ("gate_return", "__x64_sys_ioctl"),
    ("gate_return_32", "__ia32_compat_sys_ioctl"),
    ("gate_return_x32", "__x64_compat_sys_ioctl"),
];
const LSM: [(&str, &str); 2] =
    [(ENTRY, "bpf_lsm_file_ioctl"), (ENTRY, "bpf_lsm_file_ioctl_compat")];
const FMOD_RET: [(&str, &str); 2] =
    [(ENTRY, "security_file_ioctl"), (ENTRY, "security_file_ioctl_compat")];

impl Loaded {
    pub fn attach(&mut self, gate: Gate) -> Result<Hooks> {
        // The entry hooks go last, so that no reservation is made that nothing would settle.
        let mut wanted = match gate {
            Gate::Lsm => [&COUNTING[..], &LSM].concat(),
            Gate::FmodRet => [&COUNTING[..], &FMOD_RET].concat(),
            _ => TRACE.into(),
        };
        // A kernel may serve no 32-bit callers, or send them through the ordinary entry hook.
        wanted.retain(|(_, hook)| !hook.contains("compat") || self.function(hook).is_ok());
        if let Some(Ok(hooks)) = gate.refuses().then(|| self.keep(gate, &wanted)) {
            return Ok(hooks);
        }
        let mut hooks = Hooks::default();
        for (name, hook) in wanted {
            let program =
                if name == ENTRY { self.load_entry(gate, hook) } else { self.load(name, hook) };
            hooks.programs.push((hook, program.with_context(|| format!("cannot hook {hook}"))?));
        }
        let Some(Map::Array(map)) = self.ebpf.map("SELF_TEST") else { bail!("no SELF_TEST map") };
        let map = map.fd().as_fd().try_clone_to_owned()?;
        let mut trials = Trials::new(&self.control, map.try_clone()?)?;
        // An inactive LSM is found out before any return hook disturbs a gate that is running.
        if let Some((hook, entry)) = hooks.programs.iter().find(|(hook, _)| *hook == LSM[0].1) {
            let _link = sys::link(entry.as_fd()).with_context(|| format!("cannot hook {hook}"))?;
            trials.prove_refusal(gate)?;
        }
        hooks.attach()?;
        trials.prove(gate)?;
        hooks.proof = gate.refuses().then(|| (proof_name(gate), map));
        Ok(hooks)
    }

    /// Takes over the pinned gate if it is this very one. Attaching anew would cost the calls in
    /// flight their returns.
    fn keep(&self, gate: Gate, wanted: &[(&str, &'static str)]) -> Result<Hooks> {
        let folder = self.pins.as_ref().context("nothing is pinned")?;
        let map = sys::open_pinned(&folder.join(proof_name(gate)))?;
        Trials::new(&self.control, map)?.prove(gate)?;
        Hooks::pinned_in(folder, &wanted.iter().map(|(_, hook)| *hook).collect::<Vec<_>>())
    }

    fn function(&self, name: &str) -> Result<u32> {
        Ok(self.btf.id_by_type_name_kind(name, BtfKind::Func)?)
    }

    pub(super) fn load(&mut self, name: &str, hook: &str) -> Result<OwnedFd> {
        let program = self.ebpf.program_mut(name).with_context(|| format!("no program {name}"))?;
        if program.fd().is_err() {
            let loaded = match program {
                Program::BtfTracePoint(program) => program.load(hook, &self.btf),
                Program::FEntry(program) => program.load(hook, &self.btf),
                Program::FExit(program) => program.load(hook, &self.btf),
                Program::RawTracePoint(program) => program.load(),
                _ => bail!("program {name} has an unexpected type"),
            };
            if let Err(ProgramError::LoadError { io_error, verifier_log }) = loaded {
                return Err(refusal(&io_error, &verifier_log.to_string()));
            }
            loaded?;
        }
        Ok(program.fd()?.as_fd().try_clone_to_owned()?)
    }

    fn load_entry(&self, gate: Gate, hook: &str) -> Result<OwnedFd> {
        let mut object = aya_obj::Object::parse(OBJECT)?;
        let definitions = std::mem::take(&mut object.maps);
        let maps = definitions.iter().filter_map(|(name, definition)| {
            let (Map::Array(map) | Map::HashMap(map) | Map::RingBuf(map)) = self.ebpf.map(name)?
            else {
                return None;
            };
            Some((name.as_str(), map.fd().as_fd().as_raw_fd(), definition))
        });
        let text: HashSet<_> = object.functions.keys().map(|(section, _)| *section).collect();
        object.relocate_maps(maps, &text)?;
        object.relocate_calls(&text)?;
        let program = object.programs.get(ENTRY).context("no entry program")?;
        let function = object.functions.get(&program.function_key()).context("no entry code")?;
        let kind = if gate == Gate::Lsm {
            (bpf_prog_type::BPF_PROG_TYPE_LSM, bpf_attach_type::BPF_LSM_MAC)
        } else {
            (bpf_prog_type::BPF_PROG_TYPE_TRACING, bpf_attach_type::BPF_MODIFY_RETURN)
        };
        sys::load(kind, self.function(hook)?, (ENTRY, &function.instructions, &program.license))
            .map_err(|(error, log)| refusal(&error, &log))
    }
}

fn proof_name(gate: Gate) -> String {
    let build = BuildHasherDefault::<DefaultHasher>::new().hash_one(OBJECT);
    format!("{PROOF_PREFIX}{gate}-{build:x}")
}

fn refusal(error: &io::Error, verifier_log: &str) -> anyhow::Error {
    let mut last: Vec<_> =
        verifier_log.lines().rev().filter(|line| line.len() < 200).take(5).collect();
    last.retain(|line| {
        !["processed ", "verification time", "stack depth"]
            .iter()
            .any(|noise| line.starts_with(noise))
    });
    last.reverse();
    let log = if last.is_empty() { String::new() } else { format!(" ({})", last.join("; ")) };
    anyhow::anyhow!("the kernel refuses the program: {error}{log}")
}

/// Fails fast, and with the plain cause, for a user who may not load programs.
pub fn check_permission() -> Result<()> {
    const CAP_SYS_ADMIN: u64 = 1 << 21;
    const CAP_PERFMON_AND_BPF: u64 = 3 << 38;
    let held = procfs::process::Process::myself()?.status()?.capeff;
    let allowed = held & CAP_SYS_ADMIN != 0 || held & CAP_PERFMON_AND_BPF == CAP_PERFMON_AND_BPF;
    ensure!(allowed, "eBPF needs root, or CAP_BPF and CAP_PERFMON");
    Ok(())
}
