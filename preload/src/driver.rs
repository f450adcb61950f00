//! NVIDIA's own functions: those behind the hooks, and those that the hooks ask for help.
//!
//! Each has a number: the rows of the hook table come first, and then the helpers.

use core::ffi::{CStr, c_int};
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicUsize};

use memwarden_protocol::uuid::Uuid;

use crate::{elf, forks, hooks};

/// `CUresult` or `nvmlReturn_t`.
pub type Status = u32;
/// `CUdevice`, an ordinal.
pub type Device = c_int;
/// Any of the driver's opaque pointers.
pub type Handle = u64;

const CUDA_NOT_FOUND: Status = 500;
const NVML_FUNCTION_NOT_FOUND: Status = 13;

const COUNT: usize = hooks::COUNT + HELPER_COUNT;

/// The names, end to end, and where each starts.
static NAMES: ([u8; hooks::NAMES.len() + HELPER_NAMES.len()], [u16; COUNT]) = {
    let (mut text, mut starts) = ([0; _], [0; _]);
    let (hooked, helpers) = text.split_at_mut(hooks::NAMES.len());
    hooked.copy_from_slice(hooks::NAMES.as_bytes());
    helpers.copy_from_slice(HELPER_NAMES.as_bytes());
    let (mut at, mut number) = (0_u16, 1);
    while number < COUNT {
        at += 1;
        if text[at as usize - 1] == 0 {
            starts[number] = at;
            number += 1;
        }
    }
    (text, starts)
};

pub fn name(number: usize) -> &'static CStr {
    let start = NAMES.1.get(number).map_or(0, |start| usize::from(*start));
    // SAFETY: a terminated name starts there.
    unsafe { CStr::from_ptr(NAMES.0.as_ptr().add(start).cast()) }
}

/// A program may unload libcuda after a mere look at it, and NVML at any time. So only libcuda's
/// addresses are kept, and only once it is in use.
static REMEMBERING: AtomicBool = AtomicBool::new(false);

static ADDRESSES: [AtomicUsize; COUNT] = [const { AtomicUsize::new(0) }; COUNT];

/// Forgets every address, since libcuda may have been loaded anew.
pub fn remember_addresses(from_now_on: bool) {
    REMEMBERING.store(from_now_on, Relaxed);
    for address in &ADDRESSES {
        address.store(0, Relaxed);
    }
}

fn is_nvml(name: &CStr) -> bool {
    name.to_bytes().first() == Some(&b'n')
}

fn find(name: &CStr) -> Option<usize> {
    forks::start_guarding();
    let library: &[u8] = if is_nvml(name) { b"libnvidia-ml.so" } else { b"libcuda.so" };
    elf::search(&mut |object| object.is_called(library).then(|| object.symbol(name))?)
}

/// Where the driver has the function with this number.
pub fn address(number: usize) -> Option<usize> {
    #[cold]
    #[inline(never)]
    fn first_time(cell: &AtomicUsize, number: usize) -> Option<usize> {
        let found = find(name(number))?;
        let may_go = is_nvml(name(number)) || number == hooks::Row::cuInit as usize;
        if REMEMBERING.load(Relaxed) && !may_go {
            cell.store(found, Relaxed);
        }
        Some(found)
    }
    let cell = ADDRESSES.get(number)?;
    match cell.load(Relaxed) {
        0 => first_time(cell, number),
        known => Some(known),
    }
}

/// Calls one of the driver's functions, or says that the driver lacks it.
#[inline(never)]
pub fn forward(number: usize, &[rdi, rsi, rdx, rcx, r8, r9]: &[u64; 6]) -> Status {
    type Function = extern "C" fn(u64, u64, u64, u64, u64, u64) -> Status;
    match address(number) {
        Some(real) => {
            // SAFETY: the function reads only the registers of its own parameters.
            let real = unsafe { core::mem::transmute::<usize, Function>(real) };
            real(rdi, rsi, rdx, rcx, r8, r9)
        }
        None if is_nvml(name(number)) => NVML_FUNCTION_NOT_FOUND,
        None => CUDA_NOT_FOUND,
    }
}

/// A function that nobody interposes, from the same library as `name`, and its address.
pub fn landmark(name: &CStr) -> (&'static CStr, Option<usize>) {
    let landmark = if is_nvml(name) { c"nvmlErrorString" } else { c"cuGetErrorName" };
    (landmark, find(landmark))
}

/// What a helper can be passed.
trait Argument {
    fn register(self) -> u64;
}

impl Argument for u64 {
    fn register(self) -> u64 {
        self
    }
}

impl Argument for u32 {
    fn register(self) -> u64 {
        self.into()
    }
}

impl Argument for c_int {
    fn register(self) -> u64 {
        self.cast_unsigned().into()
    }
}

impl<T> Argument for *mut T {
    fn register(self) -> u64 {
        self.expose_provenance() as u64
    }
}

impl<T> Argument for &mut T {
    fn register(self) -> u64 {
        core::ptr::from_mut(self).register()
    }
}

#[inline(never)]
fn help(first: u64, second: u64, third: u64, number: usize) -> Option<()> {
    (forward(number, &[first, second, third, 0, 0, 0]) == 0).then_some(())
}

macro_rules! helpers {
    ($($name:ident($($parameter:ident: $type:ty),*);)*) => {
        #[expect(non_camel_case_types, reason = "NVIDIA's names")]
        enum Helper { $($name),* }

        const HELPER_COUNT: usize = [$(Helper::$name),*].len();
        const HELPER_NAMES: &str = concat!($(stringify!($name), "\0"),*);

        $(
            /// `None` if the driver lacks the function or the call fails.
            #[inline]
            #[expect(non_snake_case, reason = "NVIDIA's names")]
            pub fn $name($($parameter: $type),*) -> Option<()> {
                let [first, second, third, ..] = [$($parameter.register(),)* 0, 0, 0];
                help(first, second, third, hooks::COUNT + Helper::$name as usize)
            }
        )*
    };
}

helpers! {
    cuArrayDestroy(array: Handle);
    cuCtxDestroy_v2(context: Handle);
    cuCtxGetCurrent(out: &mut Handle);
    cuCtxGetDevice(out: &mut Device);
    cuCtxPopCurrent_v2(out: &mut Handle);
    cuCtxPushCurrent_v2(context: Handle);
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
    cuGreenCtxDestroy(context: Handle);
    cuMemFreeAsync(address: u64, stream: Handle);
    cuMemFreeHost(address: u64);
    cuMemFree_v2(address: u64);
    cuMemHostUnregister(address: u64);
    cuMemPoolGetAttribute(pool: Handle, attribute: u32, out: &mut u64);
    cuMemPoolTrimTo(pool: Handle, keep: u64);
    cuMemRelease(memory: Handle);
    cuMipmappedArrayDestroy(array: Handle);
    cuStreamGetCtx(stream: Handle, out: &mut Handle);
    cuStreamIsCapturing(stream: Handle, out: &mut u32);
    cuStreamSynchronize(stream: Handle);
    nvmlDeviceGetComputeRunningProcesses_v3(device: Handle, count: &mut u32, list: *mut [u64; 3]);
    nvmlDeviceGetCount_v2(out: &mut u32);
    nvmlDeviceGetHandleByIndex_v2(index: u32, out: &mut Handle);
    nvmlDeviceGetUUID(device: Handle, out: &mut [u8; 96], length: u32);
    nvmlInit_v2();
}

/// The value that a helper writes to its out-parameter.
#[inline]
pub fn get<T: Default>(ask: impl FnOnce(&mut T) -> Option<()>) -> Option<T> {
    let mut value = T::default();
    ask(&mut value).map(|()| value)
}

/// The UUID of an NVML device.
pub fn nvml_uuid(device: Handle) -> Option<Uuid> {
    let mut text = [0; 96];
    nvmlDeviceGetUUID(device, &mut text, 96)?;
    Uuid::parse(text.split(|c| *c == 0).next()?)
}
