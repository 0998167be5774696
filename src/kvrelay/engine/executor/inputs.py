"""Lays a step's chunks out as one flat batch, in one buffer, so that it reaches the device in one copy."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvrelay.core.request import Image
from kvrelay.core.step import Chunk, Ints
from kvrelay.kernels.paged import FlatBatch, Span, are_uneven

NOT_FED = -1
PER_TOKEN_FIELDS = 7


@dataclass(frozen=True, slots=True)
class StepInputs:
    """Views of the buffer."""

    tokens: Tensor
    fed_by: Tensor
    """[tokens]: the draw of the step before that replaces the token, or NOT_FED."""
    adapters: Tensor
    positions_saved: Tensor
    """[tokens]: see `Chunk`."""
    batch: FlatBatch


@dataclass(frozen=True, slots=True)
class PackedStep:
    buffer: Tensor
    """int32, on the host: the fields of `StepInputs`, positions, table starts, zeros for overflows, and page tables."""
    spans: Sequence[Span]
    first_rows: list[int]
    """For each chunk, in the order given, the row of its first token."""
    num_tokens: int
    graph: Hashable | None = None
    """The graph for which it is padded."""
    whole_images: Sequence[Span] = ()
    """The tokens that attend to each other in both directions. Each run ends where its image does."""


class StepOutputs(NamedTuple):
    hidden: Tensor
    """[tokens, width]"""
    overflowed: Tensor
    """See `FlatBatch`."""


def pack(chunks: Sequence[Chunk]) -> PackedStep:
    order = sorted(range(len(chunks)), key=lambda index: len(chunks[index].tokens) > 1)
    spans, first_rows, first_token, table_start = [], [0] * len(chunks), 0, 0
    for index in order:
        chunk = chunks[index]
        table_start += 2 * len(chunk.state.source) if chunk.state else 0
        spans.append(Span(first_token, len(chunk.tokens), chunk.start, table_start))
        first_rows[index] = first_token
        first_token += len(chunk.tokens)
        table_start += len(chunk.pages[0])

    ordered = [chunks[index] for index in order]
    first_tokens, lengths, positions, table_starts = np.array(spans).T
    groups = zip(*(_behind_state(chunk) if chunk.state else chunk.pages for chunk in ordered), strict=True)
    fields = (
        np.frombuffer(b"".join([chunk.tokens for chunk in ordered]), np.int32),
        np.repeat([NOT_FED if chunk.fed_by is None else chunk.fed_by for chunk in ordered], lengths),
        np.repeat([chunk.adapter for chunk in ordered], lengths),
        np.repeat([chunk.positions_saved for chunk in ordered], lengths),
        np.arange(first_token) + np.repeat(positions - first_tokens, lengths),
        np.repeat(table_starts, lengths),
        np.zeros(first_token, np.int32),
        np.stack([np.frombuffer(b"".join(pages), np.int32) for pages in groups], axis=1).ravel(),
    )
    buffer = torch.from_numpy(np.concatenate(fields, dtype=np.int32))
    images = [
        _part_of(span, each)
        for chunk, span in zip(ordered, spans, strict=True)
        for each in chunk.images
        if each.attends_both_ways
    ]
    return PackedStep(buffer, spans, first_rows, first_token, whole_images=images)


def _part_of(span: Span, image: Image) -> Span:
    start = max(span.position, image.start)
    assert image.end <= span.position + span.num_tokens
    return Span(span.first_token + start - span.position, image.end - start, start, span.table_start)


def _behind_state(chunk: Chunk) -> list[Ints]:
    """The pages of state come in the rows before the request's table, where the device finds them by its start."""
    assert chunk.state is not None
    return [chunk.state.source + chunk.state.target + pages for pages in chunk.pages]


def unpack(buffer: Tensor, spans: Sequence[Span], num_groups: int) -> StepInputs:
    size = PER_TOKEN_FIELDS * (spans[-1].first_token + spans[-1].num_tokens)
    tokens, fed_by, adapters, saved, positions, table_starts, overflowed = buffer[:size].view(PER_TOKEN_FIELDS, -1)
    is_uneven = are_uneven([span.position for span in spans if span.num_tokens == 1])
    tables = buffer[size:].view(-1, num_groups)
    batch = FlatBatch(spans, positions, table_starts, tables, overflowed, is_uneven=is_uneven)
    return StepInputs(tokens, fed_by, adapters, saved, batch)
