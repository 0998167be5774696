"""The three formats in which quantized matrices are kept, and their products in PyTorch, which the CPU uses."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from kvrelay.core.layout import FP8_MAX

FP8 = torch.float8_e4m3fn
SMALLEST_PEAK = 1e-12
"""Keeps the scale of inputs that are all zero from being zero."""
MIDDLE = 8
"""The zero point of symmetric 4-bit integers."""
EXPONENT_BIAS = 127
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)

FRACTION_BITS = (1 << 23) - 1
"""Of a float32. Adding them carries into the exponent, unless the number is a power of 2."""
Kind = Literal["fp8", "int4", "mxfp4"]


class Rounding(NamedTuple):
    """How a product's inputs become FP8. By default, a token has one scale, from its largest input."""

    by_group: bool = False
    scale: float | None = None
    has_powers_of_2: bool = False
    """Each scale is rounded up to one."""


class Matrix(nn.Module):
    """[outputs, inputs], or that for each expert. Its columns are stored in whole runs."""

    codes: Tensor
    """[outputs, columns] in FP8, or else bytes [outputs, columns / 2]."""
    scales: Tensor
    """[groups, outputs]. For FP8 they are float32, and there may be one for all groups. For MXFP4 they are bytes, which
    are exponents. For 4-bit integers see `with_zero_points`."""
    sources: Tensor | None
    """[columns]: the input that each takes, or -1 for none. None if column i takes input i."""

    def __init__(
        self, kind: Kind, group: int, codes: Tensor, scales: Tensor, sources: Tensor | None, is_square: bool = False
    ) -> None:
        """`is_square` says that each `group` outputs have the same scales."""
        super().__init__()
        self.kind, self.group, self.is_square = kind, group, is_square
        for name, tensor in {"codes": codes, "scales": scales, "sources": sources}.items():
            self.register_parameter(name, None if tensor is None else nn.Parameter(tensor.contiguous(), False))

    @property
    def num_outputs(self) -> int:
        return self.codes.shape[-2]

    @property
    def num_columns(self) -> int:
        return self.codes.shape[-1] * (1 if self.kind == "fp8" else 2)

    @property
    def run(self) -> int:
        return run_of(self.kind, self.group)

    def arrange(self, x: Tensor) -> Tensor:
        """Inputs as the columns take them."""
        return x if self.sources is None else nn.functional.pad(x, (0, 1))[..., self.sources]

    def widen(self, dtype: torch.dtype, expert: int | None = None) -> Tensor:
        """[outputs, columns]"""
        own: Any = ... if expert is None else expert
        codes, scales = self.codes[own], self.scales[own].T[:, :, None]
        groups = (codes if self.kind == "fp8" else unpack(codes, self.run)).unflatten(1, (scales.shape[1], -1))
        weights: Tensor
        if self.kind == "fp8":
            weights = groups.float() * scales
        elif self.kind == "int4":
            weights = (groups - (scales & 15).float()) * (scales & -16).view(torch.float32)
        else:
            values = torch.tensor([*_E2M1, *(-value for value in _E2M1)], device=codes.device)
            weights = values[groups.int()] * torch.exp2(scales.float() - EXPONENT_BIAS)
        return weights.flatten(1).to(dtype)

    def with_outputs(self, kept: Sequence[range]) -> "Matrix":
        def keep(tensor: Tensor, dim: int) -> Tensor:
            return torch.cat([tensor.narrow(dim, rows.start, len(rows)) for rows in kept], dim)

        is_square = self.is_square and all(rows.start % self.group == rows.stop % self.group == 0 for rows in kept)
        return Matrix(self.kind, self.group, keep(self.codes, -2), keep(self.scales, -1), self.sources, is_square)

    def with_inputs(self, kept: range) -> "Matrix":
        """It keeps every run in which one of them is."""
        sources = torch.arange(self.num_columns, device=self.codes.device) if self.sources is None else self.sources
        sources = (sources - kept.start).where((sources >= kept.start) & (sources < kept.stop), -1).view(-1, self.run)
        used = (sources >= 0).any(1)
        codes = self.codes.view(torch.uint8).unflatten(-1, (len(used), -1))[..., used, :].flatten(-2)
        groups = used.repeat_interleave(self.run // self.group)
        scales = self.scales if self.scales.shape[-2] == 1 else self.scales[..., groups, :]
        order = unless_in_order(sources[used].flatten())
        return Matrix(self.kind, self.group, codes.view(self.codes.dtype), scales, order, self.is_square)


def unless_in_order(sources: Tensor) -> Tensor | None:
    return None if torch.equal(sources, torch.arange(len(sources), device=sources.device)) else sources


def are_alike(matrices: Sequence[Matrix]) -> bool:
    """Whether they take their inputs in the same way, and so can be joined or stacked."""
    orders = [None if each.sources is None else each.sources.tolist() for each in matrices]
    forms = {(each.kind, each.group, each.num_columns, each.scales.shape[-2]) for each in matrices}
    return len(forms) == 1 and orders.count(orders[0]) == len(orders)


def join(matrices: Sequence[Matrix]) -> Matrix:
    """The outputs of them all, in turn."""
    codes, scales = torch.cat([each.codes for each in matrices], -2), torch.cat([each.scales for each in matrices], -1)
    is_square = all(each.is_square and each.num_outputs % each.group == 0 for each in matrices)
    return Matrix(matrices[0].kind, matrices[0].group, codes, scales, matrices[0].sources, is_square)


def stack(experts: Sequence[Matrix]) -> Matrix:
    codes, scales = torch.stack([each.codes for each in experts]), torch.stack([each.scales for each in experts])
    return Matrix(experts[0].kind, experts[0].group, codes, scales, experts[0].sources)


def with_zero_points(scales: Tensor, zeros: Tensor | int) -> Tensor:
    """The bits of each scale as a float32, with its zero point in the last four, which a 16-bit scale does not use.

    Triton reads ahead only what comes in 4 bytes or more.
    """
    return scales.float().view(torch.int32) & -16 | zeros


def run_of(kind: Kind, group: int) -> int:
    """The columns that a kernel takes in one step. A product takes no fewer than 16, which is a quarter of 64."""
    return group if kind == "fp8" else max(group, 64)


def pack(values: Tensor, run: int) -> Tensor:
    """Bytes [..., columns] below 16, to codes. A run's 16-bit word i has its quarters' columns i, the first lowest."""
    first, second, third, fourth = values.unflatten(-1, (-1, 4, run // 4)).unbind(-2)
    return torch.stack([first | second << 4, third | fourth << 4], dim=-1).flatten(-3)


def unpack(codes: Tensor, run: int) -> Tensor:
    low, high = codes.unflatten(-1, (-1, run // 4, 2)).unbind(-1)
    return torch.cat([low & 15, low >> 4, high & 15, high >> 4], dim=-1).flatten(-2)


def to_fp8(x: Tensor, group: int, scale: float | None = None, has_powers_of_2: bool = False) -> tuple[Tensor, Tensor]:
    """[rows, columns] in FP8, and the float32 scales [groups, rows]."""
    groups = x.float().unflatten(1, (-1, group))
    peaks = groups.abs().amax(2, keepdim=True).clamp(min=SMALLEST_PEAK)
    # A GPU would multiply by the inverse of a plain number, and get other scales than a CPU.
    scales = peaks / torch.full_like(peaks, FP8_MAX) if scale is None else torch.full_like(peaks, scale)
    if has_powers_of_2:
        scales = ((scales.view(torch.int32) + FRACTION_BITS) & ~FRACTION_BITS).view(torch.float32)
    scaled = (groups / scales).clamp(-FP8_MAX, FP8_MAX).where(groups.isfinite(), torch.nan)
    return scaled.to(FP8).flatten(1), scales[:, :, 0].T


def multiply(x: Tensor, matrix: Matrix, bias: Tensor | None, rounding: Rounding | None) -> Tensor:
    """`x` is [tokens, columns]."""
    if rounding is None:
        inputs, weights = x.float(), matrix.widen(x.dtype).float()
    else:
        group = matrix.group if rounding.by_group else x.shape[1]
        codes, scales = to_fp8(x, group, rounding.scale, rounding.has_powers_of_2)
        inputs = (codes.float().unflatten(1, (-1, group)) * scales.T[:, :, None]).flatten(1)
        weights = matrix.widen(torch.float32)
    return nn.functional.linear(inputs, weights, None if bias is None else bias.float()).to(x.dtype)


class TorchChoices:
    """[tokens, choices]: each token's experts. One that is not this rank's `own` gives 0. It is for the CPU."""

    def __init__(self, chosen: Tensor, own: range) -> None:
        self._chosen = chosen - own.start
        self._experts = [expert - own.start for expert in chosen.unique().tolist() if expert in own]

    def multiply(self, x: Tensor, matrix: Matrix, bias: Tensor | None) -> Tensor:
        """[tokens, choices, outputs], from `x` [tokens, 1 or choices, columns]."""
        x, out = x.expand(*self._chosen.shape, -1), x.new_zeros((*self._chosen.shape, matrix.num_outputs))
        for expert in self._experts:
            is_own, own_bias = self._chosen == expert, None if bias is None else bias[expert].float()
            weights = matrix.widen(x.dtype, expert).float()
            out[is_own] = nn.functional.linear(x[is_own].float(), weights, own_bias).to(x.dtype)
        return out
