"""Whether the limit holds: by the preload for each API, and by each gate without the preload."""

import json
import signal
import time
from collections.abc import Callable
from typing import TypeVar

from gpucheck import apis, probe
from gpucheck.driver import Cuda, CudaError
from gpucheck.probe import GIB, MIB, expect, size

LIMIT = 2 * GIB
FRAMEWORK_LIMIT = 4 * GIB
#: No probe takes more than this beyond the limit, also where nothing stops it.
OVERSHOOT = GIB
GRACE = 256 * MIB
CHUNK = 64 * MIB

Held = TypeVar("Held")


def fill(allocate: Callable[[int], Held], out_of_memory: str = "ERROR_OUT_OF_MEMORY") -> list[Held]:
    """Takes chunks until the limit refuses one. Bare, it goes past the frameworks' limit.

    `out_of_memory` must be in the refusal's type or text.
    """
    limit = probe.limit()
    held: list[Held] = []
    try:
        while (len(held) + 1) * CHUNK <= (limit or FRAMEWORK_LIMIT) + OVERSHOOT // 2:
            held.append(allocate(CHUNK))
    except Exception as refusal:
        if limit is None or out_of_memory not in f"{type(refusal).__name__} {refusal}":
            raise
        probe.fact("refusal", str(refusal)[:500])
    taken = len(held) * CHUNK
    probe.fact("taken_bytes", taken)
    if limit:
        gpu = probe.witnesses("full")
        expect(taken <= limit, f"got {size(taken)} under a limit of {size(limit)}")
        expect(taken >= limit // 4, f"got only {size(taken)} under a limit of {size(limit)}")
        by_nvml = gpu.get("driver_bytes") or 0
        expect(by_nvml <= limit + GRACE, f"NVML counts {size(by_nvml)} under {size(limit)}")
    return held


def api(name: str) -> None:
    cuda = Cuda().start()
    total = cuda.memory()[1]
    expect(total == LIMIT, f"cuMemGetInfo shows a card of {size(total)}")
    probe.witnesses("context")
    counts = []
    for _ in range(2):
        releases = fill(lambda count: apis.ALL[name](cuda, count))
        free = cuda.memory()[0]
        expect(free < 2 * CHUNK, f"refused {size(CHUNK)} with {size(free)} free")
        counts.append(len(releases))
        for release in releases:
            release()
        probe.witnesses("released")
    expect(counts[1] >= counts[0] - 1 > 0, f"{counts[0]} chunks fitted, and then {counts[1]}")
    cuda.prove_alive()


def without_monitor() -> None:
    status, _ = probe.apart(api, "cuMemAlloc", before=probe.preloaded(LIMIT))
    expect(status == 0, f"the preloaded process ended with status {status}")


def rogue(is_refused: bool) -> None:
    """Grows past the ceiling with no preload."""
    cuda = Cuda().start()
    probe.fact("total_bytes", cuda.memory()[1])
    releases: list[apis.Release] = []
    try:
        while (len(releases) + 1) * CHUNK <= LIMIT + OVERSHOOT // 2:
            releases.append(apis.linear(cuda, CHUNK))
            probe.fact("taken_bytes", len(releases) * CHUNK)
    except CudaError as refusal:
        probe.fact("refusal", refusal.result)
        probe.witnesses("refused")
        releases.pop()()
        cuda.prove_alive()
    if not is_refused:
        time.sleep(min(10, probe.seconds_left() / 2))


def gate(name: str) -> None:
    is_refused, report = name not in ("trace", "poll"), probe.folder() / "tenant.json"
    options = "--gate", name, "--no-preload", "--grace", str(GRACE), "--report", str(report)
    neighbour = Cuda().start()
    status, facts = probe.apart(rogue, is_refused, before=probe.monitored(LIMIT, *options))
    expect("total_bytes" in facts, f"the tenant got no context, and ended with status {status}")
    document = json.loads(report.read_text())
    probe.fact("report", document)
    taken, breaches = facts.get("taken_bytes", 0), document["tenants"][0]["breaches"]
    probe.answer(
        f"no preload, a ceiling of {size(LIMIT + GRACE)}",
        f"saw a card of {size(facts['total_bytes'])} and took {size(taken)} beside its context; "
        f"refusal: {facts.get('refusal', 'none')}; status {status}; {breaches} breach(es)",
    )
    if is_refused:
        expect("refusal" in facts and taken <= LIMIT + GRACE, "it was not refused at the ceiling")
        expect(status == 0, "it did not live on after the refusal")
    else:
        expect(status == 128 + signal.SIGKILL and breaches, "it was not killed for its breach")
    peak = max(gpu["peak_bytes"] for gpu in document["tenants"][0]["gpus"])
    expect(peak > LIMIT, f"it was stopped at {size(peak)}, below its limit")
    neighbour.prove_alive()
