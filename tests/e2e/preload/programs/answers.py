"""Prints which export a libcuda's cuGetProcAddress chooses, for each name, version and flag.

A function that dlsym finds outside the library is printed as a hook. It never calls cuInit.
The arguments are the library, and each of its functions as NAME=OFFSET.
"""

import ctypes
import sys
from itertools import groupby

library = ctypes.CDLL(sys.argv[1])
offsets = {name: int(offset, 16) for name, offset in (word.split("=") for word in sys.argv[2:])}
found = {name: ctypes.cast(library[name], ctypes.c_void_p).value for name in offsets}
base = found["cuGetErrorName"] - offsets["cuGetErrorName"]

names = {None: "none"}
for name, offset in offsets.items():
    if found[name] != base + offset:
        assert found[name] not in names, f"{name} shares its hook"
        print("hook", name)
    names.setdefault(found[name], name)


def choice(family, version, flags):
    address, status = ctypes.c_void_p(), ctypes.c_int()
    arguments = ctypes.byref(address), version, ctypes.c_uint64(flags), ctypes.byref(status)
    result = library.cuGetProcAddress_v2(family.encode(), *arguments)
    # The driver's own address for a hooked function has no name here.
    return f"{result}/{status.value}/{names.get(address.value, 'unnamed')}"


versions = [major * 1000 + minor * 10 for major in range(2, 14) for minor in range(10)]
for family in sorted({name.split("_")[0] for name in offsets}):
    for flags in 0, 1, 2:
        runs = groupby(versions, lambda version: choice(family, version, flags))  # noqa: B023
        print(family, flags, *(f"{next(run)}:{answer}" for answer, run in runs))
