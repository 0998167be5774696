"""Paged attention in plain PyTorch: the reference for the Triton kernels, and the CPU's path without the C ones."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from kvrelay.core.layout import FP8_MAX, KvScales
from kvrelay.kernels.paged import FlatBatch, PagedLayer, Scoring, Span

_TILE_TOKENS = 512
"""Queries of a prefill that attend at once. It bounds the mask, and the work wasted above the diagonal."""
_BUNDLE_KEYS = 8192
"""Keys gathered at once for short chunks, so that they are still in the processor's cache when they are used."""
_SHORT_TOKENS = 8
"""The most in a chunk that is bundled with others, such as a decode and its drafts."""


@dataclass(frozen=True, slots=True)
class _Bundle:
    """Chunks of one length whose keys are gathered together, and padded to one length."""

    tokens: Tensor
    """[requests, queries]: rows of the flat batch."""
    positions: Tensor
    """[requests, queries]"""
    key_positions: Tensor
    """[requests, keys], counting on through the padding, so that the causal mask hides it."""
    rows: Tensor
    """[requests * KV heads * keys]. Padding repeats the last real key: a masked NaN would still spread."""

    def visible(self, tile: slice, seen: slice, window: int | None) -> Tensor:
        """[requests, 1, queries, keys]"""
        positions, key_positions = self.positions[:, None, tile, None], self.key_positions[:, None, None, seen]
        return (
            (key_positions <= positions) & (key_positions > positions - window)
            if window
            else key_positions <= positions
        )


class TorchAttention:
    def __init__(self, batch: FlatBatch) -> None:
        self._batch = batch
        self._by_group: dict[int, tuple[Tensor, list[_Bundle]]] = {}
        self._room = torch.empty(2, 0, dtype=torch.float32, device=batch.tables.device)

    def __call__(self, layer: PagedLayer, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        _, kv_heads, dim = k.shape
        if layer.group not in self._by_group:
            self._by_group[layer.group] = self._index(layer, kv_heads, dim)
        new_rows, bundles = self._by_group[layer.group]
        keys, k, v = layer.memory.view(-1, dim), self._finite(k), self._finite(v)
        if scales := layer.scales:
            keys, k, v = keys.view(torch.uint8), _to_fp8(k, scales.key), _to_fp8(v, scales.value)
        values = keys[layer.tokens_per_block :]
        keys[new_rows], values[new_rows] = k, v
        out = torch.empty_like(q)
        for bundle in bundles:
            shape = (len(bundle.tokens), kv_heads, -1, dim)
            gathered = self._gather(keys, values, bundle.rows, scales)
            _attend_bundle(out, q, gathered[0].view(shape), gathered[1].view(shape), bundle, layer.window, scoring)
        return out

    def _finite(self, new: Tensor) -> Tensor:
        if new.sum(dtype=torch.float32).isfinite():  # one pass, where nearly all steps end
            return new
        self._batch.overflowed[~new.isfinite().flatten(1).all(1)] = 1
        return new.nan_to_num(0, 0, 0)

    def _gather(self, keys: Tensor, values: Tensor, rows: Tensor, scales: KvScales | None) -> Tensor:
        """In float32 whatever the model's type: torch's CPU attention is several times faster in it.

        All layers use the same memory, since touching new memory costs more than the copy does.
        """
        size = len(rows) * keys.shape[1]
        if self._room.shape[1] < size:
            self._room = self._room.new_empty(2, size)
        for source, target, scale in zip((keys, values), self._room, scales or (None, None), strict=True):
            found = source.index_select(0, rows).view(-1)
            if scale:
                _from_fp8(found, scale, target[:size])
            else:
                target[:size].copy_(found)
        return self._room[:, :size]

    def _index(self, layer: PagedLayer, kv_heads: int, dim: int) -> tuple[Tensor, list[_Bundle]]:
        """Where the step's tokens go and where its keys are. All layers of a group share this."""
        batch, device = self._batch, layer.memory.device
        heads = torch.arange(kv_heads, device=device) * (layer.head_stride // dim)

        def rows_of(table_starts: Tensor, positions: Tensor) -> Tensor:
            pages = batch.tables[table_starts + positions // layer.tokens_per_block, layer.group].long()
            return pages * (layer.page_stride // dim) + positions % layer.tokens_per_block

        bundles = []
        for spans in _bundle_spans(batch.spans, layer.window):
            first_token, num_tokens, position, table_start = torch.tensor(spans, device=device).T[:, :, None]
            queries = torch.arange(spans[0].num_tokens, device=device)
            first_key = (position - layer.window + 1).clamp(min=0) if layer.window else torch.zeros_like(position)
            key_positions = first_key + torch.arange(_num_keys(spans[0], layer.window), device=device)
            rows = rows_of(table_start, torch.minimum(key_positions, position + num_tokens - 1))
            rows = (rows[:, None, :] + heads[:, None]).flatten()
            bundles.append(_Bundle(first_token + queries, position + queries, key_positions, rows))
        return rows_of(batch.table_starts, batch.positions)[:, None] + heads, bundles


def _to_fp8(x: Tensor, scale: float) -> Tensor:
    """As bytes, which torch can index on any device. Its cast makes NaN of what is too large."""
    return (x.float() * (1 / scale)).clamp_(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn).view(torch.uint8)


def _from_fp8(data: Tensor, scale: float, out: Tensor) -> None:
    """By a table, which on a CPU is faster than torch's cast."""
    numbers = torch.arange(256, dtype=torch.uint8, device=data.device).view(torch.float8_e4m3fn).float()
    torch.index_select(numbers * scale, 0, data.int(), out=out)


def _num_keys(span: Span, window: int | None) -> int:
    return span.num_tokens + (span.position if window is None else min(span.position, window - 1))


def _bundle_spans(spans: Sequence[Span], window: int | None) -> Iterator[list[Span]]:
    """Each prefill alone, and short chunks of one length with those that have about as many keys."""
    yield from ([span] for span in spans if span.num_tokens > _SHORT_TOKENS)
    for length in {span.num_tokens for span in spans if span.num_tokens <= _SHORT_TOKENS}:
        yield from _bundle_alike([span for span in spans if span.num_tokens == length], window)


def _bundle_alike(spans: Sequence[Span], window: int | None) -> Iterator[list[Span]]:
    bundle: list[Span] = []
    for span in sorted(spans, key=lambda span: -span.position):
        longest = _num_keys(bundle[0], window) if bundle else 0
        if longest * (len(bundle) + 1) > _BUNDLE_KEYS or longest > 2 * _num_keys(span, window) + 64:
            yield bundle
            bundle = []
        bundle.append(span)
    yield bundle


def _attend_bundle(
    out: Tensor, q: Tensor, keys: Tensor, values: Tensor, bundle: _Bundle, window: int | None, scoring: Scoring
) -> None:
    num_queries, num_keys = bundle.tokens.shape[1], keys.shape[2]
    if num_keys == num_queries > _TILE_TOKENS and not window and _is_plain(scoring):  # a prompt's start needs no mask
        queries = q[bundle.tokens].float().transpose(1, 2)
        result = scaled_dot_product_attention(
            queries, keys, values, is_causal=True, scale=scoring.scale, enable_gqa=True
        )
        out[bundle.tokens] = result.transpose(1, 2).to(out.dtype)
        return
    for start in range(0, num_queries, _TILE_TOKENS):
        tile = slice(start, min(num_queries, start + _TILE_TOKENS))
        behind = num_keys - num_queries
        seen = slice(max(0, behind + start - window + 1) if window else 0, behind + tile.stop)
        tokens, visible = bundle.tokens[:, tile], bundle.visible(tile, seen, window)
        result = _attend(q[tokens].float().transpose(1, 2), keys[:, :, seen], values[:, :, seen], visible, scoring)
        out[tokens] = result.transpose(1, 2).to(out.dtype)


def _is_plain(scoring: Scoring) -> bool:
    return scoring.softcap is None and scoring.sinks is None


def _attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scoring: Scoring) -> Tensor:
    """All [requests, heads, tokens, dim]."""
    requests, heads, num_queries, dim = q.shape
    if _is_plain(scoring):
        if num_queries > _SHORT_TOKENS:
            return scaled_dot_product_attention(q, k, v, visible, scale=scoring.scale, enable_gqa=True)
        # The heads that share a KV head pose as more queries, so that its keys are read once.
        by_kv_head = q.reshape(requests, k.shape[1], -1, dim)
        visible = visible.repeat(1, 1, heads // k.shape[1], 1) if num_queries > 1 else visible
        return scaled_dot_product_attention(by_kv_head, k, v, visible, scale=scoring.scale).reshape(q.shape)
    scores = (q.reshape(requests, k.shape[1], -1, dim) @ k.mT).view(*q.shape[:3], -1) * scoring.scale
    if scoring.softcap is not None:
        scores = torch.tanh(scores / scoring.softcap) * scoring.softcap
    scores = scores.masked_fill(~visible, -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if scoring.sinks is not None:
        total = torch.logaddexp(total, scoring.sinks.float()[:, None, None])
    return ((scores - total).exp().view(requests, k.shape[1], -1, k.shape[2]) @ v).view(q.shape)
