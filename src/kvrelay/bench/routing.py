"""Finds which experts a batch's decode steps touch, by running its tokens through transformers' model again."""

from collections.abc import Sequence
from contextlib import ExitStack
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from kvrelay.bench.prompts import Tokens

_SEQUENCES_A_PASS = 16
_TOKENS_A_SEQUENCE = 512
"""In one pass. Attention may be eager, and then holds a score for every pair of tokens."""


def experts_of(module: Any) -> list[Any]:
    """The module that holds a layer's experts, for each layer that has some."""
    owners = (owner for layer in module.model.layers for owner in (layer, layer.mlp))
    return [owner.experts for owner in owners if hasattr(owner, "experts")]


@torch.inference_mode()
def route_replies(module: Any, prompts: Tokens, waves: Sequence[Tokens]) -> list[Tensor]:
    """For each wave, the experts chosen as [replies, tokens, layers, experts a token].

    A wave has a reply to each of the first so many prompts. The prompts are computed once for all waves.
    """
    routes: list[list[Tensor]] = [[] for _ in waves]
    for first in range(0, len(prompts), _SEQUENCES_A_PASS):
        rows, after_prompts = slice(first, first + _SEQUENCES_A_PASS), DynamicCache(config=module.config)
        _route(module, prompts[rows], after_prompts)
        for wave, parts in zip(waves, routes, strict=True):
            if len(replies := wave[rows]):
                cache = deepcopy(after_prompts)
                cache.batch_select_indices(torch.arange(len(replies), device=module.device))
                parts.append(_route(module, replies, cache))
    return [torch.cat(parts) for parts in routes]


def distinct_experts(routes: Tensor, first_tokens: Sequence[int], num_steps: int) -> float:
    """The mean over layers and steps. In the first step, each reply feeds its own one of `first_tokens`."""
    steps = [route[first : first + num_steps] for route, first in zip(routes, first_tokens, strict=True)]
    chosen = torch.cat(steps, dim=-1).sort().values
    return 1 + float((chosen.diff() != 0).sum(-1).double().mean())


def _route(module: Any, tokens: Tokens, cache: DynamicCache) -> Tensor:
    passes, layers = [], list[Tensor]()
    with ExitStack() as hooks:
        for experts in experts_of(module):
            hooks.enter_context(experts.register_forward_pre_hook(lambda _, inputs: layers.append(inputs[1])))
        for piece in torch.tensor(tokens, device=module.device).long().split(_TOKENS_A_SEQUENCE, dim=1):
            module.model(piece, past_key_values=cache, use_cache=True)
            passes.append(torch.stack(layers, dim=1).unflatten(0, piece.shape))
            layers.clear()
    return torch.cat(passes, dim=1).to(torch.int16)
