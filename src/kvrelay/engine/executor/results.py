"""A step's results on their way to the host."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvrelay.core.request import Logprobs
from kvrelay.core.step import Chunk, StepResult
from kvrelay.engine.sampling.matchers import DeadEnd
from kvrelay.engine.sampling.sampler import Sampler
from kvrelay.kernels.paged import upload


class LogprobsCopy:
    """For each row of `logits` that has a count, the logprob of its token, and of that many of the likeliest."""

    def __init__(
        self, sampler: Sampler, logits: Tensor, tokens: Tensor, counts: dict[int, int], *, ranks: bool = False
    ) -> None:
        """`ranks` are for every row."""
        self._counts = counts
        rows, most = upload(torch.tensor(list(counts)), logits.device), min(max(counts.values()), logits.shape[1])
        parts = [*sampler.top_logprobs(logits, rows, tokens, most)]
        if ranks:
            parts.append((logits >= logits.gather(1, tokens[:, None])).sum(-1, dtype=torch.int32))
        self._copies = [part.to("cpu", non_blocking=True) for part in parts]

    def read(self) -> dict[int, Logprobs]:
        rows = zip(self._counts.items(), *(copy.tolist() for copy in self._copies), strict=True)
        return {
            row: Logprobs(values[0], tuple(zip(tokens, values, strict=True))[1 : 1 + count], *rank)
            for (row, count), values, tokens, *rank in rows
        }


class Stream(NamedTuple):
    """A request that a step drafts for."""

    place: int
    num_draws: int
    room: int
    """The slots that it has beyond its chunk."""


class DraftsCopy:
    def __init__(self, streams: dict[int, Stream], outcome: Tensor) -> None:
        """Each request's stream has a row of `outcome`: minus its rejected drafts, its last token, and new drafts."""
        self.streams, self._outcome = streams, outcome.to("cpu", non_blocking=True)

    def read(self) -> dict[int, list[int]]:
        """Those that had room: each draft but the last takes a slot, and each rejected one has freed one."""
        rows = zip(self.streams.items(), self._outcome.tolist(), strict=True)
        return {request: drafts[: 1 + stream.room - shift] for (request, stream), (shift, _, *drafts) in rows}

    def correct(self, chunks: Sequence[Chunk], drawn: list[int]) -> dict[int, Chunk]:
        """By request, the chunks of the next step that are fed by this one, whose tokens are `drawn`."""
        corrected, rows = {}, self._outcome.tolist()
        for chunk in chunks:
            if chunk.fed_by is not None:
                stream = self.streams[chunk.request_id]
                shift, _, *drafts = rows[stream.place]
                accepted = drawn[chunk.fed_by : chunk.fed_by + stream.num_draws + shift]
                corrected[chunk.request_id] = chunk.corrected(accepted, -shift, drafts)
        return corrected


class Overflows:
    """Finds the tokens of a step whose KV or logits are not finite."""

    def __init__(self, chunks: Sequence[Chunk], first_rows: Sequence[int], in_kv: Tensor) -> None:
        self._chunks, self._first_rows = chunks, first_rows
        self._in_kv = in_kv.to("cpu", non_blocking=True)
        self._peaks: list[tuple[Sequence[int], Tensor]] = []

    def check_logits(self, rows: Sequence[int], logits: Tensor) -> None:
        self._peaks.append((rows, logits.amax(-1).to("cpu", non_blocking=True)))  # NaN if any is

    def read(self) -> dict[int, int]:
        """See `StepResult.overflows`."""
        rows = self._in_kv.numpy().nonzero()[0].tolist()
        for checked, peaks in self._peaks:
            rows += [checked[index] for index in np.flatnonzero(~np.isfinite(peaks.float().numpy())).tolist()]
        positions = {}
        for chunk, first in zip(self._chunks, self._first_rows, strict=False) if rows else ():
            if own := [row - first for row in rows if 0 <= row - first < len(chunk.tokens)]:
                positions[chunk.request_id] = chunk.start + min(own)
        return positions


@dataclass
class RunningStep:
    """Filled in as the step is launched. Tensors are on the host, and hold their values once the device is done."""

    known: StepResult = field(default_factory=lambda: StepResult([]))
    """What the host has without waiting."""
    tokens: Tensor | None = None
    logprobs: LogprobsCopy | None = None
    scores: dict[int, list[LogprobsCopy]] = field(default_factory=dict)
    overflows: Overflows | None = None
    drafts: DraftsCopy | None = None
    dead_ends: Sequence[DeadEnd] = ()
    _ended: torch.cuda.Event | None = None

    def mark_end(self, device: torch.device) -> None:
        if device.type == "cuda":
            self._ended = torch.cuda.current_stream(device).record_event()

    def is_done(self) -> bool:
        return self._ended is None or bool(self._ended.query())

    def wait_for_tokens(self) -> list[int]:
        if self._ended:
            self._ended.synchronize()
        return [] if self.tokens is None else self.tokens.tolist()

    def result(self) -> StepResult:
        tokens = self.wait_for_tokens()
        return replace(
            self.known,
            tokens=tokens,
            failures=self.known.failures | {end.request_id: end.reason for end in self.dead_ends if end.is_met(tokens)},
            logprobs=self.logprobs.read() if self.logprobs else {},
            drafts=self.drafts.read() if self.drafts else {},
            overflows=self.overflows.read() if self.overflows else {},
            scores={
                key: [row for copy in copies for row in copy.read().values()] for key, copies in self.scores.items()
            },
        )
