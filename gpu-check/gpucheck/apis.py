"""Each way to get memory from libcuda: it takes some, and returns the call that gives it back."""

import ctypes
import functools
import mmap
import struct
from collections.abc import Callable

from gpucheck import probe
from gpucheck.driver import Cuda, CudaError

Release = Callable[[], None]

PINNED = ON_DEVICE = AS_DESCRIPTOR = NON_BLOCKING = ATTACH_GLOBAL = 1
READ_WRITE = 3
FLOAT = 0x20
ROW_BYTES = 16 << 10


def linear(cuda: Cuda, size: int) -> Release:
    return functools.partial(cuda.call, "cuMemFree_v2", cuda.get("cuMemAlloc_v2", size))


def pitched(cuda: Cuda, size: int) -> Release:
    """Rows of 4 bytes, which the driver pads to 512: a count of the request would be far out."""
    address = cuda.get("cuMemAllocPitch_v2", ctypes.byref(ctypes.c_uint64()), 4, size // 512, 4)
    return functools.partial(cuda.call, "cuMemFree_v2", address)


def note_free_memory() -> None:
    probe.fact("free_bytes", Cuda().start().memory()[0])


@functools.cache
def managed_room() -> list[int]:
    """Half of what the card has free, asked without the preload, which shows a smaller card."""
    _, facts = probe.apart(note_free_memory, before=["env", "-u", "LD_PRELOAD"])
    return [facts.get("free_bytes", 0) // 2]


def managed(cuda: Cuda, size: int) -> Release:
    """More managed memory than the card has free can hang the GPU for everyone."""
    room = managed_room()
    if size > room[0]:
        raise probe.SkipError("the card has too little free memory for more managed memory")
    address = cuda.get("cuMemAllocManaged", size, ATTACH_GLOBAL)
    room[0] -= size
    # Only what the GPU has touched is on the card.
    cuda.call("cuMemsetD8_v2", address, 1, size // 16)
    cuda.call("cuCtxSynchronize")
    return functools.partial(cuda.call, "cuMemFree_v2", address)


def release_to_pool(cuda: Cuda, address: int, pool: int) -> None:
    cuda.call("cuMemFreeAsync", address, 0)
    cuda.call("cuCtxSynchronize")
    cuda.call("cuMemPoolTrimTo", pool, 0)


def stream_ordered(cuda: Cuda, size: int) -> Release:
    default = cuda.get("cuDeviceGetDefaultMemPool", cuda.device)
    return functools.partial(release_to_pool, cuda, cuda.get("cuMemAllocAsync", size, 0), default)


@functools.cache
def own_pool(cuda: Cuda) -> int:
    return cuda.get("cuMemPoolCreate", struct.pack("<4I72x", PINNED, 0, ON_DEVICE, cuda.device))


def pooled(cuda: Cuda, size: int) -> Release:
    address = cuda.get("cuMemAllocFromPoolAsync", size, own_pool(cuda), 0)
    return functools.partial(release_to_pool, cuda, address, own_pool(cuda))


def create_handle(cuda: Cuda, size: int, shared_as: int = 0) -> int:
    properties = struct.pack("<4I16x", PINNED, shared_as, ON_DEVICE, cuda.device)
    return cuda.get("cuMemCreate", size, properties, 0)


def map_handle(cuda: Cuda, handle: int, size: int) -> Release:
    address = cuda.get("cuMemAddressReserve", size, 0, 0, 0)
    cuda.call("cuMemMap", address, size, 0, handle, 0)
    access = struct.pack("<3I", ON_DEVICE, cuda.device, READ_WRITE)
    cuda.call("cuMemSetAccess", address, size, access, 1)

    def unmap() -> None:
        cuda.call("cuMemUnmap", address, size)
        cuda.call("cuMemAddressFree", address, size)

    return unmap


def vmm(cuda: Cuda, size: int) -> Release:
    """The handle is released at once, so that only the mapping holds the memory."""
    handle = create_handle(cuda, size)
    unmap = map_handle(cuda, handle, size)
    cuda.call("cuMemRelease", handle)
    return unmap


def array(cuda: Cuda, size: int) -> Release:
    shape = struct.pack("<2Q2I", ROW_BYTES // 4, size // ROW_BYTES, FLOAT, 1)
    return functools.partial(cuda.call, "cuArrayDestroy", cuda.get("cuArrayCreate_v2", shape))


def mipmap(cuda: Cuda, size: int) -> Release:
    """Its three smaller levels come on top of `size`."""
    shape = struct.pack("<3Q3I4x", ROW_BYTES // 4, size // ROW_BYTES, 0, FLOAT, 1, 0)
    handle = cuda.get("cuMipmappedArrayCreate", shape, 4)
    return functools.partial(cuda.call, "cuMipmappedArrayDestroy", handle)


def graph(cuda: Cuda, size: int) -> Release:
    """An allocation node with no free node, so the memory outlives the launch."""
    stream, captured = cuda.get("cuStreamCreate", NON_BLOCKING), ctypes.c_uint64()
    cuda.call("cuStreamBeginCapture_v2", stream, 0)
    try:
        address = cuda.get("cuMemAllocAsync", size, stream)
    finally:
        cuda.call("cuStreamEndCapture", stream, ctypes.byref(captured))
    executable = cuda.get("cuGraphInstantiateWithFlags", captured.value, 0)

    def destroy() -> None:
        cuda.call("cuGraphExecDestroy", executable)
        cuda.call("cuGraphDestroy", captured.value)
        cuda.call("cuStreamDestroy_v2", stream)
        cuda.call("cuDeviceGraphMemTrim", cuda.device)

    try:
        cuda.call("cuGraphLaunch", executable, stream)
        cuda.call("cuStreamSynchronize", stream)
    except CudaError:
        destroy()
        raise

    def release() -> None:
        cuda.call("cuMemFreeAsync", address, stream)
        cuda.call("cuStreamSynchronize", stream)
        destroy()

    return release


def module(cuda: Cuda, size: int) -> Release:
    """A module with one global array. The first line tells the simulator its size."""
    ptx = (
        f"// module-bytes: {size}\n.version 6.0\n.target sm_52\n.address_size 64\n"
        f".visible .global .align 4 .b8 data[{size}];\n"
        ".visible .entry touch() { st.global.u32 [data], 1; ret; }\n"
    )
    handle = cuda.get("cuModuleLoadData", ptx.encode())
    cuda.get("cuModuleGetFunction", handle, b"touch")
    return functools.partial(cuda.call, "cuModuleUnload", handle)


def stack(cuda: Cuda, _size: int) -> Release:
    """Doubles each GPU thread's stack, for which libcuda takes memory on its own."""
    before = cuda.get("cuCtxGetLimit", 0)
    cuda.call("cuCtxSetLimit", 0, 2 * before)
    return functools.partial(cuda.call, "cuCtxSetLimit", 0, before)


def context(cuda: Cuda, _size: int) -> Release:
    """A context beside the primary one, which stays current."""
    handle = cuda.get("cuCtxCreate_v2", 0, cuda.device)
    cuda.get("cuCtxPopCurrent_v2")
    return functools.partial(cuda.call, "cuCtxDestroy_v2", handle)


def alloc_host(cuda: Cuda, size: int) -> Release:
    return functools.partial(cuda.call, "cuMemFreeHost", cuda.get("cuMemAllocHost_v2", size))


def host_alloc(cuda: Cuda, size: int) -> Release:
    return functools.partial(cuda.call, "cuMemFreeHost", cuda.get("cuMemHostAlloc", size, 0))


def host_register(cuda: Cuda, size: int) -> Release:
    pages = ctypes.c_char.from_buffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE))
    cuda.call("cuMemHostRegister_v2", ctypes.byref(pages), size, 0)
    return functools.partial(cuda.call, "cuMemHostUnregister", ctypes.byref(pages))


Api = Callable[[Cuda, int], Release]

#: Video memory that the preload admits before the call.
VIDEO: dict[str, Api] = {
    "cuMemAlloc": linear,
    "cuMemAllocPitch": pitched,
    "cuMemAllocAsync": stream_ordered,
    "cuMemAllocFromPoolAsync": pooled,
    "cuMemCreate": vmm,
    "cuArrayCreate": array,
    "cuMipmappedArrayCreate": mipmap,
    "cuGraphLaunch": graph,
}
MANAGED: dict[str, Api] = {"cuMemAllocManaged": managed}
#: Video memory whose size is not in the call.
IMPLIED: dict[str, Api] = {
    "cuCtxCreate": context,
    "cuModuleLoadData": module,
    "cuCtxSetLimit": stack,
}
HOST: dict[str, Api] = {
    "cuMemAllocHost": alloc_host,
    "cuMemHostAlloc": host_alloc,
    "cuMemHostRegister": host_register,
}
ALL = VIDEO | MANAGED | IMPLIED | HOST
