"""The checks, in the order of how much a lost one would be missed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from gpucheck import apis
from gpucheck.probe import GIB
from gpucheck.probes import faults, frameworks, ioctls, limits, overhead, pytorch, system
from gpucheck.probes.limits import FRAMEWORK_LIMIT, LIMIT, OVERSHOOT

#: No check holds more video memory than this, its contexts included.
MOST_BYTES = FRAMEWORK_LIMIT + OVERSHOOT + 2 * GIB


@dataclass(frozen=True)
class Check:
    #: Its group, a dot, and the rest.
    name: str
    function: Callable[..., None]
    arguments: tuple[object, ...] = ()
    seconds: float = 30
    #: It runs under `memwarden run` with this limit.
    limit: int | None = None
    tapped: bool = False
    #: Nothing runs beside it, because it reads the whole card's use or the clock.
    alone: bool = False
    #: What it needs: free video memory, Python modules, a program, a gate that works.
    room: int = 2 * GIB
    modules: tuple[str, ...] = ()
    program: str | None = None
    gate: str | None = None

    @property
    def group(self) -> str:
        return self.name.partition(".")[0]


def system_checks() -> Iterator[Check]:
    for function in (system.machine, system.gpu, system.doctor):
        yield Check(f"system.{function.__name__}", function, seconds=60, alone=True, room=0)
    yield Check("system.monitor", system.monitor, seconds=30, limit=LIMIT, alone=True)


def fault_checks() -> Iterator[Check]:
    def sweep(name: str, api: str, errnos: list[str], spared: int = 0) -> Check:
        return Check(f"faults.{name}", faults.sweep, (api, errnos, spared), 45, tapped=True)

    yield replace(sweep("cuMemAlloc", "cuMemAlloc", faults.EVERY), seconds=75)
    for api in ("cuMemCreate", "cuMemAllocAsync", "cuArrayCreate", "cuGraphLaunch", "cuCtxCreate"):
        yield sweep(api, api, faults.LIKELY)
    yield sweep("cuCtxCreate-midway", "cuCtxCreate", faults.LIKELY[:4], spared=5)
    for api in ("cuModuleLoadData", "cuMemHostAlloc", "cuMemHostRegister"):
        yield sweep(api, api, faults.LIKELY[:4])
    yield replace(sweep("cuMemAlloc-preloaded", "cuMemAlloc", faults.LIKELY), limit=LIMIT)


def ioctl_checks() -> Iterator[Check]:
    for function in (
        ioctls.start_up,
        ioctls.blocks,
        ioctls.release_while_mapped,
        ioctls.sizes,
        ioctls.sharing,
        ioctls.exit_and_fork,
        ioctls.duplicate,
    ):
        name = function.__name__.replace("_", "-")
        yield Check(f"driver.{name}", function, tapped=True, alone=True)
    for api in apis.ALL:
        yield Check(f"ioctls.{api}", ioctls.api, (api,), seconds=20, tapped=True, alone=True)


def limit_checks() -> Iterator[Check]:
    room = LIMIT + OVERSHOOT + GIB
    for gate in ("driver", "lsm", "fmod-ret", "trace", "poll"):
        yield Check(f"gate.{gate}", limits.gate, (gate,), 45, room=room, gate=gate)
    yield Check("limit.no-monitor", limits.without_monitor, room=room)
    for api in apis.VIDEO | apis.MANAGED:
        alone = api in apis.MANAGED
        yield Check(f"limit.{api}", limits.api, (api,), limit=LIMIT, alone=alone, room=room)


def both_ways(check: Check) -> Iterator[Check]:
    """The bare run shows whether a failure under the limit is memwarden's."""
    for way, limit in (("limited", FRAMEWORK_LIMIT), ("bare", None)):
        yield replace(check, name=f"{check.name}.{way}", limit=limit, room=MOST_BYTES)


def framework_checks() -> Iterator[Check]:
    def torch(name: str, function: Callable[..., None], *arguments: object) -> Check:
        # A first import from a cold disk can take a minute.
        return Check(f"torch.{name}", function, arguments, seconds=100, modules=("torch",))

    for check in (
        Check("bindings", frameworks.bindings, modules=("cuda.bindings",)),
        Check("nvidia-smi", frameworks.nvidia_smi, program="nvidia-smi"),
        torch("convolution", pytorch.convolution),
        torch("caching", pytorch.recovery, ""),
        Check("jax", frameworks.jax, seconds=100, modules=("jax", "jax_plugins")),
        Check("cupy", frameworks.cupy, seconds=80, modules=("cupy",)),
        torch("expandable", pytorch.recovery, "expandable_segments:True"),
        torch("async", pytorch.recovery, "backend:cudaMallocAsync"),
        torch("graphs", pytorch.graphs),
        torch("data-loader", pytorch.data_loader),
        torch("nccl", pytorch.all_reduce),
    ):
        yield from both_ways(check)


CHECKS = [
    *system_checks(),
    *fault_checks(),
    *ioctl_checks(),
    *limit_checks(),
    Check("overhead", overhead.compare, seconds=60, alone=True),
    *framework_checks(),
    # It measures the card's free memory twice, and fails if another process has freed some.
    *both_ways(Check("vllm", frameworks.vllm, seconds=150, alone=True, modules=("vllm",))),
]
