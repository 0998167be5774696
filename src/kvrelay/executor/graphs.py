"""CUDA graphs for the steps whose kernels are too short for Python to keep up with.

Those are a batch of decodes, and one short prefill alone, which is what follows a hit.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from kvrelay.core.step import Chunk
from kvrelay.executor.inputs import PER_TOKEN_FIELDS, PackedStep, StepInputs, pack, unpack
from kvrelay.executor.memory import KvMemory

_BATCH_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 256, 384, 512)
_PREFILL_SIZES = (40, 128, 256, 384)


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    hidden: Tensor


class StepGraphs:
    """One graph for each of a few sizes. They share their inputs and their working memory."""

    def __init__(
        self, forward: Callable[[StepInputs], Tensor], memory: KvMemory, max_batch_size: int, max_seq_len: int
    ) -> None:
        self._forward, self._scratch, spec = forward, memory.scratch_chunk, memory.spec
        self._idle_decode = memory.scratch_chunk()
        self._batch_sizes = _BATCH_SIZES[: bisect_left(_BATCH_SIZES, max_batch_size) + 1]
        self._num_groups = len(spec.groups)
        longest = _PREFILL_SIZES[-1]
        self._table_size = (self._batch_sizes[-1] * spec.blocks_for(max_seq_len) + longest) * self._num_groups
        size = PER_TOKEN_FIELDS * max(self._batch_sizes[-1], longest) + self._table_size
        self._buffer = torch.zeros(size, dtype=torch.int32, device=memory.pages.device)
        self._shared_memory = torch.cuda.graph_pool_handle()
        self._prefills = {size: self._capture([self._scratch(size)]) for size in reversed(_PREFILL_SIZES)}
        self._decodes = {size: self._capture([self._idle_decode] * size) for size in reversed(self._batch_sizes)}

    def replay(self, chunks: Sequence[Chunk]) -> tuple[PackedStep, Tensor] | None:
        """The padded step and its hidden states, which hold until the next replay. None if no graph fits."""
        num_tokens = sum(len(chunk.tokens) for chunk in chunks)
        if num_tokens == len(chunks) and (size := _fit(self._batch_sizes, num_tokens)):
            return self._replay(self._decodes[size], [*chunks, *[self._idle_decode] * (size - num_tokens)])
        # At least two tokens of padding, since `pack` would move a single one to the front.
        if len(chunks) == 1 and (size := _fit(_PREFILL_SIZES, num_tokens + 2)):
            return self._replay(self._prefills[size], [*chunks, self._scratch(size - num_tokens)])
        return None

    def _replay(self, graph: _Graph, chunks: Sequence[Chunk]) -> tuple[PackedStep, Tensor]:
        packed = self._load(chunks)
        graph.graph.replay()
        return packed, graph.hidden

    def _capture(self, chunks: Sequence[Chunk]) -> _Graph:
        spans = self._load(chunks).spans
        size = PER_TOKEN_FIELDS * sum(span.num_tokens for span in spans) + self._table_size
        inputs = unpack(self._buffer[:size], spans, self._num_groups)
        inputs = replace(inputs, batch=replace(inputs.batch, ends_in_padding=spans[0].num_tokens > 1))
        self._forward(inputs)  # compiles, which a capture may not
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._shared_memory):
            return _Graph(graph, self._forward(inputs))

    def _load(self, chunks: Sequence[Chunk]) -> PackedStep:
        packed = pack(chunks)
        self._buffer[: len(packed.buffer)].copy_(packed.buffer.pin_memory(), non_blocking=True)
        return packed


def _fit(sizes: Sequence[int], needed: int) -> int | None:
    return sizes[bisect_left(sizes, needed)] if needed <= sizes[-1] else None
