"""Names the hardware, and measures the floors: the least time that a copy, a prefill and a decode step can take."""

import platform
import re
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from kvrelay.checkpoint.files import resolve_model
from kvrelay.system.sizes import GIB

COPY_BUFFER_BYTES = GIB
COPY_REPEATS = 5
COMPUTE_REPEATS = 3


def pick_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    # A server on another host may have a GPU where this one has none.
    return torch.device(name if torch.cuda.is_available() else "cpu")


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return str(torch.cuda.get_device_name(device))
    return f"{_cpu_name()}, {torch.get_num_threads()} threads"


def _cpu_name() -> str:
    with suppress(OSError):
        if name := re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return name[1]
    return platform.processor() or platform.machine()


def copy_floor_s(size_bytes: int, device: torch.device) -> float:
    """The best time to bring this many bytes from host memory: pinned and by DMA for a GPU, by memcpy for the CPU."""
    source = torch.ones(min(size_bytes, COPY_BUFFER_BYTES), dtype=torch.uint8, pin_memory=device.type == "cuda")
    target = torch.zeros_like(source, device=device)

    def copy() -> None:
        for remaining in range(size_bytes, 0, -len(source)):
            target[:remaining].copy_(source[:remaining], non_blocking=True)

    return min(_seconds(copy, device) for _ in range(COPY_REPEATS))


@dataclass(frozen=True, slots=True)
class ComputeFloors:
    prefill_s: dict[int, float]
    """By length: transformers' model in one pass, with torch's attention and, on a GPU, compiled layers."""
    memory_bytes_per_s: float
    """Of a large copy on the device, counting bytes read and written."""
    weight_bytes: int
    """Those that a step reads: all but the input embeddings."""
    kv_bytes_per_token: int

    def decode_s(self, context_tokens: int, batch: int = 1) -> float:
        return (self.weight_bytes + batch * context_tokens * self.kv_bytes_per_token) / self.memory_bytes_per_s


@torch.inference_mode()
def compute_floors(model: str, dtype: str, device: str, load_format: str, lengths: Sequence[int]) -> ComputeFloors:
    from kvrelay.model import load  # it imports transformers' models, which takes seconds

    where = load.pick_device(device)
    module = load.load_module(resolve_model(model, weights=load_format != "dummy"), dtype, where, load_format, "sdpa")
    layers = module.model.layers
    for layer in layers if where.type == "cuda" else ():
        layer.forward = torch.compile(layer.forward, dynamic=False)
    prefill_s = {length: _median_seconds(partial(_prefill, module, length), where) for length in lengths}
    source, target = torch.ones((2, GIB), dtype=torch.uint8, device=where)
    bandwidth = 2 * GIB / _median_seconds(lambda: [target.copy_(source) for _ in range(10)], where) * 10
    weights = sum(parameter.nbytes for part in (layers, module.lm_head) for parameter in part.parameters())
    kv_bytes = (
        2 * len(layers) * module.config.num_key_value_heads * layers[0].self_attn.head_dim * module.dtype.itemsize
    )
    return ComputeFloors(prefill_s, bandwidth, weights, kv_bytes)


def _prefill(module: Any, length: int) -> None:
    tokens = torch.randint(module.config.vocab_size, (1, length), device=module.device)
    module(tokens, use_cache=False, logits_to_keep=1)


def _median_seconds(work: Callable[[], object], device: torch.device) -> float:
    _seconds(work, device)  # the first run compiles and warms up
    return statistics.median(_seconds(work, device) for _ in range(COMPUTE_REPEATS))


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    began = time.perf_counter()
    work()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter() - began
