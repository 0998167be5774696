"""Matrix products for half-precision models on processors that have no instructions for them."""

import platform

import torch
from torch import Tensor, nn

_MIN_TOKENS = 8
"""With fewer, converting the weights costs more than emulating the product does."""


class WideningLinear(nn.Linear):
    """The weights stay as they are, and are widened for each product. Sums are in float32 either way."""

    def forward(self, input: Tensor) -> Tensor:
        if input.numel() < _MIN_TOKENS * self.in_features:
            return super().forward(input)
        bias = None if self.bias is None else self.bias.float()
        return nn.functional.linear(input.float(), self.weight.float(), bias).to(input.dtype)


def widen_products_if_emulated(layers: nn.Module, dtype: torch.dtype) -> None:
    has_instructions = dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported()
    if dtype == torch.float32 or has_instructions or platform.machine() != "x86_64":
        return
    for module in layers.modules():
        if type(module) is nn.Linear:
            module.__class__ = WideningLinear
