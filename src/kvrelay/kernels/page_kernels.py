"""The Triton kernels that check many pages at once, in place: `checksum.py` and `finite.py` on the GPU."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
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


@triton.jit
def _vet(
    words, pages, out, PAGE_WORDS: tl.constexpr, HEAD_WORDS: tl.constexpr,
    EXPONENTS: tl.constexpr, LOWEST_BITS: tl.constexpr, SIGNS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    row, head = tl.program_id(0), tl.program_id(1)
    head_words, used = words + tl.load(pages + 2 * row) * PAGE_WORDS + head * HEAD_WORDS, tl.load(pages + 2 * row + 1)
    used = used.to(tl.int32)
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
    memory: Tensor, pages: Tensor, num_heads: int, head_words: int, exponents: int, lowest_bits: int, signs: int
) -> Tensor:
    """int32 [pages, heads]: 1 where finite. Each row of int64 `pages` is (page, words of a head before its padding)."""
    out, words = pages.new_empty((len(pages), num_heads), dtype=torch.int32), memory.view(torch.int32)
    as_int32 = signs - (1 << 32)
    _vet[out.shape](words, pages, out, words.stride(0), head_words, exponents, lowest_bits, as_int32, 4096, num_warps=8)
    return out
