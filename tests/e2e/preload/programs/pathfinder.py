"""Finds the driver with cuda-pathfinder's own code, and uses it through cuda-bindings."""

from cuda import pathfinder
from cuda.bindings import driver as cu

for name in "cuda", "nvml", "cuda", "cudart":
    try:
        found = pathfinder.load_nvidia_dynamic_lib(name)
        print(name, found.abs_path, found.was_already_loaded_from_elsewhere, found.found_via)
    except pathfinder.DynamicLibNotFoundError:
        print(name, "is not there")

cu.cuInit(0)
cu.cuCtxSetCurrent(cu.cuDevicePrimaryCtxRetain(0)[1])
print("2 GiB:", int(cu.cuMemAlloc(2 << 30)[0]))
