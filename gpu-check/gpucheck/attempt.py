"""One check's process: it starts it, ends it at its time limit, and judges what it left."""

import contextlib
import json
import os
import signal
import subprocess
import time
from pathlib import Path

from gpucheck import probe
from gpucheck.plan import Check
from gpucheck.report import Result

#: From SIGTERM to SIGKILL, and from there to giving up on a process that is stuck in the driver.
PATIENCE = 3

#: These would set another limit, or tune an allocator that a check tunes itself.
DROPPED = ("CUDA_DEVICE_MEMORY_", "CUDA_DEVICE_SM_", "PYTORCH_", "XLA_", "CUPY_GPU_")


def environment(check: Check, folder: Path, deadline: float) -> dict[str, str]:
    variables = {name: text for name, text in os.environ.items() if not name.startswith(DROPPED)}

    def prepend(name: str, path: Path) -> None:
        variables[name] = os.pathsep.join(filter(None, [str(path), variables.get(name)]))

    prepend("PYTHONPATH", probe.BUNDLE)
    # LD_PRELOAD cannot hold a space, which the bundle's path may have.
    prepend("LD_LIBRARY_PATH", probe.TAP.parent)
    if check.tapped:
        prepend("LD_PRELOAD", Path(probe.TAP.name))
    caches = ("CUPY_CACHE_DIR", "TRITON_CACHE_DIR", "VLLM_CACHE_ROOT")
    return variables | {
        **{name: str(folder.parent / name) for name in caches},
        probe.FINDINGS_VARIABLE: str(folder / "findings"),
        probe.DEADLINE_VARIABLE: str(deadline),
        # No monitor serves there, so each check gets a private one.
        "MEMWARDEN_RUN_DIR": str(folder / "run"),
        "PYTHONUNBUFFERED": "1",
        "NCCL_SOCKET_IFNAME": "lo",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_DEBUG": "WARN",
    }


class Attempt:
    def __init__(self, check: Check, folder: Path, seconds: float) -> None:
        self.check, self.folder, self.started = check, folder, time.monotonic()
        self.deadline = self.started + seconds
        self.was_cut_short = False
        folder.mkdir()
        line = probe.command(check.function, check.arguments)
        if check.limit:
            line = probe.limited(check.limit, "--report", str(folder / "report.json")) + line
        # A file and not a pipe, which a process that outlives the check would hold open.
        with (folder / "log").open("wb") as log:
            self.process = subprocess.Popen(
                line,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=folder,
                env=environment(check, folder, self.deadline),
                start_new_session=True,
            )

    def signal_all(self, number: int) -> None:
        with contextlib.suppress(OSError):
            os.killpg(self.process.pid, number)

    def has_ended(self) -> bool:
        """The process is not reaped here, so its group's id stays its own."""
        if os.waitid(os.P_PID, self.process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            return True
        late = time.monotonic() - self.deadline
        if late > 0 and not self.was_cut_short:
            self.was_cut_short = True
            self.signal_all(signal.SIGTERM)
        if late > PATIENCE:
            self.signal_all(signal.SIGKILL)
        return late > 2 * PATIENCE

    def finish(self) -> Result:
        self.signal_all(signal.SIGKILL)
        status, findings = self.process.poll(), probe.read_findings(self.folder / "findings")
        result = Result(self.check.name, seconds=round(time.monotonic() - self.started, 1))
        result.take(findings, self.folder / "log")
        with contextlib.suppress(OSError, ValueError):
            result.tenant_report = json.loads((self.folder / "report.json").read_text())
        tenants = (result.tenant_report or {}).get("tenants", [])
        reason = probe.values(findings, "reason").get("reason")
        if self.was_cut_short:
            stuck = ", and cannot be killed" if status is None else ""
            result.judge("timeout", f"it was stopped after {result.seconds} s{stuck}")
        elif status == probe.SKIPPED:
            result.judge("skip", reason)
        elif any(tenant["breaches"] for tenant in tenants):
            result.judge("fail", f"a preloaded process breached its ceiling; status {status}")
        elif status:
            result.judge("fail", reason or f"it ended with status {status}")
        else:
            result.judge("pass", None)
        return result
