"""Recurrent layers on the GPU. Each matrix of the state is read once and written once, however long the chunk."""

from typing import NamedTuple

import torch
from torch import Tensor

from kvrelay.core.layout import ceil_div, next_power_of_2
from kvrelay.kernels import overlap
from kvrelay.kernels import recurrent_kernels as kernels
from kvrelay.kernels.paged_state import Part, StepState
from kvrelay.kernels.recurrent import ScanInputs

MAX_TAPS = 8
"""Also the tokens that one program convolves, so that only a chunk's first program reads the tail."""
_HEADS_AT_ONCE = 8


class DeltaNet(NamedTuple):
    """What a gated delta net has between its two products."""

    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    convolution: Tensor
    """[channels, 1, taps]"""
    log_rates: Tensor
    step_biases: Tensor
    norm: Tensor
    eps: float


def scan(words: Tensor, part: Part, place: int, inputs: ScanInputs) -> Tensor:
    """`words` are [pages, KV heads, words], and `inputs` [requests, tokens, ...]. See `StepState` for the rest."""
    (requests, length, heads, value_dim), (key_heads, key_dim) = inputs.value.shape, inputs.key.shape[2:]
    # A decode waits for memory. A prefill waits for each token in turn, least of all with narrow tiles in single warps.
    columns, warps, stages = (32, 4, 1) if length == 1 else (8, 1, 6)
    out, columns = inputs.value.new_empty(requests * length, heads, value_dim), min(columns, next_power_of_2(value_dim))
    kernels.scan[ceil_div(value_dim, columns), heads, requests](
        words, part.sources, part.targets, *(None if each is None else each.contiguous() for each in inputs), out,
        place // value_dim, length, *_strides(words, part), heads, key_heads, heads // words.shape[1], key_dim,
        value_dim, next_power_of_2(key_dim), columns, stages, num_warps=warps, **overlap.options(words.device),
    )  # fmt: skip
    return out


def delta_rule_inputs(state: StepState, place: int, projected: Tensor, net: DeltaNet) -> ScanInputs:
    """`projected` is contiguous, and in parts. The tail of the convolution, at `place`, is moved on."""
    (parts, tokens, _), words, taps = projected.shape, state.words, net.convolution.shape[2]
    keys, values = (net.key_heads, net.key_dim), (net.heads, net.value_dim)
    shapes = (keys, keys, values, (net.heads,), (net.heads,))
    inputs = ScanInputs(*(projected.new_empty((tokens, *shape), dtype=torch.float32) for shape in shapes))
    for part in state.parts:
        at_once = 1 if part.length == 1 else MAX_TAPS
        kernels.delta_rule_inputs[ceil_div(part.length, at_once), net.key_heads, len(part.sources)](
            projected, net.convolution, net.log_rates, net.step_biases, words, part.sources, part.targets, *inputs,
            place, part.tokens.start, part.length, projected.stride(0), *_strides(words, part), words.shape[1],
            *net[:4], next_power_of_2(max(net.key_dim, net.value_dim)), taps, next_power_of_2(taps), at_once, parts,
            **overlap.options(words.device),
        )  # fmt: skip
    return inputs


def norm_and_gate(x: Tensor, projected: Tensor, net: DeltaNet) -> Tensor:
    """[tokens, all heads' values]. `x` is the result of the scan."""
    out, gates = net.norm.new_empty(len(x), net.heads * net.value_dim), projected[:, :, len(net.convolution) :]
    kernels.norm_and_gate[len(x), ceil_div(net.heads, _HEADS_AT_ONCE)](
        x, gates, net.norm, out, gates.stride(0), net.eps, gates.stride(1), net.heads, net.value_dim,
        next_power_of_2(net.value_dim), _HEADS_AT_ONCE, len(gates), **overlap.options(x.device),
    )  # fmt: skip
    return out


def _strides(words: Tensor, part: Part) -> tuple[int, int, int]:
    return words.stride(0), words.shape[2], part.sources.stride(0)
