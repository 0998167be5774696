"""Records work as CUDA graphs, with gaps for the calls that have to run on the host each time."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

_recorder: ContextVar["Recorder | None"] = ContextVar("recorder", default=None)


def outside_graphs(call: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """`call(tensor)`, which gives the same shape and may work in place. A replay calls it again."""
    recorder = _recorder.get()
    return recorder.leave_gap(call, tensor) if recorder else call(tensor)


def between_graphs(call: Callable[[], object]) -> None:
    """The same for a call that touches no tensor."""
    recorder = _recorder.get()
    recorder.cut(call) if recorder else call()


class Recorder:
    """Its recordings share their working memory, so what one gives holds until the next is replayed."""

    def __init__(self, device: torch.device) -> None:
        self._stream, self._memory = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
        self._graph = torch.cuda.CUDAGraph()
        self._pieces: list[Callable[[], object]] = []
        self._exchanged: dict[tuple[torch.Size, torch.dtype], Tensor] = {}
        """One for all gaps, since a tensor that each held on to could not be used again by any graph."""

    def record(self, work: Callable[[], T]) -> tuple[list[Callable[[], object]], T]:
        """The calls that replay `work`, in order, and its result, which they fill."""
        is_first, self._pieces = not self._pieces, []
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            if is_first:
                work()  # cuBLAS sets itself up for each stream, which it cannot do in a capture
            self._stream.synchronize()
            token = _recorder.set(self)
            self._begin()
            try:
                result = work()
            finally:
                _recorder.reset(token)
                self._end()
        return self._pieces, result

    def leave_gap(self, call: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
        if (key := (tensor.shape, tensor.dtype)) not in self._exchanged:
            self._exchanged[key] = tensor.new_empty(tensor.shape)
        exchanged = self._exchanged[key].copy_(tensor)
        self.cut(partial(_call_in_place, call, exchanged))
        return exchanged.clone()

    def cut(self, call: Callable[[], object]) -> None:
        self._end()
        self._pieces.append(call)
        self._begin()

    def _begin(self) -> None:
        self._graph = torch.cuda.CUDAGraph()
        self._graph.capture_begin(self._memory, capture_error_mode="thread_local")

    def _end(self) -> None:
        self._graph.capture_end()
        self._pieces.append(self._graph.replay)


def _call_in_place(call: Callable[[Tensor], Tensor], tensor: Tensor) -> None:
    if (result := call(tensor)) is not tensor:
        tensor.copy_(result)
