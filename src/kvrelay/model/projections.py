"""The products of fused layers. They give their result in parts: see `kernels/products.py`."""

from typing import Any

import torch
from torch import Tensor, nn

from kvrelay.kernels import products
from kvrelay.kernels.grouped import Weights
from kvrelay.model.quantized.modules import QuantizedLinear, join_quantized

Joined = Weights | list[nn.Module]
"""Projections of one input, as one matrix where they can be."""


def _is_plain(projection: nn.Module) -> bool:
    """One with adapters is not, nor one that is quantized."""
    return type(projection) is nn.Linear


def project(projection: Any, x: Tensor) -> Tensor:
    if type(projection) is QuantizedLinear:
        return projection.in_parts(x)
    return (
        products.multiply(x, Weights(projection.weight, projection.bias))
        if _is_plain(projection)
        else projection(x[None])
    )


def project_all(joined: Joined, x: Tensor) -> Tensor:
    """`x` is [1, tokens, width]."""
    if isinstance(joined, Weights):
        return products.multiply(x[0], joined)
    return project(joined[0], x[0]) if len(joined) == 1 else torch.cat([each(x) for each in joined], dim=-1)


def join(projections: list[Any]) -> Joined:
    """Alone, the products for keys and values are too small to use the memory's bandwidth."""
    if not all(map(_is_plain, projections)):
        return [joined] if (joined := join_quantized(projections)) else projections
    bias = None if projections[0].bias is None else _concatenate([each.bias for each in projections])
    return Weights(_concatenate([each.weight for each in projections]), bias)


def _concatenate(parameters: list[Tensor]) -> Tensor:
    """They become views of the result, so that it takes no more memory."""
    joined = torch.cat([parameter.detach() for parameter in parameters])
    for parameter, rows in zip(parameters, joined.split_with_sizes([len(each) for each in parameters]), strict=True):
        parameter.data = rows
    return joined
