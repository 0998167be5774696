"""Quantizes a model's plain weights by rounding: to FP8 as it is loaded, and random ones to any scheme."""

from typing import Any

import torch
from torch import Tensor, nn

from kvrelay.checkpoint.quantization import MXFP4_GROUP, Scheme
from kvrelay.core.layout import FP8_MAX, ceil_div
from kvrelay.kernels import quantized
from kvrelay.kernels.quantized import EXPONENT_BIAS, MIDDLE, SMALLEST_PEAK, Matrix, Rounding
from kvrelay.model.experts import stacks_experts
from kvrelay.model.latent import EXPANSION
from kvrelay.model.quantized.layouts import four_bit_matrix, fp8_matrix
from kvrelay.model.quantized.modules import QuantizedExperts, QuantizedLinear

_E2M1_BORDERS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)
_E2M1_MAX = 6.0
_DUMMY_INPUT_SCALE = 1 / 16
_LEFT_PLAIN = (EXPANSION, "in_proj_a", "in_proj_b", "in_proj_ba", "shared_expert_gate")
"""All but the first are small gates, whose errors would scale whole heads and experts."""


def quantize_layers(parent: nn.Module, scheme: Scheme, device: torch.device) -> None:
    """Each matrix visits `device` for the arithmetic, and stays where it was. Routers are no `nn.Linear`."""
    plain: Any
    for name, plain in list(parent.named_children()):
        if isinstance(plain, nn.Linear) and scheme.layout != "mxfp4" and name not in _LEFT_PLAIN:
            matrix = round_matrix(plain.weight.data, scheme, device)
            parent.add_module(name, QuantizedLinear(plain, matrix, rounding_of(scheme)))
        elif stacks_experts(plain):
            both = [
                each.mT if plain.is_transposed else each for each in (plain.gate_up_proj.data, plain.down_proj.data)
            ]
            matrices = [quantized.stack([round_matrix(expert, scheme, device) for expert in each]) for each in both]
            parent.add_module(name, QuantizedExperts(plain, *matrices))
        else:
            quantize_layers(plain, scheme, device)


def rounding_of(scheme: Scheme) -> Rounding | None:
    scale = _DUMMY_INPUT_SCALE if scheme.activations == "static" else None
    return Rounding(scheme.activations == "group", scale, scheme.has_powers_of_2) if scheme.activations else None


def round_matrix(weight: Tensor, scheme: Scheme, device: torch.device) -> Matrix:
    values = weight.to(device).float()
    if scheme.layout == "fp8":
        matrix = _to_fp8(values, scheme.group)
    else:
        matrix = _to_mxfp4(values) if scheme.layout == "mxfp4" else _to_int4(values, scheme, weight.dtype)
    return matrix.to(weight.device)


def _to_fp8(values: Tensor, block: int | None) -> Matrix:
    if block is None:
        codes, scales = quantized.to_fp8(values, values.shape[1])
        return fp8_matrix(codes, scales.T, None)
    scales = nn.functional.max_pool2d(values.abs()[None], block, ceil_mode=True)[0].clamp(min=SMALLEST_PEAK) / FP8_MAX
    each = scales.repeat_interleave(block, 0).repeat_interleave(block, 1)[: len(values), : values.shape[1]]
    return fp8_matrix((values / each).clamp(-FP8_MAX, FP8_MAX).to(quantized.FP8), scales, block)


def _to_int4(values: Tensor, scheme: Scheme, dtype: torch.dtype) -> Matrix:
    inputs = values.shape[1]
    size = scheme.group or inputs
    groups = nn.functional.pad(values, (0, -inputs % size)).view(len(values), ceil_div(inputs, size), size)
    scales = groups.abs().amax(2, keepdim=True).clamp(min=SMALLEST_PEAK) / (MIDDLE - 1)
    codes = (groups / scales + MIDDLE).round().to(torch.uint8).flatten(1)[:, :inputs]
    return four_bit_matrix("int4", scheme.group, codes, quantized.with_zero_points(scales[:, :, 0].T.to(dtype), MIDDLE))


def _to_mxfp4(values: Tensor) -> Matrix:
    groups = values.unflatten(1, (-1, MXFP4_GROUP))
    exponents = (groups.abs().amax(2, keepdim=True).clamp(min=SMALLEST_PEAK) / _E2M1_MAX).log2().ceil()
    sizes = torch.bucketize((groups.abs() / exponents.exp2()).contiguous(), values.new_tensor(_E2M1_BORDERS))
    codes = (sizes + 8 * (groups < 0)).to(torch.uint8).flatten(1)
    scales = (exponents[:, :, 0].T + EXPONENT_BIAS).to(torch.uint8)
    return four_bit_matrix("mxfp4", MXFP4_GROUP, codes, scales)
