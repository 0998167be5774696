"""The products of `quantized.py` on the GPU. None waits for the device, so graphs can replay them.

With few tokens the time goes to reading the weights, and our kernels widen them in registers. With many it goes to
arithmetic, which cuBLAS does faster: in FP8 if the inputs are rounded to it, and else on a widened copy of the matrix.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor, nn

from kvrelay.kernels import one_token_kernels as one_token
from kvrelay.kernels import overlap, product_kernels
from kvrelay.kernels import quantized_kernels as kernels
from kvrelay.kernels.quantized import FP8, FRACTION_BITS, Matrix, Rounding

FEW_TOKENS, FEW_FP8_TOKENS = 128, 64
"""For more, cuBLAS is faster: on a widened matrix, and in FP8."""
_CUBLAS_BLOCK = 128
_CUBLAS_SCALES = 4
"""It takes scales by block only in multiples of so many, along the tokens and along the columns."""
_GROUPS_AT_ONCE = 8
_CHOICES_AT_ONCE = 2048
_WIDENED_ROWS = 32


class Tiling(NamedTuple):
    tokens: int
    outputs: int = 64
    num_stages: int = 4
    num_warps: int = 4
    programs: int = 1
    """A product is split into parts until it has about so many."""


def dense_tiling(tokens: int, matrix: Matrix) -> Tiling:
    if tokens > FEW_TOKENS:
        return Tiling(128, 128, 3, 8)
    if tokens > 32:  # with 4 bits, a fourth stage would leave room for only two programs on a multiprocessor
        return Tiling(64, num_stages=4 if matrix.kind == "fp8" else 3, programs=256)
    return Tiling(max(16, triton.next_power_of_2(tokens)), programs=512)


def expert_tiling(tokens_each: float) -> Tiling:
    """`tokens_each` is the mean for an expert."""
    if tokens_each <= 8:
        return Tiling(16)
    return Tiling(64, 64, 3) if tokens_each <= 64 else Tiling(128, 128, 3, 8)


def multiply(x: Tensor, matrix: Matrix, bias: Tensor | None, rounding: Rounding | None) -> Tensor:
    """In parts, [parts, tokens, outputs], which may be float32. `x` is [tokens, columns]."""
    x = x.contiguous()
    if rounding is None:
        if len(x) > FEW_TOKENS:
            return nn.functional.linear(x, widen(matrix, x.dtype), bias)[None]
        return _multiply(x, x, None, matrix, bias)
    group = matrix.group if rounding.by_group else x.shape[1]
    codes, scales = to_fp8(x, group, rounding.scale, rounding.has_powers_of_2)
    if len(x) > FEW_FP8_TOKENS and (weight_scales := _scales_for_cublas(x, len(scales), matrix)) is not None:
        input_scales = scales.T if len(scales) > 1 else scales.view(-1, 1)
        out = torch._scaled_mm(codes, matrix.codes.T, input_scales, weight_scales, out_dtype=x.dtype)[None, : len(x)]
        return out if bias is None else out.add_(bias)
    return _multiply(x, codes, scales, matrix, bias)


def to_fp8(x: Tensor, group: int, scale: float | None, has_powers_of_2: bool = False) -> tuple[Tensor, Tensor]:
    """As `quantized.to_fp8`, with as many more tokens of zeros as cuBLAS needs."""
    tokens, groups = triton.cdiv(len(x), _CUBLAS_SCALES) * _CUBLAS_SCALES, x.shape[1] // group
    codes, scales = x.new_empty((tokens, x.shape[1]), dtype=FP8), x.new_empty((groups, tokens), dtype=torch.float32)
    at_once, padded = _GROUPS_AT_ONCE if groups > 1 else 1, triton.next_power_of_2(group)
    kernels.to_fp8[tokens, triton.cdiv(groups, at_once)](
        x, codes, scales, len(x), tokens, groups, group, scale or 0.0, at_once, padded, scale is not None,
        FRACTION_BITS if has_powers_of_2 else 0,
        num_warps=min(16, max(4, padded // 512)), **overlap.options(x.device),
    )  # fmt: skip
    return codes, scales


def widen(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    out = matrix.codes.new_empty((matrix.num_outputs, matrix.num_columns), dtype=dtype)
    kernels.widen[matrix.num_columns // matrix.run, triton.cdiv(len(out), _WIDENED_ROWS)](
        out=out, OUTPUTS=_WIDENED_ROWS, **_format(matrix)
    )
    return out


def _scales_for_cublas(x: Tensor, input_groups: int, matrix: Matrix) -> Tensor | None:
    """None if `torch._scaled_mm` has no such product."""
    if x.dtype != torch.bfloat16 or not x.is_cuda or matrix.num_outputs % 16:
        return None
    if input_groups == len(matrix.scales) == 1:
        return matrix.scales
    fits = matrix.is_square and matrix.group == _CUBLAS_BLOCK and matrix.num_outputs % _CUBLAS_BLOCK == 0
    if fits and input_groups % _CUBLAS_SCALES == 0 and _has_block_products(x.device):
        return matrix.scales[:, ::_CUBLAS_BLOCK].T.contiguous().T
    return None


@cache
def _has_block_products(device: torch.device) -> bool:
    release = tuple(map(int, str(torch.version.cuda).split(".")))
    return torch.cuda.get_device_capability(device)[0] == 9 and release >= (12, 9)


def _multiply(x: Tensor, inputs: Tensor, scales: Tensor | None, matrix: Matrix, bias: Tensor | None) -> Tensor:
    """`inputs` are `x`, or its FP8 codes with their `scales`."""
    if len(x) == 1 and matrix.kind == "fp8":
        return one_token.multiply(inputs, matrix.codes, bias, matrix.scales, scales)
    if len(x) == 1 and matrix.kind == "int4" and matrix.group == matrix.run and x.itemsize == 2:
        return one_token.multiply(x, matrix.codes.view(torch.int32), bias, matrix.scales)
    tiling = dense_tiling(len(x), matrix)
    options = _format(matrix) | _tile_options(tiling, inputs, matrix.run)
    across, down = triton.cdiv(matrix.num_outputs, tiling.outputs), triton.cdiv(len(x), tiling.tokens)
    steps = matrix.num_columns // matrix.run
    share = triton.cdiv(steps, max(1, min(tiling.programs // (across * down), steps // tiling.num_stages)))
    parts = triton.cdiv(steps, share)
    out = x.new_empty((parts, len(x), matrix.num_outputs), dtype=torch.float32 if parts > 1 else x.dtype)
    kernels.multiply[across, parts, down](
        inputs, scales, len(inputs), bias=bias, out=out, num_tokens=len(x),
        share=share, BY_GROUP=scales is not None and len(scales) > 1, **options,
    )  # fmt: skip
    return out


class TritonChoices:
    """See `TorchChoices`. The host never learns which experts were chosen."""

    def __init__(self, chosen: Tensor, own: range, *, has_all: bool) -> None:
        self._shape, self._has_all = chosen.shape, has_all
        self._counts = chosen.new_empty(len(own), dtype=torch.int32)
        self._choices = self._counts.new_empty((len(own), len(chosen)))
        product_kernels.group_choices[(len(own),)](
            chosen.contiguous(), self._counts, self._choices, chosen.numel(), len(chosen), own.start, _CHOICES_AT_ONCE,
            num_warps=8, **overlap.options(chosen.device),
        )  # fmt: skip

    def multiply(self, x: Tensor, matrix: Matrix, bias: Tensor | None) -> Tensor:
        (tokens, choices), experts = self._shape, len(self._counts)
        tiling, touched = expert_tiling(tokens * choices / experts), min(experts, tokens * choices)
        tiles = touched + (tokens * choices - touched) // tiling.tokens
        out = (x.new_empty if self._has_all else x.new_zeros)((tokens, choices, matrix.num_outputs))
        kernels.multiply_by_experts[triton.cdiv(matrix.num_outputs, tiling.outputs), tiles](
            x.contiguous(), bias=bias, out=out, counts=self._counts, choices=self._choices, num_tokens=tokens,
            choices_per_input=choices // x.shape[1], expert_scales=matrix.scales.stride(0), EXPERTS=experts,
            PADDED_EXPERTS=triton.next_power_of_2(experts), **_format(matrix),
            **_tile_options(tiling, x, matrix.run),
        )  # fmt: skip
        return out


def _format(matrix: Matrix) -> dict[str, Any]:
    is_fp8 = matrix.kind == "fp8"
    codes = matrix.codes if is_fp8 else matrix.codes.view(torch.int16)
    return {
        "codes": codes,
        "scales": matrix.scales,
        "num_outputs": matrix.num_outputs,
        "num_columns": matrix.num_columns,
        "row_items": codes.shape[-1],
        "KIND": matrix.kind,
        "GROUP": matrix.group,
        "BY_ROW": is_fp8 and matrix.scales.shape[-2] == 1,
        "DEPTH": matrix.run,
        **overlap.options(matrix.codes.device),
    }


def _tile_options(tiling: Tiling, inputs: Tensor, run: int) -> dict[str, Any]:
    warps, stages = tiling.num_warps, tiling.num_stages
    if inputs.dtype == torch.float32:  # it uses no matrix units, and needs the registers
        warps, stages = 8, 1
    elif inputs.is_cuda:
        properties: Any = torch.cuda.get_device_properties(inputs.device)
        room = properties.shared_memory_per_block_optin
        stages = min(stages, room // (run * (tiling.tokens * inputs.itemsize + tiling.outputs)))
    return {"TOKENS": tiling.tokens, "OUTPUTS": tiling.outputs, "num_warps": warps, "num_stages": stages}
