"""What the hardware allows: the model's prefill with no paging, and the memory traffic of a decode step."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from kvrelay.checkpoint.files import resolve_model
from kvrelay.model.load import load_module, pick_device
from kvrelay.system.sizes import GIB

_REPEATS = 3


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
def measure(model: str, dtype: str, device: str, load_format: str, lengths: Sequence[int]) -> ComputeFloors:
    where = pick_device(device)
    module = load_module(resolve_model(model, weights=load_format != "dummy"), dtype, where, load_format, "sdpa")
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
    """The first run compiles and warms up, and is left out."""
    seconds = []
    for _ in range(1 + _REPEATS):
        began = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds[1:])
