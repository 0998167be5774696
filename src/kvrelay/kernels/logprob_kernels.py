"""`sampling.top_logprobs` on the GPU, in one pass over the logits.

The first kernel finds the peak of each block of a row, and the block's weight relative to that. The second adds those
up, and takes the likeliest tokens one by one, each from the block whose peak is then the highest.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.kernels import sampling

_BLOCK = 128
_TILE_BLOCKS = 32

LARGEST = tl.constexpr(sampling.LARGEST)
NEVER = tl.constexpr(float("-inf"))


def top_logprobs(logits: Tensor, rows: Tensor, tokens: Tensor, count: int) -> tuple[Tensor, Tensor]:
    logits, size = logits.contiguous(), logits.shape[1]
    num_tiles = triton.cdiv(size, _TILE_BLOCKS * _BLOCK)
    num_blocks = num_tiles * _TILE_BLOCKS
    peaks, weights, logprobs = (
        logits.new_empty((len(rows), length), dtype=torch.float32) for length in (num_blocks, num_blocks, 1 + count)
    )
    reported = torch.empty_like(logprobs, dtype=torch.int32)
    _weigh_blocks[len(rows), num_tiles](logits, rows, peaks, weights, size, _TILE_BLOCKS, _BLOCK)
    _take_likeliest[(len(rows),)](
        logits, rows, tokens, peaks, weights, logprobs, reported, count,
        size, num_blocks, triton.next_power_of_2(num_blocks), _BLOCK,
    )  # fmt: skip
    return logprobs, reported


@triton.jit
def _weigh_blocks(logits, rows, peaks, weights, SIZE: tl.constexpr, BLOCKS: tl.constexpr, BLOCK: tl.constexpr):
    index, blocks = tl.program_id(0), tl.program_id(1) * BLOCKS + tl.arange(0, BLOCKS)
    tokens = blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    values = _load_finite(logits + tl.load(rows + index) * SIZE, tokens, SIZE)
    peak, at = tl.max(values, 1), index * tl.num_programs(1) * BLOCKS + blocks
    tl.store(peaks + at, peak)
    tl.store(weights + at, tl.sum(tl.exp(values - tl.maximum(peak, -LARGEST)[:, None]), 1))


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["chosen"])
def _take_likeliest(
    logits, rows, chosen, peaks, weights, logprobs, reported, count,
    SIZE: tl.constexpr, BLOCKS: tl.constexpr, PADDED_BLOCKS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    index, blocks = tl.program_id(0), tl.arange(0, PADDED_BLOCKS)
    row, out = tl.load(rows + index), index * (1 + count)
    peak = tl.load(peaks + index * BLOCKS + blocks, mask=blocks < BLOCKS, other=NEVER)
    weight = tl.load(weights + index * BLOCKS + blocks, mask=blocks < BLOCKS, other=0.0)
    top = tl.max(peak)
    log_total = tl.log(tl.sum(weight * tl.exp(peak - top)))

    own = tl.load(chosen + row)
    tl.store(logprobs + out, tl.load(logits + row * SIZE + own).to(tl.float32) - top - log_total)
    tl.store(reported + out, own.to(tl.int32))

    last_value, last_token = top, tl.full([], -1, tl.int32)
    for place in range(1, 1 + count):
        value, block = tl.max(peak, 0, return_indices=True)
        tokens = block * BLOCK + tl.arange(0, BLOCK)
        values = _load_finite(logits + row * SIZE, tokens, SIZE)
        is_next = (values == value) & (tokens > tl.where(value == last_value, last_token, -1))
        last_value, last_token = value, tl.min(tl.where(is_next, tokens, SIZE - 1))
        is_left = (values < value) | ((values == value) & (tokens > last_token))
        peak = tl.where(blocks == block, tl.max(tl.where(is_left, values, NEVER)), peak)
        tl.store(logprobs + out + place, value - top - log_total)
        tl.store(reported + out + place, last_token)


@triton.jit
def _load_finite(logits, tokens, SIZE: tl.constexpr):
    """So every token, even one whose logit is NaN, ranks above the padding."""
    values = tl.load(logits + tokens, mask=tokens < SIZE, other=0.0).to(tl.float32)
    return tl.where(tokens < SIZE, tl.where(values > -LARGEST, tl.minimum(values, LARGEST), -LARGEST), NEVER)
