"""Keeps the draft layer's KV level with the model's, and guesses the tokens that the next step will check."""

from array import array
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from kvrelay.core.step import Chunk
from kvrelay.engine.executor.graphs import MAX_GRAPH_TOKENS
from kvrelay.engine.executor.inputs import StepInputs
from kvrelay.engine.executor.memory import KvMemory
from kvrelay.engine.executor.runner import Runner, take_rows
from kvrelay.kernels.paged import upload
from kvrelay.model.paged_model import Attend, PagedModel

_UNKNOWN_TOKEN = array("i", [0])


class Drafter:
    """At each position the draft layer takes the model's features there, and the token that comes next.

    If it overflows, the request goes on: its KV is kept finite like any other, and only the guesses suffer.
    """

    def __init__(self, model: PagedModel, memory: KvMemory, max_draws: int, max_num_tokens: int) -> None:
        self._model, self._memory = model, memory
        self.runner = Runner(self._forward, memory, max_draws)
        assert model.attached.draft is not None
        shape = (max(max_num_tokens, MAX_GRAPH_TOKENS), model.attached.draft.width)
        self._features = torch.zeros(shape, dtype=model.module.dtype, device=model.device)
        """In the order of the flat batch, and always in the same place, for the graphs to read."""

    def propose(
        self, chunks: Sequence[Chunk], drawn: list[int], features: Tensor, first_rows: Sequence[int]
    ) -> dict[int, list[int]]:
        """Drafts for each chunk that has draws."""
        settled, first_draw = [], 0
        for chunk in chunks:
            settled.append(_shifted(chunk, drawn[first_draw : first_draw + len(chunk.draws)]))
            first_draw += len(chunk.draws)
        hidden, last_rows = self._catch_up(settled, features, first_rows)
        drafting = [index for index, chunk in enumerate(chunks) if chunk.draws]
        if not drafting:
            return {}
        streams = [settled[index] for index in drafting]
        guesses = self._guess(streams, take_rows(hidden, [last_rows[index] for index in drafting]))
        return {chunk.request_id: row[: 1 + self._room(chunk)] for chunk, row in zip(streams, guesses, strict=True)}

    def _catch_up(self, chunks: list[Chunk], features: Tensor, sources: Sequence[int]) -> tuple[Tensor, list[int]]:
        """Write the draft KV of all that has settled. Gives the hidden states, and each chunk's last row."""
        packed = self.runner.pack(chunks)
        rows = np.zeros(packed.num_tokens, np.int64)
        for chunk, first, source in zip(chunks, packed.first_rows, sources, strict=False):
            rows[first : first + len(chunk.tokens)] = np.arange(source, source + len(chunk.tokens))
        self._features[: len(rows)] = features[upload(torch.from_numpy(rows), features.device)]
        last_rows = [first + len(chunk.tokens) - 1 for chunk, first in zip(chunks, packed.first_rows, strict=False)]
        return self.runner.run(packed).hidden, last_rows

    def _guess(self, streams: list[Chunk], hidden: Tensor) -> list[list[int]]:
        guesses = [self._model.pick_drafts(hidden)]
        for ahead in range(min(self._model.max_drafts - 1, max(map(self._room, streams)))):
            self.runner.drawn[: len(streams)], self._features[: len(streams)] = guesses[-1], hidden
            chunks = [
                Chunk(chunk.request_id, chunk.end + ahead, _UNKNOWN_TOKEN, chunk.pages, fed_by=index)
                if ahead < self._room(chunk)
                else self._memory.scratch_chunk()
                for index, chunk in enumerate(streams)
            ]
            hidden = self.runner.run(self.runner.pack(chunks)).hidden[: len(streams)]
            guesses.append(self._model.pick_drafts(hidden))
        return list(torch.stack(guesses, dim=1).tolist())

    def _room(self, chunk: Chunk) -> int:
        """The slots that the request has beyond `chunk`."""
        return len(chunk.pages[0]) * self._memory.spec.tokens_per_block - chunk.end

    def _forward(self, tokens: Tensor, inputs: StepInputs, attend: Attend) -> Tensor:
        return self._model.draft(tokens, self._features[: len(tokens)], inputs.batch.positions, attend)


def _shifted(chunk: Chunk, drawn: list[int]) -> Chunk:
    """The positions of `chunk` that count, each with the token that follows it."""
    following = chunk.accepted(drawn) if chunk.next_token is None else [chunk.next_token]
    tokens = chunk.tokens[1 : len(chunk.tokens) - chunk.num_drafts] + array("i", following)
    return Chunk(chunk.request_id, chunk.start, tokens, chunk.pages)
