//! Every exported function, with the CUDA version from which `cuGetProcAddress` chooses it.
//!
//! Handles, device addresses, host pointers and `size_t` are all `u64` here; a device is `u32`.

use std::ffi::{CStr, c_char, c_void};

use memwarden_sim_wire::{
    CUDA_VERSION, GPU_NAME, In, Out,
    abi::{index, saturate},
};

use crate::{
    PAGE, answer, answer_both, answer_unlocked,
    arrays::{Flat, Shape},
    contexts,
    data::End::{self, Device, Either, Host},
    devices::{Location, put_text},
    error::{self, Error, Result},
    graphs::{AllocationParams, InstantiateParams, NodeParams, listed},
    host::Route,
    lookup::{self, entry_points},
    memory::{self, Width},
    peers::IpcHandle,
    pools::PoolProps,
    streams::{Stream, Work},
    vmm::{self, Access, MulticastProps, Props},
    with,
};

fn submit(stream: Stream, work: Result<Work>) -> Result {
    with(|cuda| cuda.submit(stream, work?))
}

fn copy(stream: Stream, to: End, from: End, bytes: u64) -> Result {
    submit(stream, Ok(Work::Copy { to, from, bytes }))
}

fn narrow((first, second): (u64, u64)) -> (u32, u32) {
    (saturate(first), saturate(second))
}

/// Allocates a pitched buffer, and writes its address and pitch.
fn pitched<T: Copy>(
    address: &Out<T>,
    pitch: &Out<T>,
    allocate: impl FnOnce() -> Result<(T, T)>,
) -> Result {
    answer_unlocked(address, || {
        Error::InvalidValue.unless(!pitch.is_null())?;
        allocate().inspect(|buffer| _ = pitch.put(buffer.1)).map(|buffer| buffer.0)
    })
}

entry_points! {
    cuInit 2000 (flags: u32) => crate::init(flags);
    cuDriverGetVersion 2020 (out: Out<u32>) => out.put(CUDA_VERSION).ok_or(Error::InvalidValue);
    cuGetErrorName 6000 (code: u32, out: Out<*const c_char>) => error::describe(code, 0, &out);
    cuGetErrorString 6000 (code: u32, out: Out<*const c_char>) => error::describe(code, 1, &out);
    cuGetProcAddress 11030 (name: In<c_char>, out: Out<*const c_void>, version: i32, flags: u64) =>
        Error::NotFound.unless(lookup::find(&name, &out, version, flags)? == 0);
    cuGetProcAddress_v2 12000
        (name: In<c_char>, out: Out<*const c_void>, version: i32, flags: u64, status: Out<u32>) =>
        lookup::find(&name, &out, version, flags).map(|found| _ = status.put(found));

    // Devices
    cuDeviceGet 2000 (out: Out<u32>, device: u32) =>
        answer(&out, |c| c.ordinal(device).map(saturate));
    cuDeviceGetCount 2000 (out: Out<u32>) => answer(&out, |c| Ok(saturate(c.devices.len())));
    cuDeviceGetName 2000 (out: Out<u8>, room: i32, device: u32) =>
        with(|c| c.gpu(device).and_then(|_| put_text(&out, room, GPU_NAME)));
    cuDeviceGetPCIBusId 4010 (out: Out<u8>, room: i32, device: u32) =>
        with(|c| put_text(&out, room, &c.bus_id(device)?));
    cuDeviceGetUuid 9020 | cuDeviceGetUuid_v2 11040 (out: Out<[u8; 16]>, device: u32) =>
        answer(&out, |c| Ok(c.gpu(device)?.uuid));
    cuDeviceGetAttribute 2000 (out: Out<u32>, attribute: u32, device: u32) =>
        answer(&out, |c| c.attribute(attribute, device));
    cuDeviceComputeCapability 2000 (major: Out<u32>, minor: Out<u32>, device: u32) =>
        answer_both((&major, &minor), |c| Ok((c.attribute(75, device)?, c.attribute(76, device)?)));
    cuDeviceTotalMem 2000 (out: Out<u32>, device: u32) =>
        answer(&out, |c| Ok(saturate(c.gpu(device)?.total_bytes)));
    cuDeviceTotalMem_v2 3020 (out: Out<u64>, device: u32) =>
        answer(&out, |c| Ok(c.gpu(device)?.total_bytes));

    // Contexts
    cuCtxCreate 2000 | cuCtxCreate_v2 3020 (out: Out<u64>, flags: u32, device: u32) =>
        answer(&out, |c| c.create_context(flags, device));
    cuGLCtxCreate 2000 | cuGLCtxCreate_v2 3020 | cuVDPAUCtxCreate 3010 | cuVDPAUCtxCreate_v2 3020
        (out: Out<u64>, flags: u32, device: u32) => answer(&out, |c| c.create_context(flags, device));
    cuCtxCreate_v3 11040 (out: Out<u64>, _affinity: u64, _count: i32, flags: u32, device: u32) =>
        answer(&out, |c| c.create_context(flags, device));
    cuCtxCreate_v4 12050 (out: Out<u64>, _params: u64, flags: u32, device: u32) =>
        answer(&out, |c| c.create_context(flags, device));
    cuCtxDestroy 2000 | cuCtxDestroy_v2 4000 (context: u64) => with(|c| c.destroy_context(context));
    cuCtxDetach 2000 (context: u64) =>
        with(|c| Error::InvalidContext.unless(contexts::top() == context).and_then(|()| c.destroy_context(context)));
    cuCtxPushCurrent 2000 | cuCtxPushCurrent_v2 4000 (context: u64) =>
        with(|c| c.push_context(context));
    cuCtxPopCurrent 2000 | cuCtxPopCurrent_v2 4000 (out: Out<u64>) =>
        with(|_| contexts::pop().map(|context| _ = out.put(context)));
    cuCtxSetCurrent 4000 (context: u64) => with(|c| c.set_context(context));
    cuCtxGetCurrent 4000 (out: Out<u64>) => answer(&out, |_| Ok(contexts::top()));
    cuCtxGetDevice 2000 (out: Out<u32>) => answer(&out, |c| c.context_device(0));
    cuCtxGetDevice_v2 13000 (out: Out<u32>, context: u64) =>
        answer(&out, |c| c.context_device(context));
    cuCtxGetFlags 7000 (out: Out<u32>) => answer(&out, |c| Ok(c.context(contexts::top())?.flags));
    cuCtxGetApiVersion 3020 (context: u64, out: Out<u32>) =>
        answer(&out, |c| c.context_device(context).map(|_| 3020));
    cuCtxSynchronize 2000 () => with(|c| c.synchronize(Stream::DEFAULT));
    cuCtxSynchronize_v2 13000 (context: u64) =>
        with(|c| c.context_device(context).and_then(|_| c.apply_thresholds()));
    cuDevicePrimaryCtxRetain 7000 (out: Out<u64>, device: u32) =>
        answer(&out, |c| c.retain_primary(device));
    cuDevicePrimaryCtxRelease 7000 | cuDevicePrimaryCtxRelease_v2 11000 (device: u32) =>
        with(|c| c.release_primary(device));
    cuDevicePrimaryCtxReset 7000 | cuDevicePrimaryCtxReset_v2 11000 (device: u32) =>
        with(|c| c.reset_primary(device));
    cuDevicePrimaryCtxSetFlags 7000 | cuDevicePrimaryCtxSetFlags_v2 11000
        (device: u32, flags: u32) =>
        with(|c| c.device(device).map(|device| device.primary_flags = flags));
    cuDevicePrimaryCtxGetState 7000 (device: u32, flags: Out<u32>, active: Out<u32>) =>
        answer_both((&flags, &active), |c| c.primary_state(device));
    cuGreenCtxCreate 12040 (out: Out<u64>, _resources: u64, device: u32, _flags: u32) =>
        answer(&out, |c| c.create_green(device));
    cuGreenCtxDestroy 12040 (green: u64) =>
        with(|c| c.greens.remove(&green).map_or(Err(Error::InvalidContext), |device| c.release_primary(device)));
    cuCtxFromGreenCtx 12040 (out: Out<u64>, green: u64) =>
        answer(&out, |c| Ok(c.device(*c.greens.get(&green).ok_or(Error::InvalidContext)?)?.primary));

    // Device and managed memory
    cuMemGetInfo 2000 (free: Out<u32>, total: Out<u32>) =>
        answer_both((&free, &total), |c| c.memory_info().map(narrow));
    cuMemGetInfo_v2 3020 (free: Out<u64>, total: Out<u64>) =>
        answer_both((&free, &total), crate::Cuda::memory_info);
    cuMemAlloc 2000 (out: Out<u32>, bytes: u32) =>
        answer_unlocked(&out, || memory::allocate(bytes.into(), Width::Narrow).map(saturate));
    cuMemAlloc_v2 3020 (out: Out<u64>, bytes: u64) =>
        answer_unlocked(&out, || memory::allocate(bytes, Width::Wide));
    cuMemAllocPitch 2000 (out: Out<u32>, pitch: Out<u32>, row: u32, rows: u32, element: u32) =>
        pitched(&out, &pitch, ||
            memory::allocate_pitched(row.into(), rows.into(), element, Width::Narrow).map(narrow));
    cuMemAllocPitch_v2 3020 (out: Out<u64>, pitch: Out<u64>, row: u64, rows: u64, element: u32) =>
        pitched(&out, &pitch, || memory::allocate_pitched(row, rows, element, Width::Wide));
    cuMemAllocManaged 6000 (out: Out<u64>, bytes: u64, flags: u32) =>
        answer(&out, |c| c.allocate_managed(bytes, flags));
    cuMemFree 2000 (address: u32) => with(|c| c.free(address.into()));
    cuMemFree_v2 3020 (address: u64) => with(|c| c.free(address));
    cuMemGetAddressRange 2000 (start: Out<u32>, bytes: Out<u32>, address: u32) =>
        answer_both((&start, &bytes), |c|
            c.buffer_at(address.into()).map(narrow).ok_or(Error::NotFound));
    cuMemGetAddressRange_v2 3020 (start: Out<u64>, bytes: Out<u64>, address: u64) =>
        answer_both((&start, &bytes), |c| c.buffer_at(address).ok_or(Error::NotFound));
    cuPointerGetAttribute 4000 (out: Out<u8>, attribute: u32, address: u64) =>
        with(|c| c.pointer_attribute(&out, attribute, address));

    // Pinned host memory
    cuMemAllocHost 2000 (out: Out<u64>, bytes: u32) =>
        answer(&out, |c| c.allocate_host(bytes.into(), 0, Route::SystemMemory));
    cuMemAllocHost_v2 3020 (out: Out<u64>, bytes: u64) =>
        answer(&out, |c| c.allocate_host(bytes, 0, Route::SystemMemory));
    cuMemHostAlloc 2020 (out: Out<u64>, bytes: u64, flags: u32) =>
        answer(&out, |c| c.allocate_host(bytes, flags, Route::PinnedPages));
    cuMemFreeHost 2000 (address: u64) => with(|c| c.free_host(address));
    cuMemHostRegister 4000 | cuMemHostRegister_v2 6050 (address: u64, bytes: u64, flags: u32) =>
        with(|c| c.register_host(address, bytes, flags));
    cuMemHostUnregister 4000 (address: u64) => with(|c| c.unregister_host(address));
    cuMemHostGetDevicePointer 2020 (out: Out<u32>, address: u64, _flags: u32) =>
        answer(&out, |c| c.device_pointer(address)?.try_into().map_err(|_| Error::InvalidValue));
    cuMemHostGetDevicePointer_v2 3020 (out: Out<u64>, address: u64, _flags: u32) =>
        answer(&out, |c| c.device_pointer(address));

    // Copies and memsets
    cuMemcpy 4000 | cuMemcpy_ptds 7000 (to: u64, from: u64, bytes: u64) =>
        copy(Stream::DEFAULT, Either(to), Either(from), bytes);
    cuMemcpyHtoD 2000 (to: u32, from: u64, bytes: u32) =>
        copy(Stream::DEFAULT, Device(to.into()), Host(from), bytes.into());
    cuMemcpyDtoH 2000 (to: u64, from: u32, bytes: u32) =>
        copy(Stream::DEFAULT, Host(to), Device(from.into()), bytes.into());
    cuMemcpyDtoD 2000 (to: u32, from: u32, bytes: u32) =>
        copy(Stream::DEFAULT, Device(to.into()), Device(from.into()), bytes.into());
    cuMemcpyHtoD_v2 3020 | cuMemcpyHtoD_v2_ptds 7000 (to: u64, from: u64, bytes: u64) =>
        copy(Stream::DEFAULT, Device(to), Host(from), bytes);
    cuMemcpyDtoH_v2 3020 | cuMemcpyDtoH_v2_ptds 7000 (to: u64, from: u64, bytes: u64) =>
        copy(Stream::DEFAULT, Host(to), Device(from), bytes);
    cuMemcpyDtoD_v2 3020 | cuMemcpyDtoD_v2_ptds 7000 (to: u64, from: u64, bytes: u64) =>
        copy(Stream::DEFAULT, Device(to), Device(from), bytes);
    cuMemcpyPeer 4000 | cuMemcpyPeer_ptds 7000
        (to: u64, _target: u64, from: u64, _source: u64, bytes: u64) =>
        copy(Stream::DEFAULT, Device(to), Device(from), bytes);
    cuMemcpyAsync 4000 | cuMemcpyAsync_ptsz 7000 (to: u64, from: u64, bytes: u64, stream: Stream) =>
        copy(stream.or_default(PER_THREAD), Either(to), Either(from), bytes);
    cuMemcpyHtoDAsync 2000 (to: u32, from: u64, bytes: u32, stream: Stream) =>
        copy(stream, Device(to.into()), Host(from), bytes.into());
    cuMemcpyDtoHAsync 2000 (to: u64, from: u32, bytes: u32, stream: Stream) =>
        copy(stream, Host(to), Device(from.into()), bytes.into());
    cuMemcpyDtoDAsync 3000 (to: u32, from: u32, bytes: u32, stream: Stream) =>
        copy(stream, Device(to.into()), Device(from.into()), bytes.into());
    cuMemcpyHtoDAsync_v2 3020 | cuMemcpyHtoDAsync_v2_ptsz 7000
        (to: u64, from: u64, bytes: u64, stream: Stream) =>
        copy(stream.or_default(PER_THREAD), Device(to), Host(from), bytes);
    cuMemcpyDtoHAsync_v2 3020 | cuMemcpyDtoHAsync_v2_ptsz 7000
        (to: u64, from: u64, bytes: u64, stream: Stream) =>
        copy(stream.or_default(PER_THREAD), Host(to), Device(from), bytes);
    cuMemcpyDtoDAsync_v2 3020 | cuMemcpyDtoDAsync_v2_ptsz 7000
        (to: u64, from: u64, bytes: u64, stream: Stream) =>
        copy(stream.or_default(PER_THREAD), Device(to), Device(from), bytes);
    cuMemsetD8 2000 (to: u32, value: u8, count: u32) =>
        submit(Stream::DEFAULT, Work::fill(to.into(), [value], count.into()));
    cuMemsetD16 2000 (to: u32, value: u16, count: u32) =>
        submit(Stream::DEFAULT, Work::fill(to.into(), value.to_le_bytes(), count.into()));
    cuMemsetD32 2000 (to: u32, value: u32, count: u32) =>
        submit(Stream::DEFAULT, Work::fill(to.into(), value.to_le_bytes(), count.into()));
    cuMemsetD8_v2 3020 | cuMemsetD8_v2_ptds 7000 (to: u64, value: u8, count: u64) =>
        submit(Stream::DEFAULT, Work::fill(to, [value], count));
    cuMemsetD16_v2 3020 | cuMemsetD16_v2_ptds 7000 (to: u64, value: u16, count: u64) =>
        submit(Stream::DEFAULT, Work::fill(to, value.to_le_bytes(), count));
    cuMemsetD32_v2 3020 | cuMemsetD32_v2_ptds 7000 (to: u64, value: u32, count: u64) =>
        submit(Stream::DEFAULT, Work::fill(to, value.to_le_bytes(), count));
    cuMemsetD8Async 3020 | cuMemsetD8Async_ptsz 7000
        (to: u64, value: u8, count: u64, stream: Stream) =>
        submit(stream.or_default(PER_THREAD), Work::fill(to, [value], count));
    cuMemsetD16Async 3020 | cuMemsetD16Async_ptsz 7000
        (to: u64, value: u16, count: u64, stream: Stream) =>
        submit(stream.or_default(PER_THREAD), Work::fill(to, value.to_le_bytes(), count));
    cuMemsetD32Async 3020 | cuMemsetD32Async_ptsz 7000
        (to: u64, value: u32, count: u64, stream: Stream) =>
        submit(stream.or_default(PER_THREAD), Work::fill(to, value.to_le_bytes(), count));

    // Streams and events
    cuStreamCreate 2000 (out: Out<u64>, flags: u32) => answer(&out, |c| c.create_stream(flags));
    cuStreamCreateWithPriority 5050 (out: Out<u64>, flags: u32, _priority: i32) =>
        answer(&out, |c| c.create_stream(flags));
    cuStreamDestroy 2000 | cuStreamDestroy_v2 4000 (stream: Stream) =>
        with(|c| c.destroy_stream(stream));
    cuStreamSynchronize 2000 | cuStreamSynchronize_ptsz 7000 (stream: Stream) =>
        with(|c| c.synchronize(stream.or_default(PER_THREAD)));
    cuStreamQuery 2000 | cuStreamQuery_ptsz 7000 (stream: Stream) =>
        with(|c| c.not_capturing(stream.or_default(PER_THREAD)));
    cuStreamGetFlags 5050 | cuStreamGetFlags_ptsz 7000 (stream: Stream, out: Out<u32>) =>
        answer(&out, |c| c.stream_flags(stream));
    cuStreamGetCtx 9020 | cuStreamGetCtx_ptsz 9020 (stream: Stream, out: Out<u64>) =>
        answer(&out, |c| Ok(c.stream_owner(stream)?.0));
    cuStreamGetCtx_v2 12050 | cuStreamGetCtx_v2_ptsz 12050
        (stream: Stream, out: Out<u64>, green: Out<u64>) =>
        answer_both((&out, &green), |c| Ok((c.stream_owner(stream)?.0, 0)));
    cuStreamGetDevice 12080 | cuStreamGetDevice_ptsz 12080 (stream: Stream, out: Out<u32>) =>
        answer(&out, |c| Ok(saturate(c.stream_owner(stream)?.1)));
    cuStreamWaitEvent 3020 | cuStreamWaitEvent_ptsz 7000
        (stream: Stream, event: u64, _flags: u32) =>
        with(|c| c.wait_for_event(stream.or_default(PER_THREAD), event));
    cuStreamBeginCapture 10000 | cuStreamBeginCapture_ptsz 10000 (stream: Stream) =>
        with(|c| c.begin_capture(stream.or_default(PER_THREAD), 0));
    cuStreamBeginCapture_v2 10010 | cuStreamBeginCapture_v2_ptsz 10010
        (stream: Stream, mode: u32) =>
        with(|c| c.begin_capture(stream.or_default(PER_THREAD), mode));
    cuStreamEndCapture 10000 | cuStreamEndCapture_ptsz 10000 (stream: Stream, out: Out<u64>) =>
        answer(&out, |c| c.end_capture(stream.or_default(PER_THREAD)));
    cuStreamIsCapturing 10000 | cuStreamIsCapturing_ptsz 10000 (stream: Stream, out: Out<u32>) =>
        answer(&out, |c| Ok(c.capture(stream.or_default(PER_THREAD))?.is_some().into()));
    cuEventCreate 2000 (out: Out<u64>, _flags: u32) => answer(&out, crate::Cuda::create_event);
    cuEventRecord 2000 | cuEventRecord_ptsz 7000 (event: u64, stream: Stream) =>
        with(|c| c.record_event(event, stream.or_default(PER_THREAD)));
    cuEventQuery 2000 (event: u64) => with(|c| c.event(event).map(drop));
    cuEventSynchronize 2000 (event: u64) =>
        with(|c| c.event(event).map(drop).and_then(|()| c.apply_thresholds()));
    cuEventDestroy 2000 | cuEventDestroy_v2 4000 (event: u64) => with(|c| c.destroy_event(event));

    // Modules and kernels
    cuModuleLoad 2000 (out: Out<u64>, path: In<c_char>) =>
        answer(&out, |c| c.load_module_file(path.text()));
    cuModuleLoadData 2000 | cuModuleLoadFatBinary 2000 (out: Out<u64>, image: In<c_char>) =>
        answer(&out, |c| c.load_module(image.text().map(CStr::to_bytes)));
    cuModuleLoadDataEx 2010
        (out: Out<u64>, image: In<c_char>, _count: u32, _options: u64, _values: u64) =>
        answer(&out, |c| c.load_module(image.text().map(CStr::to_bytes)));
    cuModuleUnload 2000 (module: u64) => with(|c| c.unload_module(module));
    cuLibraryLoadData 12000 (out: Out<u64>, image: In<c_char>) =>
        answer(&out, |c| c.load_library(image.text().map(CStr::to_bytes)));
    cuLibraryGetModule 12000 (out: Out<u64>, library: u64) => answer(&out, |c| c.library_module(library));
    cuLibraryUnload 12000 (library: u64) => with(|c| c.unload_library(library));
    cuModuleGetFunction 2000 (out: Out<u64>, module: u64, name: In<c_char>) =>
        answer(&out, |c| c.function(module, name.text()));
    cuLaunchKernel 4000 | cuLaunchKernel_ptsz 7000 (
        _kernel: u64, _grid_x: u32, _grid_y: u32, _grid_z: u32, _block_x: u32, _block_y: u32, _block_z: u32,
        _shared_bytes: u32, stream: Stream, _params: u64, _extra: u64
    ) => with(|c| c.launch_kernel(stream.or_default(PER_THREAD)));

    // Pools
    cuMemAllocAsync 11020 | cuMemAllocAsync_ptsz 11020
        (out: Out<u64>, bytes: u64, stream: Stream) =>
        answer(&out, |c| c.allocate_async(bytes, None, stream.or_default(PER_THREAD)));
    cuMemAllocFromPoolAsync 11020 | cuMemAllocFromPoolAsync_ptsz 11020
        (out: Out<u64>, bytes: u64, pool: u64, stream: Stream) =>
        answer(&out, |c| c.allocate_async(bytes, Some(pool), stream.or_default(PER_THREAD)));
    cuMemFreeAsync 11020 | cuMemFreeAsync_ptsz 11020 (address: u64, stream: Stream) =>
        submit(stream.or_default(PER_THREAD), Ok(Work::Free { address }));
    cuDeviceGetDefaultMemPool 11020 (out: Out<u64>, device: u32) =>
        answer(&out, |c| Ok(c.device(device)?.default_pool));
    cuDeviceGetMemPool 11020 (out: Out<u64>, device: u32) =>
        answer(&out, |c| Ok(c.device(device)?.current_pool));
    cuDeviceSetMemPool 11020 (device: u32, pool: u64) => with(|c| c.set_current_pool(device, pool));
    cuMemGetDefaultMemPool 13000 (out: Out<u64>, location: In<Location>, sort: u32) =>
        answer(&out, |c| c.pool_at(location.get(), sort, |device| device.default_pool));
    cuMemGetMemPool 13000 (out: Out<u64>, location: In<Location>, sort: u32) =>
        answer(&out, |c| c.pool_at(location.get(), sort, |device| device.current_pool));
    cuMemPoolCreate 11020 (out: Out<u64>, props: In<PoolProps>) =>
        answer(&out, |c| c.create_pool(props.get()));
    cuMemPoolDestroy 11020 (pool: u64) => with(|c| c.destroy_pool(pool));
    cuMemPoolTrimTo 11020 (pool: u64, keep: u64) =>
        with(|c| c.pools.named(pool).map(drop).and_then(|()| c.trim(pool, keep)));
    cuMemPoolGetAttribute 11020 (pool: u64, attribute: u32, out: Out<u8>) =>
        with(|c| c.pool_attribute(pool, attribute, &out));
    cuMemPoolSetAttribute 11020 (pool: u64, attribute: u32, value: In<u32>) =>
        with(|c| c.set_pool_attribute(pool, attribute, &value));

    // Virtual memory management and multicast
    cuMemGetAllocationGranularity 10020 (out: Out<u64>, props: In<Props>, _option: u32) =>
        answer(&out, |c| c.granularity(props.get()));
    cuMemAddressReserve 10020
        (out: Out<u64>, bytes: u64, alignment: u64, wanted: u64, flags: u64) =>
        answer(&out, |c| c.reserve(bytes, alignment, wanted, flags));
    cuMemAddressFree 10020 (address: u64, bytes: u64) => with(|c| c.unreserve(address, bytes));
    cuMemCreate 10020 (out: Out<u64>, bytes: u64, props: In<Props>, flags: u64) =>
        answer_unlocked(&out, || vmm::create(bytes, props.get(), flags));
    cuMemRelease 10020 (handle: u64) => with(|c| c.release_handle(handle));
    cuMemMap 10020 (address: u64, bytes: u64, offset: u64, handle: u64, flags: u64) =>
        with(|c| c.map(address, bytes, offset, handle, flags));
    cuMemUnmap 10020 (address: u64, bytes: u64) => with(|c| c.unmap(address, bytes));
    cuMemSetAccess 10020 (address: u64, bytes: u64, changes: In<Access>, count: u64) =>
        with(|c| c.set_access(address, bytes, changes.get_all(index(count))));
    cuMemGetAccess 10020 (out: Out<u64>, location: In<Location>, address: u64) =>
        answer(&out, |c| c.access(location.get(), address));
    cuMemRetainAllocationHandle 11000 (out: Out<u64>, address: u64) =>
        answer(&out, |c| c.retain_handle(address));
    cuMemGetAllocationPropertiesFromHandle 10020 (out: Out<Props>, handle: u64) =>
        answer(&out, |c| c.handle_props(handle));
    cuMemExportToShareableHandle 10020 (out: Out<i32>, handle: u64, kind: u32, _flags: u64) =>
        answer(&out, |c| c.export(handle, kind));
    cuMemImportFromShareableHandle 10020 (out: Out<u64>, descriptor: u64, kind: u32) =>
        answer(&out, |c| c.import(descriptor, kind));
    cuMulticastGetGranularity 12010 (out: Out<u64>, props: In<MulticastProps>, _option: u32) =>
        answer(&out, |_| props.get().map(|_| PAGE).ok_or(Error::InvalidValue));
    cuMulticastCreate 12010 (out: Out<u64>, props: In<MulticastProps>) =>
        answer(&out, |c| c.create_multicast(props.get()));
    cuMulticastAddDevice 12010 (team: u64, device: u32) => with(|c| c.join_multicast(team, device));
    cuMulticastBindMem 12010
        (team: u64, offset: u64, memory: u64, from: u64, bytes: u64, _flags: u64) =>
        with(|c| c.bind_memory(team, offset, memory, from, bytes));
    cuMulticastBindMem_v2 13010
        (team: u64, device: u32, offset: u64, memory: u64, from: u64, bytes: u64, _flags: u64) =>
        with(|c| c.ordinal(device).and_then(|_| c.bind_memory(team, offset, memory, from, bytes)));
    cuMulticastBindAddr 12010 (team: u64, offset: u64, address: u64, bytes: u64, _flags: u64) =>
        with(|c| c.bind_address(team, offset, address, bytes));
    cuMulticastBindAddr_v2 13010
        (team: u64, device: u32, offset: u64, address: u64, bytes: u64, _flags: u64) =>
        with(|c| c.ordinal(device).and_then(|_| c.bind_address(team, offset, address, bytes)));
    cuMulticastUnbind 12010 (team: u64, device: u32, offset: u64, bytes: u64) =>
        with(|c| c.unbind(team, device, offset, bytes));

    // Peers and IPC
    cuDeviceCanAccessPeer 4000 (out: Out<u32>, device: u32, peer: u32) =>
        answer(&out, |c| Ok((c.ordinal(device)? != c.ordinal(peer)?).into()));
    cuCtxEnablePeerAccess 4000 (owner: u64, flags: u32) =>
        with(|c|
            Error::InvalidValue.unless(flags == 0).and_then(|()| c.set_peer_access(owner, true)));
    cuCtxDisablePeerAccess 4000 (owner: u64) => with(|c| c.set_peer_access(owner, false));
    cuIpcGetMemHandle 4010 (out: Out<IpcHandle>, address: u64) =>
        answer(&out, |c| c.ipc_handle(address));
    cuIpcOpenMemHandle 4010 | cuIpcOpenMemHandle_v2 11000
        (out: Out<u64>, handle: IpcHandle, _flags: u32) =>
        answer(&out, |c| c.open_ipc(handle));
    cuIpcCloseMemHandle 4010 (address: u64) => with(|c| c.close_ipc(address));

    // Arrays
    cuArrayCreate 2000 (out: Out<u64>, shape: In<Flat<u32>>) =>
        answer(&out, |c| c.create_array(shape.get().map(Flat::widen), None));
    cuArrayCreate_v2 3020 (out: Out<u64>, shape: In<Flat<u64>>) =>
        answer(&out, |c| c.create_array(shape.get().map(Flat::widen), None));
    cuArray3DCreate 2000 (out: Out<u64>, shape: In<Shape<u32>>) =>
        answer(&out, |c| c.create_array(shape.get().map(Shape::widen), None));
    cuArray3DCreate_v2 3020 (out: Out<u64>, shape: In<Shape>) =>
        answer(&out, |c| c.create_array(shape.get(), None));
    cuArrayGetDescriptor 2000 (out: Out<Flat<u32>>, array: u64) =>
        answer(&out, |c| Ok(c.array_shape(array)?.narrow().flatten()));
    cuArrayGetDescriptor_v2 3020 (out: Out<Flat<u64>>, array: u64) =>
        answer(&out, |c| Ok(c.array_shape(array)?.flatten()));
    cuArray3DGetDescriptor 2000 (out: Out<Shape<u32>>, array: u64) =>
        answer(&out, |c| Ok(c.array_shape(array)?.narrow()));
    cuArray3DGetDescriptor_v2 3020 (out: Out<Shape>, array: u64) =>
        answer(&out, |c| c.array_shape(array));
    cuArrayDestroy 2000 (array: u64) => with(|c| c.destroy_array(array, false));
    cuMipmappedArrayCreate 5000 (out: Out<u64>, shape: In<Shape>, levels: u32) =>
        answer(&out, |c| c.create_array(shape.get(), Some(levels)));
    cuMipmappedArrayGetLevel 5000 (out: Out<u64>, array: u64, level: u32) =>
        answer(&out, |c| c.array_level(array, level));
    cuMipmappedArrayDestroy 5000 (array: u64) => with(|c| c.destroy_array(array, true));
    cuArrayGetMemoryRequirements 11060 | cuMipmappedArrayGetMemoryRequirements 11060
        (out: Out<[u64; 4]>, array: u64, device: u32) =>
        answer(&out, |c| c.array_requirements(array, device));

    // Graphs
    cuGraphCreate 10000 (out: Out<u64>, flags: u32) => answer(&out, |c| c.create_graph(flags));
    cuGraphDestroy 10000 (graph: u64) => with(|c| c.destroy_graph(graph));
    cuGraphAddEmptyNode 10000 (out: Out<u64>, graph: u64, after: In<u64>, count: u64) =>
        answer(&out, |c| c.add_node(graph, &listed(&after, count)?, Work::Nothing));
    cuGraphAddKernelNode 10000 | cuGraphAddKernelNode_v2 12000
        (out: Out<u64>, graph: u64, after: In<u64>, count: u64, _params: u64) =>
        answer(&out, |c| c.add_node(graph, &listed(&after, count)?, Work::Kernel));
    cuGraphAddMemAllocNode 11040
        (out: Out<u64>, graph: u64, after: In<u64>, count: u64, params: Out<AllocationParams>) =>
        answer(&out, |c| c.add_allocation_node(graph, &listed(&after, count)?, &params));
    cuGraphAddMemFreeNode 11040
        (out: Out<u64>, graph: u64, after: In<u64>, count: u64, address: u64) =>
        answer(&out, |c| c.add_node(graph, &listed(&after, count)?, Work::Free { address }));
    cuGraphAddNode 12020
        (out: Out<u64>, graph: u64, after: In<u64>, count: u64, params: Out<NodeParams>) =>
        answer(&out, |c| c.add_any_node(graph, &listed(&after, count)?, &params));
    cuGraphAddNode_v2 12030
        (out: Out<u64>, graph: u64, after: In<u64>, _edges: u64, count: u64, params: Out<NodeParams>) =>
        answer(&out, |c| c.add_any_node(graph, &listed(&after, count)?, &params));
    cuGraphGetNodes 10000 (graph: u64, out: Out<u64>, count: Out<u64>) =>
        with(|c| c.list_nodes(graph, &out, &count));
    cuGraphNodeGetType 10000 (node: u64, out: Out<u32>) => answer(&out, |c| c.node_type(node));
    cuGraphMemAllocNodeGetParams 11040 (node: u64, out: Out<AllocationParams>) =>
        answer(&out, |c| c.allocation_params(node));
    cuGraphMemFreeNodeGetParams 11040 (node: u64, out: Out<u64>) =>
        answer(&out, |c| c.freed_address(node));
    cuGraphChildGraphNodeGetGraph 10000 (node: u64, out: Out<u64>) => answer(&out, |c| c.child_graph(node));
    cuGraphInstantiate 10000 | cuGraphInstantiate_v2 11000
        (out: Out<u64>, graph: u64, _node: u64, _log: u64, _room: u64) =>
        answer(&out, |c| c.instantiate(graph, 0));
    cuGraphInstantiateWithFlags 11040 (out: Out<u64>, graph: u64, flags: u64) =>
        answer(&out, |c| c.instantiate(graph, flags));
    cuGraphInstantiateWithParams 12000 | cuGraphInstantiateWithParams_ptsz 12000
        (out: Out<u64>, graph: u64, params: Out<InstantiateParams>) =>
        answer(&out, |c| c.instantiate_with(graph, &params, PER_THREAD));
    cuGraphUpload 11010 | cuGraphUpload_ptsz 11010 (executable: u64, stream: Stream) =>
        with(|c| c.upload(executable, stream.or_default(PER_THREAD)));
    cuGraphLaunch 10000 | cuGraphLaunch_ptsz 10000 (executable: u64, stream: Stream) =>
        with(|c| c.launch(executable, stream.or_default(PER_THREAD)));
    cuGraphExecDestroy 10000 (executable: u64) => with(|c| c.destroy_executable(executable));
    cuDeviceGetGraphMemAttribute 11040 (device: u32, attribute: u32, out: Out<u64>) =>
        answer(&out, |c| c.graph_memory(device, attribute));
    cuDeviceSetGraphMemAttribute 11040 (device: u32, attribute: u32, value: In<u64>) =>
        with(|c| c.reset_graph_memory_high(device, attribute, value.get()));
    cuDeviceGraphMemTrim 11040 (device: u32) => with(|c| c.trim_graph_memory(device));
}
