"""Chooses tokens on the device, without waiting for it. A row's choice depends on nothing but that row."""

from collections.abc import Mapping, Sequence
from hashlib import blake2b

import numpy as np
import torch
from torch import Tensor

from kvrelay.core.step import Draw
from kvrelay.engine.sampling.masks import Mask, narrowed
from kvrelay.kernels.paged import upload

_GREEDY_BELOW = 1e-5


def sample(logits: Tensor, draws: Sequence[Draw], masks: Mapping[int, Mask] | None = None) -> Tensor:
    """int64 [draws], from [draws, vocabulary]. `masks` has, by row, the only tokens that a grammar allows."""
    adjusted = [row for row, draw in enumerate(draws) if _needs_adjusting(draw)]
    if adjusted:
        logits = logits.to(torch.float32, copy=True)
        for row in adjusted:
            _adjust(logits[row], draws[row], masks.get(row) if masks else None)
    tokens = _likeliest(logits)
    random = [row for row, draw in enumerate(draws) if draw.params.temperature >= _GREEDY_BELOW]
    if random:
        rows = upload(torch.tensor(random), logits.device)
        tokens[rows] = _draw_at_random(logits[rows].float(), [draws[row] for row in random])
    return tokens


def _likeliest(logits: Tensor) -> Tensor:
    """On the CPU NumPy is several times faster at this, even with the conversion."""
    return torch.from_numpy(logits.float().numpy().argmax(-1)) if logits.is_cpu else logits.argmax(-1)


def _needs_adjusting(draw: Draw) -> bool:
    has_rules = draw.banned or draw.forbidden or draw.params.logit_bias or _needs_mask(draw)
    return bool(has_rules) or draw.history is not None


def _needs_mask(draw: Draw) -> bool:
    return draw.forced is not None or draw.params.allowed_token_ids is not None


def _adjust(logits: Tensor, draw: Draw, allowed: Mask | None) -> None:
    params, device = draw.params, logits.device
    if draw.history is not None:
        history = np.array(draw.history, dtype=np.int64)
        seen = upload(torch.from_numpy(np.unique(history)), device)
        scores = logits[seen]
        logits[seen] = torch.where(scores > 0, scores / params.repetition_penalty, scores * params.repetition_penalty)
        generated, counts = np.unique(history[len(history) - draw.generated :], return_counts=True)
        _add(logits, generated.tolist(), (-params.presence_penalty - params.frequency_penalty * counts).tolist())
    _add(logits, list(params.logit_bias), list(params.logit_bias.values()))
    if allowed is None and _needs_mask(draw):
        allowed = narrowed(np.ones(len(logits), np.bool_), draw)
    if allowed is None:
        excluded = list(draw.banned | draw.forbidden)
        _add(logits, excluded, [-torch.inf] * len(excluded))
    else:
        logits.masked_fill_(upload(torch.from_numpy(~allowed), device), -torch.inf)


def _add(logits: Tensor, tokens: list[int], amounts: list[float]) -> None:
    if tokens:
        where, what = torch.tensor(tokens), torch.tensor(amounts, dtype=torch.float32)
        logits.index_add_(0, upload(where, logits.device), upload(what, logits.device))


def _draw_at_random(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    """By inverting the cumulative distribution at one number that the seed and the position fix."""
    size = logits.shape[1]
    rows = [
        (draw.params.temperature, draw.params.min_p, draw.params.top_p, _top_k(draw, size), _uniform(draw))
        for draw in draws
    ]
    temperature, min_p, top_p, top_k, uniform = upload(torch.tensor(rows), logits.device).T[:, :, None]
    weights = ((logits - logits.amax(-1, keepdim=True)) / temperature).exp()
    least = min_p
    if any(draw.params.top_p < 1 or _top_k(draw, size) < size for draw in draws):
        least = torch.maximum(least, _least_kept(weights, top_k, top_p))
    # In float64, so that a token of weight 0 adds exactly nothing even in a parallel scan.
    cumulative = weights.where(weights >= least, 0).cumsum(-1, dtype=torch.float64)
    return torch.searchsorted(cumulative, uniform * cumulative[:, -1:]).squeeze(1).clamp(max=size - 1)


def _least_kept(weights: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """The smallest weight that passes top-k and then top-p."""
    ranked = weights.sort(descending=True).values
    in_top_k = torch.arange(weights.shape[1], device=weights.device) < top_k
    cumulative = ranked.where(in_top_k, 0).cumsum(-1)
    in_top_p = (cumulative - ranked < top_p * cumulative[:, -1:]) | (top_p >= 1)
    kept = (in_top_k & in_top_p).sum(-1, keepdim=True).clamp(min=1)
    return ranked.gather(1, kept - 1)


def _top_k(draw: Draw, size: int) -> int:
    return min(draw.params.top_k, size) if draw.params.top_k > 0 else size


def _uniform(draw: Draw) -> float:
    """Strictly between 0 and 1, and exact in float32."""
    bits = int.from_bytes(blake2b(b"%d:%d" % (draw.seed, draw.generated), digest_size=3).digest()) >> 1
    return (bits + 0.5) / 2**23
