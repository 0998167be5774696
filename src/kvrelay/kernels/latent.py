"""Latent attention: the choice between its two ways, and both of them in PyTorch, which is the CPU's path.

A token's *latent* has a compressed part, from which a matrix makes each head's key and value, and a rotated part, which
ends every head's key. Pages hold it as one KV head, with the first half of both as its key and the second as its value.

*Absorbed*, the matrix is applied to the queries and to the results, and the latents are read as they are. *Expanded*,
it is applied to the latents, which costs much for each key and makes each pair of tokens several times cheaper.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.kernels.paged import Expansion, FlatBatch, PagedLayer, Scoring, Span

PIECE_KEYS = 8192
"""Keys that are expanded at once. A long context's would take gigabytes."""
_TILE_TOKENS = 32
"""Absorbed queries that attend at once. It bounds their scores."""

Way = Literal["decodes", "absorbed", "expanded"]


class Run(NamedTuple):
    """Neighbouring spans that attend in the same way."""

    way: Way
    spans: Sequence[Span]

    @property
    def tokens(self) -> slice:
        return slice(self.spans[0].first_token, self.spans[-1].tokens.stop)


def to_halves(compressed: Tensor, rotated: Tensor) -> tuple[Tensor, Tensor]:
    """The key and the value of a page, [tokens, 1, dim], from [tokens, width] each."""
    k, v = (torch.cat(both, dim=1)[:, None] for both in zip(compressed.chunk(2, 1), rotated.chunk(2, 1), strict=True))
    return k, v


def from_halves(k: Tensor, v: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    half = rank // 2
    return torch.cat([k[:, 0, :half], v[:, 0, :half]], dim=1), torch.cat([k[:, 0, half:], v[:, 0, half:]], dim=1)


def is_cheaper_expanded(span: Span, expansion: Expansion) -> bool:
    """By the multiplications for one head. Both ways apply the matrix once for each new token."""
    pairs = span.num_tokens * (span.position + (span.num_tokens + 1) / 2)
    saved_on_a_pair = 2 * expansion.rank - expansion.key_dim - expansion.value_dim
    return pairs * saved_on_a_pair > span.position * expansion.rank * (expansion.key_dim + expansion.value_dim)


class TorchLatentAttention:
    """A `PagedAttention` whose `k` and `v` are a latent's halves. A query ends with its rotated part."""

    def __init__(self, batch: FlatBatch) -> None:
        self._batch = batch
        self._runs: list[Run] = []

    def __call__(self, layer: PagedLayer, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        expansion = scoring.expansion
        assert expansion is not None
        self._write(layer, k, v)
        self._runs = self._runs or list(self._plan(q, expansion))
        out = q.new_empty((*q.shape[:2], expansion.value_dim))
        for run in self._runs:
            if run.way != "expanded":
                self._attend_absorbed(out[run.tokens], layer, run, q[run.tokens], expansion, scoring.scale)
                continue
            for span in run.spans:
                out[span.tokens] = self._attend_expanded(layer, span, q[span.tokens], expansion, scoring.scale)
        return out

    def _plan(self, q: Tensor, expansion: Expansion) -> Iterator[Run]:
        may_expand = self._may_expand(q, expansion)

        def way(span: Span) -> Way:
            if span.num_tokens == 1:
                return "decodes"
            return "expanded" if may_expand and is_cheaper_expanded(span, expansion) else "absorbed"

        return (Run(each, list(spans)) for each, spans in groupby(self._batch.spans, way))

    def _may_expand(self, q: Tensor, expansion: Expansion) -> bool:
        return True

    def _write(self, layer: PagedLayer, k: Tensor, v: Tensor) -> None:
        batch = self._batch
        rows = self._rows(layer, batch.table_starts, batch.positions, k.shape[2])
        batch.overflowed.masked_fill_(~(k.isfinite() & v.isfinite()).flatten(1).all(1), 1)
        keys = layer.memory.view(-1, 1, k.shape[2])
        keys[rows], keys[rows + layer.tokens_per_block] = k.nan_to_num(0, 0, 0), v.nan_to_num(0, 0, 0)

    def _read(self, layer: PagedLayer, span: Span, tokens: range, expansion: Expansion) -> tuple[Tensor, Tensor]:
        """The compressed and the rotated parts of some tokens of a span's request."""
        keys = layer.memory.view(-1, 1, expansion.half_dim)
        positions = torch.arange(tokens.start, tokens.stop, device=keys.device)
        rows = self._rows(layer, span.table_start, positions, expansion.half_dim)
        halves = (keys.index_select(0, each) for each in (rows, rows + layer.tokens_per_block))
        return from_halves(next(halves), next(halves), expansion.rank)

    def _rows(self, layer: PagedLayer, table_starts: Tensor | int, positions: Tensor, dim: int) -> Tensor:
        pages = self._batch.tables[table_starts + positions // layer.tokens_per_block, layer.group].long()
        return pages * (layer.page_stride // dim) + positions % layer.tokens_per_block

    def _attend_absorbed(
        self, out: Tensor, layer: PagedLayer, run: Run, q: Tensor, expansion: Expansion, scale: float
    ) -> None:
        """In float32, in which a CPU is fastest."""
        plain, rotated = q.float().split_with_sizes([expansion.key_dim, expansion.rotated_dim], dim=2)
        queries = torch.cat([torch.einsum("thd,hdr->thr", plain, expansion.keys.float()), rotated], dim=2)
        mixed = []
        for span, own in zip(run.spans, queries.split_with_sizes([s.num_tokens for s in run.spans]), strict=True):
            latents = torch.cat(self._read(layer, span, range(span.position + span.num_tokens), expansion), 1).float()
            for start in range(0, span.num_tokens, _TILE_TOKENS):
                mixed.append(_mix(own[start : start + _TILE_TOKENS], latents, span.position + start, scale))
        out.copy_(torch.einsum("thr,hdr->thd", torch.cat(mixed)[:, :, : expansion.rank], expansion.values.float()))

    def _attend_expanded(self, layer: PagedLayer, span: Span, q: Tensor, expansion: Expansion, scale: float) -> Tensor:
        """The span over itself, and then over each piece of what is behind it, merged by log-sum-exp."""

        def attend(tokens: range, *, is_causal: bool) -> tuple[Tensor, Tensor]:
            keys, values = _expand(*self._read(layer, span, tokens, expansion), expansion)
            return _attend_dense(q, keys, values, scale, is_causal=is_causal)

        out, lse = attend(range(span.position, span.position + span.num_tokens), is_causal=True)
        for start in range(0, span.position, PIECE_KEYS):
            more, more_lse = attend(range(start, min(start + PIECE_KEYS, span.position)), is_causal=False)
            out = out.float().lerp_(more.float(), (more_lse - lse).sigmoid()[:, :, None])
            lse = torch.logaddexp(lse, more_lse)
        return out


def _mix(queries: Tensor, latents: Tensor, position: int, scale: float) -> Tensor:
    """For absorbed `queries` [tokens, heads, width] from `position` on, the latents as they weigh them."""
    positions = torch.arange(position + len(queries), device=queries.device)
    scores = (queries * scale) @ latents[: len(positions)].T
    scores.masked_fill_(positions > positions[position:, None, None], -torch.inf)
    return scores.softmax(2) @ latents[: len(positions)]


def _expand(compressed: Tensor, rotated: Tensor, expansion: Expansion) -> tuple[Tensor, Tensor]:
    """Keys and values, [tokens, heads, dim]."""
    matrix = expansion.matrix.flatten(0, 1)
    if compressed.is_cpu:
        compressed, rotated, matrix = compressed.float(), rotated.float(), matrix.float()
    both = functional.linear(compressed, matrix).unflatten(1, expansion.matrix.shape[:2])
    plain, values = both.split_with_sizes([expansion.key_dim, expansion.value_dim], dim=2)
    return torch.cat([plain, rotated[:, None].expand(-1, both.shape[1], -1)], dim=2), values


def _attend_dense(q: Tensor, k: Tensor, v: Tensor, scale: float, *, is_causal: bool) -> tuple[Tensor, Tensor]:
    """Gives [tokens, heads, dim] and its log-sum-exp, which the public function does not. It takes only one width."""
    width, aten = max(k.shape[2], v.shape[2]), torch.ops.aten
    padded = (x if x.shape[2] == width else functional.pad(x, (0, width - x.shape[2])) for x in (q.to(k.dtype), k, v))
    flash = aten._scaled_dot_product_flash_attention_for_cpu if q.is_cpu else aten._scaled_dot_product_flash_attention
    out, lse, *_ = flash(*(x[None].transpose(1, 2) for x in padded), 0.0, is_causal, scale=scale)
    return out[0, :, :, : v.shape[2]].transpose(0, 1), lse[0].T
