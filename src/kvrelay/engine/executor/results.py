"""A step's results on their way to the host."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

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


class DraftsCopy:
    def __init__(self, rooms: dict[int, int], accepted: Tensor, guesses: list[Tensor]) -> None:
        """`rooms` are by request. Each accepted draft took one of those slots, and so does each guess but the last."""
        self._rooms, self._copy = rooms, torch.stack([accepted, *guesses], dim=1).to("cpu", non_blocking=True)
        self._copied = _event_on(accepted.device)

    def read(self) -> dict[int, list[int]]:
        """Waits for the device."""
        if self._copied:
            self._copied.synchronize()
        rows = zip(self._rooms.items(), self._copy.tolist(), strict=True)
        return {request_id: guesses[: 1 + room - accepted] for (request_id, room), (accepted, *guesses) in rows}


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
    dead_ends: Sequence[DeadEnd] = ()
    _ended: torch.cuda.Event | None = None
    _result: StepResult | None = None

    def mark_end(self, device: torch.device) -> None:
        self._ended = _event_on(device)

    def is_done(self) -> bool:
        return self._ended is None or bool(self._ended.query())

    def wait_for_tokens(self) -> list[int]:
        if self._ended:
            self._ended.synchronize()
        return [] if self.tokens is None else self.tokens.tolist()

    def result(self) -> StepResult:
        self._result = self._result or self._read()
        return self._result

    def _read(self) -> StepResult:
        tokens = self.wait_for_tokens()
        return replace(
            self.known,
            tokens=tokens,
            failures=self.known.failures | {end.request_id: end.reason for end in self.dead_ends if end.is_met(tokens)},
            logprobs=self.logprobs.read() if self.logprobs else {},
            overflows=self.overflows.read() if self.overflows else {},
            scores={
                key: [row for copy in copies for row in copy.read().values()] for key, copies in self.scores.items()
            },
        )


def _event_on(device: torch.device) -> torch.cuda.Event | None:
    return torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None
