"""The Triton kernels that work on many pages at once: `checksum.py`, `finite.py` and `strided.py` on the GPU.

Lists of pages may be slices. If the kernels were specialised on their alignment, a hit could wait for a compilation.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit(do_not_specialize_on_alignment=["pages"])
def _weighted_sums(
    words, pages, multipliers, out, PAGE_WORDS: tl.constexpr, HEAD_WORDS: tl.constexpr, STEP: tl.constexpr
):
    row, head = tl.program_id(0), tl.program_id(1)
    head_words = words + tl.load(pages + row) * PAGE_WORDS + head * HEAD_WORDS
    sums = tl.zeros([STEP], tl.int64)
    for start in range(0, HEAD_WORDS, STEP):
        at = start + tl.arange(0, STEP)
        unsigned = tl.load(head_words + at, mask=at < HEAD_WORDS, other=0).to(tl.uint32, bitcast=True).to(tl.int64)
        sums += unsigned * tl.load(multipliers + at, mask=at < HEAD_WORDS, other=0)
    tl.store(out + row * tl.num_programs(1) + head, tl.sum(sums, 0))


def weighted_sums(memory: Tensor, pages: Tensor, multipliers: Tensor, num_heads: int) -> Tensor:
    """int64 [pages, heads], from uint8 [all pages, bytes] and int64 `pages` and `multipliers`."""
    out = pages.new_empty((len(pages), num_heads))
    words = memory.view(torch.int32)
    _weighted_sums[out.shape](words, pages, multipliers, out, words.stride(0), len(multipliers), 4096, num_warps=8)
    return out


@triton.jit(do_not_specialize_on_alignment=["pages", "used_words"])
def _vet(
    words, pages, used_words, out, PAGE_WORDS: tl.constexpr, HEAD_WORDS: tl.constexpr,
    EXPONENTS: tl.constexpr, LOWEST_BITS: tl.constexpr, SIGNS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    row, head = tl.program_id(0), tl.program_id(1)
    head_words = words + tl.load(pages + row) * PAGE_WORDS + head * HEAD_WORDS
    used = tl.load(used_words + row).to(tl.int32)
    carried = tl.zeros([STEP], tl.int32)
    for start in range(0, HEAD_WORDS, STEP):
        at = start + tl.arange(0, STEP)
        values = tl.load(head_words + at, mask=at < HEAD_WORDS, other=0)
        carried |= tl.where(at < used, (values & EXPONENTS) + LOWEST_BITS, 0)
    for start in range(used, HEAD_WORDS, STEP):
        at = start + tl.arange(0, STEP)
        tl.store(head_words + at, 0, mask=at < HEAD_WORDS)
    tl.store(out + row * tl.num_programs(1) + head, tl.min(((carried & SIGNS) == 0).to(tl.int32), 0))


def vet_heads(
    memory: Tensor, pages: Tensor, used_words: Tensor, num_heads: int, head_words: int, bits: tuple[int, int, int]
) -> Tensor:
    """int32 [pages, heads]: 1 where finite. `used_words` counts, for each page, a head's words before its padding."""
    out, words = pages.new_empty((len(pages), num_heads), dtype=torch.int32), memory.view(torch.int32)
    as_int32 = (*bits[:2], bits[2] - (1 << 32))
    _vet[out.shape](words, pages, used_words, out, words.stride(0), head_words, *as_int32, 4096, num_warps=8)
    return out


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
