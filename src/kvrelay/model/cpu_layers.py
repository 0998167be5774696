"""Decoder layers that take two calls of C beside their attention, for the families that are built like Llama.

The experts of any family take one more.
"""

import ctypes
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from kvrelay.kernels import native
from kvrelay.kernels.linear_cpu import fits_kernel, is_faster_in_kernel
from kvrelay.model.cpu import CpuLinear
from kvrelay.model.experts import Experts
from kvrelay.model.mixins import mix_in

_LIKE_LLAMA = ("Llama", "Qwen2", "Qwen3", "Mistral", "Ministral", "Mixtral", "Qwen3Moe")
"""But for biases, a window, norms of queries and keys, and experts."""
_OF_ATTENTION, _OF_MLP = ("q_proj", "k_proj", "v_proj", "o_proj"), ("gate_proj", "up_proj", "down_proj")


class _Projection(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("weight", "bias")),
        *((name, ctypes.c_int64) for name in ("rows", "width")),
    )


class _Weights(ctypes.Structure):
    """Addresses, so the weights must stay where they are."""

    _fields_ = (
        *((name, _Projection) for name in (*_OF_ATTENTION, *_OF_MLP)),
        *((name, ctypes.c_void_p) for name in ("input_norm", "q_norm", "k_norm", "mlp_norm")),
        *((name, ctypes.c_int64) for name in ("head_dim", "type")),
        ("epsilon", ctypes.c_float),
    )


class _NativeLayer(nn.Module):
    native_weights: _Weights
    native_heads: tuple[int, int, int]
    native_attend: Callable[[Tensor, Tensor, Tensor], Tensor]
    mlp: nn.Module

    def forward(self, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], **others: Any) -> Any:
        library, tokens = native.library(), hidden_states.shape[1]
        if library is None or not is_faster_in_kernel(tokens, hidden_states.dtype):
            return super().forward(hidden_states, position_embeddings=position_embeddings, **others)
        weights, sizes = self.native_weights, (tokens, torch.get_num_threads())
        x, cos, sin = (given.contiguous() for given in (hidden_states, *position_embeddings))
        q, k, v = (x.new_empty((tokens, heads, weights.head_dim)) for heads in self.native_heads)
        out, normed = torch.empty_like(x), torch.empty_like(x)
        layer = ctypes.byref(weights)
        native.check(library.before_attention(layer, *map(Tensor.data_ptr, (q, k, v, normed, x, cos, sin)), *sizes))
        attended = self.native_attend(q, k, v).contiguous()
        native.check(library.after_attention(layer, *map(Tensor.data_ptr, (out, normed, x, attended)), *sizes))
        return out if weights.gate_proj.weight else out.add_(self.mlp(normed))


class _NativeExperts(Experts):
    gate_up_proj: Tensor
    down_proj: Tensor

    def forward(self, x: Tensor, chosen: Tensor, scales: Tensor) -> Tensor:
        library, (_, width, inner_width) = native.library(), self.down_proj.shape
        if library is None or not is_faster_in_kernel(chosen.numel() // self.num_experts, x.dtype):
            return super().forward(x, chosen, scales)
        total = x.new_zeros(x.shape, dtype=torch.float32)
        given = (total, x.contiguous(), chosen.long().contiguous(), scales.float().contiguous())
        pointers = map(Tensor.data_ptr, (*given, self.gate_up_proj, self.down_proj))
        sizes = (self.own.start, self.own.stop, *chosen.shape, width, inner_width)
        native.check(library.add_experts(*pointers, *sizes, native.TYPE_CODES[x.dtype], torch.get_num_threads()))
        return total.to(x.dtype)


def make_layers_native(model: Any) -> None:
    """Call it once the weights lie where they will stay. Layers with adapters or on several ranks are left alone."""
    for layer in model.layers if native.library() else ():
        for experts in filter(_are_plain_experts, layer.modules()):
            mix_in(experts, _NativeExperts)
        if type(layer).__name__.removesuffix("DecoderLayer") not in _LIKE_LLAMA:
            continue
        attention = layer.self_attn
        if _is_plain(attention, _OF_ATTENTION) and attention.head_dim % (2 * native.LANES) == 0:
            layer.native_weights = _weights_of(layer, model.config.hidden_act)
            layer.native_heads = tuple(
                getattr(attention, name).out_features // attention.head_dim for name in _OF_ATTENTION[:3]
            )
            layer.native_attend = attention.kvrelay_attend
            mix_in(layer, _NativeLayer)


def _is_plain(module: nn.Module, names: tuple[str, ...]) -> bool:
    """Whether nothing but these projections, as they are stored, makes its result."""
    projections = [module._modules.get(name) for name in names]
    is_wrapped = module._forward_hooks or "forward" in vars(module)
    return not is_wrapped and all(
        isinstance(each, nn.Linear) and type(each) in (nn.Linear, CpuLinear) and fits_kernel(each.weight, each.bias)
        for each in projections
    )


def _are_plain_experts(experts: Any) -> bool:
    """Whether they are two stacks of matrices with SiLU between, and no biases or adapters."""
    if not isinstance(experts, Experts) or experts.is_transposed or not experts.is_concatenated:
        return False
    children, stacks = [type(child).__name__ for child in experts.children()], list(experts.parameters())
    if children not in (["SiLU"], ["SiLUActivation"]) or len(stacks) != 2:
        return False
    return all(stack.is_contiguous() and stack.numel() and fits_kernel(stack[0], None) for stack in stacks)


def _weights_of(layer: Any, activation: str) -> _Weights:
    attention, input_norm = layer.self_attn, layer.input_layernorm
    projections = {name: getattr(attention, name) for name in _OF_ATTENTION}
    if activation == "silu" and _is_plain(layer.mlp, _OF_MLP):
        projections |= {name: getattr(layer.mlp, name) for name in _OF_MLP}
    norms = {"input_norm": input_norm, "mlp_norm": layer.post_attention_layernorm}
    norms |= {name: getattr(attention, name) for name in ("q_norm", "k_norm") if hasattr(attention, name)}
    return _Weights(
        **{name: _projection(linear) for name, linear in projections.items()},
        **{name: norm.weight.data_ptr() for name, norm in norms.items()},
        head_dim=attention.head_dim,
        type=native.TYPE_CODES[input_norm.weight.dtype],
        epsilon=input_norm.variance_epsilon,
    )


def _projection(linear: nn.Linear) -> _Projection:
    return _Projection(
        linear.weight.data_ptr(), None if linear.bias is None else linear.bias.data_ptr(), *linear.weight.shape
    )
