"""Paged attention on the GPU. Triton reads pages in place; cuDNN takes the bulk of a long prefill."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvrelay.core.layout import ceil_div, next_power_of_2
from kvrelay.kernels import attention_cudnn, overlap
from kvrelay.kernels import attention_kernels as kernels
from kvrelay.kernels.paged import FlatBatch, PagedLayer, Scoring, Span, upload

_LEAST_SPLITS = 4
_UNEVEN_SPLITS = 8
_LEAST_KEYS_TO_SPLIT = 2048
_MOVED_TOKENS = 16


class Tiling(NamedTuple):
    rows: int
    keys: int
    num_warps: int
    num_stages: int
    programs: int
    """With fewer than this, each tile's keys are split among several programs to fill the device."""
    max_splits: int

    def splits(self, programs: int) -> int:
        """Merging costs more than a few splits gain."""
        splits = min(self.max_splits, self.programs // programs)
        return splits if splits >= _LEAST_SPLITS else 1


def decode_tiling(q: Tensor, heads_per_kv_head: int, programs: int, *, is_uneven: bool) -> Tiling:
    """Few programs finish soonest with many warps each, and many with one, which waits for no other."""
    rows, wanted = max(16, next_power_of_2(heads_per_kv_head)), max(1024, _UNEVEN_SPLITS * programs * is_uneven)
    if _is_widest(q):
        return Tiling(rows, _widest_keys(q), num_warps=8, num_stages=2, programs=wanted, max_splits=32)
    if _is_wide(q):
        return Tiling(rows, 32, num_warps=4, num_stages=2, programs=wanted, max_splits=32)
    if programs <= 32:
        return Tiling(rows, 128, num_warps=4, num_stages=3, programs=256, max_splits=32)
    if programs < wanted:
        return Tiling(rows, 64, num_warps=4, num_stages=3, programs=wanted, max_splits=32)
    return Tiling(rows, 32, num_warps=1, num_stages=3, programs=0, max_splits=32)


def prefill_tiling(q: Tensor, heads_per_kv_head: int) -> Tiling:
    if _is_wide(q):
        rows = max(32, next_power_of_2(heads_per_kv_head))
        keys, num_warps = (_widest_keys(q), 8) if _is_widest(q) else (32, 4)
        return Tiling(rows, keys, num_warps=num_warps, num_stages=1, programs=896, max_splits=16)
    # A key's address is itself loaded, which takes half of the stages.
    return Tiling(128, 32, num_warps=4, num_stages=5, programs=896, max_splits=16)


def _is_wide(q: Tensor) -> bool:
    """Large tiles of these would not fit in shared memory."""
    return q.dtype == torch.float32 or q.shape[2] > 128


def _is_widest(q: Tensor) -> bool:
    """A tile's sums would not fit in the registers of four warps."""
    return q.shape[2] > 256


def _widest_keys(q: Tensor) -> int:
    return 64 // q.itemsize


@dataclass(frozen=True, slots=True)
class _Launch:
    tokens: slice
    tiles: Tensor | None
    """None for decodes."""
    tiling: Tiling
    dense: Sequence[Span] = ()
    """Spans whose tiles leave their earlier keys to cuDNN."""
    openings: Sequence[Span] = ()
    """Spans that have no tiles, since cuDNN takes all of them."""


class TritonAttention:
    """For decodes and a padded prefill the host reads no value of the inputs, so a graph can replay it."""

    def __init__(self, batch: FlatBatch) -> None:
        self._batch = batch
        self._num_decodes = sum(span.num_tokens == 1 for span in batch.spans)
        self._launches: dict[tuple[int, ...], list[_Launch]] = {}

    def __call__(self, layer: PagedLayer, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        batch, out = self._batch, torch.empty_like(q)
        geometry = self._geometry(layer, k)
        self._move(layer, k, v, batch.positions, batch.table_starts, to_pages=True)
        scales = _scales(layer, scoring)
        may_be_dense = layer.window is None and scoring.softcap is None and attention_cudnn.supports(q)
        if (kind := (may_be_dense, *k.shape[1:])) not in self._launches:
            self._launches[kind] = self._plan(q, q.shape[1] // k.shape[1], may_be_dense, scoring)
        for launch in self._launches[kind]:
            if launch.tiles is None or len(launch.tiles):
                lse = self._attend(launch, layer, q, out[launch.tokens], scoring, geometry)
            for span in launch.dense:
                keys, values = self._gather(layer, span, attention_cudnn.num_keys(span), k)
                span_lse = lse[span.first_token - launch.tokens.start :]
                attention_cudnn.add(out[span.tokens], span_lse, q[span.tokens], keys, values, span, *scales)
            for span in launch.openings:
                # FP8 is read back from the pages, so that the opening sees what a later chunk or a hit will.
                own = (
                    self._gather(layer, span, span.num_tokens, k) if layer.scales else (k[span.tokens], v[span.tokens])
                )
                out[span.tokens] = attention_cudnn.attend_opening(q[span.tokens], *own, *scales)
        return out

    def _plan(self, q: Tensor, heads_per_kv_head: int, may_be_dense: bool, scoring: Scoring) -> list[_Launch]:
        launches, decodes = [], self._num_decodes
        if decodes:
            programs = decodes * q.shape[1] // heads_per_kv_head
            tiling = decode_tiling(q, heads_per_kv_head, programs, is_uneven=self._batch.is_uneven)
            launches.append(_Launch(slice(0, decodes), None, tiling))
        if self._batch.ends_in_padding:
            tiling = prefill_tiling(q, heads_per_kv_head)
            launches.append(
                _Launch(slice(decodes, len(q)), self._cut_on_device(tiling.rows // heads_per_kv_head), tiling)
            )
        elif spans := self._batch.spans[decodes:]:
            tiling = prefill_tiling(q, heads_per_kv_head)
            if max(span.position for span in spans) < _LEAST_KEYS_TO_SPLIT:
                tiling = tiling._replace(programs=0)
            openings = list(filter(attention_cudnn.is_opening, spans)) if may_be_dense and scoring.sinks is None else []
            spans = [span for span in spans if span not in openings]
            dense = [span for span in spans if may_be_dense and attention_cudnn.num_keys(span)]
            cut = [tile for span in spans for tile in _cut(span, tiling.rows // heads_per_kv_head, span in dense)]
            cut.reverse()  # the last tiles have the most keys, and should not be left to run alone at the end
            tiles = upload(torch.tensor(cut, dtype=torch.int32), q.device)
            launches.append(_Launch(slice(decodes, len(q)), tiles, tiling, dense, openings))
        return launches

    def _cut_on_device(self, tile_tokens: int) -> Tensor:
        table_starts = self._batch.table_starts[self._num_decodes :]
        first = torch.arange(0, len(table_starts), tile_tokens, device=table_starts.device)
        counts = ((table_starts == table_starts[:1]).sum() - first).clamp(0, tile_tokens)
        return torch.stack([first + self._num_decodes, counts, torch.zeros_like(first)], dim=1).int()

    def _attend(
        self, launch: _Launch, layer: PagedLayer, q: Tensor, out: Tensor, scoring: Scoring, geometry: dict[str, Any]
    ) -> Tensor:
        """Fills `out`, and gives the log-sum-exp of each split."""
        batch, tiling, (tokens, heads, dim) = self._batch, launch.tiling, out.shape
        tiles = tokens if launch.tiles is None else len(launch.tiles)
        splits = 1 if launch.dense or launch.openings else tiling.splits(tiles * geometry["KV_HEADS"])
        lse = out.new_empty((tokens, heads, splits), dtype=torch.float32)
        parts = out if splits == 1 else lse.new_empty((tokens, heads, splits, dim))
        kernels.attend[geometry["KV_HEADS"], splits, tiles](
            q, layer.memory, batch.positions, batch.table_starts, batch.tables[:, layer.group], launch.tiles,
            scoring.sinks, parts, lse, launch.tokens.start, *_scales(layer, scoring),
            ROWS=tiling.rows, KEYS=tiling.keys, WINDOW=layer.window or 0, SOFTCAP=scoring.softcap or 0, HEADS=heads,
            num_warps=tiling.num_warps, num_stages=tiling.num_stages, **geometry,
        )  # fmt: skip
        if splits > 1:
            kernels.merge_splits[(tokens * heads,)](
                parts,
                lse,
                out,
                splits,
                tiling.max_splits,
                dim,
                geometry["PADDED_DIM"],
                num_warps=4 if _is_widest(q) else 1,
                **overlap.options(q.device),
            )
        return lse

    def _gather(self, layer: PagedLayer, span: Span, num_keys: int, like: Tensor) -> tuple[Tensor, Tensor]:
        positions = torch.arange(num_keys, dtype=torch.int32, device=like.device)
        keys, values = like.new_empty((2, len(positions), *like.shape[1:]))
        self._move(layer, keys, values, positions, torch.full_like(positions, span.table_start), to_pages=False)
        return keys, values

    def _move(
        self, layer: PagedLayer, k: Tensor, v: Tensor, positions: Tensor, table_starts: Tensor, *, to_pages: bool
    ) -> None:
        inverses = [1 / scale for scale in layer.scales] if layer.scales and to_pages else [None, None]
        kernels.move_kv[ceil_div(len(k), _MOVED_TOKENS), k.shape[1]](
            k, v, layer.memory, positions, table_starts, self._batch.tables[:, layer.group], self._batch.overflowed,
            len(k), *inverses, TO_PAGES=to_pages, TOKENS=_MOVED_TOKENS, **self._geometry(layer, k),
        )  # fmt: skip

    def _geometry(self, layer: PagedLayer, k: Tensor) -> dict[str, Any]:
        return {
            "GROUPS": self._batch.tables.shape[1],
            "PAGE_STRIDE": layer.page_stride,
            "HEAD_STRIDE": layer.head_stride,
            "BLOCK": layer.tokens_per_block,
            "KV_HEADS": k.shape[1],
            "DIM": k.shape[2],
            "PADDED_DIM": max(16, next_power_of_2(k.shape[2])),
            **overlap.options(k.device),
        }


def _scales(layer: PagedLayer, scoring: Scoring) -> tuple[float, float | None]:
    """Of the scores and of the result. Applied there, FP8's scales cost nothing for each key, and round nothing."""
    return (scoring.scale * layer.scales.key, layer.scales.value) if layer.scales else (scoring.scale, None)


def _cut(span: Span, tile_tokens: int, is_dense: bool) -> list[tuple[int, int, int]]:
    """(first token, tokens, first key) for each tile. None straddles two of cuDNN's slabs."""
    slabs = attention_cudnn.slabs(span) if is_dense else [attention_cudnn.Slab(0, span.num_tokens, 0)]
    return [
        (span.first_token + start, min(tile_tokens, slab.end - start), slab.num_keys)
        for slab in slabs
        for start in range(slab.start, slab.end, tile_tokens)
    ]
