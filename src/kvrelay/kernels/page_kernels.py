"""The Triton kernels that work on many pages at once: `checksum.py`, `finite.py` and `strided.py` on the GPU.

Lists of pages may be slices. If the kernels were specialised on their alignment, a hit could wait for a compilation.
"""

from functools import cache
from typing import Literal

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.core.layout import CHECKSUM_HEAD_STEP, STATE_DTYPE, CacheSpec, ceil_div
from kvrelay.kernels import checksum
from kvrelay.kernels.finite import BITS

Task = Literal["sign", "check", "vet"]
"""To write each page's checksums, to compare them and vet it, or only to vet it."""

_HEADS_AT_ONCE = 4
"""They share the multipliers, which have twice the bytes of a head."""
_WORDS_AT_ONCE = 4096


def scan(task: Task, spec: CacheSpec, memory: Tensor, table: Tensor) -> Tensor:
    """Reads each page of a `page_table` once. Gives bool [pages, runs of heads]: whether they passed.

    `memory` is uint8 [all pages, bytes]. The table may be in pinned host memory, and then the result is too.
    """
    # A save has few pages. In many short programs with no shared memory, they hold up the model's kernels least.
    heads, stages = (1, 1) if task == "sign" else (min(_HEADS_AT_ONCE, triton.next_power_of_2(spec.num_kv_heads)), 3)
    words = memory.view(torch.int32)
    grid = (table.shape[1], ceil_div(spec.num_kv_heads, heads))
    passed = torch.empty(grid, dtype=torch.bool, device=table.device, pin_memory=table.is_pinned())
    _scan[grid](
        words, table, table.stride(0), *_multipliers(spec.head_bytes // 4, memory.device), passed, task,
        words.stride(0), spec.head_bytes // 4, spec.num_kv_heads, *BITS[spec.dtype], *BITS[STATE_DTYPE],
        CHECKSUM_HEAD_STEP, heads, _WORDS_AT_ONCE // heads, stages, num_warps=8,
    )  # fmt: skip
    return passed


@cache
def _multipliers(num_words: int, device: torch.device) -> list[Tensor]:
    """Their low halves and their high ones, which then lie in threads as the words do."""
    halves = checksum.multipliers(num_words).view(np.int32).reshape(-1, 2)
    return [torch.from_numpy(each.copy()).to(device) for each in halves.T]


@triton.jit
def _unsigned(words):
    return words.to(tl.uint32, bitcast=True)


@triton.jit
def _either(is_state, STATE: tl.constexpr, OTHER: tl.constexpr):
    return tl.where(is_state, tl.full([], STATE, tl.uint32), tl.full([], OTHER, tl.uint32))


@triton.jit(do_not_specialize=["row_stride"], do_not_specialize_on_alignment=["table"])
def _scan(
    words, table, row_stride, low_multipliers, high_multipliers, passed, TASK: tl.constexpr,
    PAGE_WORDS: tl.constexpr, HEAD_WORDS: tl.constexpr, HEADS: tl.constexpr,
    EXPONENTS: tl.constexpr, LOWEST_BITS: tl.constexpr, SIGNS: tl.constexpr,
    STATE_EXPONENTS: tl.constexpr, STATE_LOWEST_BITS: tl.constexpr, STATE_SIGNS: tl.constexpr,
    HEAD_STEP: tl.constexpr, AT_ONCE: tl.constexpr, STEP: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Grid: (pages, heads / AT_ONCE)."""
    entry, heads = table + tl.program_id(0), tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)
    page, used = words + tl.load(entry) * PAGE_WORDS, tl.load(entry + row_stride).to(tl.int32)
    is_state, seed = tl.load(entry + 2 * row_stride) > 0, tl.load(entry + 3 * row_stride)
    exponents = _either(is_state, STATE_EXPONENTS, EXPONENTS)
    lowest_bits = _either(is_state, STATE_LOWEST_BITS, LOWEST_BITS)
    starts, real = (page + heads * HEAD_WORDS)[:, None], heads < HEADS
    sums, carried = tl.zeros([AT_ONCE, STEP], tl.uint64), tl.zeros([AT_ONCE, STEP], tl.uint32)
    for start in tl.range(0, HEAD_WORDS, STEP, num_stages=STAGES):
        at = (start + tl.arange(0, STEP))[None, :]
        values = _unsigned(tl.load(starts + at, mask=real[:, None] & (at < HEAD_WORDS), other=0))
        low = _unsigned(tl.load(low_multipliers + at, mask=at < HEAD_WORDS, other=0)).to(tl.uint64)
        high = _unsigned(tl.load(high_multipliers + at, mask=at < HEAD_WORDS, other=0)).to(tl.uint64)
        sums += values.to(tl.uint64) * (high << 32 | low)
        carried |= tl.where(at < used, (values & exponents) + lowest_bits, 0)
    checksums = tl.sum(sums, 1) + seed.to(tl.uint64, bitcast=True) + heads.to(tl.uint64) * HEAD_STEP
    stored = (page + HEADS * HEAD_WORDS).to(tl.pointer_type(tl.uint64)) + heads
    if TASK == "sign":
        tl.store(stored, checksums, mask=real)
    else:
        is_bad = tl.max(carried & _either(is_state, STATE_SIGNS, SIGNS), 1) != 0
        if TASK == "check":
            is_bad |= tl.load(stored, mask=real) != checksums
        is_good = tl.sum((is_bad & real).to(tl.int32), 0) == 0
        tl.store(passed + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1), is_good)
        for start in range(used, HEAD_WORDS, STEP):
            at = (start + tl.arange(0, STEP))[None, :]
            tl.store(starts + at, 0, mask=real[:, None] & (at < HEAD_WORDS))


@triton.jit(do_not_specialize=["to_cache"], do_not_specialize_on_alignment=["pages"])
def _copy_strided(
    cache, packed, offsets, pages, to_cache, RUNS: tl.constexpr, TOKENS: tl.constexpr, DIM: tl.constexpr,
    PAGE_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr, RUN_STRIDE: tl.constexpr, TOKEN_STRIDE: tl.constexpr,
    DIM_STRIDE: tl.constexpr, PACKED_PAGE_STRIDE: tl.constexpr, PACKED_HEAD_STRIDE: tl.constexpr,
    ALIGNMENT: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    part, head, row = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.program_id(2).to(tl.int64)
    cache += tl.multiple_of(tl.load(offsets + 2 * part), ALIGNMENT) + tl.load(pages + row) * PAGE_STRIDE
    packed += tl.multiple_of(tl.load(offsets + 2 * part + 1), ALIGNMENT) + row * PACKED_PAGE_STRIDE
    for start in range(0, RUNS * TOKENS * DIM, STEP):
        at = start + tl.arange(0, STEP)
        token, item, is_inside = (at // DIM).to(tl.int64), (at % DIM).to(tl.int64), at < RUNS * TOKENS * DIM
        there = cache + head * HEAD_STRIDE + token // TOKENS * RUN_STRIDE + token % TOKENS * TOKEN_STRIDE
        there, here = there + item * DIM_STRIDE, packed + head * PACKED_HEAD_STRIDE + at
        if to_cache:
            tl.store(there, tl.load(here, mask=is_inside), mask=is_inside)
        else:
            tl.store(here, tl.load(there, mask=is_inside), mask=is_inside)


def copy_strided(
    cache: Tensor,
    packed: Tensor,
    offsets: Tensor,
    pages: Tensor,
    geometry: tuple[int, ...],
    alignment: int,
    to_cache: bool,
) -> None:
    """Each row of `offsets` is where a part begins in the cache, and in a packed page. `alignment` divides them all."""
    heads, *rest = geometry
    _copy_strided[len(offsets), heads, len(pages)](cache, packed, offsets, pages, int(to_cache), *rest, alignment, 2048)
