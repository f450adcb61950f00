//! Runs a test inside the simulator, and calls the two libraries there as a C program would.

use std::{
    env,
    ffi::CString,
    process::{Command, Output},
    thread,
};

use serde_json::Value;

pub const MIB: u64 = 1 << 20;
const INSIDE: &str = "MEMWARDEN_SIM_TEST";

pub fn simulator() -> Command {
    Command::new(env!("CARGO_BIN_EXE_memwarden-sim"))
}

fn this_test(command: &mut Command) -> &mut Command {
    command.args(["--exact", thread::current().name().expect("tests run on named threads")])
}

fn assert_passed(output: &Output, what: &str) {
    let (out, err) =
        (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(out.contains("1 passed"), "{what}:\n{out}{err}");
}

/// Runs the calling test again inside a simulation, once for each transport, and there runs `body`.
pub fn inside(flags: &str, body: impl FnOnce()) {
    if env::var_os(INSIDE).is_some() {
        return body();
    }
    for transport in ["auto", "socket"] {
        let mut command = simulator();
        command.args(flags.split_whitespace()).args(["--transport", transport, "--"]);
        command
            .arg(env::current_exe().expect("own path"))
            .env(INSIDE, "")
            .env_remove("CUDA_VISIBLE_DEVICES");
        assert_passed(&this_test(&mut command).output().expect("the simulator starts"), transport);
    }
}

/// From inside, runs the calling test in a second process, where [`message`] gives `text`.
pub fn second_process(text: &str) {
    let mut command = Command::new(env::current_exe().expect("own path"));
    assert_passed(
        &this_test(&mut command).env(INSIDE, text).output().expect("the test starts"),
        "second process",
    );
}

pub fn message() -> Option<String> {
    env::var(INSIDE).ok().filter(|text| !text.is_empty())
}

/// The driver's own count for a GPU.
pub fn count(gpu: usize) -> Value {
    let output = simulator().arg("--query").output().expect("the simulator starts");
    serde_json::from_slice::<Value>(&output.stdout).expect("JSON")["gpus"][gpu].take()
}

/// The MiB in use on GPU 0.
pub fn used() -> u64 {
    count(0)["used_bytes"].as_u64().expect("a number") / MIB
}

/// The address of a library's function, or 0.
pub fn symbol(name: &str) -> u64 {
    let library = if name.starts_with("nvml") { c"libnvidia-ml.so.1" } else { c"libcuda.so.1" };
    let name = CString::new(name).expect("a name");
    // SAFETY: both are C strings, and the libraries run no code when they are loaded.
    unsafe { libc::dlsym(libc::dlopen(library.as_ptr(), libc::RTLD_NOW), name.as_ptr()) as u64 }
}

/// The address of a value that the callee may read or write.
pub fn at<T: ?Sized>(value: &mut T) -> u64 {
    std::ptr::from_mut(value).cast::<u8>() as u64
}

/// Calls a function whose arguments are all integers or pointers, and gives its result.
pub fn call(name: &str, arguments: &[u64]) -> u32 {
    type Function = extern "C" fn(u64, u64, u64, u64, u64, u64) -> u32;
    let mut all = [0; 6];
    all[..arguments.len()].copy_from_slice(arguments);
    // SAFETY: on x86-64 such arguments go in registers, and a callee ignores those it has no use
    // for.
    let function = unsafe { std::mem::transmute::<u64, Option<Function>>(symbol(name)) };
    function.expect(name)(all[0], all[1], all[2], all[3], all[4], all[5])
}

#[track_caller]
pub fn must(name: &str, arguments: &[u64]) {
    assert_eq!(call(name, arguments), 0, "{name}");
}

/// Calls a function whose first argument is where its result goes.
pub fn attempt(name: &str, arguments: &[u64]) -> Result<u64, u32> {
    let mut out = 0u64;
    match call(name, &[&[at(&mut out)], arguments].concat()) {
        0 => Ok(out),
        error => Err(error),
    }
}

#[track_caller]
pub fn get(name: &str, arguments: &[u64]) -> u64 {
    attempt(name, arguments).expect(name)
}

/// Calls a function whose last argument is where its result goes.
#[track_caller]
pub fn ask(name: &str, arguments: &[u64]) -> u64 {
    let mut out = 0u64;
    must(name, &[arguments, &[at(&mut out)]].concat());
    out
}

/// Starts CUDA, with a context on device 0.
pub fn context() -> u64 {
    must("cuInit", &[0]);
    get("cuCtxCreate_v2", &[0, 0])
}

pub fn read(address: u64) -> [u8; 4] {
    let mut bytes = [0; 4];
    must("cuMemcpyDtoH_v2", &[at(&mut bytes), address, 4]);
    bytes
}
