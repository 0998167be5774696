"""Gives a half-precision model on an x86 processor the matrix products of `kernels/linear_cpu.py`."""

import platform

import torch
from torch import Tensor, nn

from kvrelay.kernels.linear_cpu import is_emulated, linear


class HalfLinear(nn.Linear):
    """The weights stay as they are. Nothing derived from them is kept."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class WideningConv2d(nn.Conv2d):
    """For a vision encoder's patches, which emulated would take a third of its time."""

    def forward(self, input: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.float()
        widened: Tensor = self._conv_forward(input.float(), self.weight.float(), bias)
        return widened.to(input.dtype)


def replace_half_products(layers: nn.Module, dtype: torch.dtype) -> None:
    if dtype == torch.float32 or platform.machine() != "x86_64":
        return
    for module in layers.modules():
        if type(module) is nn.Linear:
            module.__class__ = HalfLinear
        elif type(module) is nn.Conv2d and is_emulated(dtype):
            module.__class__ = WideningConv2d
