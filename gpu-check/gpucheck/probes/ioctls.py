"""Records what libcuda sends to the driver, beside what NVML says of the same step."""

import contextlib
import ctypes
import fcntl
import os
import struct
import time
from collections.abc import Iterator
from pathlib import Path

from gpucheck import apis, probe, tap
from gpucheck.driver import Cuda, Nvml, Reading
from gpucheck.probe import MIB, size

SIZE = 64 * MIB


def change(before: Reading, after: Reading) -> str:
    def signed(old: int | None, new: int | None) -> str:
        return "unknown" if old is None or new is None else "+" * (new >= old) + size(new - old)

    own = signed(before.processes.get(os.getpid(), 0), after.processes.get(os.getpid()))
    process = f"process {own}, " if os.getpid() in after.processes else ""
    return f"NVML: {process}card {signed(before.card_bytes, after.card_bytes)}"


class Bench:
    """A process with libcuda and NVML, and as yet no context."""

    def __init__(self) -> None:
        self.cuda = Cuda()
        self.nvml = Nvml(self.cuda.uuid())
        tap.know_driver(self.nvml.version())

    @contextlib.contextmanager
    def step(self, name: str) -> Iterator[list[tap.Call]]:
        before = self.nvml.read()
        with tap.recording(name) as calls:
            yield calls
        probe.answer(name, f"{tap.summary(calls)}; {change(before, self.nvml.read())}")


def started() -> Bench:
    bench = Bench()
    bench.cuda.start()
    return bench


def api(name: str) -> None:
    """Twice, since the first use of an API may set things up."""
    bench = started()
    for turn in ("first", "second"):
        with bench.step(f"{turn} call"):
            release = apis.ALL[name](bench.cuda, SIZE)
        with bench.step(f"{turn} release"):
            release()


def start_up() -> None:
    with tap.recording("cuInit") as calls:
        Cuda()
    probe.expect(calls, "the tap sees no ioctl: libcuda goes round libc, or its nodes are elsewhere")
    probe.answer("cuInit", tap.summary(calls))
    bench = Bench()
    with bench.step("primary context") as more:
        bench.cuda.start()
    calls += more
    seen, reading = sum(call.video_bytes for call in calls), bench.nvml.read()
    by_nvml = reading.processes.get(os.getpid())
    probe.fact("context_bytes", {"ioctls": seen, "nvml": by_nvml})
    probe.answer("a context", f"{size(seen)} by its ioctls, and {size(by_nvml)} by NVML")
    probe.answer("NVML's pids", f"this process is {os.getpid()}; NVML lists {reading.processes}")

    routes = {f"{call.request:#x}" for call in calls if call.video_bytes}
    wrapped = sum(call.escape == 0xD3 for call in calls)
    probe.answer("requests for video memory", f"{sorted(routes)}; {wrapped} calls of XFER_CMD")
    instances = {tap.field(c.parameters_sent, 0) for c in calls if c.allocates(tap.DEVICE_CLASS)}
    index, minor = map(bench.nvml.number, ("nvmlDeviceGetIndex", "nvmlDeviceGetMinorNumber"))
    probe.answer("numbering", f"device instances {sorted(instances)}, index {index}, minor {minor}")

    links = [link for link in Path("/proc/self/fd").iterdir() if "nvidia" in link.resolve().name]
    kept = [link.resolve().name for link in links if os.get_inheritable(int(link.name))]
    probe.answer("descriptors that survive exec", f"{len(kept)} of {len(links)}: {kept}")


def sizes() -> None:
    """How requests are rounded, which ones share a block, and by what steps pools grow."""
    bench = started()
    for name, counts in (
        ("cuMemAlloc", [1, MIB, MIB + 1, 2 * MIB, 2 * MIB + 1, 100 * MIB + 1]),
        ("cuMemAllocAsync", [1, 32 * MIB + 1]),
        ("cuGraphLaunch", [1, 32 * MIB + 1]),
    ):
        for count in counts:
            with tap.recording(f"{name} of {count} bytes, three times") as calls:
                releases = [apis.ALL[name](bench.cuda, count) for _ in range(3)]
            blocks = [size(call.video_bytes) for call in calls if call.video_bytes]
            probe.answer(f"{name}, 3 x {size(count)}", ", ".join(blocks) or "no new memory")
            for release in releases:
                release()


def blocks() -> None:
    """The preload takes a small buffer's context from the 2 MiB block that it lands in."""
    cuda = started().cuda
    first, second = (cuda.get("cuMemAlloc_v2", 512) // (2 * MIB) for _ in range(2))
    probe.answer("two small buffers share a block", str(first == second))
    cuda.get("cuCtxCreate_v2", 0, cuda.device)
    other = cuda.get("cuMemAlloc_v2", 512) // (2 * MIB)
    probe.expect(other not in (first, second), "small buffers of two contexts share a block")


def release_while_mapped() -> None:
    bench = started()
    with bench.step("cuMemCreate"):
        handle = apis.create_handle(bench.cuda, SIZE)
    with bench.step("cuMemMap and cuMemSetAccess"):
        unmap = apis.map_handle(bench.cuda, handle, SIZE)
    with bench.step("cuMemRelease while mapped"):
        bench.cuda.call("cuMemRelease", handle)
    with bench.step("cuMemUnmap"):
        unmap()


class IpcHandle(ctypes.Structure):
    _fields_ = (("words", ctypes.c_uint64 * 8),)


def importer(descriptor: int, ipc_words: list[int]) -> None:
    bench = started()
    with bench.step("cuMemImportFromShareableHandle, mapped"):
        handle = bench.cuda.get("cuMemImportFromShareableHandle", descriptor, apis.AS_DESCRIPTOR)
        apis.map_handle(bench.cuda, handle, SIZE)
    with bench.step("cuIpcOpenMemHandle"):
        address = bench.cuda.get("cuIpcOpenMemHandle_v2", IpcHandle(tuple(ipc_words)), 1)
    with bench.step("cuIpcCloseMemHandle"):
        bench.cuda.call("cuIpcCloseMemHandle", address)


def sharing() -> None:
    bench, ipc = started(), IpcHandle()
    handle = apis.create_handle(bench.cuda, SIZE, apis.AS_DESCRIPTOR)
    address = bench.cuda.get("cuMemAlloc_v2", SIZE)
    with bench.step("cuMemExportToShareableHandle"):
        descriptor = bench.cuda.get("cuMemExportToShareableHandle", handle, apis.AS_DESCRIPTOR, 0)
    with bench.step("cuIpcGetMemHandle"):
        bench.cuda.call("cuIpcGetMemHandle", ctypes.byref(ipc), address)
    status, _ = probe.apart(importer, descriptor, list(ipc.words), descriptors=[descriptor])
    with bench.step("cuMemRelease while exported"):
        bench.cuda.call("cuMemRelease", handle)
    with bench.step("closing the export"):
        os.close(descriptor)
    probe.expect(status == 0, f"the importing process ended with status {status}")


def duplicate() -> None:
    """Makes an object of its own in libcuda's client, and frees it while a duplicate lives."""
    bench = started()
    with tap.recording("the request that is copied") as calls:
        apis.linear(bench.cuda, SIZE)
    model = next((call for call in calls if call.allocates(tap.VIDEO_CLASS)), None)
    if model is None:
        raise probe.SkipError("cuMemAlloc does not use RM_ALLOC here")
    client, parent = struct.unpack_from("<2I", model.sent)

    def send(escape: int, data: bytes) -> bytearray:
        reply = bytearray(data)
        fcntl.ioctl(model.descriptor, 0xC0004600 | len(data) << 16 | escape, reply)
        return reply

    parameters = ctypes.create_string_buffer(model.parameters_sent, 128)
    struct.pack_into("<Q", parameters, 64, SIZE + 1)
    request = struct.pack("<4IQ24x", client, parent, 0, tap.VIDEO_CLASS, ctypes.addressof(parameters))
    with bench.step(f"an object of {SIZE + 1} bytes"):
        first = tap.field(bytes(send(tap.ALLOC, request)), 8)
    probe.expect(first, "the driver refused the object")
    with bench.step("its duplicate"):
        reply = send(tap.DUP_OBJECT, struct.pack("<7I", client, parent, 0, client, first, 0, 0))
    for name, handle in (("first", first), ("duplicate", tap.field(bytes(reply), 8))):
        probe.expect(handle, "the driver refused the duplicate")
        with bench.step(f"freeing the {name}"):
            send(tap.FREE, struct.pack("<4I", client, parent, handle, 0))


def leave_a_child(lifeline: int) -> None:
    """Exits with memory live. Its fork child keeps the descriptors until `lifeline` closes."""
    apis.linear(started().cuda, 4 * SIZE)
    probe.fact("pid", os.getpid())
    if os.fork() == 0:
        os.read(lifeline, 1)
        os._exit(0)
    tap.record_to(probe.folder() / "exit")


def exit_and_fork() -> None:
    nvml, (lifeline, held) = Bench().nvml, os.pipe()
    before = nvml.read()
    status, facts = probe.apart(leave_a_child, lifeline, descriptors=[lifeline])
    probe.expect(status == 0, f"the allocating process ended with status {status}")
    probe.answer("sent at exit", tap.summary(tap.read(probe.folder() / "exit")))
    time.sleep(0.5)
    orphaned = nvml.read()
    listed = f"NVML lists {orphaned.processes}, and the dead parent was {facts['pid']}"
    probe.answer("while its fork child lives", f"{change(before, orphaned)}; {listed}")
    os.close(held)
    closed = time.monotonic()
    while nvml.read() == orphaned and time.monotonic() < closed + 3:
        time.sleep(0.01)
    waited = f"after {time.monotonic() - closed:.2f} s"
    time.sleep(0.2)
    probe.answer("when the child has gone", f"{change(before, nvml.read())}, {waited}")
