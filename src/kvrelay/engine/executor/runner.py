"""Puts chunks through a model: by a CUDA graph where one fits, and kernel by kernel where none does."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from kvrelay.core.step import Chunk
from kvrelay.engine.executor.graphs import StepGraphs
from kvrelay.engine.executor.inputs import NOT_FED, PackedStep, StepInputs, StepOutputs, pack, unpack
from kvrelay.engine.executor.memory import KvMemory
from kvrelay.kernels.attention_cpu import CpuAttention
from kvrelay.kernels.attention_images import ImageAttention
from kvrelay.kernels.capture import between_graphs
from kvrelay.kernels.latent import TorchLatentAttention
from kvrelay.kernels.paged import FlatBatch, PagedAttention, Scoring, Span, upload
from kvrelay.model.paged_model import Attend
from kvrelay.pool.layerwise import LayerwiseCopy

Forward = Callable[[Tensor, StepInputs, Attend], Tensor]
"""From (tokens, inputs, attend) to [tokens, width]."""


class LayerHooks(Protocol):
    def wait_for_layer_load(self, layer: int) -> None: ...

    def save_kv_layer(self, layer: int) -> None: ...


class Runner:
    def __init__(self, forward: Forward, memory: KvMemory, max_draws: int, stages: Sequence[int] = ()) -> None:
        """`stages` are the layers before which a step waits for a layer-wise load."""
        self._stages = stages
        self.loads: LayerwiseCopy | None = None
        self._model_forward, self._memory, self._device = forward, memory, memory.pages.device
        self._attention = _attention_for(self._device, is_latent=memory.spec.is_latent)
        self._hooks: LayerHooks | None = None
        self._graphs: StepGraphs | None = None
        self.drawn = torch.zeros(max_draws, dtype=torch.int64, device=self._device)
        """The last run's tokens. The next takes them from here, so it can be queued before they exist."""

    def capture_graphs(self, max_seq_len: int) -> None:
        self._graphs = StepGraphs(
            self._forward, self._memory, len(self.drawn), max_seq_len, loads_by_layer=bool(self._stages)
        )

    def call_for_each_layer(self, hooks: LayerHooks) -> None:
        """A graph's replay runs no Python, so the graphs go."""
        self._hooks, self._graphs = hooks, None

    def pack(self, chunks: Sequence[Chunk]) -> PackedStep:
        return (self._graphs and self._graphs.pack(chunks, by_layer=self._is_loading)) or pack(chunks)

    def run(self, step: PackedStep) -> StepOutputs:
        """The result holds until the next run."""
        if self._graphs and step.graph is not None:
            outputs = self._graphs.replay(step)
        else:
            inputs = unpack(upload(step.buffer, self._device), step.spans, len(self._memory.spec.attention_groups))
            outputs = self._forward(inputs, self._is_loading, step.whole_images)
        if self.loads:
            self.loads.wait_for_all()  # a draft head's layer is still to come
        return outputs

    @property
    def _is_loading(self) -> bool:
        return self.loads is not None and self.loads.is_under_way

    def _wait_for_load(self, layer: int) -> None:
        if self.loads:
            self.loads.wait_for(layer)

    def _forward(self, inputs: StepInputs, by_layer: bool, whole_images: Sequence[Span] = ()) -> StepOutputs:
        attention, hooks = self._attention(inputs.batch), self._hooks
        if whole_images:
            attention = ImageAttention(attention, inputs.batch, whole_images)

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
            if by_layer and layer in self._stages:
                between_graphs(partial(self._wait_for_load, layer))
            if hooks:
                hooks.wait_for_layer_load(layer)
            out = attention(self._memory.layers[layer], q, k, v, scoring)
            if hooks:
                hooks.save_kv_layer(layer)
            return out

        tokens = torch.where(inputs.fed_by == NOT_FED, inputs.tokens, self.drawn[inputs.fed_by])
        return StepOutputs(self._model_forward(tokens, inputs, attend), inputs.batch.overflowed)


def take_rows(tensor: Tensor, rows: list[int]) -> Tensor:
    if rows == list(range(len(rows))):
        return tensor[: len(rows)]
    return tensor[upload(torch.tensor(rows), tensor.device)]


def _attention_for(device: torch.device, *, is_latent: bool) -> Callable[[FlatBatch], PagedAttention]:
    if device.type == "cpu":
        return TorchLatentAttention if is_latent else CpuAttention
    from kvrelay.kernels.attention_triton import TritonAttention  # CPU builds of torch come without Triton
    from kvrelay.kernels.latent_triton import TritonLatentAttention

    return TritonLatentAttention if is_latent else TritonAttention
