"""Sums that fused layers have not made yet, and how other code makes them."""

from typing import Any, NamedTuple

from torch import Tensor


class Residual(NamedTuple):
    """What a fused layer gives the next: its hidden states are `before` plus `update`."""

    before: Tensor
    update: Tensor
    """[parts, tokens, width]"""
    update_norm: Any
    """The module that norms the update first, or None."""


def add_parts(parts: Tensor) -> Tensor:
    """[1, tokens, width], and in float32 if the parts are."""
    return parts if len(parts) == 1 else parts.sum(0, keepdim=True)


def hidden_states(given: Tensor | Residual) -> Tensor:
    """From what any layer gives."""
    if isinstance(given, Tensor):
        return given
    update = add_parts(given.update).to(given.before.dtype)
    return given.before + (given.update_norm(update) if given.update_norm else update)
