//! NVIDIA's own functions: those behind the hooks, and those that the hooks ask for help.

use core::ffi::{CStr, c_int};
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicUsize};

use crate::{elf, hooks};

/// `CUresult` or `nvmlReturn_t`.
pub type Status = u32;
/// `CUdevice`, an ordinal.
pub type Device = c_int;
/// Any of the driver's opaque pointers.
pub type Handle = u64;
/// Any hooked function, with its arguments as they lie in registers.
pub type Function = extern "C" fn(u64, u64, u64, u64, u64, u64) -> Status;

pub const SUCCESS: Status = 0;
pub const OUT_OF_MEMORY: Status = 2;
const CUDA_NOT_FOUND: Status = 500;
const NVML_FUNCTION_NOT_FOUND: Status = 13;

/// A program may unload libcuda after a mere look at it, and NVML at any time. So only libcuda's
/// addresses are kept, and only once it is in use.
static REMEMBERING: AtomicBool = AtomicBool::new(false);

static ADDRESSES: [AtomicUsize; hooks::COUNT + HELPER_COUNT] =
    [const { AtomicUsize::new(0) }; hooks::COUNT + HELPER_COUNT];

/// Forgets every address, since libcuda may have been loaded anew.
pub fn remember_addresses(from_now_on: bool) {
    REMEMBERING.store(from_now_on, Relaxed);
    for address in &ADDRESSES {
        address.store(0, Relaxed);
    }
}

fn is_nvml(name: &CStr) -> bool {
    name.to_bytes().starts_with(b"nvml")
}

fn find(name: &CStr) -> Option<usize> {
    let library: &[u8] = if is_nvml(name) { b"libnvidia-ml.so" } else { b"libcuda.so" };
    elf::search(&mut |object| object.is_called(library).then(|| object.symbol(name))?)
}

#[inline(never)]
fn address(index: usize, name: &CStr) -> Option<usize> {
    #[cold]
    fn first_time(cell: &AtomicUsize, name: &CStr) -> Option<usize> {
        let found = find(name)?;
        if REMEMBERING.load(Relaxed) && !is_nvml(name) && name != c"cuInit" {
            cell.store(found, Relaxed);
        }
        Some(found)
    }
    let cell = ADDRESSES.get(index)?;
    match cell.load(Relaxed) {
        0 => first_time(cell, name),
        known => Some(known),
    }
}

/// The driver's function behind a row of the hook table.
#[inline]
pub fn hooked(row: usize) -> Option<usize> {
    address(row, hooks::NAMES.get(row)?)
}

/// Calls the driver's function behind a row, or says that the driver lacks it.
#[inline]
pub fn forward(row: usize, [rdi, rsi, rdx, rcx, r8, r9]: [u64; 6]) -> impl Fn() -> Status {
    move || match hooked(row) {
        Some(real) => {
            // SAFETY: the function reads only the registers of its own parameters.
            let real = unsafe { core::mem::transmute::<usize, Function>(real) };
            real(rdi, rsi, rdx, rcx, r8, r9)
        }
        None if hooks::NAMES.get(row).is_some_and(|name| is_nvml(name)) => NVML_FUNCTION_NOT_FOUND,
        None => CUDA_NOT_FOUND,
    }
}

/// A function that nobody interposes, from the same library as `name`, and its address.
pub fn landmark(name: &CStr) -> (&'static CStr, Option<usize>) {
    let landmark = if is_nvml(name) { c"nvmlErrorString" } else { c"cuGetErrorName" };
    (landmark, find(landmark))
}

macro_rules! c_name {
    ($name:ident) => {
        const {
            match CStr::from_bytes_with_nul(concat!(stringify!($name), "\0").as_bytes()) {
                Ok(name) => name,
                Err(_) => unreachable!(),
            }
        }
    };
}
pub(crate) use c_name;

macro_rules! helpers {
    ($($name:ident($($parameter:ident: $type:ty),*);)*) => {
        #[expect(non_camel_case_types, reason = "NVIDIA's names")]
        enum Helper { $($name),* }

        const HELPER_COUNT: usize = [$(Helper::$name),*].len();

        $(
            /// `None` if the driver lacks the function or the call fails.
            #[inline]
            #[expect(non_snake_case, reason = "NVIDIA's names")]
            pub fn $name($($parameter: $type),*) -> Option<()> {
                let real = address(hooks::COUNT + Helper::$name as usize, c_name!($name))?;
                // SAFETY: this is the signature that NVIDIA's header gives the name.
                let real = unsafe { core::mem::transmute::<usize, extern "C" fn($($type),*) -> Status>(real) };
                (real($($parameter),*) == SUCCESS).then_some(())
            }
        )*
    };
}

helpers! {
    cuArrayDestroy(array: Handle);
    cuCtxDestroy_v2(context: Handle);
    cuCtxGetCurrent(out: &mut Handle);
    cuCtxGetDevice(out: &mut Device);
    cuCtxSynchronize();
    cuDeviceGetCount(out: &mut c_int);
    cuDeviceGetDefaultMemPool(out: &mut Handle, device: Device);
    cuDeviceGetGraphMemAttribute(device: Device, attribute: u32, out: &mut u64);
    cuDeviceGetMemPool(out: &mut Handle, device: Device);
    cuDeviceGetUuid(out: &mut [u8; 16], device: Device);
    cuDeviceGraphMemTrim(device: Device);
    cuDevicePrimaryCtxGetState(device: Device, flags: &mut u32, active: &mut c_int);
    cuDevicePrimaryCtxRelease_v2(device: Device);
    cuGraphChildGraphNodeGetGraph(node: Handle, out: &mut Handle);
    cuGraphGetNodes(graph: Handle, nodes: *mut Handle, count: &mut usize);
    cuGraphMemAllocNodeGetParams(node: Handle, out: &mut crate::api::graph::AllocationNode);
    cuGraphMemFreeNodeGetParams(node: Handle, out: &mut u64);
    cuGraphNodeGetType(node: Handle, out: &mut u32);
    cuMemFreeAsync(address: u64, stream: Handle);
    cuMemFree_v2(address: u64);
    cuMemPoolGetAttribute(pool: Handle, attribute: u32, out: &mut u64);
    cuMemPoolTrimTo(pool: Handle, keep: u64);
    cuMipmappedArrayDestroy(array: Handle);
    cuStreamGetCtx(stream: Handle, out: &mut Handle);
    cuCtxPushCurrent_v2(context: Handle);
    cuCtxPopCurrent_v2(out: &mut Handle);
    cuStreamIsCapturing(stream: Handle, out: &mut u32);
    cuStreamSynchronize(stream: Handle);
    nvmlInit_v2();
    nvmlDeviceGetComputeRunningProcesses_v3(device: Handle, count: &mut u32, list: *mut [u64; 3]);
    nvmlDeviceGetCount_v2(out: &mut u32);
    nvmlDeviceGetHandleByIndex_v2(index: u32, out: &mut Handle);
    nvmlDeviceGetUUID(device: Handle, out: &mut [u8; 96], length: u32);
}

/// The value that a helper writes to its out-parameter.
#[inline]
pub fn get<T: Default>(ask: impl FnOnce(&mut T) -> Option<()>) -> Option<T> {
    let mut value = T::default();
    ask(&mut value).map(|()| value)
}

/// The UUID of an NVML device.
pub fn nvml_uuid(device: Handle) -> Option<memwarden_protocol::uuid::Uuid> {
    let mut text = [0; 96];
    nvmlDeviceGetUUID(device, &mut text, 96)?;
    memwarden_protocol::uuid::Uuid::parse(text.split(|c| *c == 0).next()?)
}
