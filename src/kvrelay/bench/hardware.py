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
from typing import Any, Self

import torch

from kvrelay.bench.model_shape import ModelShape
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


@dataclass(frozen=True, slots=True, kw_only=True)
class DecodeFloor:
    memory_bytes_per_s: float
    """Of a large copy on the device, counting bytes read and written."""
    shared_bytes: int
    """The weights that every step reads: all but the input embeddings and the routed experts."""
    bytes_an_expert: int
    """Of one expert in each layer."""
    experts_a_token: int
    shape: ModelShape

    @classmethod
    def measure(
        cls, model: str, dtype: str, device: str, kv_cache_dtype: str = "auto", quantization: str | None = None
    ) -> Self:
        """It loads no weights, so there is room for it beside a server."""
        from kvrelay.bench.routing import experts_of  # these import transformers' models, which takes seconds
        from kvrelay.model import load
        from kvrelay.model.experts import experts_per_token

        folder = resolve_model(model, weights=False)
        module = load.read_module(folder, dtype, torch.device("meta"), "dummy", "eager", quantization)
        weights = [weight for part in (module.model.layers, module.lm_head) for weight in part.parameters()]
        stacked = [weight for experts in experts_of(module) for weight in experts.parameters()]
        return cls(
            memory_bytes_per_s=_memory_bytes_per_s(load.pick_device(device)),
            shared_bytes=sum(weight.nbytes for weight in weights) - sum(weight.nbytes for weight in stacked),
            bytes_an_expert=sum(weight[0].nbytes for weight in stacked),
            experts_a_token=experts_per_token(module.config),
            shape=ModelShape.read(model, dtype, kv_cache_dtype),
        )

    def step_bytes(self, context_tokens: int, batch: int = 1, experts: float | None = None) -> float:
        """`experts` is how many the step touches in a layer. By default, those of one token."""
        seen = statistics.mean(min(context_tokens, window or context_tokens) for window in self.shape.windows)
        kv_bytes = batch * seen * self.shape.kv_bytes_per_token
        state_bytes = 2 * batch * self.shape.state_bytes  # a step writes all of it again
        return self.shared_bytes + (experts or self.experts_a_token) * self.bytes_an_expert + kv_bytes + state_bytes

    def seconds(self, context_tokens: int, batch: int = 1, experts: float | None = None) -> float:
        return self.step_bytes(context_tokens, batch, experts) / self.memory_bytes_per_s


@dataclass(frozen=True, slots=True)
class ComputeFloors:
    prefill_s: dict[int, float]
    """By length: transformers' model in one pass, with torch's attention and, on a GPU, compiled layers."""
    decode: DecodeFloor


@torch.inference_mode()
def compute_floors(
    model: str,
    dtype: str,
    device: str,
    load_format: str,
    lengths: Sequence[int],
    kv_cache_dtype: str,
    quantization: str | None = None,
) -> ComputeFloors:
    from kvrelay.model.quantized.modules import describe

    module = load_module(model, dtype, device, load_format, "sdpa")
    is_compiled = module.device.type == "cuda" and not describe(module)  # quantized products launch our own kernels
    for layer in module.model.layers if is_compiled else ():
        layer.forward = torch.compile(layer.forward, dynamic=False)
    prefill_s = {length: _median_seconds(partial(_prefill, module, length), module.device) for length in lengths}
    return ComputeFloors(prefill_s, DecodeFloor.measure(model, dtype, device, kv_cache_dtype, quantization))


def load_module(model: str, dtype: str, device: str, load_format: str, attention: str) -> Any:
    """transformers' own model, with the weights that a server has, even if they are random."""
    from kvrelay.model import load

    folder = resolve_model(model, weights=load_format != "dummy")
    return load.load_module(folder, dtype, load.pick_device(device), load_format, attention)


def _memory_bytes_per_s(device: torch.device) -> float:
    source, target = torch.ones((2, GIB), dtype=torch.uint8, device=device)
    return 2 * GIB / _median_seconds(lambda: [target.copy_(source) for _ in range(10)], device) * 10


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
