"""An ordinary CUDA program: it fills its GPU, frees a buffer, and tries again."""

from cuda.bindings import driver as cu

MIB = 1 << 20

cu.cuInit(0)
_, context = cu.cuDevicePrimaryCtxRetain(cu.cuDeviceGet(0)[1])
cu.cuCtxSetCurrent(context)
_, free, total = cu.cuMemGetInfo()
print(f"total {total // MIB} MiB, free {free // MIB} MiB")

buffers = []
while (result := cu.cuMemAlloc(2 * MIB))[0] == 0:
    buffers.append(result[1])
print(f"error {int(result[0])} after {2 * len(buffers)} MiB")

cu.cuMemFree(buffers.pop())
print("again:", int(cu.cuMemAlloc(2 * MIB)[0]))
