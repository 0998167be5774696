"""`sampling.choose` on the GPU, in two launches and without sorting.

The first kernel makes the scores, a tile of a row for each program, and finds each tile's best token with noise. The
second has a program for each row. It takes the best of those, and if top-k, top-p or min-p refuses that token, draws
again among the higher scores with the same noise. That ends at the best token that they keep, after 1 + ln(1 / top_p)
draws on average. Its passes read only the blocks whose highest score is high enough to matter.

No size depends on the batch. So a row's sums have the same order in any batch, and nothing is compiled twice.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.kernels import sampling
from kvrelay.kernels.sampling import Draws, Settings, Tables

_BLOCK = 128
_TILE_BLOCKS, _TILE_WARPS = 16, 4
_PASS_BLOCKS, _PASS_WARPS = 64, 16

NONE = tl.constexpr(sampling.NONE)
LARGEST = tl.constexpr(sampling.LARGEST)
NUM_SETTINGS = tl.constexpr(len(Settings._fields))
NEVER = tl.constexpr(float("-inf"))


def choose(logits: Tensor, tables: Tables, draws: Draws) -> Tensor:
    (num_rows, size), width = logits.shape, draws.rows.shape[1]
    num_tiles = triton.cdiv(size, _TILE_BLOCKS * _BLOCK)
    num_blocks = num_tiles * _TILE_BLOCKS
    scores, peaks, bests = (
        logits.new_empty((num_rows, length), dtype=torch.float32)
        for length in (num_blocks * _BLOCK, num_blocks, num_tiles)
    )
    winners, listed = torch.empty_like(bests, dtype=torch.int32), torch.empty_like(peaks, dtype=torch.int32)
    tokens = logits.new_empty(num_rows, dtype=torch.int64)
    _score_tiles[num_rows, num_tiles](
        logits.contiguous(), *tables, *draws, scores, peaks, bests, winners, width, size, _TILE_BLOCKS, _BLOCK,
        num_warps=_TILE_WARPS, enable_fp_fusion=False,
    )  # fmt: skip
    _choose_in_rows[(num_rows,)](
        tables.settings, tables.seeds, draws.rows, scores, peaks, bests, winners, listed, tokens, width,
        num_tiles, triton.next_power_of_2(num_tiles), _TILE_BLOCKS, _PASS_BLOCKS, _BLOCK,
        num_warps=_PASS_WARPS, enable_fp_fusion=False,
    )  # fmt: skip
    return tokens


@triton.jit(do_not_specialize=["width"])
def _score_tiles(
    logits, settings, seeds, counts, biases, rows, masks, drawn, scores, peaks, bests, winners, width,
    SIZE: tl.constexpr, BLOCKS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    draw = rows + row * width
    slot, mask_row = tl.load(draw).to(tl.int64), tl.load(draw + 2)
    own = settings + slot * NUM_SETTINGS
    blocks = tile * BLOCKS + tl.arange(0, BLOCKS)
    tokens = blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    exists = tokens < SIZE

    score = tl.load(logits + row * SIZE + tokens, mask=exists, other=NEVER).to(tl.float32)
    repetition, presence, frequency = tl.load(own + 4), tl.load(own + 5), tl.load(own + 6)
    if (repetition != 1) | (presence != 0) | (frequency != 0):
        count = _with_recent(tl.load(counts + slot * SIZE + tokens, mask=exists, other=0), tokens, draw, width, drawn)
        score = tl.where(count > 0, tl.where(score > 0, tl.div_rn(score, repetition), score * repetition), score)
        score -= tl.where(count > 1, presence + frequency * (count >> 1).to(tl.float32), 0.0)
    if tl.load(own + 7) != 0:
        score += tl.load(biases + slot * SIZE + tokens, mask=exists, other=0.0)
    if mask_row != NONE:
        words = tl.load(masks + mask_row * ((SIZE + 31) // 32) + (tokens >> 5), mask=exists, other=0)
        score = tl.where((words >> (tokens & 31)) & 1 != 0, score, NEVER)
    score = tl.where(score > -LARGEST, tl.minimum(score, LARGEST), NEVER)  # NaN too

    temperature, at = tl.load(own), row * tl.num_programs(1)
    if _is_filtered(own):
        tl.store(scores + at * (BLOCKS * BLOCK) + tokens, score)
        tl.store(peaks + at * BLOCKS + blocks, tl.max(score, 1))
    if temperature > 0:
        score += temperature * _noise(seeds + 2 * slot, tl.load(draw + 1), tokens)
    best, winner = _first_best(score, tokens)
    tl.store(bests + at + tile, best)
    tl.store(winners + at + tile, winner)


@triton.jit(do_not_specialize=["width"])
def _choose_in_rows(
    settings, seeds, rows, scores, peaks, bests, winners, listed, chosen, width,
    TILES: tl.constexpr, PADDED_TILES: tl.constexpr, TILE_BLOCKS: tl.constexpr, STEP: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    slot, position = tl.load(rows + row * width), tl.load(rows + row * width + 1)
    own, tiles = settings + slot * NUM_SETTINGS, tl.arange(0, PADDED_TILES)
    _, tile = _first_best(tl.load(bests + row * TILES + tiles, mask=tiles < TILES, other=NEVER), tiles)
    token = tl.load(winners + row * TILES + tile)
    if _is_filtered(own):
        first, blocks = row * (TILES * TILE_BLOCKS), tl.arange(0, PADDED_TILES * TILE_BLOCKS)
        peak = tl.load(peaks + first + blocks, mask=blocks < TILES * TILE_BLOCKS, other=NEVER)
        row_scores = scores + first * BLOCK
        if tl.load(row_scores + token) < tl.max(peak):  # the likeliest token passes every filter
            token = _best_kept(token, row_scores, peak, listed + first, own, seeds + 2 * slot, position, STEP, BLOCK)
    tl.store(chosen + row, token)


@triton.jit
def _best_kept(token, scores, peaks, listed, own, seed, position, STEP: tl.constexpr, BLOCK: tl.constexpr):
    """`token` is the best of all. `least` rises until the best token at or above it is one that top-p keeps."""
    temperature, top_k, top_p, min_p = tl.load(own), tl.load(own + 1).to(tl.int32), tl.load(own + 2), tl.load(own + 3)
    top, least, nucleus = tl.max(peaks), tl.full([], -LARGEST, tl.float32), tl.full([], LARGEST, tl.float32)
    if top_k > 0:
        least = _kth_highest(scores, peaks, listed, top_k, STEP, BLOCK)
    if top_p < 1:
        above, level, _next = _weigh(scores, peaks, listed, least, temperature, STEP, BLOCK)
        nucleus = top_p * (above + level)
    least = tl.maximum(least, tl.minimum(top, top + temperature * tl.log(min_p)))

    score, is_open = tl.load(scores + token), tl.full([], 1, tl.int1)
    while is_open:
        if score < least:
            token = _best_from(scores, peaks, listed, least, temperature, seed, position, STEP, BLOCK)
            score = tl.load(scores + token)
        is_open = (top_p < 1) & (score < top)
        if is_open:
            higher, _level, least = _weigh(scores, peaks, listed, score, temperature, STEP, BLOCK)
            is_open = higher >= nucleus
    return token


@triton.jit
def _kth_highest(scores, peaks, listed, k, STEP: tl.constexpr, BLOCK: tl.constexpr):
    """By bisection, whose bounds move on to actual scores. The k-th highest of the peaks is the first lower bound."""
    low, high = tl.full([], -LARGEST, tl.float32), tl.max(peaks)
    while low < high:
        middle = _between(low, high)
        if tl.sum((peaks > middle).to(tl.int32)) >= k:
            low = tl.min(tl.where(peaks > middle, peaks, LARGEST))
        else:
            high = tl.max(tl.where(peaks > middle, NEVER, peaks))

    num_listed, high = _list_blocks(peaks, listed, low), tl.max(peaks)
    while low < high:
        middle = _between(low, high)
        count = tl.zeros([STEP, BLOCK], tl.int32)
        over, under = tl.full([STEP, BLOCK], LARGEST, tl.float32), tl.full([STEP, BLOCK], NEVER, tl.float32)
        for start in range(0, num_listed, STEP):
            score, _tokens = _load_listed(scores, listed, start, num_listed, STEP, BLOCK)
            count += (score > middle).to(tl.int32)
            over = tl.minimum(over, tl.where(score > middle, score, LARGEST))
            under = tl.maximum(under, tl.where(score > middle, NEVER, score))
        if tl.sum(count) >= k:
            low = tl.min(over)
        else:
            high = tl.max(under)
    return low


@triton.jit
def _between(low, high):
    """At least `low` and less than `high`, even if they are neighbours."""
    middle = 0.5 * (low + high)
    return tl.where(middle < high, middle, low)


@triton.jit
def _weigh(scores, peaks, listed, bound, temperature, STEP: tl.constexpr, BLOCK: tl.constexpr):
    """The weight of the scores above `bound`, the weight of those equal to it, and the lowest score above it."""
    num_listed, top, scale = _list_blocks(peaks, listed, bound), tl.max(peaks), 1 / temperature
    above, level = tl.zeros([STEP, BLOCK], tl.float32), tl.zeros([STEP, BLOCK], tl.float32)
    lowest = tl.full([STEP, BLOCK], LARGEST, tl.float32)
    for start in range(0, num_listed, STEP):
        score, _tokens = _load_listed(scores, listed, start, num_listed, STEP, BLOCK)
        weight = tl.exp((score - top) * scale)
        above += tl.where(score > bound, weight, 0.0)
        level += tl.where(score == bound, weight, 0.0)
        lowest = tl.minimum(lowest, tl.where(score > bound, score, LARGEST))
    return tl.sum(above), tl.sum(level), tl.min(lowest)


@triton.jit
def _best_from(scores, peaks, listed, least, temperature, seed, position, STEP: tl.constexpr, BLOCK: tl.constexpr):
    num_listed = _list_blocks(peaks, listed, least)
    best, winners = tl.full([STEP, BLOCK], NEVER, tl.float32), tl.zeros([STEP, BLOCK], tl.int32)
    for start in range(0, num_listed, STEP):
        score, tokens = _load_listed(scores, listed, start, num_listed, STEP, BLOCK)
        noisy = tl.where(score >= least, score + temperature * _noise(seed, position, tokens), NEVER)
        winners = tl.where(noisy > best, tokens, winners)
        best = tl.maximum(best, noisy)
    return _first_best(best, winners)[1]


@triton.jit
def _list_blocks(peaks, listed, least):
    """Writes out the blocks that have a score of `least` or more, and gives their number."""
    matters = (peaks >= least).to(tl.int32)
    tl.debug_barrier()  # the program's other threads may still be reading the last list
    tl.store(listed + tl.cumsum(matters, 0) - 1, tl.arange(0, peaks.shape[0]), mask=matters != 0)
    tl.debug_barrier()
    return tl.sum(matters)


@triton.jit
def _load_listed(scores, listed, start, num_listed, STEP: tl.constexpr, BLOCK: tl.constexpr):
    at = start + tl.arange(0, STEP)[:, None]
    tokens = tl.load(listed + at, mask=at < num_listed, other=0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    return tl.load(scores + tokens, mask=at < num_listed, other=NEVER), tokens


@triton.jit
def _is_filtered(own):
    return (tl.load(own) > 0) & ((tl.load(own + 1) > 0) | (tl.load(own + 2) < 1) | (tl.load(own + 3) > 0))


@triton.jit
def _with_recent(count, tokens, draw, width, drawn):
    fed_by = tl.load(draw + 3)
    count += 2 * (tokens == tl.load(drawn + fed_by, mask=fed_by != NONE, other=NONE).to(tl.int32)).to(tl.int32)
    for column in range(4, width):
        count += 2 * (tokens == tl.load(draw + column)).to(tl.int32)
    return count


@triton.jit
def _first_best(values, indices):
    best = tl.max(values)
    return best, tl.min(tl.where(values == best, indices, 2**31 - 1))


@triton.jit
def _noise(seed, position, tokens):
    low, high = tl.load(seed).to(tl.uint32, bitcast=True), tl.load(seed + 1).to(tl.uint32, bitcast=True)
    first = _mixed(_mixed(low + 0x9E3779B9) + position.to(tl.uint32))
    bits = _mixed(_mixed(tokens.to(tl.uint32) ^ first) + _mixed(first ^ high))
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # Near 0, 1 - uniform would lose its digits, so the logarithm's series stands in.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform * (1 / 4))))
    return -tl.log(tl.where(uniform < 1 / 32, series, -tl.log(1 - uniform)))


@triton.jit
def _mixed(bits):
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)
