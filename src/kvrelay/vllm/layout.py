"""Describes vLLM's KV cache to the pool.

vLLM gives each layer a view of shape [blocks, KV heads, tokens, content], and its attention backend decides what the
bytes mean. Where we know that, pages are stored in our own order. Where we do not, they are stored as they lie, and
only the same backend can read them.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import (
    FullAttentionSpec,
    KVCacheConfig,
    MLAAttentionSpec,
    SlidingWindowSpec,
    iter_layer_specs,
)

from kvrelay.core.layout import ITEM_BYTES, OPAQUE, CacheSpec, LayerGroup
from kvrelay.errors import ConfigError
from kvrelay.pool.memory import StridedLayout

_SPECS = (FullAttentionSpec, SlidingWindowSpec, MLAAttentionSpec)
_KEY_THEN_VALUE = ("FLASH_ATTN", "FLASHINFER", "TRITON_ATTN", "FLEX_ATTENTION")
"""A token's content is its key, and then its value."""
_TRANSPOSED_KEYS = ("CPU_ATTN vec", "CPU_ATTN vec16")
"""A block's head holds all keys as [dim][token], and then all values as [token][dim]."""


class Cache(NamedTuple):
    layout: StridedLayout
    layers: list[Any]
    """vLLM's attention layers, by their number in `layout`."""
    private_format: str | None
    """None if pages are in our own order. If not, all that gives their bytes a meaning."""


def layer_groups(cache: KVCacheConfig) -> list[list[str]]:
    """The names of each group's layers. vLLM later adds those that only read another layer's KV."""
    if not cache.kv_cache_groups:
        raise ConfigError("KvRelayConnector needs a model that has a KV cache")
    for group in cache.kv_cache_groups:
        for spec in iter_layer_specs(group.kv_cache_spec):
            if type(spec) not in _SPECS:
                raise ConfigError(f"KvRelayConnector does not support layers whose cache is a {type(spec).__name__}")
            if getattr(spec, "non_causal", False) or spec.tokens_per_state != 1:
                raise ConfigError("KvRelayConnector supports only causal attention that keeps KV for each token")
        if group.host_resident or not group.enable_kv_transfer:
            raise ConfigError(f"vLLM does not let a connector move the KV of {group.layer_names[0]}")
    return [list(group.layer_names) for group in cache.kv_cache_groups]


def describe(config: VllmConfig, cache: KVCacheConfig, groups: list[list[str]], views: Mapping[str, Tensor]) -> Cache:
    layers = config.compilation_config.static_forward_context
    cached = {name for group in groups for name in group}
    names = [name for name in layers if name in cached]  # in the model's order
    specs = [spec for group in cache.kv_cache_groups for spec in iter_layer_specs(group.kv_cache_spec)]
    shapes = {(*views[name].shape, views[name].dtype) for name in names}
    if len(shapes) > 1 or len({spec.block_size for spec in specs}) > 1:
        raise ConfigError(f"KvRelayConnector needs layers whose KV has one shape, but found {sorted(map(str, shapes))}")

    backends = [_backend(layers[name]) for name in names]
    dtype = str(views[names[0]].dtype).removeprefix("torch.")
    is_float = dtype in ITEM_BYTES and not any(spec.kv_quant_mode for spec in specs)
    is_known = is_float and all(map(_is_plain, specs)) and set(backends) <= {*_KEY_THEN_VALUE, *_TRANSPOSED_KEYS}
    runs = specs[0].block_size // views[names[0]].shape[2]
    parts = {
        number: _keys_and_values(views[name], runs, is_float, is_known and backend in _TRANSPOSED_KEYS)
        for number, (name, backend) in enumerate(zip(names, backends, strict=True))
    }
    _, heads, _, _, dim = parts[0][0].shape
    numbered = tuple(
        LayerGroup(tuple(sorted(map(names.index, group))), _window(each))
        for group, each in zip(groups, cache.kv_cache_groups, strict=True)
    )
    spec = CacheSpec(numbered, specs[0].block_size, heads, dim, dtype if is_float else OPAQUE)
    private = (backends, cache.kv_cache_layout, runs, [layers[name].kv_cache_dtype for name in names], dtype)
    return Cache(StridedLayout(spec, parts), [layers[name] for name in names], None if is_known else repr(private))


def _backend(layer: Any) -> str:
    name: str = layer.get_attn_backend().get_name()
    return f"{name} {layer.isa}" if name == "CPU_ATTN" else name  # each instruction set has its own order


def _is_plain(spec: Any) -> bool:
    """Whether each head of a token has a key and a value of one size, and nothing else."""
    is_packed = spec.num_head_slots is not None or spec.state_content_bytes is not None
    return spec.head_size == spec.head_size_v and not is_packed


def _window(group: Any) -> int | None:
    spec = next(iter(iter_layer_specs(group.kv_cache_spec)))
    return spec.sliding_window + spec.extra_retained_tokens if isinstance(spec, SlidingWindowSpec) else None


def _keys_and_values(view: Tensor, runs: int, is_float: bool, has_transposed_keys: bool) -> tuple[Tensor, Tensor]:
    """Each is [pages, heads, runs, tokens of a run, dim]. Of a format that we do not know, they are just two halves."""
    if (content_bytes := view.shape[-1] * view.itemsize) % 4:
        raise ConfigError(f"KvRelayConnector does not support KV of {content_bytes} bytes for each head of a token")
    if has_transposed_keys:
        blocks, heads, tokens, content = view.shape
        keys = view.view(blocks, heads, 2, content // 2, tokens)[:, :, 0].mT
        values = view.view(blocks, heads, 2, tokens, content // 2)[:, :, 1]
    else:
        keys, values = (view if is_float else view.view(getattr(torch, OPAQUE))).chunk(2, dim=-1)
    return keys.unflatten(0, (-1, runs)).transpose(1, 2), values.unflatten(0, (-1, runs)).transpose(1, 2)
