"""One token of `recurrent.scan` in Triton, straight on the pages. Each matrix is read once and written once."""

import triton
import triton.language as tl
from torch import Tensor

from kvrelay.core.layout import ceil_div, next_power_of_2
from kvrelay.kernels.recurrent import ScanInputs

_COLUMNS = 32


@triton.jit(
    do_not_specialize=["place"],
    do_not_specialize_on_alignment=["sources", "targets"],
)
def _scan_one(
    words, sources, targets, query, key, value, log_decay, strength, out, place,
    PAGE_WORDS: tl.constexpr, SHARE_WORDS: tl.constexpr, LIST_STRIDE: tl.constexpr, HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr, HEADS_PER_SHARE: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """`place` counts rows of VALUE_DIM words, none of which crosses a page's end."""
    head, request = tl.program_id(1), tl.program_id(2)
    rows, columns = tl.arange(0, ROWS), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    is_row, is_column = rows < KEY_DIM, columns < VALUE_DIM
    is_inside = is_row[:, None] & is_column[None, :]
    stored = place + head % HEADS_PER_SHARE * KEY_DIM + rows
    listed = request * LIST_STRIDE + stored // (SHARE_WORDS // VALUE_DIM)
    in_page = head // HEADS_PER_SHARE * SHARE_WORDS + stored % (SHARE_WORDS // VALUE_DIM) * VALUE_DIM
    source = tl.load(sources + listed, mask=is_row, other=0) * PAGE_WORDS + in_page
    target = tl.load(targets + listed, mask=is_row, other=0) * PAGE_WORDS + in_page

    own, of_key = request * HEADS + head, (request * KEY_HEADS + head // (HEADS // KEY_HEADS)) * KEY_DIM + rows
    k, q = tl.load(key + of_key, mask=is_row, other=0), tl.load(query + of_key, mask=is_row, other=0)
    update = tl.load(value + own * VALUE_DIM + columns, mask=is_column, other=0)
    matrix = tl.load(words + source[:, None] + columns[None, :], mask=is_inside, other=0)
    matrix *= tl.exp(tl.load(log_decay + own))
    if strength is not None:
        update = (update - tl.sum(matrix * k[:, None], 0)) * tl.load(strength + own)
    matrix += k[:, None] * update[None, :]
    tl.store(words + target[:, None] + columns[None, :], matrix, mask=is_inside)
    tl.store(out + own * VALUE_DIM + columns, tl.sum(matrix * q[:, None], 0), mask=is_column)


def scan_one(words: Tensor, sources: Tensor, targets: Tensor, place: int, inputs: ScanInputs) -> Tensor:
    """`words` are [pages, KV heads, words], and `inputs` [requests, ...]. See `StepState` for the rest."""
    (requests, heads, value_dim), (_, key_heads, key_dim) = inputs.value.shape, inputs.key.shape
    out, columns = inputs.value.new_empty(inputs.value.shape), min(_COLUMNS, next_power_of_2(value_dim))
    _scan_one[ceil_div(value_dim, columns), heads, requests](
        words, sources, targets, *(None if each is None else each.contiguous() for each in inputs), out,
        place // value_dim, words.stride(0), words.shape[2], sources.stride(0), heads, key_heads,
        heads // words.shape[1], key_dim, value_dim, next_power_of_2(key_dim), columns, num_warps=4,
    )  # fmt: skip
    return out
