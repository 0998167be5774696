"""Names the hardware, and measures how fast it can copy."""

import platform
import re
import time
from contextlib import suppress
from pathlib import Path

import torch

from kvrelay.system.sizes import GIB

COPY_BUFFER_BYTES = GIB
COPY_REPEATS = 5


def pick_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    # A server on another host may have a GPU where this one has none.
    return torch.device(name if torch.cuda.is_available() else "cpu")


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return str(torch.cuda.get_device_name(device))
    return f"{_cpu_name()}, {torch.get_num_threads()} threads"


def copy_floor_s(size_bytes: int, device: torch.device) -> float:
    """The best time to bring this many bytes from host memory: pinned and by DMA for a GPU, by memcpy for the CPU."""
    source = torch.ones(min(size_bytes, COPY_BUFFER_BYTES), dtype=torch.uint8, pin_memory=device.type == "cuda")
    target = torch.zeros_like(source, device=device)
    return min(_time_copy(source, target, size_bytes) for _ in range(COPY_REPEATS))


def _time_copy(source: torch.Tensor, target: torch.Tensor, size_bytes: int) -> float:
    start = time.perf_counter()
    for remaining in range(size_bytes, 0, -len(source)):
        target[:remaining].copy_(source[:remaining], non_blocking=True)
    if target.is_cuda:
        torch.cuda.synchronize(target.device)
    return time.perf_counter() - start


def _cpu_name() -> str:
    with suppress(OSError):
        if name := re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return name[1]
    return platform.processor() or platform.machine()
