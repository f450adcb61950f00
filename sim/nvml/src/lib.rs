//! The simulator's `libnvidia-ml.so.1`. Every answer is asked of the driver afresh, so the library
//! holds no lock and no descriptor, and works on both sides of a fork.

mod queries;

use std::ffi::c_char;

use memwarden_sim_wire::{GPU_NAME, In, Out};
use queries::{
    Error, GetLimits, Memory, MemoryV2, Process, ProcessV1, SetLimits, gpu, put, put_text, snapshot,
};

/// Exports each body under each of its names.
macro_rules! exports {
    (@export [$($name:ident)+] $parameters:tt $body:expr) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name $parameters -> u32 {
            // Keeps the linker from folding equal functions into one address.
            std::hint::black_box(stringify!($name));
            let run = || -> Result<(), Error> { $body };
            run().map_or_else(|error| error as u32, |()| 0)
        }
    )+};
    ($($($name:ident)|+ ($($parameters:tt)*) => $body:expr;)*) => {
        $(exports!(@export [$($name)+] ($($parameters)*) $body);)*
    };
}

exports! {
    nvmlInit | nvmlInit_v2 () => queries::init();
    nvmlInitWithFlags (_flags: u32) => queries::init();
    nvmlShutdown () => queries::shutdown();
    nvmlSystemGetDriverVersion (out: Out<u8>, length: u32) =>
        put_text(&out, length, &snapshot()?.version);
    nvmlSystemGetNVMLVersion (out: Out<u8>, length: u32) =>
        put_text(&out, length, &format!("13.{}", snapshot()?.version));
    nvmlSystemGetCudaDriverVersion | nvmlSystemGetCudaDriverVersion_v2 (out: Out<u32>) =>
        put(&out, memwarden_sim_wire::CUDA_VERSION);

    nvmlDeviceGetCount | nvmlDeviceGetCount_v2 (out: Out<u32>) => put(&out, queries::count()?);
    nvmlDeviceGetHandleByIndex | nvmlDeviceGetHandleByIndex_v2 (index: u32, out: Out<u64>) =>
        put(&out, queries::by_index(index)?);
    nvmlDeviceGetHandleByUUID (uuid: In<c_char>, out: Out<u64>) =>
        put(&out, queries::by_uuid(&uuid)?);
    nvmlDeviceGetIndex | nvmlDeviceGetMinorNumber (device: u64, out: Out<u32>) =>
        put(&out, gpu(device)?.0);
    nvmlDeviceGetUUID (device: u64, out: Out<u8>, length: u32) =>
        put_text(&out, length, &gpu(device)?.1.uuid);
    nvmlDeviceGetName (device: u64, out: Out<u8>, length: u32) =>
        gpu(device).and_then(|_| put_text(&out, length, GPU_NAME));
    nvmlDeviceGetPciInfo_v3 (device: u64, out: Out<[u8; 68]>) =>
        put(&out, queries::pci_info(device)?);
    nvmlDeviceGetMigMode (device: u64, _current: Out<u32>, _pending: Out<u32>) =>
        gpu(device).and(Err(Error::NotSupported));
    nvmlDeviceIsMigDeviceHandle (device: u64, out: Out<u32>) =>
        gpu(device).and_then(|_| put(&out, 0));

    nvmlDeviceGetMemoryInfo (device: u64, out: Out<Memory>) => put(&out, queries::memory(device)?);
    nvmlDeviceGetMemoryInfo_v2 (device: u64, out: Out<MemoryV2>) =>
        queries::memory_v2(device, &out);
    nvmlDeviceSetMemoryLimits_v1 (device: u64, limits: In<SetLimits>) =>
        queries::set_limits(device, &limits);
    nvmlDeviceGetMemoryLimits_v1 (device: u64, limits: Out<GetLimits>) =>
        queries::get_limits(device, &limits);

    nvmlDeviceGetComputeRunningProcesses (device: u64, count: Out<u32>, out: Out<ProcessV1>) =>
        queries::list(&gpu(device)?.1.processes, &count, &out);
    nvmlDeviceGetComputeRunningProcesses_v2 | nvmlDeviceGetComputeRunningProcesses_v3
        (device: u64, count: Out<u32>, out: Out<Process>) =>
        queries::list(&gpu(device)?.1.processes, &count, &out);
    // Every holder of memory is on the compute list.
    nvmlDeviceGetGraphicsRunningProcesses
        | nvmlDeviceGetGraphicsRunningProcesses_v2
        | nvmlDeviceGetGraphicsRunningProcesses_v3
        | nvmlDeviceGetMPSComputeRunningProcesses
        | nvmlDeviceGetMPSComputeRunningProcesses_v2
        | nvmlDeviceGetMPSComputeRunningProcesses_v3
        (device: u64, count: Out<u32>, _out: Out<u8>) => gpu(device).and_then(|_| put(&count, 0));
    // No kernel ever runs, so there is never a sample.
    nvmlDeviceGetProcessUtilization (device: u64, _out: Out<u8>, count: Out<u32>, _since: u64) =>
        gpu(device).and_then(|_| put(&count, 0)).and(Err(Error::NotFound));
    nvmlDeviceGetUtilizationRates (device: u64, out: Out<[u32; 2]>) =>
        gpu(device).and_then(|_| put(&out, [0, 0]));
}

#[unsafe(no_mangle)]
extern "C" fn nvmlErrorString(code: u32) -> *const c_char {
    let text = match code {
        0 => c"Success",
        1 => c"Uninitialized",
        2 => c"Invalid Argument",
        3 => c"Not Supported",
        4 => c"Insufficient Permissions",
        6 => c"Not Found",
        7 => c"Insufficient Size",
        9 => c"Driver Not Loaded",
        13 => c"Function Not Found",
        15 => c"GPU is lost",
        25 => c"Argument Version Mismatch",
        _ => c"Unknown Error",
    };
    text.as_ptr()
}
