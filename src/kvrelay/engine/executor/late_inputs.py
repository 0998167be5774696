"""Tokens and positions that only the device knows when a pass is queued."""

from array import array

import torch
from torch import Tensor

from kvrelay.core.step import Ints


class LateInputs:
    """A chunk has placeholders for tokens. Each names an entry here: a token, and a shift of its planned position."""

    def __init__(self, size: int, device: torch.device) -> None:
        # Always in the same place, for the graphs to read. The first entry is for tokens that the host knows.
        self._tokens = torch.zeros(1 + size, dtype=torch.int32, device=device)
        self._shifts = torch.zeros(1 + size, dtype=torch.int32, device=device)
        self.tokens, self.shifts = self._tokens[1:], self._shifts[1:]

    def fill_in(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """Gives the real tokens. `positions` change in place, since attention reads them too."""
        entries = tokens.neg().clamp(min=0)
        positions.add_(self._shifts[entries])
        return tokens.where(tokens >= 0, self._tokens[entries])


def placeholders(first_entry: int, count: int) -> Ints:
    return array("i", range(-1 - first_entry, -1 - first_entry - count, -1))
