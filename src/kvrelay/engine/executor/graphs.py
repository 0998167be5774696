"""CUDA graphs for the steps whose kernels are too short for Python to keep up with.

Those are decodes, with at most one short prefill, which is what follows a hit.
"""

from bisect import bisect_left
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from itertools import product, starmap
from typing import NamedTuple

import torch

from kvrelay.core.step import Chunk
from kvrelay.engine.executor.inputs import PER_TOKEN_FIELDS, PackedStep, StepInputs, StepOutputs, pack, unpack
from kvrelay.engine.executor.memory import KvMemory
from kvrelay.kernels.capture import Recorder
from kvrelay.kernels.paged import are_uneven

_BATCH_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 256, 384, 512)
_LEAST_EVEN = 32
"""Smaller batches always have their keys split."""
_PREFILL_SIZES = (40, 128, 256, 384, 512, 768, 1024)
"""Launched kernel by kernel, a step takes the host about 30 ms. That is about 1,024 tokens of an 8B model."""
_COMPANIONS = (0, 8, 64)
"""Decodes beside a prefill."""
MAX_GRAPH_TOKENS = max(_BATCH_SIZES[-1], _COMPANIONS[-1] + _PREFILL_SIZES[-1])
_MAX_DECODED_TOKENS = 9
"""A chunk this short, such as a token and its drafts, passes as so many decodes. Each of them reads all its keys."""
_MAX_KEYS_READ_AGAIN = 16384
"""Up to here, that costs less than padding the chunk to a prefill does."""


class Shape(NamedTuple):
    decodes: int
    prefill_tokens: int = 0
    is_uneven: bool = True
    """Graphs for uneven contexts suit even ones too, and are a few percent slower there."""
    by_layer: bool = False
    """It is cut wherever a layer-wise load has to be waited for. Such a step has one chunk."""


class _Graph(NamedTuple):
    pieces: list[Callable[[], object]]
    outputs: StepOutputs


class StepGraphs:
    """One graph for each of a few sizes. They share their inputs and their working memory."""

    def __init__(
        self,
        forward: Callable[[StepInputs, bool], StepOutputs],
        memory: KvMemory,
        max_batch_size: int,
        max_seq_len: int,
        *,
        loads_by_layer: bool = False,
    ) -> None:
        """`forward` is also given its shape's `by_layer`."""
        self._forward, self._scratch, spec = forward, memory.scratch_chunk, memory.spec
        self._idle_decode = memory.scratch_chunk()
        self._batch_sizes = _BATCH_SIZES[: bisect_left(_BATCH_SIZES, max_batch_size) + 1]
        self._companions = _COMPANIONS[: bisect_left(_COMPANIONS, max_batch_size - 1) + 1]
        self._num_groups, self._has_state = len(spec.attention_groups), bool(spec.state_groups)
        rows = spec.blocks_for(max_seq_len) + 2 * len(spec.state_groups)
        self._table_size = (self._batch_sizes[-1] * rows + MAX_GRAPH_TOKENS) * self._num_groups
        size = PER_TOKEN_FIELDS * MAX_GRAPH_TOKENS + self._table_size
        self._buffer = torch.zeros(size, dtype=torch.int32, device=memory.pages.device)
        self._recorder = Recorder(memory.pages.device)
        prefill_sizes = () if self._has_state else _PREFILL_SIZES
        shapes = [*starmap(Shape, product(self._companions, prefill_sizes)), *map(Shape, self._batch_sizes)]
        shapes += [Shape(size, is_uneven=False) for size in self._batch_sizes if size >= _LEAST_EVEN]
        if loads_by_layer:
            shapes += [Shape(1, by_layer=True), *(Shape(0, size, by_layer=True) for size in prefill_sizes)]
        self._graphs: dict[Hashable, _Graph] = {
            shape: self._capture(shape) for shape in sorted(shapes, key=sum, reverse=True)
        }

    def pack(self, chunks: Sequence[Chunk], *, by_layer: bool = False) -> PackedStep | None:
        """The step, padded for a graph. None if none fits."""
        if any(chunk.images for chunk in chunks):
            return None
        several = [chunk for chunk in chunks if len(chunk.tokens) > 1]
        if several and self._has_state:  # a recurrence can neither be padded nor pass as decodes
            return None
        if by_layer:
            return self._cut_for_a_load(self._with_a_prefill(chunks, several) or self._as_decodes(chunks, several))
        if len(several) == 1 and len(several[0].tokens) * several[0].end > _MAX_KEYS_READ_AGAIN:
            return self._with_a_prefill(chunks, several) or self._as_decodes(chunks, several)
        return self._as_decodes(chunks, several) or self._with_a_prefill(chunks, several)

    def _cut_for_a_load(self, step: PackedStep | None) -> PackedStep | None:
        if step and isinstance(step.graph, Shape) and (shape := step.graph._replace(by_layer=True)) in self._graphs:
            return replace(step, graph=shape)
        return None

    def _as_decodes(self, chunks: Sequence[Chunk], several: list[Chunk]) -> PackedStep | None:
        lengths = [len(chunk.tokens) for chunk in several]
        num_tokens = len(chunks) - len(several) + sum(lengths)
        if max(lengths, default=1) > _MAX_DECODED_TOKENS or not (size := _fit(self._batch_sizes, num_tokens)):
            return None
        shape = Shape(size, is_uneven=size < _LEAST_EVEN or are_uneven([chunk.start for chunk in chunks]))
        return replace(pack([*chunks, *[self._idle_decode] * (size - num_tokens)]), graph=shape)

    def _with_a_prefill(self, chunks: Sequence[Chunk], several: list[Chunk]) -> PackedStep | None:
        if len(several) != 1:
            return None
        length, others = len(several[0].tokens), len(chunks) - 1
        # At least two tokens of padding, since `pack` would move a single one to the front.
        decodes, size = _fit(self._companions, others), _fit(_PREFILL_SIZES, length + 2)
        if decodes is None or size is None:
            return None
        padding = [*[self._idle_decode] * (decodes - others), self._scratch(size - length)]
        return replace(pack([*chunks, *padding]), graph=Shape(decodes, size))

    def replay(self, step: PackedStep) -> StepOutputs:
        """The result holds until the next replay."""
        self._load(step)
        pieces, outputs = self._graphs[step.graph]
        for piece in pieces:
            piece()
        return outputs

    def _capture(self, shape: Shape) -> _Graph:
        decodes, prefill_tokens, is_uneven, by_layer = shape
        step = pack([*[self._idle_decode] * decodes, *([self._scratch(prefill_tokens)] if prefill_tokens else [])])
        self._load(step)
        spans, size = step.spans, PER_TOKEN_FIELDS * step.num_tokens + self._table_size
        inputs = unpack(self._buffer[:size], spans, self._num_groups)
        inputs = replace(inputs, batch=replace(inputs.batch, ends_in_padding=prefill_tokens > 0, is_uneven=is_uneven))
        return _Graph(*self._recorder.record(lambda: self._forward(inputs, by_layer)))

    def _load(self, step: PackedStep) -> None:
        self._buffer[: len(step.buffer)].copy_(step.buffer.pin_memory(), non_blocking=True)


def _fit(sizes: Sequence[int], needed: int) -> int | None:
    return sizes[bisect_left(sizes, needed)] if needed <= sizes[-1] else None
