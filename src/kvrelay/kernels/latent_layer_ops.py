"""What lies between the products of a layer like DeepSeek-V3's on the GPU, each in one kernel. See `layer_ops`."""

from typing import NamedTuple

import torch
from torch import Tensor

from kvrelay.core.layout import ceil_div, next_power_of_2
from kvrelay.kernels import latent_layer_kernels as kernels
from kvrelay.kernels import overlap
from kvrelay.kernels.layer_ops import Norm

_HEADS_AT_ONCE = 4


class Rotation(NamedTuple):
    cos: Tensor
    """Contiguous [tokens, 2 * pairs], of which the first half is read."""
    sin: Tensor
    is_interleaved: bool
    """Whether a pair comes as neighbours. It always leaves with the first of each pair before the second of each."""

    @property
    def constants(self) -> tuple[int, int, bool]:
        pairs = self.cos.shape[1] // 2
        return pairs, next_power_of_2(pairs), self.is_interleaved


class Routing(NamedTuple):
    choices: int
    groups: int
    best_groups: int
    """A token's experts come from so many of the groups."""
    normalize: bool
    factor: float


def split_latent(
    product: Tensor, rotation: Rotation, query_norm: Norm | None, norm: Norm
) -> tuple[Tensor, Tensor, Tensor]:
    """The normed compressed query, if `product` begins with one, and the latent's halves. `product` is in parts."""
    (parts, tokens, _), (cos, sin, _) = product.shape, rotation
    query_rank, rank = len(query_norm.weight) if query_norm else 0, len(norm.weight)
    query = cos.new_empty((tokens, query_rank))
    k, v = (cos.new_empty((tokens, 1, (rank + cos.shape[1]) // 2)) for _ in range(2))
    query_weight, query_eps = query_norm[:2] if query_norm else (None, 0.0)
    kernels.split_latent[(tokens,)](
        product.contiguous(), cos, sin, query_weight, norm.weight, query if query_norm else None, k, v, tokens,
        query_eps, norm.eps, parts, query_rank, next_power_of_2(query_rank), rank, next_power_of_2(rank),
        *rotation.constants, **overlap.options(product.device),
    )  # fmt: skip
    return query, k, v


def rotate_queries(product: Tensor, heads: int, rotation: Rotation) -> Tensor:
    """[tokens, heads, dim], from their product in parts."""
    (parts, tokens, width), (cos, sin, _) = product.shape, rotation
    out, plain = cos.new_empty((tokens, heads, width // heads)), width // heads - cos.shape[1]
    kernels.rotate_queries[tokens, ceil_div(heads, _HEADS_AT_ONCE)](
        product.contiguous(), cos, sin, out, tokens, parts, heads, _HEADS_AT_ONCE, plain, next_power_of_2(plain),
        *rotation.constants, **overlap.options(product.device),
    )  # fmt: skip
    return out


def choose_experts(logits: Tensor, bias: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """The scales and the experts, [tokens, choices], by sigmoids of float32 `logits`. `bias` only sways the choice."""
    tokens, experts = logits.shape
    scales, chosen = (logits.new_empty((tokens, routing.choices), dtype=each) for each in (torch.float32, torch.int32))
    kernels.choose_experts[(tokens,)](
        logits, bias, chosen, scales, routing.factor, experts, next_power_of_2(experts), routing.choices,
        routing.groups, routing.best_groups, routing.normalize, num_warps=1, **overlap.options(logits.device),
    )  # fmt: skip
    return scales, chosen
