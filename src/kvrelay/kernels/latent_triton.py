"""Latent attention on the GPU. Absorbed, Triton reads pages in place. Expanded, it is torch's flash attention."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvrelay.core.layout import ceil_div, next_power_of_2
from kvrelay.kernels import attention_kernels, latent_kernels, overlap
from kvrelay.kernels.latent import Run, TorchLatentAttention
from kvrelay.kernels.paged import Expansion, FlatBatch, PagedLayer, upload
from kvrelay.kernels.products import shared_bytes

_MAX_SPLITS = 32
_PROGRAMS, _UNEVEN_PROGRAMS = 128, 512
"""With fewer, each tile's keys are split. A program takes a processor's whole shared memory, and Hopper has 132."""
_MOVED_TOKENS = 4
_HOPPER_SHARED_BYTES = 227 * 1024
_MAX_FLASH_DIM, _FLASH_ALIGNMENT = 256, 8


class Tiling(NamedTuple):
    rows: int
    keys: int
    num_stages: int


def tiling_for(q: Tensor, expansion: Expansion) -> Tiling:
    """Hopper's matrix units take no fewer than 64 rows, whose queries and two tiles of keys just fit beside them."""
    has_room = shared_bytes(q.device) >= _HOPPER_SHARED_BYTES
    if q.itemsize == 2 and expansion.rank <= 512 and expansion.rotated_dim <= 64 and has_room:
        return Tiling(64, 64, 3)
    return Tiling(16, 16, 1)


class TritonLatentAttention(TorchLatentAttention):
    """Decodes and a padded prefill are always absorbed. The host then reads no value, so a graph can replay it."""

    def __init__(self, batch: FlatBatch) -> None:
        super().__init__(batch)
        self._tiles: dict[int, Tensor] = {}
        """By a run's first token."""

    def _may_expand(self, q: Tensor, expansion: Expansion) -> bool:
        dims = (expansion.key_dim, expansion.rotated_dim, expansion.value_dim)
        fits = max(q.shape[2], dims[2]) <= _MAX_FLASH_DIM and not any(dim % _FLASH_ALIGNMENT for dim in dims)
        has_flash = q.itemsize == 2 and (q.is_cpu or torch.cuda.get_device_capability(q.device) >= (8, 0))
        return fits and has_flash and not self._batch.ends_in_padding

    def _write(self, layer: PagedLayer, k: Tensor, v: Tensor) -> None:
        batch, dim = self._batch, k.shape[2]
        attention_kernels.move_kv[ceil_div(len(k), _MOVED_TOKENS), 1](
            k, v, layer.memory, batch.positions, batch.table_starts, batch.tables[:, layer.group], batch.overflowed,
            len(k), None, None, TO_PAGES=True, TOKENS=_MOVED_TOKENS, HEAD_STRIDE=layer.head_stride, KV_HEADS=1,
            DIM=dim, PADDED_DIM=_padded(dim), **self._geometry(layer),
        )  # fmt: skip

    def _attend_absorbed(
        self, out: Tensor, layer: PagedLayer, run: Run, q: Tensor, expansion: Expansion, scale: float
    ) -> None:
        batch, (tokens, heads, _), rank, tiling = self._batch, q.shape, expansion.rank, tiling_for(q, expansion)
        absorbed, mixed = q.new_empty((2, tokens, heads, rank))
        torch.bmm(q[:, :, : expansion.key_dim].transpose(0, 1), expansion.keys, out=absorbed.transpose(0, 1))

        tiles = None if run.way == "decodes" else self._tiles_of(run, heads, tiling.rows)
        num_tiles = tokens * ceil_div(heads, tiling.rows) if tiles is None else len(tiles)
        wanted = _PROGRAMS if tiles is None and not batch.is_uneven else _UNEVEN_PROGRAMS
        splits = max(1, min(_MAX_SPLITS, wanted // (2 * num_tiles)))
        lse = q.new_empty((tokens, heads, splits), dtype=torch.float32)
        parts = mixed if splits == 1 else lse.new_empty((tokens, heads, splits, rank))
        latent_kernels.attend[2 * num_tiles, splits](
            absorbed, q, layer.memory, batch.positions[run.tokens], batch.table_starts[run.tokens],
            batch.tables[:, layer.group], tiles, parts, lse, tokens * heads, scale,
            ROWS=tiling.rows, KEYS=tiling.keys, HEADS=heads, KEY_DIM=expansion.key_dim, HALF=rank // 2,
            PADDED_HALF=_padded(rank // 2), PAIRS=expansion.rotated_dim // 2,
            PADDED_PAIRS=_padded(expansion.rotated_dim // 2), num_stages=tiling.num_stages, **self._geometry(layer),
        )  # fmt: skip
        if splits > 1:
            attention_kernels.merge_splits[(tokens * heads,)](
                parts, lse, mixed, splits, _MAX_SPLITS, rank, _padded(rank), **overlap.options(q.device)
            )
        torch.bmm(mixed.transpose(0, 1), expansion.values.mT, out=out.transpose(0, 1))

    def _tiles_of(self, run: Run, heads: int, rows: int) -> Tensor:
        """Each one's first row, where a row is a token's head."""
        first, device = run.tokens.start, self._batch.tables.device
        if first not in self._tiles:
            each = [range((s.first_token - first) * heads, (s.tokens.stop - first) * heads, rows) for s in run.spans]
            self._tiles[first] = (
                torch.arange(0, each[0].stop, rows, dtype=torch.int32, device=device)  # a graph cannot upload
                if len(each) == 1
                else upload(torch.tensor([row for starts in each for row in starts], dtype=torch.int32), device)
            )
        return self._tiles[first]

    def _geometry(self, layer: PagedLayer) -> dict[str, Any]:
        return {
            "GROUPS": self._batch.tables.shape[1],
            "PAGE_STRIDE": layer.page_stride,
            "BLOCK": layer.tokens_per_block,
            **overlap.options(layer.memory.device),
        }


def _padded(size: int) -> int:
    return max(16, next_power_of_2(size))
