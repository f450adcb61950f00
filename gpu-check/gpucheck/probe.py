"""A probe's side of the runner: how it is started, and how it says what it has found.

A finding is appended to a file at once, so a probe that crashes or hangs still leaves its own.
"""

import importlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

MIB = 1 << 20
GIB = 1 << 30

BUNDLE = Path(__file__).absolute().parent.parent
MEMWARDEN = BUNDLE / "bin" / "memwarden"
TAP = BUNDLE / "lib" / "libtap.so"

FINDINGS_VARIABLE = "GPU_CHECK_FINDINGS"
DEADLINE_VARIABLE = "GPU_CHECK_DEADLINE"
LIMIT_VARIABLE = "GPU_CHECK_LIMIT"
NO_MONITOR_VARIABLE = "GPU_CHECK_NO_MONITOR"
SKIPPED = 77

Finding = dict[str, Any]


class SkipError(Exception):
    """The machine lacks what the probe needs."""


def command(function: Callable[..., None], arguments: Sequence[object]) -> list[str]:
    """The command line that calls `function` in a new process."""
    name = [function.__module__, function.__name__]
    return [sys.executable, "-m", "gpucheck.child", *name, json.dumps(arguments)]


def monitored(limit_bytes: int, *options: str) -> list[str]:
    """What goes before a command line to run it under `memwarden run`."""
    run = [str(MEMWARDEN), "run", "--gpu-memory", str(limit_bytes), *options]
    return [*run, "--", "env", f"{LIMIT_VARIABLE}={limit_bytes}"]


def preloaded(limit_bytes: int) -> list[str]:
    """The same, with the preload alone. The tap does nothing unless a probe sets it to work."""
    limits = [f"{name}={limit_bytes}" for name in (LIMIT_VARIABLE, "CUDA_DEVICE_MEMORY_LIMIT")]
    return ["env", f"LD_PRELOAD={TAP.name}:libmemwarden.so", f"{NO_MONITOR_VARIABLE}=1", *limits]


def limited(limit_bytes: int, *options: str) -> list[str]:
    """Where the monitor cannot run, as in some sandboxes, the preload is still worth checking."""
    has_monitor = NO_MONITOR_VARIABLE not in os.environ
    return monitored(limit_bytes, *options) if has_monitor else preloaded(limit_bytes)


def limit() -> int | None:
    """The limit that this process runs under."""
    return int(os.environ.get(LIMIT_VARIABLE, "0")) or None


def seconds_left() -> float:
    return float(os.environ[DEADLINE_VARIABLE]) - time.monotonic()


def folder() -> Path:
    """This check's own, which goes when the run ends."""
    return Path(os.environ[FINDINGS_VARIABLE]).parent


def emit(kind: str, name: str, value: object) -> None:
    line = json.dumps({"kind": kind, "name": name, "value": value}, default=str) + "\n"
    with Path(os.environ[FINDINGS_VARIABLE]).open("ab", buffering=0) as file:
        file.write(line.encode())


def fact(name: str, value: object) -> None:
    """A figure for the JSON report."""
    emit("fact", name, value)


def answer(name: str, text: str) -> None:
    """A line for the text report."""
    emit("answer", name, text)


def read_findings(path: Path) -> list[Finding]:
    """A line that a kill has cut short is left out."""
    findings = []
    for line in path.read_text(errors="replace").splitlines() if path.exists() else []:
        try:
            findings.append(json.loads(line))
        except ValueError:
            continue
    return findings


def values(findings: list[Finding], kind: str) -> dict[str, Any]:
    return {one["name"]: one["value"] for one in findings if one["kind"] == kind}


def apart(
    function: Callable[..., None],
    *arguments: object,
    before: Sequence[str] = (),
    descriptors: Sequence[int] = (),
) -> tuple[int, dict[str, Any]]:
    """Calls `function` in a new process, and returns its exit status and its facts."""
    path = Path(os.environ[FINDINGS_VARIABLE])
    known = len(read_findings(path))
    line = [*before, *command(function, arguments)]
    status = subprocess.run(line, pass_fds=descriptors, check=False).returncode
    return status, values(read_findings(path)[known:], "fact")


def expect(holds: object, otherwise: str) -> None:
    if not holds:
        raise AssertionError(otherwise)


def load(module: str) -> Any:
    """Imports a framework, and notes its version."""
    loaded = importlib.import_module(module)
    if hasattr(loaded, "__version__"):
        fact(f"{module} version", loaded.__version__)
    return loaded


def size(count: int | None) -> str:
    if count is None:
        return "unknown"
    if count and count % 1024:
        return f"{count} B"
    return f"{count // 1024} KiB" if 0 < abs(count) < MIB else f"{count / MIB:.6g} MiB"


def witnesses(moment: str) -> dict[str, Any]:
    """Notes and returns the tenant's figures on the GPU that it uses most, if it is a tenant."""
    if limit() is None or NO_MONITOR_VARIABLE in os.environ:
        return {}
    status = json.loads(subprocess.check_output([MEMWARDEN, "status", "--json"]))
    gpu: dict[str, Any] = max(status["tenants"][0]["gpus"], key=lambda one: one["peak_bytes"])
    emit("witnesses", moment, gpu)
    return gpu
