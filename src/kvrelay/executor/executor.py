"""Runs step plans on one device."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from kvrelay.core.request import Logprobs
from kvrelay.core.step import Chunk, Draw, StepPlan, StepResult
from kvrelay.executor.graphs import StepGraphs
from kvrelay.executor.inputs import NOT_FED, StepInputs, pack, unpack
from kvrelay.executor.memory import KvMemory
from kvrelay.executor.sampler import sample, top_logprobs
from kvrelay.kernels.attention_torch import TorchAttention
from kvrelay.kernels.paged import FlatBatch, PagedAttention, Scoring, upload
from kvrelay.model.paged_model import PagedModel


class LayerHooks(Protocol):
    def wait_for_layer_load(self, layer: int) -> None: ...

    def save_kv_layer(self, layer: int) -> None: ...


class RunningStep:
    """A step's results on their way to the host."""

    def __init__(self, device: torch.device, draws: Sequence[Draw], results: Sequence[Tensor]) -> None:
        self._draws = draws
        self._results = [result.to("cpu", non_blocking=True) for result in results]
        self._ended = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    def is_done(self) -> bool:
        return self._ended is None or bool(self._ended.query())

    def result(self) -> StepResult:
        if self._ended:
            self._ended.synchronize()
        if not self._draws:
            return StepResult([])
        tokens, *reported = (result.tolist() for result in self._results)
        logprobs = {}
        for row, (values, top_tokens) in enumerate(zip(*reported, strict=True)):
            if (count := self._draws[row].params.logprobs) is not None:
                logprobs[row] = Logprobs(values[0], tuple(zip(top_tokens, values, strict=True))[1 : 1 + count])
        return StepResult(tokens, logprobs)


class ModelExecutor:
    def __init__(self, model: PagedModel, memory: KvMemory, max_batch_size: int) -> None:
        self.model, self.memory = model, memory
        self._hooks: LayerHooks | None = None
        self._attention = _attention_for(model.device)
        self._graphs: StepGraphs | None = None
        self._max_batch_size = max_batch_size
        self._drawn = torch.zeros(max_batch_size, dtype=torch.int64, device=model.device)
        """The last step's tokens. The next step takes them from here, so it can be queued before they exist."""

    @torch.inference_mode()
    def capture_graphs(self, max_seq_len: int) -> None:
        if self.model.is_compiled and self.model.device.type == "cuda":
            self._graphs = StepGraphs(self._forward, self.memory, self._max_batch_size, max_seq_len)

    def call_for_each_layer(self, hooks: LayerHooks) -> None:
        """A graph's replay runs no Python, so the graphs go."""
        self._hooks, self._graphs = hooks, None

    @torch.inference_mode()
    def launch(self, plan: StepPlan) -> RunningStep:
        for source, target in plan.copies:
            self.memory.copy(source, target)
        draws = [chunk.draw for chunk in plan.chunks if chunk.draw is not None]
        hidden = self._run(plan.chunks) if plan.chunks else None
        results = self._draw(self.model.logits(hidden), draws) if hidden is not None and draws else []
        return RunningStep(self.model.device, draws, results)

    def _run(self, chunks: Sequence[Chunk]) -> Tensor:
        """The hidden state behind each draw."""
        device = self.model.device
        if self._graphs and (replayed := self._graphs.replay(chunks)):
            packed, hidden = replayed
        else:
            packed = pack(chunks)
            hidden = self._forward(unpack(upload(packed.buffer, device), packed.spans, len(self.memory.spec.groups)))
        if packed.draw_rows == list(range(len(packed.draw_rows))):
            return hidden[: len(packed.draw_rows)]
        return hidden[upload(torch.tensor(packed.draw_rows), device)]

    def _forward(self, inputs: StepInputs) -> Tensor:
        attention, hooks = self._attention(inputs.batch), self._hooks

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
            if hooks:
                hooks.wait_for_layer_load(layer)
            out = attention(self.memory.layers[layer], q, k, v, scoring)
            if hooks:
                hooks.save_kv_layer(layer)
            return out

        tokens = torch.where(inputs.fed_by == NOT_FED, inputs.tokens, self._drawn[inputs.fed_by])
        return self.model.forward(tokens, inputs.batch.positions, attend)

    def _draw(self, logits: Tensor, draws: Sequence[Draw]) -> list[Tensor]:
        tokens = sample(logits, draws)
        self._drawn[: len(draws)] = tokens
        counts = [draw.params.logprobs for draw in draws if draw.params.logprobs is not None]
        return [tokens, *top_logprobs(logits, tokens, max(counts))] if counts else [tokens]


def _attention_for(device: torch.device) -> Callable[[FlatBatch], PagedAttention]:
    if device.type == "cpu":
        return TorchAttention
    from kvrelay.kernels.attention_triton import TritonAttention  # CPU builds of torch come without Triton

    return TritonAttention
