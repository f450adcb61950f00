//! The hook table. The exports, the `dlsym` answers and the `cuGetProcAddress` answers all derive
//! from it, and a name that is not here is never touched.
//!
//! A row is the exported name, its parameters, and the function of [`crate::api`] that serves it.
//! That function gets the driver's own call, with these very arguments, as its first parameter.

use core::ffi::CStr;

use crate::api::array::{Descriptor2d, Descriptor3d};
use crate::api::{In, Out, array, context, graph, linear, pool, query, vmm};
use crate::books::Class;
use crate::driver::{self, Device, Handle, Status};
use crate::lookup;

/// Every hooked function takes at most six integers or pointers, so all come in registers. Taking
/// them as such lets one piece of code forward any call, which keeps the library small.
///
/// # Safety
/// The register must hold a `T` in its low bytes.
#[inline]
const unsafe fn from_register<T>(register: u64) -> T {
    const { assert!(size_of::<T>() <= size_of::<u64>()) };
    // SAFETY: the caller's promise, on a little-endian machine.
    unsafe { core::mem::transmute_copy(&register) }
}

macro_rules! hooks {
    ($($name:ident($($parameter:ident: $type:ty),*) => $module:ident::$serve:ident($($argument:expr),*);)*) => {
        #[derive(Clone, Copy)]
        #[expect(non_camel_case_types, reason = "NVIDIA's names")]
        enum Row { $($name),* }

        pub const COUNT: usize = [$(Row::$name),*].len();

        pub static NAMES: [&CStr; COUNT] = [$(driver::c_name!($name)),*];

        /// The address of the hook in a row.
        pub fn hook(row: usize) -> Option<usize> {
            static ALL: [driver::Function; COUNT] = [$($name),*];
            ALL.get(row).map(|hook| *hook as usize)
        }

        $(
            #[expect(non_snake_case, reason = "NVIDIA's names")]
            #[allow(unused_variables, reason = "a row lists every parameter, for the reader")]
            extern "C" fn $name(a: u64, b: u64, c: u64, d: u64, e: u64, f: u64) -> Status {
                let registers = [a, b, c, d, e, f];
                let [$($parameter),*, ..] = registers;
                // SAFETY: the row has the signature that NVIDIA's header gives this name.
                $(let $parameter = unsafe { from_register::<$type>($parameter) };)*
                $module::$serve(&driver::forward(Row::$name as usize, registers), $($argument),*)
            }

            #[cfg(feature = "exports")]
            lookup::export!($name, Row::$name as usize);
        )*
    };
}

hooks! {
    cuInit(flags: u32) => lookup::initialise();
    cuGetProcAddress(name: In<u8>, out: Out<u64>, version: i32, flags: u64) => lookup::procedure(name, out);
    cuGetProcAddress_v2(name: In<u8>, out: Out<u64>, version: i32, flags: u64, status: usize) => lookup::procedure(name, out);

    cuMemGetInfo(free: Out<u32>, total: Out<u32>) => query::memory_info(free.word(), total.word());
    cuMemGetInfo_v2(free: Out<u64>, total: Out<u64>) => query::memory_info(free.word(), total.word());
    cuDeviceTotalMem(total: Out<u32>, device: Device) => query::total_memory(total.word(), device);
    cuDeviceTotalMem_v2(total: Out<u64>, device: Device) => query::total_memory(total.word(), device);
    nvmlDeviceGetMemoryInfo(device: Handle, out: Out<[u64; 3]>) => query::nvml_memory(device, out);
    nvmlDeviceGetMemoryInfo_v2(device: Handle, out: Out<[u64; 5]>) => query::nvml_memory_v2(device, out);

    cuCtxCreate(out: Out<Handle>, flags: u32, device: Device) => context::create(out, device);
    cuCtxCreate_v2(out: Out<Handle>, flags: u32, device: Device) => context::create(out, device);
    cuCtxCreate_v3(out: Out<Handle>, affinity: usize, count: i32, flags: u32, device: Device) => context::create(out, device);
    cuCtxCreate_v4(out: Out<Handle>, parameters: usize, flags: u32, device: Device) => context::create(out, device);
    cuCtxDestroy(handle: Handle) => context::destroy(handle);
    cuCtxDestroy_v2(handle: Handle) => context::destroy(handle);
    cuCtxDetach(handle: Handle) => context::detach(handle);
    cuDevicePrimaryCtxRetain(out: Out<Handle>, device: Device) => context::retain_primary(out, device);
    cuDevicePrimaryCtxRelease(device: Device) => context::end_primary(device, false);
    cuDevicePrimaryCtxRelease_v2(device: Device) => context::end_primary(device, false);
    cuDevicePrimaryCtxReset(device: Device) => context::end_primary(device, true);
    cuDevicePrimaryCtxReset_v2(device: Device) => context::end_primary(device, true);
    cuModuleLoad(out: usize, path: usize) => context::load_module();
    cuModuleLoadData(out: usize, image: usize) => context::load_module();
    cuModuleLoadDataEx(out: usize, image: usize, count: u32, options: usize, values: usize) => context::load_module();
    cuModuleLoadFatBinary(out: usize, image: usize) => context::load_module();

    cuMemAlloc(out: Out<u32>, bytes: u32) => linear::allocate(out.word(), bytes.into(), Class::Video);
    cuMemAlloc_v2(out: Out<u64>, bytes: u64) => linear::allocate(out.word(), bytes, Class::Video);
    cuMemAllocManaged(out: Out<u64>, bytes: u64, flags: u32) => linear::allocate(out.word(), bytes, Class::Managed);
    cuMemAllocPitch(out: Out<u32>, pitch: Out<u32>, width: u32, height: u32, element: u32) => linear::pitched(out.word(), pitch.word(), width.into(), height.into());
    cuMemAllocPitch_v2(out: Out<u64>, pitch: Out<u64>, width: u64, height: u64, element: u32) => linear::pitched(out.word(), pitch.word(), width, height);
    cuMemFree(address: u32) => linear::free(address.into());
    cuMemFree_v2(address: u64) => linear::free(address);

    cuArrayCreate(out: Out<Handle>, shape: In<Descriptor2d<u32>>) => array::create(out, shape.get().map(Into::into));
    cuArrayCreate_v2(out: Out<Handle>, shape: In<Descriptor2d<u64>>) => array::create(out, shape.get().map(Into::into));
    cuArray3DCreate(out: Out<Handle>, shape: In<Descriptor3d<u32>>) => array::create(out, shape.get().map(Descriptor3d::widened));
    cuArray3DCreate_v2(out: Out<Handle>, shape: In<Descriptor3d<u64>>) => array::create(out, shape.get());
    cuArrayDestroy(handle: Handle) => array::destroy(handle);
    cuMipmappedArrayCreate(out: Out<Handle>, shape: In<Descriptor3d<u64>>, levels: u32) => array::create_mipmap(out, shape.get(), levels);
    cuMipmappedArrayDestroy(handle: Handle) => array::destroy_mipmap(handle);

    cuMemAllocAsync(out: Out<u64>, bytes: u64, stream: Handle) => pool::allocate(out, bytes, None, stream);
    cuMemAllocAsync_ptsz(out: Out<u64>, bytes: u64, stream: Handle) => pool::allocate(out, bytes, None, pool::per_thread(stream));
    cuMemAllocFromPoolAsync(out: Out<u64>, bytes: u64, from: Handle, stream: Handle) => pool::allocate(out, bytes, Some(from), stream);
    cuMemAllocFromPoolAsync_ptsz(out: Out<u64>, bytes: u64, from: Handle, stream: Handle) => pool::allocate(out, bytes, Some(from), pool::per_thread(stream));
    cuMemFreeAsync(address: u64, stream: Handle) => pool::free(address, stream);
    cuMemFreeAsync_ptsz(address: u64, stream: Handle) => pool::free(address, pool::per_thread(stream));
    cuMemPoolCreate(out: Out<Handle>, properties: In<vmm::Properties>) => pool::create(out, properties);
    cuMemPoolDestroy(handle: Handle) => pool::destroy(handle);

    cuMemCreate(out: Out<Handle>, bytes: u64, properties: In<vmm::Properties>, flags: u64) => vmm::create(out, bytes, properties);
    cuMemRetainAllocationHandle(out: Out<Handle>, address: u64) => vmm::retain(out);
    cuMemRelease(handle: Handle) => vmm::release(handle);
    cuMemMap(address: u64, bytes: u64, offset: u64, handle: Handle, flags: u64) => vmm::map(address, bytes, handle);
    cuMemUnmap(address: u64, bytes: u64) => vmm::unmap(address, bytes);
    cuMemExportToShareableHandle(out: usize, handle: Handle, kind: u32, flags: u64) => vmm::share(handle);
    cuMulticastBindMem(group: Handle, at: u64, handle: Handle, offset: u64, bytes: u64, flags: u64) => vmm::share(handle);

    cuGraphInstantiate(out: Out<Handle>, of: Handle, node: usize, log: usize, log_bytes: usize) => graph::instantiate(out, of);
    cuGraphInstantiate_v2(out: Out<Handle>, of: Handle, node: usize, log: usize, log_bytes: usize) => graph::instantiate(out, of);
    cuGraphInstantiateWithFlags(out: Out<Handle>, of: Handle, flags: u64) => graph::instantiate(out, of);
    cuGraphInstantiateWithParams(out: Out<Handle>, of: Handle, parameters: usize) => graph::instantiate(out, of);
    cuGraphInstantiateWithParams_ptsz(out: Out<Handle>, of: Handle, parameters: usize) => graph::instantiate(out, of);
    cuGraphUpload(executable: Handle, stream: Handle) => graph::launch(executable);
    cuGraphUpload_ptsz(executable: Handle, stream: Handle) => graph::launch(executable);
    cuGraphLaunch(executable: Handle, stream: Handle) => graph::launch(executable);
    cuGraphLaunch_ptsz(executable: Handle, stream: Handle) => graph::launch(executable);
    cuGraphExecDestroy(executable: Handle) => graph::destroy(executable);
}
