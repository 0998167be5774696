"""CUDA graphs for the steps whose kernels are too short for Python to keep up with.

Those are a batch of decodes, and one short prefill alone, which is what follows a hit.
"""

from bisect import bisect_left
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from kvrelay.core.step import Chunk
from kvrelay.executor.inputs import PER_TOKEN_FIELDS, PackedStep, StepInputs, pack, unpack
from kvrelay.executor.memory import KvMemory

_BATCH_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 256, 384, 512)
_PREFILL_SIZES = (40, 128, 256, 384)
MAX_GRAPH_TOKENS = max(*_BATCH_SIZES, *_PREFILL_SIZES)
_MAX_DECODED_TOKENS = 9
"""A chunk this short, such as a token and its drafts, passes as so many decodes. Each of them reads all its keys."""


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
        shapes = [("prefill", size, [self._scratch(size)]) for size in reversed(_PREFILL_SIZES)]
        shapes += [("decode", size, [self._idle_decode] * size) for size in reversed(self._batch_sizes)]
        self._graphs: dict[Hashable, _Graph] = {(kind, size): self._capture(chunks) for kind, size, chunks in shapes}

    def pack(self, chunks: Sequence[Chunk]) -> PackedStep | None:
        """The step, padded for a graph. None if none fits."""
        lengths = [len(chunk.tokens) for chunk in chunks]
        num_tokens = sum(lengths)
        if any(chunk.images for chunk in chunks):
            return None
        # At least two tokens of padding, since `pack` would move a single one to the front.
        if len(chunks) == 1 < num_tokens and (size := _fit(_PREFILL_SIZES, num_tokens + 2)):
            return replace(pack([*chunks, self._scratch(size - num_tokens)]), graph=("prefill", size))
        if max(lengths) <= _MAX_DECODED_TOKENS and (size := _fit(self._batch_sizes, num_tokens)):
            return replace(pack([*chunks, *[self._idle_decode] * (size - num_tokens)]), graph=("decode", size))
        return None

    def replay(self, step: PackedStep) -> Tensor:
        """The hidden states, which hold until the next replay."""
        self._load(step)
        graph, hidden = self._graphs[step.graph]
        graph.replay()
        return hidden

    def _capture(self, chunks: Sequence[Chunk]) -> _Graph:
        step = pack(chunks)
        self._load(step)
        spans, size = step.spans, PER_TOKEN_FIELDS * step.num_tokens + self._table_size
        inputs = unpack(self._buffer[:size], spans, self._num_groups)
        inputs = replace(inputs, batch=replace(inputs.batch, ends_in_padding=spans[0].num_tokens > 1))
        self._forward(inputs)  # compiles, which a capture may not
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._shared_memory):
            return _Graph(graph, self._forward(inputs))

    def _load(self, step: PackedStep) -> None:
        self._buffer[: len(step.buffer)].copy_(step.buffer.pin_memory(), non_blocking=True)


def _fit(sizes: Sequence[int], needed: int) -> int | None:
    return sizes[bisect_left(sizes, needed)] if needed <= sizes[-1] else None
