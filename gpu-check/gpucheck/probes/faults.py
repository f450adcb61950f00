"""What libcuda returns when an allocation ioctl fails, and whether the context lives on.

A refusing gate can only choose an errno. Frameworks recover from out of memory and from little
else, so an errno that libcuda reads as that would be the one to choose.
"""

import collections
import errno
import signal

from gpucheck import apis, probe, tap
from gpucheck.driver import Cuda, CudaError

#: Out of video memory, and over the driver's own cgroup limit.
STATUSES = ["status 0x51", "status 0x8d"]
LIKELY = ["ENOMEM", "EPERM", *STATUSES, "ENOSPC", "EDQUOT", "EINVAL", "EBUSY", "EACCES"]
EVERY = LIKELY + [name for _, name in sorted(errno.errorcode.items()) if name not in LIKELY]

SIZE = 64 * probe.MIB
TRIAL_SECONDS = 15


def trial(cuda: Cuda, api: str, fault: str, spared: int) -> str:
    is_status = fault in STATUSES
    with tap.failing(
        errno=0 if is_status else getattr(errno, fault),
        status=int(fault.split()[1], 16) if is_status else 0,
        spared=spared,
        hits_host=api in apis.HOST,
    ):
        try:
            release, outcome = apis.ALL[api](cuda, SIZE), "success"
        except CudaError as error:
            release, outcome = None, error.result
    if release:
        release()
    return f"{outcome} after {tap.faults()} failed ioctl(s)"


def trials(api: str, faults: list[str], spared: int) -> None:
    """Ends at the first fault that harms the context. One that hangs ends it by SIGALRM."""
    cuda = Cuda().start()
    for fault in faults:
        if probe.seconds_left() < 5:
            return
        probe.fact(fault, "the process crashed or hung")
        signal.alarm(TRIAL_SECONDS)
        outcome = trial(cuda, api, fault, spared)
        probe.fact(fault, f"{outcome}, and then the process crashed or hung")
        try:
            cuda.prove_alive()
        except CudaError as error:
            probe.fact(fault, f"{outcome}, and then {error}")
            return
        probe.fact(fault, f"{outcome}, and the context lives")
        signal.alarm(0)


def sweep(api: str, faults: list[str], spared: int) -> None:
    """`spared` allocation ioctls go through first, as when a half-made context is refused."""
    outcomes: dict[str, str] = {}
    while left := [fault for fault in faults if fault not in outcomes]:
        _, found = probe.apart(trials, api, left, spared)
        outcomes |= found
        if not found:
            break
    groups = collections.defaultdict(list)
    for fault in faults:
        groups[outcomes.get(fault, "not tried")].append(fault)
    for outcome, names in groups.items():
        # There is room for one such group, and report.json has each errno apart.
        is_most = len(names) > max(len(faults) // 2, len(LIKELY))
        shown = [name for name in names if name in LIKELY or not is_most]
        more = f" and the other {len(names) - len(shown)} errnos" if is_most else ""
        probe.answer(", ".join(shown) + more, outcome)
    probe.expect(not left, f"{len(left)} of {len(faults)} faults were not tried")
    was_hit = any(" 0 failed" not in outcome for outcome in outcomes.values())
    probe.expect(was_hit, "no ioctl was failed: this call makes none that the tap knows")
