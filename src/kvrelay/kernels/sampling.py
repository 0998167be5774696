"""Chooses tokens and finds logprobs on the CPU. It is also the reference for `sampling_kernels.py`.

A random draw takes the token whose score is highest once Gumbel noise is added. The noise depends only on the seed, the
position and the token, so rounding in the logits changes a seeded reply as rarely as a greedy one.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

NONE = -1
LARGEST = 1e30
"""Scores are kept within this, so that a row which has overflowed still gives some token."""


class Settings(NamedTuple):
    """One row of `Tables.settings`. The defaults take the likeliest token."""

    temperature: float = 0
    top_k: float = 0
    """0 keeps every token. Any other is less than the size of the vocabulary."""
    top_p: float = 1
    min_p: float = 0
    repetition_penalty: float = 1
    presence_penalty: float = 0
    frequency_penalty: float = 0
    has_bias: float = 0


class Tables(NamedTuple):
    """What lasts from step to step, with a row for each slot."""

    settings: Tensor
    """float32 [slots, fields of `Settings`]"""
    seeds: Tensor
    """int32 [slots, 2]"""
    counts: Tensor
    """int32 [slots, vocabulary]: twice a token's count in the reply, plus 1 if the prompt has it. With penalties."""
    biases: Tensor
    """float32 [slots, vocabulary]. Only where `has_bias`."""


class Draws(NamedTuple):
    rows: Tensor
    """int32 [draws, 4 or more]: slot, position in the reply, row of `masks`, index in `drawn`, and then more tokens.

    Those and the one in `drawn` are in the reply, but not yet in `Tables.counts`. All but the first two may be NONE.
    """
    masks: Tensor
    """int32 [masks, vocabulary / 32]: a bit for each token that may be chosen."""
    drawn: Tensor
    """int64: the tokens of the step before."""


def choose(logits: Tensor, tables: Tables, draws: Draws) -> Tensor:
    """int64 [draws], from [draws, vocabulary]."""
    slots, positions = draws.rows[:, 0].long(), draws.rows[:, 1]
    settings = tables.settings[slots]
    scores = _scores(logits, tables, draws)
    if len(random := settings[:, 0].nonzero()[:, 0]):
        temperature, top_k, top_p, min_p = settings[random, :4].T[:, :, None]
        kept = _filtered(scores.index_select(0, random), temperature, top_k.long(), top_p, min_p)
        noise = _noise(tables.seeds[slots[random]], positions[random], scores.shape[1])
        scores.index_copy_(0, random, noise.mul_(temperature).add_(kept))
    return likeliest(scores)


def likeliest(logits: Tensor) -> Tensor:
    """The first, if several are. On the CPU NumPy is several times faster at this, even with the conversion."""
    return torch.from_numpy(logits.float().numpy().argmax(-1)) if logits.is_cpu else logits.argmax(-1)


def top_logprobs(logits: Tensor, rows: Tensor, tokens: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Logprobs and their tokens, both [rows, 1 + count]: first the row's own of `tokens`, and then the likeliest."""
    logprobs = logits[rows].float().log_softmax(-1)
    reported = torch.cat([tokens[rows, None], logprobs.topk(count).indices], dim=1)
    return logprobs.gather(1, reported), reported


def _scores(logits: Tensor, tables: Tables, draws: Draws) -> Tensor:
    """The logits after penalties, biases and masks."""
    scores, slots, masks = logits.to(torch.float32, copy=True), draws.rows[:, 0].long(), draws.rows[:, 2]
    repetition, presence, frequency, has_bias = tables.settings[slots, 4:].T
    if len(rows := ((repetition != 1) | (presence != 0) | (frequency != 0)).nonzero()[:, 0]):
        counts = _with_recent(tables.counts.index_select(0, slots[rows]), draws.rows[rows, 3:].long(), draws.drawn)
        among, tokens = counts.nonzero().T
        at, times = rows[among], counts[among, tokens] >> 1
        seen = scores[at, tokens]
        seen = torch.where(seen > 0, seen / repetition[at], seen * repetition[at])
        scores[at, tokens] = seen - torch.where(times > 0, presence[at] + frequency[at] * times, 0)
    if len(rows := has_bias.nonzero()[:, 0]):
        scores.index_add_(0, rows, tables.biases.index_select(0, slots[rows]))
    if len(rows := (masks != NONE).nonzero()[:, 0]):
        bits = draws.masks[masks[rows]].numpy().view(np.uint8)
        allowed = np.unpackbits(bits, axis=1, count=scores.shape[1], bitorder="little").view(np.bool_)
        scores[rows] = scores[rows].where(torch.from_numpy(allowed), -torch.inf)
    return scores.nan_to_num_(-torch.inf, LARGEST, -torch.inf)


def _with_recent(counts: Tensor, recent: Tensor, drawn: Tensor) -> Tensor:
    recent[:, 0] = drawn[recent[:, 0]].where(recent[:, 0] != NONE, NONE)
    return counts.scatter_add_(1, recent.clamp(min=0), 2 * (recent != NONE).int())


def _filtered(scores: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor) -> Tensor:
    """Top-k, then top-p of what is left, then min-p. Tokens with the same score stay or go together."""
    if not ((top_k > 0) | (top_p < 1) | (min_p > 0)).any():
        return scores
    least = scores.amax(-1, keepdim=True) + temperature * min_p.log()
    if len(rows := ((top_k > 0) | (top_p < 1)).nonzero()[:, 0]):
        least[rows] = least[rows].maximum(_least_kept(scores[rows], temperature[rows], top_k[rows], top_p[rows]))
    return scores.where(scores >= least, -torch.inf)


def _least_kept(scores: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    ranked = -torch.from_numpy(np.sort(-scores.numpy()))  # ten times as fast as torch's
    in_top_k = ranked >= ranked.gather(1, (top_k - 1) % ranked.shape[1])
    weights = ((ranked - ranked[:, :1]) / temperature).exp().where(in_top_k, 0)
    cumulative = weights.cumsum(-1)
    in_top_p = (cumulative - weights < top_p * cumulative[:, -1:]) | (top_p >= 1)
    return ranked.gather(1, (in_top_k & in_top_p).sum(-1, keepdim=True).clamp(min=1) - 1)


def _noise(seeds: Tensor, positions: Tensor, size: int) -> Tensor:
    """Gumbel. Large values come from uniform numbers near 0, where floats are dense enough for the rarest tokens."""
    low, high = seeds.numpy().view(np.uint32).T[:, :, None]
    first = _mixed(_mixed(low + 0x9E3779B9) + positions.numpy().astype(np.uint32)[:, None])
    bits = _mixed(_mixed(np.arange(size, dtype=np.uint32) ^ first) + _mixed(first ^ high))
    uniform = torch.from_numpy(bits.astype(np.float32)).add_(0.5).mul_(2.0**-32).clamp_(max=1 - 2.0**-24)
    return uniform.neg_().log1p_().neg_().log_().neg_()


def _mixed(bits: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """MurmurHash3's finaliser, in place."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits ^= bits >> shift
        bits *= np.uint32(factor)
    bits ^= bits >> 16
    return bits
