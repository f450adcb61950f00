"""Drives `tap.c`, which must be preloaded, and reads what it records."""

import collections
import contextlib
import ctypes
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gpucheck import probe

FREE, CONTROL, ALLOC, DUP_OBJECT, VID_HEAP, ALLOC_MEMORY = 0x29, 0x2A, 0x2B, 0x34, 0x4A, 0x27
VIDEO_CLASS, DEVICE_CLASS = 0x40, 0x80
UVM_MAP_EXTERNAL = 33

ESCAPES = {
    ALLOC_MEMORY: "RM_ALLOC_MEMORY",
    FREE: "RM_FREE",
    CONTROL: "RM_CONTROL",
    ALLOC: "RM_ALLOC",
    DUP_OBJECT: "RM_DUP_OBJECT",
    0x35: "RM_SHARE",
    VID_HEAP: "RM_VID_HEAP_CONTROL",
    0x4E: "RM_MAP_MEMORY",
    0x4F: "RM_UNMAP_MEMORY",
    0xC9: "REGISTER_FD",
    0xD3: "IOCTL_XFER_CMD",
}
UVM_REQUESTS = {
    UVM_MAP_EXTERNAL: "UVM_MAP_EXTERNAL_ALLOCATION",
    34: "UVM_FREE",
    51: "UVM_MIGRATE",
    66: "UVM_UNMAP_EXTERNAL",
    73: "UVM_CREATE_EXTERNAL_RANGE",
}


def field(data: bytes, offset: int, width: int = 4) -> int:
    return int.from_bytes(data[offset : offset + width], "little")


@dataclass
class Call:
    node: str
    descriptor: int
    request: int
    sent: bytes
    parameters_sent: bytes
    returned: bytes
    parameters_returned: bytes
    errno: int

    @property
    def escape(self) -> int | None:
        return None if self.node == "nvidia-uvm" else self.request & 0xFF

    def allocates(self, object_class: int) -> bool:
        return self.escape == ALLOC and field(self.sent, 12) == object_class

    @property
    def status(self) -> int:
        """Of the escapes that make or free objects. For any other call it is 0."""
        offsets = {FREE: 12, CONTROL: 28, DUP_OBJECT: 24, VID_HEAP: 20, ALLOC_MEMORY: 40}
        offsets[ALLOC] = 40 if len(self.sent) == 48 else 28
        return field(self.returned, offsets[self.escape]) if self.escape in offsets else 0

    @property
    def video_bytes(self) -> int:
        """What the call was granted."""
        if self.errno or self.status:
            return 0
        if self.allocates(VIDEO_CLASS):
            return field(self.parameters_returned, 64, 8)
        function = field(self.sent, 8)
        if self.escape != VID_HEAP or function not in (2, 6, 14):
            return 0
        is_virtual = field(self.sent, 52) & 0x80000
        location = field(self.sent, 64 if function == 6 else 56) >> 25 & 3
        return 0 if is_virtual or location else field(self.returned, 80 if function == 14 else 88, 8)

    def __str__(self) -> str:
        if self.escape is None:
            words = [UVM_REQUESTS.get(self.request, f"UVM {self.request}")]
        else:
            words = [ESCAPES.get(self.escape, f"escape {self.escape:#x}")]
        if self.escape in (ALLOC, ALLOC_MEMORY):
            words.append(f"class {field(self.sent, 12):#x}")
        if self.escape in (CONTROL, VID_HEAP):
            words.append(f"{field(self.sent, 8):#x}")
        if self.video_bytes:
            words.append(f"of {probe.size(self.video_bytes)}")
        if self.errno or self.status:
            words.append(f"(errno {self.errno}, status {self.status:#x})")
        return " ".join(words)

    def to_json(self) -> dict[str, object]:
        record: dict[str, object] = {"call": str(self)}
        for name, value in vars(self).items():
            is_long_map = self.request == UVM_MAP_EXTERNAL and name in ("sent", "returned")
            if is_long_map:
                # All between is the attributes of other GPUs.
                record[name] = f"{value[:60].hex()}..{value[-24:].hex()}"
            else:
                record[name] = value.hex() if isinstance(value, bytes) else value
        return record


def summary(calls: list[Call]) -> str:
    """In order of first appearance. Of a long list, only what takes or frees video memory."""
    counts = collections.Counter(map(str, calls))
    rest = []
    if len(counts) > 10:
        counts = collections.Counter(str(c) for c in calls if c.video_bytes or c.escape == FREE)
        rest = [f"{len(calls) - counts.total()} others"]
    parts = [name if count == 1 else f"{count} x {name}" for name, count in counts.items()]
    return ", ".join(parts + rest) or "no ioctl"


def read(path: Path) -> list[Call]:
    calls = []
    for line in path.read_text().splitlines():
        node, descriptor, request, *structs, errno = line.split(",")
        sent, parameters, returned, parameters_after = map(bytes.fromhex, structs)
        where = node, int(descriptor), int(request)
        calls.append(Call(*where, sent, parameters, returned, parameters_after, int(errno)))
    return calls


def variable(name: str) -> ctypes.c_int:
    return ctypes.c_int.in_dll(ctypes.CDLL(str(probe.TAP)), name)


def know_driver(version: str | None) -> None:
    """Says how much of UVM's structs can be read. Of an unknown driver, only what all have."""
    first = (version or "").partition(".")[0]
    major = int(first) if first.isdigit() else None
    sizes = (ctypes.c_int * 256).in_dll(ctypes.CDLL(str(probe.TAP)), "tap_uvm_bytes")
    sizes[37], sizes[66], sizes[73] = 40, 40, 24
    sizes[34] = 24 if major and major < 590 else 16
    # The struct grew within the 550 series.
    sizes[UVM_MAP_EXTERNAL] = 9264 if major and major > 550 else 1200


def record_to(path: Path) -> int:
    log = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND, 0o600)
    variable("tap_log").value = log
    return log


@contextlib.contextmanager
def recording(step: str) -> Iterator[list[Call]]:
    """The list is filled when the block ends, and goes into the report even if the block fails."""
    calls: list[Call] = []
    path = probe.folder() / f"tap.{os.getpid()}"
    # The descriptor stays open, since one of libcuda's threads may be about to write to it.
    record_to(path)
    try:
        yield calls
    finally:
        variable("tap_log").value = -1
        calls.extend(read(path))
        path.unlink()
        probe.emit("ioctls", step, [call.to_json() for call in calls])


@contextlib.contextmanager
def failing(*, errno: int, status: int, spared: int, hits_host: bool) -> Iterator[None]:
    """Fails allocation ioctls after the first `spared`. `faults()` then says how many."""
    settings = {"faults": 0, "spared": spared, "hits_host": hits_host}
    for name, value in (settings | {"errno": errno, "status": status}).items():
        variable(f"tap_{name}").value = value
    try:
        yield
    finally:
        variable("tap_errno").value = variable("tap_status").value = 0


def faults() -> int:
    return variable("tap_faults").value
