"""Keeps the draft layer's KV level with the model's, and guesses the tokens that the next step will check."""

from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

from kvrelay.core.step import Chunk, Ints
from kvrelay.engine.executor.graphs import MAX_GRAPH_TOKENS
from kvrelay.engine.executor.inputs import PackedStep, StepInputs
from kvrelay.engine.executor.late_inputs import LateInputs, placeholders
from kvrelay.engine.executor.memory import KvMemory
from kvrelay.engine.executor.results import DraftsCopy, Stream
from kvrelay.engine.executor.runner import Runner
from kvrelay.kernels.paged import upload
from kvrelay.model.paged_model import Attend, PagedModel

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
        shape = (max(max_num_tokens, MAX_GRAPH_TOKENS), model.attached.draft.width)
        self._features = torch.zeros(shape, dtype=model.module.dtype, device=model.device)
        """In the order of the flat batch, and always in the same place, for the graphs to read."""
        self._late, self._first_guess = LateInputs(2 * max_draws, model.device), max_draws
        """The model's draws, and then each stream's latest guess."""
        self.for_next_step = LateInputs(max_draws, model.device)
        """Each stream's last accepted token and its drafts, shifted back by the drafts that were rejected."""
        self._width, self._spare_pages = 1 + model.max_drafts, memory.scratch_chunk(model.max_drafts).pages[0]

    def propose(
        self, chunks: Sequence[Chunk], features: Tensor, first_rows: list[int], drawn: Tensor | None
    ) -> DraftsCopy | None:
        """Drafts for each chunk that has draws. `first_rows` say where the chunks are in `features`."""
        hidden, own_rows = self._catch_up(chunks, features, first_rows, drawn)
        if drawn is None:
            return None
        streams = [chunk for chunk in chunks if chunk.draws]
        token, row, shift = self._accept(streams, drawn, rows_of_draws(chunks, own_rows))
        guesses = self._guess(streams, shift, hidden[row])
        outcome = torch.stack([shift, token, *guesses], dim=1)
        self.for_next_step.shifts.view(-1, self._width)[: len(streams)] = outcome[:, :1]
        self.for_next_step.tokens.view(-1, self._width)[: len(streams)] = outcome[:, 1:]
        places = {
            chunk.request_id: Stream(index, len(chunk.draws), self._room(chunk)) for index, chunk in enumerate(streams)
        }
        return DraftsCopy(places, outcome)

    def with_placeholders(self, chunk: Chunk, stream: Stream) -> Chunk:
        """A chunk that is `fed_by` that stream of the last step, for a pass that takes `for_next_step`."""
        return chunk._replace(tokens=placeholders(stream.place * self._width, len(chunk.tokens)), fed_by=None)

    def _catch_up(
        self, chunks: Sequence[Chunk], features: Tensor, sources: list[int], drawn: Tensor | None
    ) -> tuple[Tensor, list[int]]:
        """Write the draft KV of the chunks. Gives the hidden states, and each chunk's first row."""
        if drawn is not None:
            self._late.tokens[: len(drawn)] = drawn
        shifted, first_draw = [], 0
        for chunk in chunks:
            last = (
                placeholders(first_draw, len(chunk.draws))
                if chunk.next_token is None
                else array("i", [chunk.next_token])
            )
            shifted.append(chunk._replace(tokens=chunk.tokens[1 : len(chunk.tokens) - chunk.num_drafts] + last))
            first_draw += len(chunk.draws)
        packed = self.runner.pack(shifted)
        if packed.first_rows == sources:
            self._features[: len(features)] = features
        else:  # a chunk that was corrected may suit another graph
            for chunk, first, source in zip(chunks, packed.first_rows, sources, strict=False):
                self._features[first : first + len(chunk.tokens)] = features[source : source + len(chunk.tokens)]
        return self.runner.run(packed).hidden, packed.first_rows

    def _accept(self, streams: list[Chunk], drawn: Tensor, draw_rows: list[int]) -> tuple[Tensor, ...]:
        """As `Chunk.accepted`. For each stream: the last token that counts, its row, and minus the rejected drafts."""
        table, first = array("q"), 0
        for chunk in streams:
            count = len(chunk.draws)
            for index, draft in enumerate([*chunk.drafts, _NO_DRAFT]):
                table.extend((first + index, draw_rows[first + index], index + 1 - count, draft))
            table += table[-4:] * (self._width - count)
            first += count
        options = upload(torch.frombuffer(table, dtype=torch.int64), drawn.device).view(-1, self._width, 4)
        first_miss = (drawn[options[:, :, 0]] != options[:, :, 3]).view(torch.uint8).argmax(1)
        draw, row, shift, _ = options.gather(1, first_miss.view(-1, 1, 1).expand(-1, 1, 4))[:, 0].unbind(1)
        return drawn[draw], row, shift

    def _guess(self, streams: list[Chunk], shift: Tensor, hidden: Tensor) -> list[Tensor]:
        entries = slice(self._first_guess, self._first_guess + len(streams))
        tokens, shifts, features = (
            self._late.tokens[entries],
            self._late.shifts[entries],
            self._features[: len(streams)],
        )
        guesses, packed = [self._model.pick_drafts(hidden)], None
        for ahead in range(self._model.max_drafts - 1):
            if shift.is_cpu:  # whose attention takes positions from the host
                packed = self._pack_guesses(streams, (shift + ahead).tolist())
            else:
                packed = packed or self._pack_guesses(streams, [0] * len(streams))
                shifts.add_(1) if ahead else shifts.copy_(shift)
            tokens.copy_(guesses[-1])
            features.copy_(hidden)
            hidden = self.runner.run(packed).hidden[: len(streams)]
            guesses.append(self._model.pick_drafts(hidden))
        return guesses

    def _pack_guesses(self, streams: list[Chunk], shifts: list[int]) -> PackedStep:
        return self.runner.pack(
            [
                Chunk(chunk.request_id, chunk.end + shift, placeholders(entry, 1), self._pages_to_guess_in(chunk))
                for entry, (chunk, shift) in enumerate(zip(streams, shifts, strict=True), self._first_guess)
            ]
        )

    def _pages_to_guess_in(self, chunk: Chunk) -> tuple[Ints, ...]:
        """A guess for which the request turns out to have no slot is written to the scratch page."""
        if self._room(chunk) >= self._model.max_drafts - 1:
            return chunk.pages
        return tuple(pages + self._spare_pages for pages in chunk.pages)

    def _room(self, chunk: Chunk) -> int:
        return len(chunk.pages[0]) * self._memory.spec.tokens_per_block - chunk.end

    def _forward(self, tokens: Tensor, inputs: StepInputs, attend: Attend) -> Tensor:
        tokens = self._late.fill_in(tokens, inputs.batch.positions)
        return self._model.draft(tokens, self._features[: len(tokens)], inputs.batch.positions, attend)


def rows_of_draws(chunks: Sequence[Chunk], first_rows: Sequence[int]) -> list[int]:
    rows: list[int] = []
    for chunk, first in zip(chunks, first_rows, strict=False):
        end = first + len(chunk.tokens)
        rows += range(end - len(chunk.draws), end)
    return rows
