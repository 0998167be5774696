"""What every implementation of paged attention is given."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from kvrelay.core.layout import CacheSpec, KvScales

_SHORT_CONTEXT = 2048
_CONTEXTS_AT_ONCE = 32


class Span(NamedTuple):
    """One request's run of tokens within the flat batch."""

    first_token: int
    num_tokens: int
    position: int
    table_start: int

    @property
    def tokens(self) -> slice:
        return slice(self.first_token, self.first_token + self.num_tokens)


@dataclass(frozen=True, slots=True)
class FlatBatch:
    spans: Sequence[Span]
    """Those of one token come first."""
    positions: Tensor
    """int32 [tokens]"""
    table_starts: Tensor
    """int32 [tokens]: the row of `tables` that has block 0 of the token's request."""
    tables: Tensor
    """int32 [blocks of all requests, layer groups]: pages."""
    overflowed: Tensor
    """int32 [tokens], 0 at first. Attention sets it for a token whose key or value is not finite."""
    ends_in_padding: bool = False
    """For a CUDA graph: the last span is an upper bound, and only tokens with its first one's table are real."""
    is_uneven: bool = False
    """Of the spans of one token: see `are_uneven`."""


@dataclass(frozen=True, slots=True)
class PagedLayer:
    """One layer's share of the pages. Strides are in elements."""

    memory: Tensor
    """Flat, from this layer's first key in page 0 on."""
    group: int
    window: int | None
    page_stride: int
    head_stride: int
    tokens_per_block: int
    scales: KvScales | None = None
    """If `memory` is FP8."""


class Expansion(NamedTuple):
    """How latent attention makes each head's key and value of a token's latent. See `latent.py`."""

    matrix: Tensor
    """[heads, key dim + value dim, rank]"""
    key_dim: int
    """Without the rotated part."""
    rotated_dim: int

    @property
    def keys(self) -> Tensor:
        return self.matrix[:, : self.key_dim]

    @property
    def values(self) -> Tensor:
        return self.matrix[:, self.key_dim :]

    @property
    def value_dim(self) -> int:
        return self.matrix.shape[1] - self.key_dim

    @property
    def rank(self) -> int:
        return self.matrix.shape[2]

    @property
    def half_dim(self) -> int:
        """Of a latent, and so the `head_dim` of its pages."""
        return (self.rank + self.rotated_dim) // 2


class Scoring(NamedTuple):
    scale: float
    softcap: float | None = None
    sinks: Tensor | None = None
    """[heads]: a learned logit that takes a share of the softmax and adds nothing."""
    expansion: Expansion | None = None

    def value_dim(self, query_dim: int) -> int:
        return self.expansion.value_dim if self.expansion else query_dim


class PagedAttention(Protocol):
    """Made once a step from the `FlatBatch`, and called once a layer."""

    def __call__(self, layer: PagedLayer, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        """Write `k` and `v` to their pages, then attend. All are contiguous [tokens, heads, dim].

        What is not finite is written as 0, and noted in `FlatBatch.overflowed`. A mask would not hide it from earlier
        tokens, since infinity times a weight of 0 is NaN.

        For FP8, a key or value is multiplied in float32 by the inverse of its scale, held within FP8's range, and
        rounded to the nearest. Even new tokens attend to the rounded ones, so that a hit changes nothing.
        """
        ...


def are_uneven(contexts: Sequence[int]) -> bool:
    """Whether a GPU would be done with all other decodes while a few programs still read the longest one's keys."""
    return max(contexts, default=0) > max(_SHORT_CONTEXT, sum(contexts) // _CONTEXTS_AT_ONCE)


def paged_layers(spec: CacheSpec, pages: Tensor) -> dict[int, PagedLayer]:
    """By layer, given `pages` as uint8 [pages, page stride]."""
    item_bytes, size = spec.item_bytes, spec.tokens_per_block
    memory = pages.view(-1).view(getattr(torch, spec.dtype))
    layers, scales = {}, dict(enumerate(spec.rounding.scales if spec.rounding else ()))
    for index, group in enumerate(spec.groups):
        kv_heads, head_dim = spec.shape_of(index)
        strides = (spec.page_stride_bytes // item_bytes, spec.head_bytes // item_bytes // kv_heads)
        for slot, layer in enumerate(group.layers):
            own = memory[slot * 2 * size * head_dim :]
            layers[layer] = PagedLayer(own, index, group.window, *strides, size, scales.get(layer))
    return layers


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy without waiting for the device, which a copy from pageable memory may do."""
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)
