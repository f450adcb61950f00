//! Attaches a gate's hooks and proves that they run.
//!
//! aya has no `fmod_ret` programs, so the entry hook is relocated with `aya-obj` and loaded here.

use std::collections::HashSet;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use anyhow::{Context, Result, bail, ensure};
use aya::maps::{Array, Map};
use aya::programs::{Program, ProgramError};
use aya_obj::btf::BtfKind;
use aya_obj::generated::{bpf_attach_type, bpf_prog_type};
use memwarden_protocol::kernel::SelfTest;

use super::hooks::Hooks;
use super::{Loaded, OBJECT, Plain, sys};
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
        let wanted = match gate {
            Gate::Lsm => [&COUNTING[..], &LSM].concat(),
            Gate::FmodRet => [&COUNTING[..], &FMOD_RET].concat(),
            _ => TRACE.into(),
        };
        let mut hooks = Hooks::default();
        for (name, hook) in wanted {
            // A kernel may serve no 32-bit callers, or send them through the ordinary entry hook.
            if hook.contains("compat") && self.function(hook).is_err() {
                continue;
            }
            let program =
                if name == ENTRY { self.load_entry(gate, hook) } else { self.load(name, hook) };
            hooks.programs.push((hook, program.with_context(|| format!("cannot hook {hook}"))?));
        }
        hooks.attach()?;
        self.prove(gate)?;
        Ok(hooks)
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

    /// An attachment that succeeds proves nothing: an inactive BPF LSM takes programs and never
    /// runs them. So the monitor frees a handle of no client, once to be seen and once to be refused.
    fn prove(&mut self, gate: Gate) -> Result<()> {
        let mut random = [0; 4];
        rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::INSECURE)?;
        let handle = u32::from_ne_bytes(random) | 1;
        let mut map = Array::<_, Plain<SelfTest>>::try_from(
            self.ebpf.map_mut("SELF_TEST").context("no SELF_TEST map")?,
        )?;
        let mut trial = |refuse| -> Result<_> {
            map.set(0, Plain(SelfTest { handle, refuse, returns: 0 }), 0)?;
            let outcome = self.control.free_nothing(handle);
            let returns = map.get(&0, 0)?.0.returns;
            map.set(0, Plain(SelfTest::default()), 0)?;
            Ok((outcome.err().and_then(|error| error.raw_os_error()), returns))
        };
        ensure!(trial(0)?.1 > 0, "its hooks attach but did not see a test call");
        ensure!(
            gate == Gate::Trace || trial(1)?.0 == Some(libc::ENOMEM),
            "its hook attaches but did not refuse a test call{}",
            if gate == Gate::Lsm { ", as when the BPF LSM is not active" } else { "" }
        );
        Ok(())
    }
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
