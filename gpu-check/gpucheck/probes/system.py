"""What the machine is, and what memwarden makes of it."""

import ctypes
import json
import os
import platform
import subprocess
from pathlib import Path

from gpucheck import probe
from gpucheck.driver import Cuda, Nvml

FILES = [
    "/proc/version",
    "/proc/driver/nvidia/version",
    "/sys/kernel/security/lsm",
    "/sys/fs/cgroup/cgroup.controllers",
    "/proc/self/cgroup",
    "/etc/ld.so.preload",
]
COMPUTE_MODE = 20


def machine() -> None:
    probe.answer(
        "machine",
        f"Linux {platform.release()}, {' '.join(platform.libc_ver())}, "
        f"Python {platform.python_version()}, user {os.geteuid()}, {os.cpu_count()} processors",
    )
    for name in FILES:
        try:
            probe.fact(name, Path(name).read_text(errors="replace").strip())
        except OSError as cause:
            probe.fact(name, {"error": cause.strerror})
    nodes = {node.name: node.stat() for node in Path("/dev").glob("nvidia*") if node.exists()}
    numbers = {n: [oct(s.st_mode), os.major(s.st_rdev), os.minor(s.st_rdev)] for n, s in nodes.items()}
    probe.fact("device nodes: mode, major, minor", numbers)


def gpu() -> None:
    """The runner sizes the other checks by this one's facts."""
    cuda, name = Cuda().start(), ctypes.create_string_buffer(96)
    free, total = cuda.memory()
    probe.fact("free_bytes", free)
    probe.fact("total_bytes", total)
    probe.fact("compute_mode", cuda.get("cuDeviceGetAttribute", COMPUTE_MODE, cuda.device))
    cuda.call("cuDeviceGetName", name, len(name), cuda.device)
    simulated = "SIMULATED: " if "MEMWARDEN_SIM_TRANSPORT" in os.environ else ""
    probe.answer(
        "GPU",
        f"{simulated}{name.value.decode()}, 1 of {cuda.get('cuDeviceGetCount')}, "
        f"{probe.size(free)} free of {probe.size(total)}, driver {Nvml(cuda.uuid()).version()}, "
        f"CUDA {cuda.get('cuDriverGetVersion')}",
    )
    cuda.prove_alive()


def doctor() -> None:
    version = subprocess.check_output([probe.MEMWARDEN, "--version"], text=True)
    probe.answer("version", version.strip())
    ran = subprocess.run([probe.MEMWARDEN, "doctor", "--json"], stdout=subprocess.PIPE, check=False)
    diagnosis = json.loads(ran.stdout)
    probe.fact("diagnosis", diagnosis)
    for kind, checks in (("witness", "witnesses"), ("gate", "gates"), ("tenants by", "tenants")):
        for check in diagnosis[checks]:
            verdict = "yes" if check["works"] else "no"
            probe.answer(f"{kind} {check['name']}", f"{verdict}: {check['why']}")
    probe.expect(diagnosis["gate"], "no gate works")


def monitor() -> None:
    """If this fails, the runner holds the other checks to their limit by the preload alone."""
    cuda = Cuda().start()
    cuda.prove_alive()
    probe.expect(cuda.memory()[1] == probe.limit(), "cuMemGetInfo does not show the limit")
    probe.witnesses("context")
