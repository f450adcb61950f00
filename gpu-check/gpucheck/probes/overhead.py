"""What the preload and the gate add to a call. Python's own microseconds are in both figures."""

import ctypes
import functools
import statistics
import time
from collections.abc import Callable

from gpucheck import probe
from gpucheck.driver import Cuda
from gpucheck.probe import MIB
from gpucheck.probes.limits import LIMIT

PROCESSES = 3
SECONDS_EACH = 0.2


def median_microseconds(call: Callable[[], object]) -> float:
    times: list[float] = []
    end = time.perf_counter() + SECONDS_EACH
    while (start := time.perf_counter()) < end or not times:
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


def measure() -> None:
    start = time.perf_counter()
    cuda = Cuda().start()
    probe.fact("cuInit and a context", (time.perf_counter() - start) * 1e6)
    allocate, free = cuda.library.cuMemAlloc_v2, cuda.library.cuMemFree_v2
    address = ctypes.c_uint64()

    def pair(count: ctypes.c_uint64) -> None:
        probe.expect(not (allocate(ctypes.byref(address), count) or free(address)), "a call failed")

    # It keeps a block alive, so that the small buffers need no ioctl.
    cuda.get("cuMemAlloc_v2", 1024)
    for count in (1024, 2 * MIB, 64 * MIB):
        microseconds = median_microseconds(functools.partial(pair, ctypes.c_uint64(count)))
        probe.fact(f"allocate and free {probe.size(count)}", microseconds)
    probe.fact("cuMemGetInfo", median_microseconds(cuda.memory))


def compare() -> None:
    """Bare and limited processes take turns, so that a drift in the machine meets both."""
    runs: dict[str, list[dict[str, float]]] = {"bare": [], "limited": []}
    for _ in range(PROCESSES):
        for mode, before in (("bare", []), ("limited", probe.limited(LIMIT))):
            status, facts = probe.apart(measure, before=before)
            probe.expect(status == 0, f"the {mode} process ended with status {status}")
            runs[mode].append(facts)
    for name in runs["bare"][0]:
        each = {mode: [facts[name] for facts in found] for mode, found in runs.items()}
        probe.fact(name, {f"{mode}_microseconds": times for mode, times in each.items()})
        bare, limited = map(statistics.median, each.values())
        probe.answer(name, f"{bare:.1f} us bare, {limited:.1f} us limited ({limited - bare:+.1f})")
