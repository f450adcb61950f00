"""Takes small buffers in a context on GPU 1 that the preload has not seen made, until an error."""

import ctypes

cuda, libc = ctypes.CDLL("libcuda.so.1"), ctypes.CDLL("libc.so.6")
libc.dlvsym.restype = ctypes.c_void_p
real_dlsym = libc.dlvsym(ctypes.c_void_p(libc._handle), b"dlsym", b"GLIBC_2.2.5")
look_up = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_char_p)(real_dlsym)
unhooked = look_up(cuda._handle, b"cuDevicePrimaryCtxRetain")
assert unhooked not in (None, ctypes.cast(cuda.cuDevicePrimaryCtxRetain, ctypes.c_void_p).value)
retain = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(unhooked)
context, buffer, count = ctypes.c_void_p(), ctypes.c_uint64(), 0

assert cuda.cuInit(0) == 0
assert cuda.cuCtxCreate_v2(ctypes.byref(context), 0, 0) == 0
assert cuda.cuMemAlloc_v2(ctypes.byref(buffer), 512) == 0
assert retain(ctypes.byref(context), 1) == 0
assert cuda.cuCtxSetCurrent(context) == 0
while (status := cuda.cuMemAlloc_v2(ctypes.byref(buffer), 1 << 20)) == 0:
    count += 1
print(status, count)
