"""The recurrences of hybrid models, in torch and in float32. Each takes a state, and gives its result and the next.

Inputs are [requests, tokens, ...], with as many tokens for each request.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

_RUN = 64
"""Tokens that are solved for together. Only from one run to the next is the state carried in a loop."""


class ScanInputs(NamedTuple):
    """For each token, a head's matrix decays, gains `key` times `value`, and is then read by `query`."""

    query: Tensor
    """[..., key heads, key dim], as is the next. Consecutive heads share a key head."""
    key: Tensor
    value: Tensor
    """[..., heads, value dim]"""
    log_decay: Tensor
    """[..., heads], as is the next."""
    strength: Tensor | None = None
    """If set, this is the delta rule: what the matrix holds for the key moves towards the value by this share."""


def convolve(tail: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """Causal, and by channel. `tail` [requests, taps - 1, channels] came before `x`. `weight` is [channels, taps]."""
    window, length = torch.cat([tail, x.float()], dim=1), x.shape[1]
    out = window[:, :length] * weight[:, 0]
    for tap in range(1, weight.shape[1]):
        out.addcmul_(window[:, tap : tap + length], weight[:, tap])
    return (out if bias is None else out + bias).to(x.dtype), window[:, length:]


def scan(matrix: Tensor, inputs: ScanInputs) -> tuple[Tensor, Tensor]:
    """`matrix` is [requests, heads, key dim, value dim]. The result is shaped like the values."""
    sharers = inputs.value.shape[2] // inputs.key.shape[2]
    query, key = (each[:, :, :, None].expand(-1, -1, -1, sharers, -1).flatten(2, 3) for each in inputs[:2])
    inputs = inputs._replace(query=query, key=key)
    return (_scan_one if key.shape[1] == 1 else _scan_runs)(matrix, inputs)


def _scan_one(matrix: Tensor, inputs: ScanInputs) -> tuple[Tensor, Tensor]:
    query, key, update = (each[:, 0, :, None] for each in inputs[:3])  # rows
    matrix = matrix * inputs.log_decay[:, 0, :, None, None].exp()
    if inputs.strength is not None:
        update = (update - key @ matrix) * inputs.strength[:, 0, :, None, None]
    matrix.addcmul_(key.mT, update)
    return (query @ matrix).transpose(1, 2), matrix


def _scan_runs(matrix: Tensor, inputs: ScanInputs) -> tuple[Tensor, Tensor]:
    query, key, updates = map(_in_runs, inputs[:3])
    since_start = _in_runs(inputs.log_decay[..., None]).cumsum(-2)
    between = (since_start - since_start.mT).tril().exp().tril()  # the decay from each token to each later one
    from_start, to_end, recalled = since_start.exp(), (since_start[..., -1:, :] - since_start).exp(), None
    if inputs.strength is not None:  # each update depends on those before it in its run, and on the matrix
        strength = _in_runs(inputs.strength[..., None])
        overlaps, sides = strength * (key @ key.mT) * between, strength * torch.cat([updates, key * from_start], -1)
        solved = torch.linalg.solve_triangular(overlaps, sides, upper=False, unitriangular=True)
        updates, recalled = solved.split_with_sizes([updates.shape[-1], key.shape[-1]], -1)
    scores, query, key, outs = query @ key.mT * between, query * from_start, (key * to_end).mT, []
    for run in range(len(query)):
        update = updates[run] if recalled is None else updates[run] - recalled[run] @ matrix
        outs.append(query[run] @ matrix + scores[run] @ update)
        matrix = torch.addcmul(key[run] @ update, matrix, from_start[run, :, :, -1:])
    return torch.cat(outs, dim=2).transpose(1, 2)[:, : inputs.value.shape[1]], matrix


def _in_runs(x: Tensor) -> Tensor:
    """[runs, requests, heads, tokens, dim]. Zeros pad the last run, and leave the state as it is."""
    padded = functional.pad(x, (0, 0, 0, 0, 0, -x.shape[1] % _RUN))
    return torch.unflatten(padded, 1, (-1, _RUN)).permute(1, 0, 3, 2, 4).contiguous()
