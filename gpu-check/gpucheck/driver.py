"""libcuda and NVML through ctypes, so that the driver's checks need no package."""

import ctypes
import struct
import uuid
from dataclasses import dataclass

from gpucheck.probe import SkipError


class CudaError(Exception):
    def __init__(self, call: str, code: int, name: str) -> None:
        super().__init__(f"{call} gave {name} ({code})")
        self.result = f"{name} ({code})"


def widen(arguments: tuple[object, ...]) -> list[object]:
    """ctypes would cut a plain integer to 32 bits. On x86-64 a narrower parameter takes these."""
    return [ctypes.c_uint64(one) if isinstance(one, int) else one for one in arguments]


class Cuda:
    """The first GPU that `CUDA_VISIBLE_DEVICES` leaves. Each call raises unless it succeeds."""

    def __init__(self) -> None:
        self.library = ctypes.CDLL("libcuda.so.1")
        self.call("cuInit", 0)
        self.device = self.get("cuDeviceGet", 0)

    def call(self, name: str, *arguments: object) -> None:
        if not hasattr(self.library, name):
            raise SkipError(f"this libcuda has no {name}")
        code = getattr(self.library, name)(*widen(arguments))
        if code:
            text = ctypes.c_char_p()
            self.library.cuGetErrorName(code, ctypes.byref(text))
            raise CudaError(name, code, (text.value or b"an unknown error").decode())

    def get(self, name: str, *arguments: object) -> int:
        """For a function that answers through its first parameter."""
        out = ctypes.c_uint64()
        self.call(name, ctypes.byref(out), *arguments)
        return out.value

    def start(self) -> "Cuda":
        """Makes the primary context current."""
        self.call("cuCtxSetCurrent", self.get("cuDevicePrimaryCtxRetain", self.device))
        return self

    def memory(self) -> tuple[int, int]:
        """Free and total."""
        total = ctypes.c_uint64()
        return self.get("cuMemGetInfo_v2", ctypes.byref(total)), total.value

    def uuid(self) -> str:
        raw = ctypes.create_string_buffer(16)
        self.call("cuDeviceGetUuid", raw, self.device)
        return f"GPU-{uuid.UUID(bytes=raw.raw)}"

    def prove_alive(self) -> None:
        """Allocates, writes and reads back."""
        address, back = self.get("cuMemAlloc_v2", 4 << 20), ctypes.create_string_buffer(4)
        self.call("cuMemsetD8_v2", address, ord("m"), 4)
        self.call("cuMemcpyDtoH_v2", back, address, 4)
        self.call("cuMemFree_v2", address)
        if back.raw != b"mmmm":
            raise CudaError("a copy", -1, "wrong bytes")


@dataclass
class Reading:
    """What NVML says at one moment. What it will not say is None."""

    card_bytes: int | None
    processes: dict[int, int | None]


class Nvml:
    """It never raises: a sandbox or MIG may hide any figure, and a probe goes on without it."""

    def __init__(self, gpu_uuid: str) -> None:
        self.device = ctypes.c_void_p()
        try:
            self.library: ctypes.CDLL | None = ctypes.CDLL("libnvidia-ml.so.1")
        except OSError:
            self.library = None
        self.call("nvmlInit_v2")
        self.call("nvmlDeviceGetHandleByUUID", gpu_uuid.encode(), ctypes.byref(self.device))

    def call(self, name: str, *arguments: object) -> bool:
        return hasattr(self.library, name) and getattr(self.library, name)(*arguments) == 0

    def version(self) -> str | None:
        text = ctypes.create_string_buffer(96)
        return text.value.decode() if self.call("nvmlSystemGetDriverVersion", text, 96) else None

    def number(self, name: str) -> int | None:
        out = ctypes.c_uint()
        return out.value if self.call(name, self.device, ctypes.byref(out)) else None

    def read(self) -> Reading:
        memory = (ctypes.c_uint64 * 3)()
        has_card = self.call("nvmlDeviceGetMemoryInfo", self.device, memory)
        count, records = ctypes.c_uint(1024), ctypes.create_string_buffer(1024 * 24)
        name = "nvmlDeviceGetComputeRunningProcesses_v3"
        has_list = self.call(name, self.device, ctypes.byref(count), records)
        rows = struct.iter_unpack("<I4xq8x", records.raw[: 24 * count.value if has_list else 0])
        processes = {pid: used if used >= 0 else None for pid, used in rows}
        return Reading(memory[2] if has_card else None, processes)
