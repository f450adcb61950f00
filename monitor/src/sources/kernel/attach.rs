//! Attaches a gate's hooks and proves that they run.
//!
//! aya has no `fmod_ret` programs, so the entry hook is relocated with `aya-obj` and loaded here.

use std::collections::HashSet;
use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use aya::maps::{Array, Map};
use aya::programs::Program;
use aya_obj::btf::BtfKind;
use aya_obj::generated::{bpf_attach_type, bpf_attr, bpf_cmd, bpf_prog_type};
use memwarden_protocol::kernel::SelfTest;

use super::{Loaded, OBJECT, Plain};
use crate::gate::Gate;

/// Each hook's name and link. A hook is detached when its link closes, unless that is pinned.
pub type Links = Vec<(&'static str, OwnedFd)>;

impl Loaded {
    pub fn attach(&mut self, gate: Gate) -> Result<Links> {
        let mut links = Links::new();
        let counting: &[_] = if gate == Gate::Trace {
            &[
                ("trace_exit", "sched_process_exit"),
                ("trace_exec", "sched_process_exec"),
                ("trace_return", "sys_exit"),
            ]
        } else {
            &[
                ("gate_release", "security_file_free"),
                ("gate_return", "__x64_sys_ioctl"),
                ("gate_return_32", "__ia32_compat_sys_ioctl"),
            ]
        };
        // The entry hook goes last, so that no reservation is made that nothing would settle.
        for (program, hook) in counting {
            if *program != "gate_return_32" || self.has_function(hook) {
                links.push((
                    hook,
                    self.attach_counting(program, hook)
                        .with_context(|| format!("cannot hook {hook}"))?,
                ));
            }
        }
        let entries: &[_] = match gate {
            Gate::Lsm => &["bpf_lsm_file_ioctl", "bpf_lsm_file_ioctl_compat"],
            Gate::FmodRet => &["security_file_ioctl", "security_file_ioctl_compat"],
            _ => &[],
        };
        // Kernels without the second send 32-bit callers through the first.
        for (index, hook) in entries.iter().enumerate() {
            if index == 0 || self.has_function(hook) {
                links.push((
                    hook,
                    self.attach_entry(gate, hook).with_context(|| format!("cannot hook {hook}"))?,
                ));
            }
        }
        self.prove(gate)?;
        Ok(links)
    }

    fn has_function(&self, name: &str) -> bool {
        self.btf.id_by_type_name_kind(name, BtfKind::Func).is_ok()
    }

    fn attach_counting(&mut self, name: &str, hook: &str) -> Result<OwnedFd> {
        let program = self.ebpf.program_mut(name).with_context(|| format!("no program {name}"))?;
        if program.fd().is_err() {
            let loaded = match program {
                Program::BtfTracePoint(program) => program.load(hook, &self.btf),
                Program::FEntry(program) => program.load(hook, &self.btf),
                Program::FExit(program) => program.load(hook, &self.btf),
                _ => bail!("program {name} has an unexpected type"),
            };
            if let Err(aya::programs::ProgramError::LoadError { io_error, verifier_log }) = loaded {
                return Err(refusal(&io_error, &verifier_log.to_string()));
            }
            loaded?;
        }
        link(program.fd()?.as_fd())
    }

    fn attach_entry(&self, gate: Gate, hook: &str) -> Result<OwnedFd> {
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
        let program = object.programs.get("gate_enter").context("no program gate_enter")?;
        let code = &object
            .functions
            .get(&program.function_key())
            .context("gate_enter has no code")?
            .instructions;

        let (kind, attachment) = if gate == Gate::Lsm {
            (bpf_prog_type::BPF_PROG_TYPE_LSM, bpf_attach_type::BPF_LSM_MAC)
        } else {
            (bpf_prog_type::BPF_PROG_TYPE_TRACING, bpf_attach_type::BPF_MODIFY_RETURN)
        };
        let mut attributes = no_attributes();
        // SAFETY: this is the member for `BPF_PROG_LOAD`, and zeros are valid in it.
        let load = unsafe { &mut attributes.__bindgen_anon_3 };
        (load.prog_type, load.expected_attach_type) = (kind as u32, attachment as u32);
        (load.insns, load.insn_cnt) = (code.as_ptr() as u64, u32::try_from(code.len())?);
        load.license = program.license.as_ptr() as u64;
        load.attach_btf_id = self.btf.id_by_type_name_kind(hook, BtfKind::Func)?;
        for (to, from) in load.prog_name.iter_mut().zip(b"gate_enter") {
            *to = from.cast_signed();
        }
        let program = bpf_descriptor(bpf_cmd::BPF_PROG_LOAD, attributes).map_err(|error| {
            // Only now is the verifier asked to explain itself, which is slow.
            let mut log = vec![0_u8; 1 << 20];
            attributes.__bindgen_anon_3.log_level = 1;
            attributes.__bindgen_anon_3.log_buf = log.as_mut_ptr() as u64;
            attributes.__bindgen_anon_3.log_size = 1 << 20;
            let _ = bpf_descriptor(bpf_cmd::BPF_PROG_LOAD, attributes);
            refusal(&error, String::from_utf8_lossy(&log).trim_end_matches('\0'))
        })?;
        link(program.as_fd())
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
            "its hook attaches but did not refuse a test call"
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

fn link(program: BorrowedFd<'_>) -> Result<OwnedFd> {
    let mut attributes = no_attributes();
    attributes.raw_tracepoint.prog_fd = program.as_raw_fd().cast_unsigned();
    bpf_descriptor(bpf_cmd::BPF_RAW_TRACEPOINT_OPEN, attributes)
        .context("the kernel does not attach it")
}

pub fn pin(link: BorrowedFd<'_>, path: &Path) -> io::Result<()> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    let mut attributes = no_attributes();
    attributes.__bindgen_anon_4.pathname = path.as_ptr() as u64;
    attributes.__bindgen_anon_4.bpf_fd = link.as_raw_fd().cast_unsigned();
    bpf(bpf_cmd::BPF_OBJ_PIN, attributes).map(drop)
}

fn no_attributes() -> bpf_attr {
    // SAFETY: it is a union of integers.
    unsafe { std::mem::zeroed() }
}

fn bpf(command: bpf_cmd, mut attributes: bpf_attr) -> io::Result<i32> {
    // SAFETY: every pointer that this module puts in the attributes outlives the call.
    let result = unsafe {
        libc::syscall(libc::SYS_bpf, command, &raw mut attributes, size_of::<bpf_attr>())
    };
    i32::try_from(result).ok().filter(|result| *result >= 0).ok_or_else(io::Error::last_os_error)
}

fn bpf_descriptor(command: bpf_cmd, attributes: bpf_attr) -> io::Result<OwnedFd> {
    // SAFETY: these commands return a new descriptor.
    bpf(command, attributes).map(|descriptor| unsafe { OwnedFd::from_raw_fd(descriptor) })
}
