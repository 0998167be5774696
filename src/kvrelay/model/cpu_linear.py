"""Matrix products for half-precision models on processors that have no instructions for them."""

import platform

import torch
from torch import Tensor, nn

from kvrelay.kernels.linear_cpu import linear


class WideningLinear(nn.Linear):
    """The weights stay as they are, and are widened for each product. Nothing derived from them is kept."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class WideningConv2d(nn.Conv2d):
    """For a vision encoder's patches, which emulated would take a third of its time."""

    def forward(self, input: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.float()
        widened: Tensor = self._conv_forward(input.float(), self.weight.float(), bias)
        return widened.to(input.dtype)


def widen_products_if_emulated(layers: nn.Module, dtype: torch.dtype) -> None:
    has_instructions = dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported()
    if dtype == torch.float32 or has_instructions or platform.machine() != "x86_64":
        return
    for module in layers.modules():
        if type(module) is nn.Linear:
            module.__class__ = WideningLinear
        elif type(module) is nn.Conv2d:
            module.__class__ = WideningConv2d
