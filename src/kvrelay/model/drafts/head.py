"""What the executor knows of a draft head."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn


class DraftHead(nn.Module, ABC):
    """One decoder layer that guesses the token after next. No method waits for the device."""

    layers: nn.ModuleList
    """Exactly one, with `self_attn` and `mlp` as the target's layers have them."""
    tapped_layers: tuple[int, ...]
    """The target's decoder layers whose inputs `features` takes."""
    width: int
    """Of its features and hidden states, which need not be the target's."""
    identity: str
    """With `state_dict()` and the target's fingerprint, everything that shapes the head's KV."""
    target: Any

    def __init__(self, target: Any, attention: str) -> None:
        super().__init__()
        # Not as a submodule: the target's weights must not be counted, hashed or sliced with the head's.
        vars(self)["target"] = target
        self._needs_mask = attention == "eager"

    @abstractmethod
    def features(self, tapped: Sequence[Tensor], final: Tensor) -> Tensor:
        """The head's view of the target's work. `final` is taken after the target's last norm. A row a token."""

    @abstractmethod
    def forward(self, next_tokens: Tensor, features: Tensor, positions: Tensor) -> Tensor:
        """Hidden states [tokens, width] of a flat batch, which are also the features of the next draft step.

        `positions` are those of the features, and `next_tokens` holds the token after each.
        """

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor:
        """Over the head's own vocabulary."""

    def pick(self, hidden: Tensor) -> Tensor:
        """The likeliest token for each row, in the target's vocabulary."""
        return self.logits(hidden).argmax(-1)

    def _mask(self, features: Tensor) -> Tensor | None:
        """Every attention but transformers' plainest is causal unasked."""
        if not self._needs_mask:
            return None
        return features.new_full((len(features), len(features)), -torch.inf).triu(1)[None, None]
