"""Matrix products on the GPU: for a few tokens, where the time goes to reading the weights, and for experts.

A product may come in parts, [parts, tokens, outputs], which the kernel that reads it adds up.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kvrelay.core.layout import ceil_div, next_power_of_2
from kvrelay.kernels import one_token_kernels as one_token
from kvrelay.kernels import overlap
from kvrelay.kernels import product_kernels as kernels
from kvrelay.kernels.grouped import Gating, Weights

FEW_TOKENS = 64
"""For more, cuBLAS is faster."""
_PROGRAMS = 128
"""Fewer cannot use the memory's bandwidth, so a product with few outputs is made in parts."""
_MAX_PARTS = 8
_GATED_AT_ONCE = 2048
_GROUPED_AT_ONCE = 2048


class Tiling(NamedTuple):
    tokens: int
    outputs: int
    depth: int
    """Inputs in one step, if they have 16 bits."""
    num_stages: int
    num_warps: int = 4


def dense_tiling(tokens: int, *, is_gated: bool) -> Tiling:
    size = max(16, next_power_of_2(tokens))
    return Tiling(size, 32 if size == 64 else 64, 128, 3) if is_gated else Tiling(size, 64, 128, 5)


def expert_tiling(tokens_each: float, *, is_gated: bool) -> Tiling:
    """`tokens_each` is the mean for an expert. A tile is larger than that, since some experts are far busier."""
    if tokens_each > 48:
        return Tiling(128, 128, 64, 3, num_warps=8 if is_gated else 4)
    size = 16 if tokens_each <= 4 else 32 if tokens_each <= 12 else 64
    return Tiling(size, 64 if is_gated else 128, 64, 4)


def multiply(x: Tensor, weights: Weights) -> Tensor:
    """In parts. `x` is [tokens, inputs]."""
    if len(x) > FEW_TOKENS:
        return nn.functional.linear(x, *weights)[None]
    if _suits_one_token(x):
        return one_token.multiply(x.contiguous(), *weights)
    return _multiply_few(x, weights, None, None)


def multiply_gated(x: Tensor, weights: Weights, gating: Gating) -> Tensor:
    """[tokens, outputs / 2]. The first half of the outputs are the gates."""
    if len(x) > FEW_TOKENS or _suits_one_token(x):
        gate, up = multiply(x, weights).chunk(2, dim=2)
        return gated(gate, up, x.dtype, gating)
    gates, ups = map(Weights, weights.matrix.chunk(2), (None, None) if weights.bias is None else weights.bias.chunk(2))
    return _multiply_few(x, gates, ups, gating)[0]


def gated(gate: Tensor, up: Tensor, dtype: torch.dtype, gating: Gating) -> Tensor:
    """[tokens, width]. Both are in parts, with the same strides."""
    (parts, tokens, width), out = gate.shape, gate.new_empty(gate.shape[1:], dtype=dtype)
    at_once = _GATED_AT_ONCE if tokens > FEW_TOKENS else _GATED_AT_ONCE // 4
    kernels.gate_values[tokens, ceil_div(width, at_once)](
        gate, up, out, width, *gate.stride()[:2], parts, at_once, *gating, **overlap.options(gate.device)
    )
    return out


def _suits_one_token(x: Tensor) -> bool:
    return len(x) == 1 and x.itemsize == 2 and one_token.has_even_shares(x.shape[1])


def _multiply_few(x: Tensor, weights: Weights, up: Weights | None, gating: Gating | None) -> Tensor:
    outputs, inputs = weights.matrix.shape
    tiling = dense_tiling(len(x), is_gated=up is not None)
    options, tiles = _options(tiling, x, gating), ceil_div(outputs, tiling.outputs)
    parts = 1 if up else min(_MAX_PARTS, ceil_div(_PROGRAMS, tiles))
    share = ceil_div(inputs, parts * options["DEPTH"]) * options["DEPTH"]
    out = x.new_empty((ceil_div(inputs, share), len(x), outputs), dtype=x.dtype if up else torch.float32)
    operands = (x.contiguous(), *_operands(weights, up), out)
    kernels.multiply[tiles, len(out)](*operands, len(x), outputs, inputs, share, **options)
    return out


class TritonGroups:
    """See `Groups`. The host never learns which experts were chosen, so a graph can replay it."""

    def __init__(self, chosen: Tensor, own: range, *, has_all: bool) -> None:
        self._shape, self._has_all = chosen.shape, has_all
        self._counts = chosen.new_empty(len(own), dtype=torch.int32)
        self._choices = self._counts.new_empty((len(own), len(chosen)))
        kernels.group_choices[(len(own),)](
            chosen.contiguous(), self._counts, self._choices, chosen.numel(), len(chosen), own.start,
            _GROUPED_AT_ONCE, num_warps=8, **overlap.options(chosen.device),
        )  # fmt: skip

    def multiply(self, x: Tensor, weights: Weights, scales: Tensor | None = None) -> Tensor:
        return self._multiply(x, weights, None, None, None if scales is None else scales.contiguous())

    def multiply_gated(self, x: Tensor, gate: Weights, up: Weights, gating: Gating) -> Tensor:
        """`gate` and `up` have the same strides."""
        return self._multiply(x, gate, up, gating, None)

    def _multiply(
        self, x: Tensor, weights: Weights, up: Weights | None, gating: Gating | None, scales: Tensor | None
    ) -> Tensor:
        (tokens, choices), (experts, outputs, inputs) = self._shape, weights.matrix.shape
        tiling = expert_tiling(tokens * choices / experts, is_gated=up is not None)
        out = (x.new_empty if self._has_all else x.new_zeros)((tokens, choices, outputs))
        touched = min(experts, tokens * choices)
        tiles = min(touched + (tokens * choices - touched) // tiling.tokens, touched * ceil_div(tokens, tiling.tokens))
        kernels.multiply_by_experts[ceil_div(outputs, tiling.outputs), tiles](
            x.contiguous(), *_operands(weights, up), out, scales, self._counts, self._choices, tokens,
            choices // x.shape[1], outputs, inputs, *weights.matrix.stride()[:2],
            *((0, 0) if weights.bias is None else weights.bias.stride()),
            experts, next_power_of_2(experts), **_options(tiling, x, gating),
        )  # fmt: skip
        return out


def _operands(weights: Weights, up: Weights | None) -> tuple[Tensor | None, ...]:
    return weights.matrix, up.matrix if up else None, weights.bias, up.bias if up else None


def _options(tiling: Tiling, x: Tensor, gating: Gating | None) -> dict[str, Any]:
    depth = tiling.depth * 2 // x.element_size()
    stage_bytes = 2 * tiling.depth * (tiling.tokens + tiling.outputs * (2 if gating else 1))
    return {
        "TOKENS": tiling.tokens,
        "OUTPUTS": tiling.outputs,
        "DEPTH": depth,
        "EVEN": x.shape[-1] % depth == 0,
        **dict(zip(("GATING", "ALPHA", "LIMIT"), gating or (None, None, None), strict=True)),
        "num_warps": tiling.num_warps,
        "num_stages": min(tiling.num_stages, shared_bytes(x.device) // stage_bytes),
        **overlap.options(x.device),
    }


@cache
def shared_bytes(device: torch.device) -> int:
    """That one program may have. Triton's interpreter has no limit."""
    properties: Any = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    return int(properties.shared_memory_per_block_optin) if properties else 1 << 20
