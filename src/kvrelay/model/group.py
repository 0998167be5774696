"""The ranks that one model is spread over, and the collectives that it needs of them."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor


class Group(Protocol):
    """Every rank must make the same calls in the same order."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def sum(self, tensor: Tensor) -> Tensor:
        """May work in place."""
        ...

    def join(self, tensor: Tensor, lengths: Sequence[int], dim: int) -> Tensor:
        """All ranks' tensors end to end along `dim`, where each has its entry of `lengths`."""
        ...

    def first(self, tensor: Tensor) -> Tensor:
        """Rank 0's tensor. May work in place."""
        ...

    def check_alike(self, description: str) -> None:
        """At start-up. Waits for the slowest rank to load, and raises `ConfigError` if any has another description."""


def share(total: int, rank: int, size: int) -> range:
    return range(total * rank // size, total * (rank + 1) // size)
