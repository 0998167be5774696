"""Cuts a model's weights down to one rank's share, from outside, and adds the collectives that make up for it."""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from kvrelay.checkpoint.families import FAMILIES
from kvrelay.errors import ConfigError
from kvrelay.kernels.capture import outside_graphs
from kvrelay.model.quantized.modules import QuantizedExperts, QuantizedLinear
from kvrelay.model.residual import add_parts

_WIDENING = ("q_proj", "k_proj", "v_proj", "q_b_proj", "kv_b_proj", "gate_proj", "up_proj")
_NARROWING = ("o_proj", "down_proj")
_ROW_ALIGNMENT_BYTES = 16
"""A GPU reads other rows several times more slowly."""


class Place(Protocol):
    """Which of how many shares a rank keeps."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...


class _Place(NamedTuple):
    rank: int
    size: int


class Group(Place, Protocol):
    """Every rank must make the same calls in the same order."""

    def sum(self, tensor: Tensor) -> Tensor:
        """May work in place."""
        ...

    def join(self, tensor: Tensor, lengths: Sequence[int], dim: int) -> Tensor:
        """All ranks' tensors end to end along `dim`, where each has its entry of `lengths`."""
        ...

    def first(self, tensor: Tensor) -> Tensor:
        """Rank 0's tensor. May work in place."""
        ...

    def counts(self, own: int) -> list[int]:
        """Each rank's number."""
        ...

    def check_alike(self, description: str) -> None:
        """At start-up. Waits for the slowest rank to load, and raises `ConfigError` if any has another description."""


def share(total: int, rank: int, size: int) -> range:
    return range(total * rank // size, total * (rank + 1) // size)


def ranks_per_kv_head(config: Any, size: int) -> int:
    """Ranks beyond the number of KV heads keep copies of them, and divide only the queries."""
    family, heads = FAMILIES[config.model_type], config.num_attention_heads
    counts = {layer.num_key_value_heads for layer in config.per_layer_config}
    divided = heads if family.is_latent else math.gcd(*counts)
    # A copy has the same pages, so it could have no share of its own in recurrent state, or in another layer's heads.
    most = divided if family.is_hybrid or len(counts) > 1 else heads
    fitting = [n for n in range(1, most + 1) if most % n == 0 and (divided % n == 0 or n % divided == 0)]
    if size not in fitting:
        kv_heads = " and ".join(map(str, sorted(counts)))
        words = f"{heads} heads" if family.is_latent else f"{kv_heads} KV heads (of {heads} heads)"
        advice = ", ".join(map(str, fitting)) + ("" if family.is_hybrid else ", or enable_attention_dp")
        raise ConfigError(f"tensor_parallel_size {size} does not divide the model's {words}; use one of {advice}")
    return max(1, size // divided)


def shard_layers(layers: Sequence[Any], group: Group, *, whole_experts: bool = False, kv_copies: int = 1) -> None:
    """`kv_copies` is what `ranks_per_kv_head` gave."""
    kv_place = _Place(group.rank // kv_copies, group.size // kv_copies)
    cut_mlps(layers, group, whole_experts=whole_experts)
    for layer in layers:
        on_output(layer.mlp, partial(_sum_over, group))
        for experts in _experts_beside_mlp(layer):
            on_output(experts, lambda out: _sum_over(group, out[None])[0])
        attention = layer.self_attn
        _cut_projections(attention, group, kv_place)
        keep_share(attention, "sinks", 0, group)
        if hasattr(attention, "qkv_proj"):
            _cut_joined_qkv(attention, group, kv_place)
        if kv_copies > 1:
            attention.num_key_value_groups = _divide_queries(attention.num_key_value_groups, kv_copies)
        on_output(attention, partial(_sum_over, group))


def cut_mlps(layers: Iterable[Any], group: Group, *, whole_experts: bool = False) -> None:
    """With a slice of every expert, all ranks have the same work. Whole experts make for larger products."""
    for layer in layers:
        for module in (*layer.mlp.modules(), *_experts_beside_mlp(layer)):
            _cut_projections(module, group)
            if isinstance(fused := getattr(module, "gate_up_proj", None), nn.Linear):
                cut_outputs(fused, group, (1, 1))
            elif fused is not None or isinstance(module, QuantizedExperts):
                (_deal_experts if whole_experts else _cut_experts)(module, group)


def shard_vocabulary(embedding: nn.Embedding, head: nn.Linear, group: Group) -> None:
    size, is_tied = len(embedding.weight), embedding.weight is head.weight
    own, lengths = share(size, group.rank, group.size), [len(share(size, r, group.size)) for r in range(group.size)]
    cut_outputs(head, group)
    if not is_tied:
        keep_share(embedding, "weight", 0, group)
    embedding.padding_idx = None  # it matters only to gradients, and may lie outside the share
    look_up = embedding.forward

    def embed(tokens: Tensor) -> Tensor:
        is_own = (tokens >= own.start) & (tokens < own.stop)
        return outside_graphs(group.sum, look_up((tokens - own.start).where(is_own, 0)).where(is_own[..., None], 0))

    embedding.forward = embed  # type: ignore[assignment,method-assign]
    on_output(head, lambda logits: group.join(logits, lengths, -1))


def on_output(module: nn.Module, change: Callable[[Tensor], Tensor]) -> None:
    """Some modules give their result alone, and some as the first of a tuple."""
    module.register_forward_hook(
        lambda _, inputs, out: (change(out[0]), *out[1:]) if isinstance(out, tuple) else change(out)
    )


def _experts_beside_mlp(layer: Any) -> list[Any]:
    """Gemma 4's, whose result is normed before it is added to the MLP's."""
    return [layer.experts] if hasattr(layer, "experts") else []


def _sum_over(group: Group, parts: Tensor) -> Tensor:
    """Outside the graphs, where a collective keeps its deadline, and may be one that goes through the host."""
    return outside_graphs(group.sum, add_parts(parts))


def _divide_queries(queries_per_kv_head: int, kv_copies: int) -> int:
    """Only a draft head can fail here, since it need not have the model's number of queries."""
    if queries_per_kv_head % kv_copies:
        raise ConfigError(
            f"this tensor_parallel_size has {kv_copies} ranks for each KV head, "
            f"which does not divide the {queries_per_kv_head} query heads that a layer has for each"
        )
    return queries_per_kv_head // kv_copies


def _cut_joined_qkv(attention: Any, group: Group, kv_place: Place) -> None:
    """Phi3 finds the three parts by its head counts."""
    config = attention.config = copy.copy(attention.config)
    joined, parts = attention.qkv_proj, (config.num_attention_heads, *[config.num_key_value_heads] * 2)
    queries, _, _ = shares_of_parts(joined.out_features, group, parts)
    _, keys, values = shares_of_parts(joined.out_features, kv_place, parts)
    _keep_outputs(joined, [queries, keys, values])
    config.num_attention_heads //= group.size
    attention.num_key_value_heads //= kv_place.size


def _cut_projections(parent: nn.Module, group: Group, kv_place: Place | None = None) -> None:
    for name, child in parent.named_children():
        if name in _WIDENING:
            cut_outputs(child, kv_place if kv_place and name in ("k_proj", "v_proj") else group)
        elif name in _NARROWING:
            cut_inputs(child, group)


def cut_outputs(linear: Any, place: Place, parts: Sequence[int] = (1,)) -> None:
    _keep_outputs(linear, shares_of_parts(linear.out_features, place, parts))


def _keep_outputs(linear: Any, kept: list[range]) -> None:
    for name in ("bias", "lora_b"):
        _keep(linear, name, 0, kept)
    if isinstance(linear, QuantizedLinear):
        linear.keep_outputs(kept)
    else:
        _keep(linear, "weight", 0, kept)
        linear.out_features = linear.weight.shape[0]


def cut_inputs(linear: Any, group: Group) -> None:
    keep_share(linear, "lora_a", 1, group)
    _add_once(linear, "bias", group)
    if isinstance(linear, QuantizedLinear):
        linear.keep_inputs(*shares_of_parts(linear.in_features, group))
    else:
        keep_share(linear, "weight", 1, group)
        linear.in_features = linear.weight.shape[1]


def _deal_experts(experts: Any, group: Group) -> None:
    if (count := experts.num_experts) < group.size:
        raise ConfigError(f"moe_expert_parallel_size is {group.size}, but a layer has only {count} experts")
    if isinstance(experts, QuantizedExperts):
        experts.keep_experts(share(count, group.rank, group.size))
        return
    experts.own = share(count, group.rank, group.size)
    for name, _ in experts.named_parameters():
        keep_share(experts, name, 0, group)
    for lora in experts.children():
        for name in ("lora_a", "lora_b"):
            keep_share(lora, name, 0, group)


def _cut_experts(experts: Any, group: Group) -> None:
    if isinstance(experts, QuantizedExperts):
        experts.keep_width(*shares_of_parts(experts.width, group))
        _add_once(experts, "narrowing_bias", group)
        return
    is_transposed = hasattr(experts, "gate_up_proj_bias")  # gpt-oss, which also has gate and up in turns
    width = experts.down_proj.shape[1 if is_transposed else 2]
    unit = math.gcd(width, _ROW_ALIGNMENT_BYTES // experts.down_proj.element_size())
    parts, widened_unit = ((1,), 2 * unit) if is_transposed else ((1, 1), unit)
    keep_share(getattr(experts, "gate_up_proj_lora", None), "lora_b", 1, group, parts, widened_unit)
    keep_share(getattr(experts, "down_proj_lora", None), "lora_a", 2, group, unit=unit)
    if is_transposed:
        keep_share(experts, "gate_up_proj", 2, group, unit=2 * unit)
        keep_share(experts, "gate_up_proj_bias", 1, group, unit=2 * unit)
        keep_share(experts, "down_proj", 1, group, unit=unit)
        _add_once(experts, "down_proj_bias", group)
    else:
        keep_share(experts, "gate_up_proj", 1, group, (1, 1), unit)
        keep_share(experts, "down_proj", 2, group, unit=unit)


def keep_share(module: object, name: str, dim: int, group: Group, parts: Sequence[int] = (1,), unit: int = 1) -> None:
    if (tensor := getattr(module, name, None)) is not None:
        _keep(module, name, dim, shares_of_parts(tensor.shape[dim], group, parts, unit))


def _keep(module: object, name: str, dim: int, kept: list[range]) -> None:
    if (tensor := getattr(module, name, None)) is not None:
        tensor.data = torch.cat([tensor.data.narrow(dim, own.start, len(own)) for own in kept], dim)
        vars(module).setdefault("cuts", []).append((name, dim, kept))  # for adapters that are loaded later


def shares_of_parts(total: int, place: Place, parts: Sequence[int] = (1,), unit: int = 1) -> list[range]:
    """This rank's share of each part of `total`. `parts` are their relative lengths."""
    kept, start = [], 0
    for length in (total * part // sum(parts) for part in parts):
        own = share(length // unit, place.rank, place.size)
        kept.append(range(start + own.start * unit, start + own.stop * unit))
        start += length
    return kept


def _add_once(module: nn.Module, name: str, group: Group) -> None:
    """A bias behind a cut would be summed once for each rank."""
    if group.rank and (bias := getattr(module, name, None)) is not None:
        bias.data = torch.zeros_like(bias)
