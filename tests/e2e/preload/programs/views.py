"""Asks cuda-bindings and nvidia-ml-py about the same GPU, after an allocation from a pool."""

import os

import pynvml
from cuda.bindings import driver as cu

MIB = 1 << 20

cu.cuInit(0)
_, device = cu.cuDeviceGet(0)
cu.cuCtxSetCurrent(cu.cuDevicePrimaryCtxRetain(device)[1])
assert cu.cuMemAllocAsync(256 * MIB, 0)[0] == 0
assert cu.cuMemAllocAsync(768 * MIB, 0)[0] == 2
_, free, total = cu.cuMemGetInfo()
assert cu.cuDeviceTotalMem(device)[1] == total
print(f"cuda: {free // MIB} of {total // MIB}")

pynvml.nvmlInit()
card = pynvml.nvmlDeviceGetHandleByIndex(0)
memory = pynvml.nvmlDeviceGetMemoryInfo(card)
newer = pynvml.nvmlDeviceGetMemoryInfo(card, version=pynvml.nvmlMemory_v2)
assert (newer.total, newer.free, newer.used) == (memory.total, memory.free, memory.used)
print(f"nvml: {memory.free // MIB} of {memory.total // MIB}, {memory.used // MIB} used")
processes = pynvml.nvmlDeviceGetComputeRunningProcesses(card)
print("processes:", [process.pid == os.getpid() for process in processes])
