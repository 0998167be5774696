"""Keeps the draft layer's KV level with the model's, and guesses the tokens that the next step will check."""

from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

from kvrelay.core.step import Chunk, Ints
from kvrelay.engine.executor.graphs import MAX_GRAPH_TOKENS
from kvrelay.engine.executor.inputs import StepInputs
from kvrelay.engine.executor.memory import KvMemory
from kvrelay.engine.executor.results import DraftsCopy
from kvrelay.engine.executor.runner import Runner
from kvrelay.kernels.paged import upload
from kvrelay.model.paged_model import Attend, PagedModel

_ON_DEVICE = array("i", [-1])
"""In place of a token that the host does not know."""
_NO_DRAFT = -1


class Drafter:
    """At each position the draft layer takes the model's features there, and the token that comes next.

    The host does not wait to learn which drafts were accepted. The layer runs on all of them, and like the model leaves
    KV in the slots of rejected ones, which is written again before their block is whole.

    If it overflows, the request goes on: its KV is kept finite like any other, and only the guesses suffer.
    """

    def __init__(self, model: PagedModel, memory: KvMemory, max_draws: int, max_num_tokens: int) -> None:
        self._model, self._memory = model, memory
        self.runner = Runner(self._forward, memory, max_draws)
        assert model.attached.draft is not None
        # These have a row for each of the flat batch, and are always in the same place, for the graphs to read.
        rows, width = max(max_num_tokens, MAX_GRAPH_TOKENS), model.attached.draft.width
        self._features = torch.zeros((rows, width), dtype=model.module.dtype, device=model.device)
        self._tokens = torch.zeros(rows, dtype=torch.int64, device=model.device)
        self._shifts = torch.zeros(rows, dtype=torch.int32, device=model.device)
        """Added to the positions that the host has planned."""
        self._spare_pages = memory.scratch_chunk(model.max_drafts).pages[0]

    def propose(
        self, chunks: Sequence[Chunk], features: Tensor, drawn: Tensor | None, draw_rows: list[int]
    ) -> DraftsCopy | None:
        """Drafts for each chunk that has draws. Rows are those of the model's flat batch."""
        self._features[: len(features)] = features
        if drawn is None:
            self._catch_up(chunks)
            return None
        streams = [chunk for chunk in chunks if chunk.draws]
        rows = upload(torch.tensor(draw_rows), drawn.device)
        self._tokens.index_copy_(0, rows, drawn)
        hidden = self._catch_up(chunks)
        accepted, last_draws = self._accept(streams, drawn)
        guesses = self._guess(streams, accepted, hidden[rows[last_draws]])
        return DraftsCopy({chunk.request_id: self._room(chunk) for chunk in streams}, accepted, guesses)

    def _catch_up(self, chunks: Sequence[Chunk]) -> Tensor:
        """Write the draft KV of the chunks. Only their tokens change, so they get the rows that they had."""
        return self.runner.run(self.runner.pack([chunk._replace(tokens=_following(chunk)) for chunk in chunks])).hidden

    def _accept(self, streams: list[Chunk], drawn: Tensor) -> tuple[Tensor, Tensor]:
        """As `Chunk.accepted`: for each stream, how many drafts the model drew too, and the last draw that counts."""
        table, first, width = array("q"), 0, 1 + self._model.max_drafts
        for chunk in streams:
            unused = width - len(chunk.draws)
            table.extend([*range(first, first + len(chunk.draws)), *[first] * unused])
            table.extend([*chunk.drafts, *[_NO_DRAFT] * (1 + unused)])
            first += len(chunk.draws)
        draws, drafts = upload(torch.frombuffer(table, dtype=torch.int64), drawn.device).view(-1, 2, width).unbind(1)
        accepted = (drawn[draws] != drafts).view(torch.uint8).argmax(1)
        return accepted, draws[:, 0] + accepted

    def _guess(self, streams: list[Chunk], accepted: Tensor, hidden: Tensor) -> list[Tensor]:
        count, starts = len(streams), [chunk.end - chunk.num_drafts for chunk in streams]
        if accepted.is_cpu:  # whose attention takes positions from the host
            starts = [start + shift for start, shift in zip(starts, accepted.tolist(), strict=True)]
        else:
            self._shifts[:count] = accepted
        pages = list(map(self._pages_to_guess_in, streams))
        guesses = [self._model.pick_drafts(hidden)]
        for ahead in range(min(self._model.max_drafts - 1, max(map(self._room, streams)))):
            self._tokens[:count], self._features[:count] = guesses[-1], hidden
            chunks = [
                Chunk(chunk.request_id, start + ahead, _ON_DEVICE, own)
                for chunk, start, own in zip(streams, starts, pages, strict=True)
            ]
            hidden = self.runner.run(self.runner.pack(chunks)).hidden[:count]
            guesses.append(self._model.pick_drafts(hidden))
        self._shifts.zero_()
        return guesses

    def _pages_to_guess_in(self, chunk: Chunk) -> tuple[Ints, ...]:
        """A guess for which the request turns out to have no slot goes to the scratch page, and is dropped."""
        if self._room(chunk) - chunk.num_drafts >= self._model.max_drafts - 1:
            return chunk.pages
        return tuple(pages + self._spare_pages for pages in chunk.pages)

    def _room(self, chunk: Chunk) -> int:
        """The slots that the request has left if no draft is accepted."""
        return len(chunk.pages[0]) * self._memory.spec.tokens_per_block - chunk.end + chunk.num_drafts

    def _forward(self, tokens: Tensor, inputs: StepInputs, attend: Attend) -> Tensor:
        count = len(tokens)
        tokens = tokens.where(tokens >= 0, self._tokens[:count])
        positions = inputs.batch.positions.add_(self._shifts[:count])  # in place, since attention reads them too
        return self._model.draft(tokens, self._features[:count], positions, attend)


def _following(chunk: Chunk) -> Ints:
    """The token after each of the chunk's."""
    last = _ON_DEVICE * len(chunk.draws) if chunk.next_token is None else array("i", [chunk.next_token])
    return chunk.tokens[1 : len(chunk.tokens) - chunk.num_drafts] + last
