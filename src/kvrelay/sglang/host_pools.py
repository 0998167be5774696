"""Views SGLang's host pools as the pool's pages, whatever their layout."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kvrelay.connector import CacheSpec, LayerGroup
from kvrelay.core.layout import LayerSpec, group_layers
from kvrelay.errors import ConfigError
from kvrelay.pool.memory import StridedLayout

FULL, SLIDING = "kv", "swa"
"""SGLang's names for the host pools of layers without a window, and with one."""

_MIN_PAGE_TOKENS = 16
# The order in memory of [l]ayer, [k]ey or value, [p]age, [h]ead, [t]oken and [d]im. MLA has one latent vector in place
# of a key and a value, and its two halves stand for them.
_AXES = "lkphtd"
_ORDERS = {
    "MHATokenToKVPoolHost": {
        "layer_first": "klpthd",
        "page_first": "kptlhd",
        "page_first_direct": "kplthd",
        "page_head": "kphtld",
    },
    "MLATokenToKVPoolHost": {"layer_first": "lpthkd", "page_first": "ptlhkd", "page_first_direct": "plthkd"},
}


@dataclass(frozen=True, slots=True)
class HostPools:
    layout: StridedLayout
    groups: Mapping[str, tuple[int, ...]]
    """By the name of each host pool, the layer groups that its pages are cut into."""


def view_pools(pools: Mapping[str, Any]) -> HostPools:
    views = {name: _view(name, pool) for name, pool in sorted(pools.items())}
    if len({(view.shape[3:], view.dtype) for view in views.values()}) > 1:
        raise ConfigError("a model whose sliding-window layers have other heads than its full layers is not supported")
    names = [name for name, view in views.items() for _ in view]
    layers = [(keys, values) for view in views.values() for keys, values in view]
    # Only to keep the kinds apart: SGLang says with each lookup how many pages the window needs.
    kinds = group_layers([LayerSpec(window=1 if name == SLIDING else None) for name in names])
    heads, tokens, dim = views[FULL].shape[3:]
    dtype = str(views[FULL].dtype).removeprefix("torch.")
    spec = CacheSpec(tuple(LayerGroup(kind.layers) for kind in kinds), tokens, heads, dim, dtype)
    groups = {name: tuple(i for i, kind in enumerate(kinds) if names[kind.layers[0]] == name) for name in views}
    return HostPools(StridedLayout(spec, dict(enumerate(layers))), groups)


def _view(name: str, pool: Any) -> Tensor:
    """[layer, key or value, page, head, token, dim]"""
    order = _order_of(name, pool)
    buffer: Tensor = pool.kv_buffer
    if buffer.element_size() == 1:  # two FP8 values make a bfloat16 that is finite, unless the second is NaN
        buffer = buffer.view(torch.bfloat16)
    sizes = {"l": pool.layer_num, "k": 2, "p": pool.page_num, "h": getattr(pool, "head_num", 1), "t": pool.page_size}
    return buffer.view([sizes.get(axis, -1) for axis in order]).permute([order.index(axis) for axis in _AXES])


def _order_of(name: str, pool: Any) -> str:
    kind = type(pool).__name__  # and no subclass, as each of those lays its pages out in its own way
    if name not in (FULL, SLIDING) or kind not in _ORDERS:
        raise ConfigError(f"SGLang's {name} host pool, a {kind}, is not supported")
    if pool.layout not in _ORDERS[kind]:
        raise ConfigError(f"--hicache-mem-layout {pool.layout} is not supported; use {', '.join(_ORDERS[kind])}")
    if pool.page_size < _MIN_PAGE_TOKENS:
        raise ConfigError(f"--page-size {pool.page_size} is too small to share; use {_MIN_PAGE_TOKENS} or more")
    return _ORDERS[kind][pool.layout]
