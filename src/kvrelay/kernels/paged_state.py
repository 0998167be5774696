"""Recurrent state in the pages of the cache.

Each KV head has an equal share of the state, as one run of float32 words that goes on from that head of one page to
that head of the next. So ranks divide state as they divide KV, and a page of it moves like any other.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kvrelay.core.layout import CacheSpec
from kvrelay.kernels import recurrent
from kvrelay.kernels.paged import FlatBatch
from kvrelay.kernels.recurrent import ScanInputs


class Part(NamedTuple):
    """Requests that are computed together: all those of one token, or one of several."""

    tokens: slice
    sources: Tensor
    """[requests, state groups]: pages, as is the next."""
    targets: Tensor

    @property
    def length(self) -> int:
        """The tokens of each request."""
        return int(self.tokens.stop - self.tokens.start) // len(self.sources)

    def of(self, x: Tensor) -> Tensor:
        return torch.unflatten(x[self.tokens], 0, (len(self.sources), -1))


class StepState:
    """Made once a step. For decodes the host reads no value of the inputs, so a graph can replay them.

    A `place` is the word of each head's share at which a piece of the state begins.
    """

    def __init__(self, spec: CacheSpec, pages: Tensor, batch: FlatBatch) -> None:
        self.words = pages[:, : spec.kv_bytes].view(torch.float32).unflatten(1, (spec.num_kv_heads, -1))
        decodes = sum(span.num_tokens == 1 for span in batch.spans)
        self.parts = [self._part(spec, batch, slice(0, decodes), decodes)] if decodes else []
        self.parts += [self._part(spec, batch, span.tokens, 1) for span in batch.spans[decodes:]]

    def convolve(self, place: int, x: Tensor, conv: torch.nn.Conv1d, widths: Sequence[int]) -> Tensor:
        """`x` is [tokens, channels]. The heads divide each run of `widths`, and all keep the channels after those."""
        weight, heads, outs = conv.weight[:, 0], self.words.shape[1], []
        behind, common = weight.shape[1] - 1, len(weight) - sum(widths)
        shares = [*(width // heads * behind for width in widths), common * behind]
        for part in self.parts:
            *runs, copies = self._read(part, place, sum(shares)).split_with_sizes(shares, -1)
            tail = torch.cat([*(run.flatten(1) for run in runs), copies[:, 0]], -1).unflatten(1, (-1, behind)).mT
            out, tail = recurrent.convolve(tail, part.of(x), weight, conv.bias)
            *runs, rest = tail.mT.flatten(1).split_with_sizes([width * behind for width in (*widths, common)], 1)
            runs = [*(run.unflatten(1, (heads, -1)) for run in runs), rest[:, None].expand(-1, heads, -1)]
            self._write(part, place, torch.cat(runs, -1))
            outs.append(out.flatten(0, 1))
        return _joined(outs)

    def scan(self, place: int, inputs: ScanInputs) -> Tensor:
        """`inputs` are float32 [tokens, ...]."""
        return _joined([self._scan(part, place, inputs) for part in self.parts])

    def _scan(self, part: Part, place: int, inputs: ScanInputs) -> Tensor:
        (_, heads, value_dim), key_dim, shares = inputs.value.shape, inputs.key.shape[2], self.words.shape[1]
        own = ScanInputs._make(None if each is None else part.of(each) for each in inputs)
        if self.words.is_cuda and place % value_dim == self.words.shape[2] % value_dim == 0:
            from kvrelay.kernels import recurrent_triton  # CPU builds of torch come without Triton

            return recurrent_triton.scan(self.words, part, place, own)
        matrix = self._read(part, place, heads // shares * key_dim * value_dim).view(-1, heads, key_dim, value_dim)
        out, matrix = recurrent.scan(matrix, own)
        self._write(part, place, matrix.reshape(len(matrix), shares, -1))
        return out.flatten(0, 1)

    @staticmethod
    def _part(spec: CacheSpec, batch: FlatBatch, tokens: slice, num_requests: int) -> Part:
        """A request's pages of state are listed just before its table: see `pack`."""
        rows = torch.arange(-2 * len(spec.state_groups), 0, device=batch.tables.device)
        starts = batch.table_starts[tokens][:num_requests, None]
        return Part(tokens, *batch.tables[:, 0][starts + rows].long().chunk(2, dim=1))

    def _read(self, part: Part, place: int, count: int) -> Tensor:
        """[requests, KV heads, count]"""
        cuts = self._cuts(place, count)
        return torch.cat([self.words[:, :, words][part.sources[:, group]] for group, words, _ in cuts], -1)

    def _write(self, part: Part, place: int, values: Tensor) -> None:
        for group, words, own in self._cuts(place, values.shape[2]):
            self.words[:, :, words].index_put_((part.targets[:, group],), values[:, :, own])

    def _cuts(self, place: int, count: int) -> Iterator[tuple[int, slice, slice]]:
        """For each page that a piece touches: its number in the state, its words, and the piece's words."""
        size = self.words.shape[2]
        for group in range(place // size, (place + count - 1) // size + 1):
            start, end = max(place, group * size), min(place + count, (group + 1) * size)
            yield group, slice(start - group * size, end - group * size), slice(start - place, end - place)


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
