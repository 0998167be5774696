"""What every implementation of the experts' products is given, and the one in PyTorch."""

from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from kvrelay.kernels.linear_cpu import linear


class Gating(NamedTuple):
    """How an MLP joins its two products. `clamped` is gpt-oss's, which also adds 1 to the second."""

    kind: Literal["silu", "gelu_tanh", "clamped"]
    alpha: float = 1.0
    limit: float = 0.0


class Weights(NamedTuple):
    matrix: Tensor
    """[outputs, inputs], or [experts, outputs, inputs]. Each row is contiguous."""
    bias: Tensor | None = None


class Groups(Protocol):
    """Made from [tokens, choices]: each token's experts, all different. A choice of another rank's expert gives 0."""

    def multiply(self, x: Tensor, weights: Weights, scales: Tensor | None = None) -> Tensor:
        """[tokens, choices, outputs]. `x` is [tokens, 1 or choices, inputs], and `scales` [tokens, choices]."""
        ...


class TorchGroups:
    """It waits for the device, so it is for the CPU."""

    def __init__(self, chosen: Tensor, own: range) -> None:
        self._shape = chosen.shape
        experts, self._order = chosen.flatten().sort(stable=True)
        numbers, counts = (part.tolist() for part in experts.unique_consecutive(return_counts=True))
        self._experts = [number - own.start if number in own else None for number in numbers]
        self._counts: list[int] = counts

    def multiply(self, x: Tensor, weights: Weights, scales: Tensor | None = None) -> Tensor:
        (matrix, bias), width = weights, weights.matrix.shape[1]
        inputs = x.flatten(0, 1)[self._order // (self._shape[1] // x.shape[1])].split_with_sizes(self._counts)
        products = [
            rows.new_zeros((len(rows), width))
            if expert is None
            else linear(rows, matrix[expert], None if bias is None else bias[expert])
            for expert, rows in zip(self._experts, inputs, strict=True)
        ]
        out = x.new_empty((len(self._order), width)).index_copy_(0, self._order, torch.cat(products))
        out = out.view(*self._shape, width)
        return out if scales is None else out.mul_(scales[:, :, None])
