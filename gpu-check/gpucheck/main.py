"""The runner. It never touches the GPU itself, so no fault of a driver's can stop the report."""

import argparse
import contextlib
import fnmatch
import importlib.util
import os
import shutil
import signal
import tempfile
import time
from pathlib import Path

from gpucheck import probe
from gpucheck.attempt import Attempt
from gpucheck.plan import CHECKS, MOST_BYTES, Check
from gpucheck.report import BAD, Report, Result

TOTAL_SECONDS = 450
MOST_JOBS = 4
#: After this many, the rest of a group is left out, so that one hang cannot use up the run.
MOST_TIMEOUTS = 3


def is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except (ImportError, ValueError):
        return False


def say(text: str) -> None:
    """The run goes on when no one reads its output any more."""
    with contextlib.suppress(OSError):
        os.write(1, f"{text}\n".encode(errors="replace"))


class Run:
    def __init__(self, report: Report, scratch: Path, seconds: float) -> None:
        self.report, self.scratch = report, scratch
        self.deadline = time.monotonic() + seconds
        self.stretch = max(1, seconds / TOTAL_SECONDS)
        self.running: list[Attempt] = []
        self.end_reason = "the run was out of time"

    def interrupt(self, *_: object) -> None:
        self.deadline, self.end_reason = time.monotonic(), "the run was interrupted"

    def lack(self, check: Check) -> str | None:
        for module in check.modules:
            if not is_installed(module):
                return f"{module} is not installed"
        if check.program and not shutil.which(check.program):
            return f"{check.program} is not installed"
        # With no such fact there is no GPU, or its first use failed. Each check then says how.
        free = self.report.results["system.gpu"].facts.get("free_bytes", check.room)
        if free < check.room:
            return f"it needs {probe.size(check.room)}, and {probe.size(free)} is free"
        diagnosis = self.report.results["system.doctor"].facts.get("diagnosis", {})
        needed = [gate for gate in diagnosis.get("gates", []) if gate["name"] == check.gate]
        if needed and check.gate != "poll":
            needed += diagnosis["tenants"]
        return next((str(one["why"]) for one in needed if not one["works"]), None)

    def jobs(self) -> int:
        """As many as the processors and the card's free memory bear."""
        gpu = self.report.results["system.gpu"].facts
        is_shareable = gpu.get("compute_mode") == 0
        fitting = gpu.get("free_bytes", 0) // MOST_BYTES if is_shareable else 1
        return max(1, min(MOST_JOBS, len(os.sched_getaffinity(0)), fitting))

    def record(self, result: Result) -> None:
        if result.name == "system.monitor" and result.verdict in ("fail", "timeout"):
            os.environ[probe.NO_MONITOR_VARIABLE] = "1"
            result.reason = f"{result.reason}; from here on, limits are the preload's alone"
        self.report.add(result)
        say(result.line())

    def wait_until_fewer_than(self, count: int) -> None:
        while len(self.running) >= count:
            time.sleep(0.02)
            # Here and not in `interrupt`, which would miss a check that is just being started.
            for attempt in self.running:
                attempt.deadline = min(attempt.deadline, self.deadline)
            for attempt in [attempt for attempt in self.running if attempt.has_ended()]:
                self.running.remove(attempt)
                self.record(attempt.finish())

    def start(self, check: Check) -> None:
        if lack := self.lack(check):
            self.record(Result(check.name).judge("skip", lack))
            return
        self.wait_until_fewer_than(1 if check.alone else self.jobs())
        left = self.deadline - time.monotonic()
        group = [one for name, one in self.report.results.items() if name.startswith(check.group)]
        if left < 1:
            self.record(Result(check.name, reason=self.end_reason))
        elif sum(one.verdict == "timeout" for one in group) >= MOST_TIMEOUTS:
            self.record(Result(check.name, reason=f"{MOST_TIMEOUTS} of its group have timed out"))
        else:
            seconds = min(check.seconds * self.stretch, left)
            try:
                self.running.append(Attempt(check, self.scratch / check.name, seconds))
            except OSError as cause:
                self.record(Result(check.name).judge("fail", f"it cannot start: {cause}"))
        if check.alone:
            self.wait_until_fewer_than(1)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="check.py",
        description="Checks memwarden on this machine's first visible GPU, and writes a report. "
        "Exits with 0 if every check passed or was skipped, and else with 1.",
    )
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("gpu-report"),
        metavar="FOLDER",
        help="where the report's four files go (default: gpu-report)",
    )
    parser.add_argument(
        "--only",
        action="append",
        default=[],
        metavar="PATTERN",
        help="run only the system checks and those that match, such as 'torch.*'",
    )
    parser.add_argument(
        "--time-limit",
        type=int,
        default=TOTAL_SECONDS,
        metavar="SECONDS",
        help="for the whole run (default: %(default)s); a longer one stretches each check's too",
    )
    parser.add_argument("--list", action="store_true", help="list the checks, and run none")
    options = parser.parse_args()
    if options.time_limit < 1:
        parser.error("--time-limit must be at least 1")
    names = [check.name for check in CHECKS]
    options.names = {name for name in names if name.startswith("system.") or not options.only}
    for pattern in options.only:
        if not (matches := fnmatch.filter(names, pattern)):
            parser.error(f"no check matches {pattern!r}; --list names them")
        options.names.update(matches)
    if not (options.list or (probe.MEMWARDEN.exists() and probe.TAP.exists())):
        parser.error(f"{probe.BUNDLE} is not a whole bundle; `cargo xtask gpu-bundle` makes one")
    return options


def main() -> int:
    options = parse()
    checks = [check for check in CHECKS if check.name in options.names]
    if options.list:
        say("\n".join(check.name for check in checks))
        return 0
    # A copy through a zip file loses the mode.
    with contextlib.suppress(OSError):
        probe.MEMWARDEN.chmod(0o755)
    try:
        report = Report(options.output, [check.name for check in checks])
    except OSError as cause:
        raise SystemExit(f"check.py: cannot write the report: {cause}") from None
    with tempfile.TemporaryDirectory(prefix="gpu-check-", ignore_cleanup_errors=True) as scratch:
        run = Run(report, Path(scratch), options.time_limit)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, run.interrupt)
        try:
            for check in checks:
                run.start(check)
            run.wait_until_fewer_than(1)
        finally:
            for attempt in run.running:
                attempt.signal_all(signal.SIGKILL)
    report.is_complete = all(result.verdict != "not run" for result in report.results.values())
    report.save()
    say("\n".join(["", *report.conclusion(), f"The report is in {options.output}"]))
    return int(any(result.verdict in BAD for result in report.results.values()))
