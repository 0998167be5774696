"""Attention data parallelism: each rank attends to its own tokens, and all ranks' tokens meet in the sharded MLPs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kvrelay.model.residual import add_parts
from kvrelay.model.sharding import Group, on_output

SelectAdapters = Callable[[Tensor], None]


class SharedMlps:
    """For `layers` whose MLPs are cut already. Every rank calls `begin` for each step that any of them takes."""

    def __init__(self, layers: Sequence[Any], group: Group, select_adapters: SelectAdapters | None) -> None:
        self._mlps, self._group, self._select = [layer.mlp for layer in layers], group, select_adapters
        self.begin_alike(1)  # the pass that takes note of the layers
        self._own_adapters = self._all_adapters = torch.zeros(0)
        for mlp in self._mlps:
            mlp.register_forward_pre_hook(self._gather)
            on_output(mlp, self._scatter)

    def begin(self, counts: Sequence[int]) -> None:
        """`counts` are each rank's tokens in the step."""
        self._counts = list(counts)

    def begin_alike(self, num_tokens: int) -> None:
        """For the steps at start-up, which are the same on every rank."""
        self.begin([num_tokens] * self._group.size)

    def share_adapters(self, numbers: Tensor) -> None:
        self._own_adapters, self._all_adapters = numbers, self._group.join(numbers, self._counts, 0)

    def stand_in(self, no_tokens: Tensor) -> None:
        """The step of a rank with nothing to compute. It has no attention, so no page and no connector is involved."""
        if self._select:
            self.share_adapters(no_tokens.new_zeros(0, dtype=torch.int32))
        for mlp in self._mlps:
            mlp(no_tokens)

    def _gather(self, mlp: object, inputs: tuple[Tensor]) -> tuple[Tensor]:
        if self._select:
            self._select(self._all_adapters)
        return (self._group.join(inputs[0], self._counts, 1),)

    def _scatter(self, partial: Tensor) -> Tensor:
        if self._select:
            self._select(self._own_adapters)
        rank = self._group.rank
        return self._group.sum(add_parts(partial)).narrow(1, sum(self._counts[:rank]), self._counts[rank])
