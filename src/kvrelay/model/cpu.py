"""Modules that are faster on the CPU than transformers' own.

They hold the same weights under the same names, so sharding and adapters work on them as on the originals.
"""

import platform
from typing import Any

import torch
from torch import Tensor, nn

from kvrelay.kernels import native
from kvrelay.kernels.linear_cpu import is_emulated, linear
from kvrelay.model.mixins import mix_in

_LIKE_LLAMA = {
    f"{family}RMSNorm"
    for family in (
        "Llama",
        "Qwen2",
        "Qwen3",
        "Mistral",
        "Ministral",
        "Ministral3",
        "Phi3",
        "Mixtral",
        "Qwen3Moe",
        "Glm4Moe",
        "DeepseekV3",
        "Glm4MoeLite",
    )
}
"""Gemma's and gpt-oss's round elsewhere."""


class CpuLinear(nn.Linear):
    """The weights stay as they are. Nothing derived from them is kept."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class WideningConv2d(nn.Conv2d):
    """For a vision encoder's patches, which emulated would take a third of its time."""

    def forward(self, input: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.float()
        widened: Tensor = self._conv_forward(input.float(), self.weight.float(), bias)
        return widened.to(input.dtype)


def use_cpu_products(layers: nn.Module, dtype: torch.dtype) -> None:
    if platform.machine() != "x86_64":
        return
    for module in layers.modules():
        if type(module) is nn.Linear:
            module.__class__ = CpuLinear
        elif type(module) is nn.Conv2d and dtype != torch.float32 and is_emulated(dtype):
            module.__class__ = WideningConv2d


class _FusedNorm(nn.Module):
    weight: Tensor
    variance_epsilon: float

    def forward(self, x: Tensor) -> Any:
        weight = self.weight
        library = native.library_for(x, weight)
        if library is None or x.shape[-1:] != weight.shape or weight.numel() % native.LANES:
            return super().forward(x)
        x, width = x.contiguous(), weight.numel()
        out = torch.empty_like(x)
        sizes = (x.numel() // width, width, native.TYPE_CODES[x.dtype], torch.get_num_threads())
        native.check(library.rms_norm(out.data_ptr(), x.data_ptr(), weight.data_ptr(), *sizes, self.variance_epsilon))
        return out


def fuse_norms(model: nn.Module) -> None:
    if native.library() is None:
        return
    for module in model.modules():
        if type(module).__name__ in _LIKE_LLAMA:
            mix_in(module, _FusedNorm)
