"""Cuts the layers of a hybrid model down to one rank's share. A rank keeps the state that goes with its KV heads."""

from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from kvrelay.errors import ConfigError
from kvrelay.kernels.capture import outside_graphs
from kvrelay.model.mixers import mixer_of
from kvrelay.model.sharding import (
    Group,
    cut_inputs,
    cut_mlps,
    cut_outputs,
    keep_share,
    on_output,
    shard_layers,
    shares_of_parts,
)


def shard_hybrid_layers(layers: Sequence[Any], group: Group, *, whole_experts: bool = False) -> None:
    """`shard_layers` cuts what has the usual names, and sums the results of both halves of each layer."""
    for layer in layers:
        mixer = mixer_of(layer)
        halves = SimpleNamespace(self_attn=mixer or layer.self_attn, mlp=_cut_unusual_mlp(layer, group))
        shard_layers([halves], group, whole_experts=whole_experts)
        if hasattr(halves.self_attn, "out_proj"):
            cut_inputs(halves.self_attn.out_proj, group)
        if mixer:
            _CUTS[next(name for name, child in layer.named_children() if child is mixer)](mixer, group)
        if experts := getattr(layer, "block_sparse_moe", None):
            cut_mlps([SimpleNamespace(mlp=experts)], group, whole_experts=whole_experts)
            on_output(experts, partial(outside_graphs, group.sum))


def _cut_unusual_mlp(layer: Any, group: Group) -> Any:
    """Gives the layer's MLP, whatever its name."""
    if mlp := getattr(layer, "feed_forward", None):  # LFM2
        cut_outputs(mlp.w1, group)
        cut_outputs(mlp.w3, group)
        cut_inputs(mlp.w2, group)
    elif mlp := getattr(layer, "shared_mlp", None):  # Granite
        cut_outputs(mlp.input_linear, group, (1, 1))
        cut_inputs(mlp.output_linear, group)
    return mlp or layer.mlp


def _cut_short_conv(mixer: Any, group: Group) -> None:
    cut_outputs(mixer.in_proj, group, (1, 1, 1))
    for name in ("weight", "bias"):
        keep_share(mixer.conv, name, 0, group)


def _cut_delta_net(mixer: Any, group: Group) -> None:
    widths = (mixer.key_dim, mixer.key_dim, mixer.value_dim)
    _divide(mixer, group, "num_k_heads", "num_v_heads", "key_dim", "value_dim")
    for name, child in mixer.named_children():
        if name.startswith("in_proj"):
            cut_outputs(child, group, widths if name == "in_proj_qkv" else (1,))
    keep_share(mixer.conv1d, "weight", 0, group, widths)
    for name in ("A_log", "dt_bias"):
        keep_share(mixer, name, 0, group)


def _cut_mamba(mixer: Any, group: Group) -> None:
    """Every rank computes the keys and queries, and the norm spans all ranks."""
    width, common, heads = mixer.intermediate_size, 2 * mixer.ssm_state_size, mixer.num_heads
    _divide(mixer, group, "num_heads", "intermediate_size")
    gate, value, _, step = shares_of_parts(2 * width + common + heads, group, (width, width, common, heads))
    _keep_rows(mixer.in_proj, [gate, value, range(2 * width, 2 * width + common), step])
    _keep_rows(mixer.conv1d, [gate, range(width, width + common)])
    keep_share(mixer.norm, "weight", 0, group)
    for name in ("A_log", "dt_bias", "D"):
        keep_share(mixer, name, 0, group)
    mixer.mean_of_ranks = lambda own: outside_graphs(group.sum, own) / group.size


def _keep_rows(module: Any, rows: list[range]) -> None:
    for tensor in module.parameters():
        tensor.data = torch.cat([tensor.data[own.start : own.stop] for own in rows])


def _divide(mixer: Any, group: Group, *sizes: str) -> None:
    for name in sizes:
        if (size := getattr(mixer, name)) % group.size:
            raise ConfigError(f"tensor_parallel_size {group.size} does not divide a recurrent layer's {name}, {size}")
        setattr(mixer, name, size // group.size)


_CUTS = {"conv": _cut_short_conv, "linear_attn": _cut_delta_net, "mamba": _cut_mamba}
