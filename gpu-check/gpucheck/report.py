"""The report's four files. All are brought up to date after each check."""

import collections
import datetime
import json
import os
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from gpucheck import probe

VERSION = 1
LOG_BYTES = 16 << 10
IOCTL_FILE_BYTES = 12 << 20
BAD = ("fail", "timeout", "not run")


@dataclass
class Result:
    name: str
    #: pass, fail, skip, timeout or "not run".
    verdict: str = "not run"
    reason: str | None = "the run has not got to it"
    seconds: float | None = None
    answers: dict[str, str] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)
    #: The tenant's figures on its GPU at named moments, as `memwarden status` gives them.
    witnesses: dict[str, Any] = field(default_factory=dict)
    tenant_report: dict[str, Any] | None = None
    #: These two go to files of their own.
    ioctls: dict[str, Any] = field(default_factory=dict)
    log: str = ""

    def take(self, findings: list[probe.Finding], log: Path) -> None:
        self.answers, self.facts = probe.values(findings, "answer"), probe.values(findings, "fact")
        self.witnesses = probe.values(findings, "witnesses")
        self.ioctls = probe.values(findings, "ioctls")
        with log.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - LOG_BYTES))
            self.log = file.read(LOG_BYTES).decode(errors="replace")

    def judge(self, verdict: str, reason: str | None) -> "Result":
        self.verdict, self.reason = verdict, reason
        return self

    def line(self) -> str:
        seconds = "" if self.seconds is None else f"{self.seconds:.1f} s"
        return f"{self.verdict:8}{self.name:36}{seconds:>8}  {self.reason or ''}".rstrip()


class Report:
    def __init__(self, folder: Path, names: list[str]) -> None:
        self.folder, self.begun = folder, time.monotonic()
        self.started = datetime.datetime.now().astimezone().isoformat(timespec="seconds")
        self.results = {name: Result(name) for name in names}
        self.is_complete = False
        folder.mkdir(parents=True, exist_ok=True)
        self.replace("ioctls.jsonl", json.dumps({"version": VERSION}) + "\n")
        self.replace("logs.txt", "")
        self.save()

    def replace(self, name: str, text: str) -> None:
        fresh = self.folder / f"{name}.new"
        fresh.write_text(text, encoding="utf-8", errors="replace")
        fresh.replace(self.folder / name)

    def add(self, result: Result) -> None:
        self.results[result.name] = result
        if result.log:
            with (self.folder / "logs.txt").open("a", encoding="utf-8") as file:
                file.write(f"==== {result.name}\n{result.log}\n")
        with (self.folder / "ioctls.jsonl").open("a", encoding="utf-8") as file:
            for step, calls in result.ioctls.items():
                where = {"check": result.name, "step": step}
                lines = "".join(json.dumps(where | call) + "\n" for call in calls)
                fits = file.tell() + len(lines) < IOCTL_FILE_BYTES
                file.write(lines if fits else json.dumps(where | {"left_out": len(calls)}) + "\n")
        result.ioctls = {}
        self.save()

    def save(self) -> None:
        checks = [
            {name: value for name, value in asdict(result).items() if name not in ("ioctls", "log")}
            for result in self.results.values()
        ]
        document = {
            "version": VERSION,
            "complete": self.is_complete,
            "started": self.started,
            "seconds": round(time.monotonic() - self.begun, 1),
            "checks": checks,
        }
        self.replace("report.json", json.dumps(document, indent=1) + "\n")
        sections = {
            f"memwarden's GPU check of {self.started}": self.conclusion(),
            "Answers": self.answer_lines(),
            "Witnesses under a limit, in MiB": self.witness_lines(),
            "Checks": [result.line() for result in self.results.values()],
        }
        parts = ["\n".join([title, "=" * len(title), *lines]) for title, lines in sections.items()]
        self.replace("report.txt", "\n\n".join(parts) + "\n")

    def conclusion(self) -> list[str]:
        counts = collections.Counter(result.verdict for result in self.results.values())
        tally = ", ".join(f"{verdict}: {count}" for verdict, count in sorted(counts.items()))
        state = "Finished" if self.is_complete else "UNFINISHED"
        lines = [f"{state} after {time.monotonic() - self.begun:.0f} s. {tally}"]
        for result in self.results.values():
            if result.verdict in ("fail", "timeout"):
                bare = self.results.get(result.name.removesuffix("limited") + "bare")
                also = f" [bare: {bare.verdict}]" if bare else ""
                lines.append(result.line() + also)
        return lines

    def answer_lines(self) -> list[str]:
        lines = []
        for result in self.results.values():
            if result.answers:
                lines.append(result.name)
                lines.extend(f"  {name}: {text}" for name, text in result.answers.items())
        return lines

    def witness_lines(self) -> list[str]:
        columns = ("limit", "used", "reported", "observed", "driver", "managed")
        lines = [f"{'':46}{'gate':9}" + "".join(f"{column:>9}" for column in columns)]
        for result in self.results.values():
            for moment, gpu in result.witnesses.items():
                figures = (gpu.get(f"{column}_bytes") for column in columns)
                cells = "".join(f"{'?' if one is None else one >> 20:>9}" for one in figures)
                lines.append(f"{result.name + ', ' + moment:46}{gpu['gate']:9}{cells}")
        return lines
