"""Keeps attention-DP owners in step. They meet once a round, to learn how many tokens each brings to the MLPs.

An owner comes to the meeting whether or not it has work, and never waits for a transfer on the way. So one whose
requests are all parked, or whose saves are slow, holds nobody up.
"""

import torch

from kvrelay.core.step import StepPlan
from kvrelay.engine.executor.distributed import TorchGroup
from kvrelay.engine.executor.executor import ModelExecutor
from kvrelay.engine.executor.results import RunningStep

_LEAVING = -1


class Lockstep:
    def __init__(self, executor: ModelExecutor, group: TorchGroup) -> None:
        model = executor.model
        assert model.attached.shared_mlps is not None
        self._executor, self._group, self._mlps = executor, group, model.attached.shared_mlps
        self._no_tokens = torch.zeros((1, 0, model.config.hidden_size), dtype=model.module.dtype, device=model.device)
        self._counts: list[int] | None = None
        self.is_over = False

    def launch(self, plan: StepPlan) -> RunningStep:
        """At most once a round."""
        self._meet(sum(len(chunk.tokens) for chunk in plan.chunks))
        return self._executor.launch(plan)

    def end_round(self) -> bool:
        """Gives whether any owner computed."""
        counts, self._counts = self._counts or self._meet(0), None
        return max(counts) > 0

    def leave(self) -> None:
        """For rank 0, once no owner has work. The others then find that it `is_over`."""
        self._meet(_LEAVING)

    @torch.inference_mode()
    def _meet(self, num_tokens: int) -> list[int]:
        counts = self._counts = self._group.counts(num_tokens)
        self.is_over = _LEAVING in counts
        self._mlps.begin([max(0, count) for count in counts])
        if num_tokens <= 0 < max(counts):
            self._mlps.stand_in(self._no_tokens)
        return counts
