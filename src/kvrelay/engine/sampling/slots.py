"""Keeps each request's settings, seed, biases and token counts on the device."""

from array import array
from collections import OrderedDict
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from kvrelay.core.sampling import SamplingParams
from kvrelay.core.step import Chunk, Draw, Ints
from kvrelay.kernels.paged import upload
from kvrelay.kernels.sampling import Settings, Tables

PLAIN = 0
"""The slot of every request that takes the likeliest token, with no penalty or bias."""
_GREEDY_BELOW = 1e-5


@dataclass(slots=True)
class _Slot:
    index: int
    num_counted: int | None
    """Of the request's tokens. None if it has no penalties."""


class Slots:
    """Only settled tokens are counted, so a step that is thrown away leaves no trace.

    Nobody says when a request ends. A new one takes the slot that has been idle longest, and if that slot's owner does
    come back, its draw has all that is needed to fill another.
    """

    def __init__(self, max_requests: int, vocab_size: int, device: torch.device) -> None:
        self._capacity, self._vocab_size, self._device = max_requests, vocab_size, device
        self.tables = Tables(
            torch.tensor([Settings()] * (1 + max_requests), dtype=torch.float32, device=device),
            torch.zeros((1 + max_requests, 2), dtype=torch.int32, device=device),
            torch.empty((1 + max_requests, vocab_size), dtype=torch.int32, device=device),
            torch.empty((1 + max_requests, vocab_size), dtype=torch.float32, device=device),
        )
        self._slots: OrderedDict[int, _Slot] = OrderedDict()
        self._new: dict[int, Draw] = {}
        self._uncounted = array("q")
        """Places in the flattened counts."""

    def find(self, chunk: Chunk) -> int:
        """The slot for the chunk's draws. It is up to date after `flush`."""
        draw = chunk.draws[0]
        if slot := self._slots.get(chunk.request_id):
            self._slots.move_to_end(chunk.request_id)
        elif draw.params.temperature >= _GREEDY_BELOW or draw.params.logit_bias or draw.params.has_penalties:
            slot = self._slots[chunk.request_id] = self._take(chunk)
        else:
            return PLAIN
        if slot.num_counted is not None:
            assert draw.history is not None
            first, end = slot.index * self._vocab_size, len(draw.history)
            for token in draw.history[slot.num_counted :]:
                self._uncounted.append(first + token)
            slot.num_counted = end
        return slot.index

    def flush(self) -> None:
        if self._new:
            slots, draws = self._upload(list(self._new)), self._new.values()
            seeds = np.array([draw.seed % 2**64 for draw in draws], np.uint64).view(np.int32).reshape(-1, 2)
            settings = torch.tensor([self._settings(draw.params) for draw in draws], dtype=torch.float32)
            self.tables.settings[slots] = upload(settings, self._device)
            self.tables.seeds[slots] = upload(torch.from_numpy(seeds), self._device)
            self._new = {}
        if self._uncounted:
            places, self._uncounted = self._upload(self._uncounted), array("q")
            self.tables.counts.view(-1).index_add_(0, places, torch.full_like(places, 2, dtype=torch.int32))

    def _take(self, chunk: Chunk) -> _Slot:
        is_full = len(self._slots) == self._capacity
        index = self._slots.popitem(last=False)[1].index if is_full else 1 + len(self._slots)
        draw = self._new[index] = chunk.draws[0]
        if bias := draw.params.logit_bias:
            amounts = upload(torch.tensor(list(bias.values()), dtype=torch.float32), self._device)
            self.tables.biases[index].zero_().index_copy_(0, self._upload(list(bias)), amounts)
        if not draw.params.has_penalties:
            return _Slot(index, None)
        assert draw.history is not None
        self.tables.counts[index].zero_().index_fill_(0, self._upload(draw.history[: chunk.prompt_length]), 1)
        return _Slot(index, chunk.prompt_length)

    def _settings(self, params: SamplingParams) -> Settings:
        return Settings(
            params.temperature if params.temperature >= _GREEDY_BELOW else 0,
            params.top_k if 0 < params.top_k < self._vocab_size else 0,
            params.top_p,
            params.min_p,
            params.repetition_penalty,
            params.presence_penalty,
            params.frequency_penalty,
            bool(params.logit_bias),
        )

    def _upload(self, indices: list[int] | Ints) -> Tensor:
        return upload(torch.from_numpy(np.array(indices, np.int64)), self._device)
