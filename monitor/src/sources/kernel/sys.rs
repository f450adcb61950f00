//! The few `bpf` commands that aya does not offer for a bare descriptor.

use std::ffi::CString;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use aya_obj::generated::bpf_prog_type;
use aya_obj::generated::{bpf_attach_type, bpf_attr, bpf_cmd, bpf_insn, bpf_prog_info};

/// Loads relocated code for the kernel function with this BTF id. A failure comes with the
/// verifier's log.
pub fn load(
    (kind, attachment): (bpf_prog_type, bpf_attach_type),
    function: u32,
    (name, code, license): (&str, &[bpf_insn], &CString),
) -> Result<OwnedFd, (io::Error, String)> {
    const LOG_BYTES: u32 = 1 << 20;
    let mut attributes = no_attributes();
    // SAFETY: this is the member for `BPF_PROG_LOAD`, and zeros are valid in it.
    let load = unsafe { &mut attributes.__bindgen_anon_3 };
    (load.prog_type, load.expected_attach_type) = (kind as u32, attachment as u32);
    (load.insns, load.insn_cnt) = (code.as_ptr() as u64, code.len().try_into().unwrap_or(0));
    (load.license, load.attach_btf_id) = (license.as_ptr() as u64, function);
    for (to, from) in load.prog_name.iter_mut().zip(name.bytes()) {
        *to = from.cast_signed();
    }
    bpf_descriptor(bpf_cmd::BPF_PROG_LOAD, attributes).map_err(|error| {
        // Only now is the verifier asked to explain itself, which is slow.
        let mut log = vec![0_u8; LOG_BYTES as usize];
        attributes.__bindgen_anon_3.log_level = 1;
        attributes.__bindgen_anon_3.log_buf = log.as_mut_ptr() as u64;
        attributes.__bindgen_anon_3.log_size = LOG_BYTES;
        let _ = bpf_descriptor(bpf_cmd::BPF_PROG_LOAD, attributes);
        (error, String::from_utf8_lossy(&log).trim_end_matches('\0').into())
    })
}

/// Attaches a program to the hook that it was loaded for, until the link closes.
pub fn link(program: BorrowedFd<'_>) -> io::Result<OwnedFd> {
    let mut attributes = no_attributes();
    attributes.raw_tracepoint.prog_fd = program.as_raw_fd().cast_unsigned();
    bpf_descriptor(bpf_cmd::BPF_RAW_TRACEPOINT_OPEN, attributes)
}

pub fn open_pinned(path: &Path) -> io::Result<OwnedFd> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    let mut attributes = no_attributes();
    attributes.__bindgen_anon_4.pathname = path.as_ptr() as u64;
    bpf_descriptor(bpf_cmd::BPF_OBJ_GET, attributes)
}

pub fn pin(object: BorrowedFd<'_>, path: &Path) -> io::Result<()> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    let mut attributes = no_attributes();
    attributes.__bindgen_anon_4.pathname = path.as_ptr() as u64;
    attributes.__bindgen_anon_4.bpf_fd = object.as_raw_fd().cast_unsigned();
    bpf(bpf_cmd::BPF_OBJ_PIN, attributes).map(drop)
}

/// How often the kernel has skipped a program because it was running on that CPU already.
pub fn skipped_runs(program: BorrowedFd<'_>) -> io::Result<u64> {
    // SAFETY: it is a struct of integers.
    let mut info: bpf_prog_info = unsafe { std::mem::zeroed() };
    let mut attributes = no_attributes();
    attributes.info.bpf_fd = program.as_raw_fd().cast_unsigned();
    attributes.info.info = (&raw mut info).expose_provenance() as u64;
    attributes.info.info_len = size_of_val(&info).try_into().unwrap_or(0);
    bpf(bpf_cmd::BPF_OBJ_GET_INFO_BY_FD, attributes)?;
    Ok(info.recursion_misses)
}

/// Runs a raw tracepoint program once, on this thread.
pub fn run(program: BorrowedFd<'_>, arguments: [u64; 2]) -> io::Result<()> {
    let mut attributes = no_attributes();
    attributes.test.prog_fd = program.as_raw_fd().cast_unsigned();
    attributes.test.ctx_in = arguments.as_ptr().expose_provenance() as u64;
    attributes.test.ctx_size_in = size_of_val(&arguments).try_into().unwrap_or(0);
    bpf(bpf_cmd::BPF_PROG_TEST_RUN, attributes).map(drop)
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
