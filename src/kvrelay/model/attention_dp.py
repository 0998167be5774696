"""Attention data parallelism: each rank attends to its own tokens, and all ranks' tokens meet in the sharded MLPs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kvrelay.kernels.capture import outside_graphs
from kvrelay.model.residual import add_parts
from kvrelay.model.sharding import Group

SelectAdapters = Callable[[Tensor], None]


class SharedMlps:
    """For `layers` whose MLPs are cut already. They run outside the graphs, whose sizes only this rank's tokens fix."""

    def __init__(self, layers: Sequence[Any], group: Group, select_adapters: SelectAdapters | None) -> None:
        self._mlps, self._group, self._select = [layer.mlp for layer in layers], group, select_adapters
        self._counts: list[int] = []
        self._own_adapters = self._all_adapters = torch.zeros(0)
        self._give_tuples = False
        for mlp in self._mlps:
            mlp.forward = partial(self._forward, mlp)

    def share_adapters(self, numbers: Tensor) -> None:
        outside_graphs(self._keep_adapters, numbers)

    def stand_in(self, no_tokens: Tensor) -> None:
        """The step of a rank with nothing to compute. It has no attention, so no page and no connector is involved."""
        if self._select:
            self.share_adapters(no_tokens.new_zeros(0, dtype=torch.int32))
        for mlp in self._mlps:
            mlp(no_tokens)

    def _keep_adapters(self, numbers: Tensor) -> Tensor:
        self._own_adapters = numbers
        return numbers

    def _forward(self, mlp: Any, x: Tensor) -> Any:
        out = outside_graphs(partial(self._run_together, mlp), x)
        return (out, None) if self._give_tuples else out

    def _run_together(self, mlp: Any, x: Tensor) -> Tensor:
        if mlp is self._mlps[0]:
            self._meet(x.shape[1])
        counts, rank = self._counts, self._group.rank
        if self._select:
            self._select(self._all_adapters)
        out = type(mlp).forward(mlp, self._group.join(x, counts, 1))
        if self._select:
            self._select(self._own_adapters)
        self._give_tuples = isinstance(out, tuple)
        total = self._group.sum(add_parts(out[0] if self._give_tuples else out))
        return total.narrow(1, sum(counts[:rank]), counts[rank])

    def _meet(self, num_rows: int) -> None:
        """Only the pass itself knows its rows, since a graph pads them."""
        self._counts = self._group.counts(num_rows)
        if self._select:
            self._all_adapters = self._group.join(self._own_adapters, self._counts, 0)
