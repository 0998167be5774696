"""Modules that are faster on the CPU than transformers' own, where calls would be half of a decode step.

They hold the same weights under the same names, so sharding and adapters work on them as on the originals.
"""

import platform
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from kvrelay.checkpoint.architectures import is_like_llama
from kvrelay.kernels import native
from kvrelay.kernels.linear_cpu import is_emulated, linear
from kvrelay.model.mixins import mix_in

_LIKE_LLAMA = {
    f"{family}RMSNorm"
    for family in ("Llama", "Qwen2", "Qwen3", "Mistral", "Ministral", "Phi3", "Mixtral", "Qwen3Moe", "Glm4Moe")
}
"""Gemma's and gpt-oss's round elsewhere."""


class _ShortAttention(nn.Module):
    head_dim: int
    kvrelay_attend: Callable[[Tensor, Tensor, Tensor], Tensor]
    q_proj: nn.Linear
    k_proj: nn.Linear
    v_proj: nn.Linear
    o_proj: nn.Linear

    def forward(self, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], **_: Any) -> Any:
        shape = (hidden_states.shape[1], -1, self.head_dim)
        q, k, v = (part.forward(hidden_states).view(shape) for part in (self.q_proj, self.k_proj, self.v_proj))
        if "q_norm" in self._modules:
            q, k = self.get_submodule("q_norm").forward(q), self.get_submodule("k_norm").forward(k)
        rotate(q, *position_embeddings)
        rotate(k, *position_embeddings)
        return self.o_proj.forward(self.kvrelay_attend(q, k, v).view(1, shape[0], -1)), None


class _ShortMlp(nn.Module):
    gate_proj: nn.Linear
    up_proj: nn.Linear
    down_proj: nn.Linear

    def forward(self, x: Tensor) -> Tensor:
        gate = nn.functional.silu(self.gate_proj.forward(x), inplace=True)
        return self.down_proj.forward(gate.mul_(self.up_proj.forward(x)))


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> None:
    """In place. `x` is [tokens, heads, dim], and the others are [1, tokens, dim]."""
    library, (tokens, heads, dim) = native.library(), x.shape
    assert library is not None
    assert all(part.is_contiguous() and part.dtype == x.dtype for part in (x, cos, sin))
    assert cos.numel() == sin.numel() == tokens * dim
    sizes = (tokens, heads, dim, native.TYPE_CODES[x.dtype], torch.get_num_threads())
    library.rotate(x.data_ptr(), cos.data_ptr(), sin.data_ptr(), *sizes)


def shorten_layers(model: Any) -> None:
    if not is_like_llama(model) or native.library() is None or not hasattr(model.layers[0].self_attn, "kvrelay_attend"):
        return
    for layer in model.layers:
        if layer.self_attn.head_dim % (2 * native.LANES) == 0:
            mix_in(layer.self_attn, _ShortAttention)
        if model.config.hidden_act == "silu":
            mix_in(layer.mlp, _ShortMlp)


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
