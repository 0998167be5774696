"""CUDA graphs for steps that only decode, whose kernels are too short for Python to keep up with."""

from bisect import bisect_left
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from kvrelay.core.step import Chunk
from kvrelay.executor.inputs import PER_TOKEN_FIELDS, PackedStep, StepInputs, pack, unpack
from kvrelay.executor.memory import KvMemory

_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 256, 384, 512)


class DecodeGraphs:
    """One graph for each of a few batch sizes. They share their inputs and their working memory."""

    def __init__(
        self, forward: Callable[[StepInputs], Tensor], memory: KvMemory, max_batch_size: int, max_seq_len: int
    ) -> None:
        self._sizes = _SIZES[: bisect_left(_SIZES, max_batch_size) + 1]
        self._padding = memory.scratch_chunk()
        largest, num_groups = self._sizes[-1], len(memory.spec.groups)
        capacity = largest * (PER_TOKEN_FIELDS + memory.spec.blocks_for(max_seq_len) * num_groups)
        self._buffer = torch.zeros(capacity, dtype=torch.int32, device=memory.pages.device)
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        shared_memory = torch.cuda.graph_pool_handle()
        for size in reversed(self._sizes):
            packed = pack([self._padding] * size)
            self._load(packed)
            table_rows = (capacity - PER_TOKEN_FIELDS * size) // num_groups
            inputs = unpack(self._buffer[: PER_TOKEN_FIELDS * size + table_rows * num_groups], packed.spans, num_groups)
            forward(inputs)  # compiles, which a capture may not
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=shared_memory):
                hidden = forward(inputs)
            self._graphs[size] = graph, hidden

    def padded(self, chunks: Sequence[Chunk]) -> Sequence[Chunk] | None:
        """`chunks`, filled up to the size of a graph, or None if no graph can run them."""
        if len(chunks) > self._sizes[-1] or any(len(chunk.tokens) > 1 for chunk in chunks):
            return None
        size = self._sizes[bisect_left(self._sizes, len(chunks))]
        return [*chunks, *[self._padding] * (size - len(chunks))]

    def replay(self, packed: PackedStep) -> Tensor:
        """Hidden states, which hold until the next replay."""
        graph, hidden = self._graphs[len(packed.spans)]
        self._load(packed)
        graph.replay()
        return hidden

    def _load(self, packed: PackedStep) -> None:
        self._buffer[: len(packed.buffer)].copy_(packed.buffer.pin_memory(), non_blocking=True)
