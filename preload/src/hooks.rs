//! The hook table. The exports, the `dlsym` answers and the `cuGetProcAddress` answers all derive
//! from it, and a name that is not here is never touched.
//!
//! A row is the exported names, their parameters, and the function of [`crate::api`] that serves
//! them. That function gets the driver's own call, with these very arguments, as its first parameter.

use crate::api::array::{Descriptor2d, Descriptor3d};
use crate::api::place::{Location, Properties};
use crate::api::processes::DetailList;
use crate::api::{
    In, Out, array, context, graph, host, linear, pool, processes, query, small, vmm,
};
use crate::call::{Call, Outcome, Stop};
use crate::driver::{Device, Handle, Status};
use crate::lookup;
use crate::table::{Class, Kind};

macro_rules! hooks {
    ($($($name:ident)|+ ($($parameter:ident: $type:ty),*) => $module:ident::$serve:ident($($argument:expr),*);)*) => {
        #[derive(Clone, Copy)]
        #[expect(non_camel_case_types, reason = "NVIDIA's names")]
        #[repr(usize)]
        pub enum Row { $($($name,)+)* }

        pub const COUNT: usize = [$($(Row::$name,)+)*].len();

        /// Each with its terminator. A list of pointers would cost a relocation for each.
        pub const NAMES: &str = concat!($($(stringify!($name), "\0",)+)*);

        #[allow(unused_variables, reason = "a row lists every parameter, for the reader")]
        #[allow(clippy::match_same_arms, reason = "rows with one body differ in their parameters")]
        fn serve(call: &Call) -> Outcome {
            match call.row {
                $($(Row::$name)|+ => {
                    let [$($parameter),*, ..] = call.registers;
                    // SAFETY: the row has the signature that NVIDIA's header gives these names.
                    $(let $parameter = unsafe { from_register::<$type>($parameter) };)*
                    $module::$serve(call, $($argument),*)
                })*
            }
        }

        $($(
            #[cfg(feature = "exports")]
            lookup::export!($name, Row::$name as usize);
        )+)*
    };
}

hooks! {
    cuInit(flags: u32) => lookup::initialise();
    cuGetProcAddress | cuGetProcAddress_v2(name: In<u8>, out: Out<u64>) => lookup::procedure(name, out);

    cuMemGetInfo(free: Out<u32>, total: Out<u32>) => query::memory_info(free.word(), total.word());
    cuMemGetInfo_v2(free: Out<u64>, total: Out<u64>) => query::memory_info(free.word(), total.word());
    cuDeviceTotalMem(total: Out<u32>, device: Device) => query::total_memory(total.word(), device);
    cuDeviceTotalMem_v2(total: Out<u64>, device: Device) => query::total_memory(total.word(), device);
    nvmlDeviceGetMemoryInfo(device: Handle, out: Out<[u64; 3]>) => query::nvml_memory(device, out);
    nvmlDeviceGetMemoryInfo_v2(device: Handle, out: Out<[u64; 5]>) => query::nvml_memory_v2(device, out);

    nvmlDeviceGetComputeRunningProcesses | nvmlDeviceGetGraphicsRunningProcesses | nvmlDeviceGetMPSComputeRunningProcesses
        (device: Handle, count: Out<u32>, list: Out<u64>) => processes::running(count, list, 2);
    nvmlDeviceGetComputeRunningProcesses_v2 | nvmlDeviceGetGraphicsRunningProcesses_v2 | nvmlDeviceGetMPSComputeRunningProcesses_v2
        | nvmlDeviceGetComputeRunningProcesses_v3 | nvmlDeviceGetGraphicsRunningProcesses_v3 | nvmlDeviceGetMPSComputeRunningProcesses_v3
        (device: Handle, count: Out<u32>, list: Out<u64>) => processes::running(count, list, 3);
    nvmlDeviceGetRunningProcessDetailList(device: Handle, list: Out<DetailList>) => processes::details(list);
    nvmlDeviceGetProcessUtilization(device: Handle, list: Out<u64>, count: Out<u32>, since: u64) => processes::samples(count, list);

    cuCtxCreate | cuCtxCreate_v2 | cuGLCtxCreate | cuGLCtxCreate_v2 | cuVDPAUCtxCreate | cuVDPAUCtxCreate_v2
        (out: Out<Handle>, flags: u32, device: Device) => context::create(out, device);
    cuCtxCreate_v3(out: Out<Handle>, affinity: usize, count: i32, flags: u32, device: Device) => context::create(out, device);
    cuCtxCreate_v4(out: Out<Handle>, parameters: usize, flags: u32, device: Device) => context::create(out, device);
    cuCtxDestroy | cuCtxDestroy_v2(handle: Handle) => context::destroy(handle, false);
    cuCtxDetach(handle: Handle) => context::destroy(handle, true);
    cuDevicePrimaryCtxRetain(out: Out<Handle>, device: Device) => context::retain_primary(out, device, context::Sort::Primary);
    cuDevicePrimaryCtxRelease | cuDevicePrimaryCtxRelease_v2(device: Device) => context::end_primary(device, false);
    cuDevicePrimaryCtxReset | cuDevicePrimaryCtxReset_v2(device: Device) => context::end_primary(device, true);
    cuGreenCtxCreate(out: Out<Handle>, resources: Handle, device: Device, flags: u32) => context::retain_primary(out, device, context::Sort::Green);
    cuGreenCtxDestroy(handle: Handle) => context::destroy_green();
    cuModuleLoad | cuModuleLoadData | cuModuleLoadDataEx | cuModuleLoadFatBinary(out: usize) => context::enlarge();
    cuCtxSetLimit(limit: u32, value: u64) => context::enlarge();

    cuMemAlloc(out: Out<u32>, bytes: u32) => linear::allocate(out.word(), bytes.into(), Class::Plain);
    cuMemAlloc_v2(out: Out<u64>, bytes: u64) => small::allocate(out, bytes);
    cuMemAllocManaged(out: Out<u64>, bytes: u64, flags: u32) => linear::allocate(out.word(), bytes, Class::Managed);
    cuMemAllocPitch(out: Out<u32>, pitch: Out<u32>, width: u32, height: u32) => linear::pitched(out.word(), pitch.word(), width.into(), height.into());
    cuMemAllocPitch_v2(out: Out<u64>, pitch: Out<u64>, width: u64, height: u64) => linear::pitched(out.word(), pitch.word(), width, height);
    cuMemFree(address: u32) => linear::release(Kind::Buffer, address.into(), true);
    cuMemFree_v2(address: u64) => small::free(address);

    cuArrayCreate(out: Out<Handle>, shape: In<Descriptor2d<u32>>) => array::create(out, shape.get().map(Into::into), None);
    cuArrayCreate_v2(out: Out<Handle>, shape: In<Descriptor2d<u64>>) => array::create(out, shape.get().map(Into::into), None);
    cuArray3DCreate(out: Out<Handle>, shape: In<Descriptor3d<u32>>) => array::create(out, shape.get().map(Descriptor3d::widened), None);
    cuArray3DCreate_v2(out: Out<Handle>, shape: In<Descriptor3d<u64>>) => array::create(out, shape.get(), None);
    cuMipmappedArrayCreate(out: Out<Handle>, shape: In<Descriptor3d<u64>>, levels: u32) => array::create(out, shape.get(), Some(levels));
    cuArrayDestroy(handle: Handle) => linear::release(Kind::Array, handle, true);
    cuMipmappedArrayDestroy(handle: Handle) => linear::release(Kind::Mipmap, handle, true);

    cuMemAllocAsync(out: Out<u64>, bytes: u64, stream: Handle) => pool::allocate(out, bytes, None, stream);
    cuMemAllocAsync_ptsz(out: Out<u64>, bytes: u64, stream: Handle) => pool::allocate(out, bytes, None, pool::per_thread(stream));
    cuMemAllocFromPoolAsync(out: Out<u64>, bytes: u64, from: Handle, stream: Handle) => pool::allocate(out, bytes, Some(from), stream);
    cuMemAllocFromPoolAsync_ptsz(out: Out<u64>, bytes: u64, from: Handle, stream: Handle) => pool::allocate(out, bytes, Some(from), pool::per_thread(stream));
    cuMemFreeAsync(address: u64, stream: Handle) => pool::free(address, stream);
    cuMemFreeAsync_ptsz(address: u64, stream: Handle) => pool::free(address, pool::per_thread(stream));
    cuMemPoolCreate(out: Out<Handle>, properties: In<Properties>) => pool::learn(out, properties.get().map(Properties::place));
    cuMemGetDefaultMemPool | cuMemGetMemPool(out: Out<Handle>, location: In<Location>, sort: u32) => pool::learn(out, location.get().map(|location| location.place(sort)));
    cuMemPoolDestroy(handle: Handle) => pool::destroy(handle);

    cuMemCreate(out: Out<Handle>, bytes: u64, properties: In<Properties>) => vmm::create(out, bytes, properties);
    cuMemRetainAllocationHandle(out: Out<Handle>, address: u64) => vmm::retain(out);
    cuMemRelease(handle: Handle) => vmm::release(handle);
    cuMemMap(address: u64, bytes: u64, offset: u64, handle: Handle) => vmm::map(address, bytes, handle);
    cuMemUnmap(address: u64, bytes: u64) => vmm::unmap(address, bytes);

    cuGraphInstantiate | cuGraphInstantiate_v2 | cuGraphInstantiateWithFlags(out: Out<Handle>, of: Handle) => graph::instantiate(out, of, None);
    cuGraphInstantiateWithParams | cuGraphInstantiateWithParams_ptsz(out: Out<Handle>, of: Handle, flags: In<u64>) => graph::instantiate(out, of, flags.get());
    cuGraphUpload | cuGraphUpload_ptsz(executable: Handle, stream: Handle) => graph::admit(executable, false);
    cuGraphLaunch | cuGraphLaunch_ptsz(executable: Handle, stream: Handle) => graph::admit(executable, true);
    cuGraphExecDestroy(executable: Handle) => graph::destroy(executable);

    cuMemAllocHost(out: Out<u64>, bytes: u32) => host::allocate(out, bytes.into());
    cuMemAllocHost_v2 | cuMemHostAlloc(out: Out<u64>, bytes: u64) => host::allocate(out, bytes);
    cuMemHostRegister | cuMemHostRegister_v2(address: u64, bytes: u64) => host::register(address, bytes);
    cuMemFreeHost(address: u64) => linear::release(Kind::Pinned, address, true);
    cuMemHostUnregister(address: u64) => linear::release(Kind::Registered, address, true);
}

/// # Safety
/// The register must hold a `T` in its low bytes.
#[inline]
const unsafe fn from_register<T>(register: u64) -> T {
    const { assert!(size_of::<T>() <= size_of::<u64>()) };
    // SAFETY: the caller's promise, on a little-endian machine.
    unsafe { core::mem::transmute_copy(&register) }
}

extern "C" fn dispatch(call: &Call) -> Status {
    let outcome = serve(call);
    let outcome = if outcome == Err(Stop::PASS) { call.run() } else { outcome };
    outcome.map_or_else(Stop::status, |()| 0)
}

const STUB_BYTES: usize = 12;
const _: () = assert!(COUNT <= 256, "a stub has one byte for its row");

/// The address of a row's hook.
pub fn hook(row: usize) -> usize {
    stubs as *const () as usize + row * STUB_BYTES
}

/// A stub for each row, and the code that they share, which lays out a [`Call`] on the stack.
#[unsafe(naked)]
extern "C" fn stubs() {
    core::arch::naked_asm!(
        ".set .Lmemwarden_row, 0",
        ".rept {count}",
        "endbr64",
        // `mov r11b, row` and `jmp 2f`, as bytes so that their length is fixed.
        ".byte 0x41, 0xb3, .Lmemwarden_row, 0xe9",
        ".long 2f - . - 4",
        ".set .Lmemwarden_row, .Lmemwarden_row + 1",
        ".endr",
        "2:",
        "push rbp",
        "mov rbp, rsp",
        "movzx eax, r11b",
        "push rax", "push rax",
        "push r9", "push r8", "push rcx", "push rdx", "push rsi", "push rdi",
        "mov rdi, rsp",
        "call {dispatch}",
        "leave",
        "ret",
        count = const COUNT,
        dispatch = sym dispatch,
    )
}
