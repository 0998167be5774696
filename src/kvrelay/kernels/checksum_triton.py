"""`checksum.weighted_sums` on the GPU, for many pages at once and in place."""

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
