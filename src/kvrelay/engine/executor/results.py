"""A step's results on their way to the host."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from kvrelay.core.request import Logprobs
from kvrelay.core.step import Chunk, StepResult


class LogprobsCopy:
    """For each row of `logits`, the logprob of its token, and of as many of the likeliest as `counts` asks."""

    def __init__(self, logits: Tensor, tokens: Tensor, counts: Sequence[int | None], *, ranks: bool = False) -> None:
        self._counts = counts
        logprobs = logits.float().log_softmax(-1)
        most = min(max(count or 0 for count in counts), logits.shape[1])
        reported = torch.cat([tokens[:, None], logprobs.topk(most).indices], dim=1)
        values = logprobs.gather(1, reported)
        parts = [values, reported, *([(logprobs >= values[:, :1]).sum(-1, dtype=torch.int32)] if ranks else [])]
        self._copies = [part.to("cpu", non_blocking=True) for part in parts]

    def read(self) -> dict[int, Logprobs]:
        rows = zip(self._counts, *(copy.tolist() for copy in self._copies), strict=True)
        return {
            row: Logprobs(values[0], tuple(zip(tokens, values, strict=True))[1 : 1 + count], *rank)
            for row, (count, values, tokens, *rank) in enumerate(rows)
            if count is not None
        }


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
            rows += [row for row, peak in zip(checked, peaks.tolist(), strict=True) if not math.isfinite(peak)]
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
    _ended: torch.cuda.Event | None = None

    def mark_end(self, device: torch.device) -> None:
        if device.type == "cuda":
            self._ended = torch.cuda.current_stream(device).record_event()

    def is_done(self) -> bool:
        return self._ended is None or bool(self._ended.query())

    def result(self) -> StepResult:
        if self._ended:
            self._ended.synchronize()
        return replace(
            self.known,
            tokens=[] if self.tokens is None else self.tokens.tolist(),
            logprobs=self.logprobs.read() if self.logprobs else {},
            overflows=self.overflows.read() if self.overflows else {},
            scores={
                key: [row for copy in copies for row in copy.read().values()] for key, copies in self.scores.items()
            },
        )
