"""The Triton kernels of recurrent layers, which work straight on the pages. `recurrent_triton.py` launches them."""

import triton
import triton.language as tl

from kvrelay.kernels.layer_kernels import add_parts
from kvrelay.kernels.overlap import take_turn


@triton.jit(
    do_not_specialize=["place", "length"],
    do_not_specialize_on_alignment=["sources", "targets", "query", "key", "value", "log_decay", "strength"],
)
def scan(
    words, sources, targets, query, key, value, log_decay, strength, out, place, length,
    PAGE_WORDS: tl.constexpr, SHARE_WORDS: tl.constexpr, LIST_STRIDE: tl.constexpr, HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr, HEADS_PER_SHARE: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Grid: (VALUE_DIM / COLUMNS, heads, requests). A matrix's columns do not depend on each other.

    `place` counts rows of VALUE_DIM words, none of which crosses a page's end.
    """
    take_turn(OVERLAP)
    head, request = tl.program_id(1), tl.program_id(2)
    rows, columns = tl.arange(0, ROWS), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    is_row, is_column = rows < KEY_DIM, columns < VALUE_DIM
    is_inside = is_row[:, None] & is_column[None, :]
    stored = place + head % HEADS_PER_SHARE * KEY_DIM + rows
    listed = request * LIST_STRIDE + stored // (SHARE_WORDS // VALUE_DIM)
    in_page = head // HEADS_PER_SHARE * SHARE_WORDS + stored % (SHARE_WORDS // VALUE_DIM) * VALUE_DIM
    source = tl.load(sources + listed, mask=is_row, other=0) * PAGE_WORDS + in_page
    matrix = tl.load(words + source[:, None] + columns[None, :], mask=is_inside, other=0)

    for token in tl.range(request * length, (request + 1) * length, num_stages=STAGES):
        own, of_key = token * HEADS + head, (token * KEY_HEADS + head // (HEADS // KEY_HEADS)) * KEY_DIM + rows
        k, q = tl.load(key + of_key, mask=is_row, other=0), tl.load(query + of_key, mask=is_row, other=0)
        update = tl.load(value + own * VALUE_DIM + columns, mask=is_column, other=0)
        matrix *= tl.exp(tl.load(log_decay + own))
        if strength is not None:
            update = (update - tl.sum(matrix * k[:, None], 0)) * tl.load(strength + own)
        matrix += k[:, None] * update[None, :]
        tl.store(out + own * VALUE_DIM + columns, tl.sum(matrix * q[:, None], 0), mask=is_column)

    target = tl.load(targets + listed, mask=is_row, other=0) * PAGE_WORDS + in_page
    tl.store(words + target[:, None] + columns[None, :], matrix, mask=is_inside)


@triton.jit
def _rounded(x, dtype: tl.constexpr):
    return x.to(dtype).to(tl.float32)


@triton.jit
def _word(state, pages, shares, places, mask):
    """Pointers to the words at `places` in the `shares` of one request's state."""
    words, _, _, page_words, share_words = state
    page = tl.load(pages + places // share_words, mask=mask, other=0)
    return words + page * page_words + shares * share_words + places % share_words


@triton.jit
def _inputs(
    chunk, state, positions, columns, shares, ends, real, PARTS: tl.constexpr, dtype: tl.constexpr,
):  # fmt: skip
    """[positions, channels] of what is convolved. Before position 0 that is the tail, which ends at `ends`."""
    projected, length, width, part_stride = chunk
    is_new, is_old = real & (positions >= 0) & (positions < length), real & (positions < 0)
    new = add_parts(projected + positions * width + columns, is_new, part_stride, PARTS, dtype)
    return new + tl.load(_word(state, state[1], shares, ends + positions, is_old), mask=is_old, other=0)


@triton.jit
def _convolve_head(
    chunk, state, weight, tokens, place, head, FIRST: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr,
    PADDED: tl.constexpr, SHARES: tl.constexpr, TAPS: tl.constexpr, PADDED_TAPS: tl.constexpr, PARTS: tl.constexpr,
):  # fmt: skip
    """[tokens, PADDED], of one head in the run of channels from FIRST on. The first program also moves the tail on."""
    dtype: tl.constexpr = weight.dtype.element_ty
    in_share: tl.constexpr = HEADS * DIM // SHARES
    dims = tl.arange(0, PADDED)[None, :]
    real, channels = dims < DIM, head * DIM + dims
    columns, shares = FIRST + channels, channels // in_share
    ends = place + (FIRST // SHARES + channels % in_share + 1) * (TAPS - 1)
    total = tl.zeros([tokens.shape[0], PADDED], tl.float32)
    for tap in tl.static_range(TAPS):
        inputs = _inputs(chunk, state, tokens + tap + 1 - TAPS, columns, shares, ends, real, PARTS, dtype)
        total += inputs * tl.load(weight + columns * TAPS + tap, mask=real, other=0).to(tl.float32)
    if tl.program_id(0) == 0:  # no other reads the tail, which may be written in place
        back = tl.arange(0, PADDED_TAPS)[:, None] + 1
        is_kept = real & (back < TAPS)
        tail = _inputs(chunk, state, chunk[1] - back, columns, shares, ends, is_kept, PARTS, dtype)
        tl.debug_barrier()
        tl.store(_word(state, state[2], shares, ends - back, is_kept), tail, mask=is_kept)
    total = _rounded(total, dtype)
    return _rounded(total * tl.sigmoid(total), dtype)


@triton.jit(
    do_not_specialize=["place", "length", "first_token", "part_stride"],
    do_not_specialize_on_alignment=["sources", "targets"],
)
def delta_rule_inputs(
    projected, weight, log_rates, step_biases, words, sources, targets, query, key, value, log_decay, strength,
    place, first_token, length, part_stride,
    PAGE_WORDS: tl.constexpr, SHARE_WORDS: tl.constexpr, LIST_STRIDE: tl.constexpr, SHARES: tl.constexpr,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, PADDED: tl.constexpr,
    TAPS: tl.constexpr, PADDED_TAPS: tl.constexpr, TOKENS: tl.constexpr, PARTS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Grid: (length / TOKENS, key heads, requests).

    A row of `projected` is queries, keys and values, which are convolved, and then gates, strengths and steps.
    """
    dtype: tl.constexpr = weight.dtype.element_ty
    keys: tl.constexpr = KEY_HEADS * KEY_DIM
    width: tl.constexpr = 2 * (keys + HEADS * VALUE_DIM + HEADS)
    take_turn(OVERLAP)
    key_head, request = tl.program_id(1), tl.program_id(2)
    tokens, dims = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS))[:, None], tl.arange(0, PADDED)[None, :]
    first = (first_token + request * length).to(tl.int64)
    rows, is_token = first + tokens, tokens < length
    chunk = (projected + first * width, length, width, part_stride)
    state = (words, sources + request * LIST_STRIDE, targets + request * LIST_STRIDE, PAGE_WORDS, SHARE_WORDS)

    for run in tl.static_range(2):
        x = _convolve_head(
            chunk, state, weight, tokens, place, key_head, run * keys, KEY_HEADS, KEY_DIM, PADDED, SHARES, TAPS,
            PADDED_TAPS, PARTS,
        )  # fmt: skip
        x *= tl.rsqrt(tl.sum(x * x, 1) + 1e-6)[:, None] * (1 if run else KEY_DIM**-0.5)
        tl.store((key if run else query) + rows * keys + key_head * KEY_DIM + dims, x, mask=is_token & (dims < KEY_DIM))

    for sharer in tl.static_range(HEADS // KEY_HEADS):
        head = key_head * (HEADS // KEY_HEADS) + sharer
        x = _convolve_head(
            chunk, state, weight, tokens, place, head, 2 * keys, HEADS, VALUE_DIM, PADDED, SHARES, TAPS, PADDED_TAPS,
            PARTS,
        )  # fmt: skip
        tl.store(value + (rows * HEADS + head) * VALUE_DIM + dims, x, mask=is_token & (dims < VALUE_DIM))
        of_head = projected + rows * width + width - 2 * HEADS + head
        share = tl.sigmoid(add_parts(of_head, is_token, part_stride, PARTS, dtype))
        tl.store(strength + rows * HEADS + head, _rounded(share, dtype), mask=is_token)
        step = add_parts(of_head + HEADS, is_token, part_stride, PARTS, dtype) + tl.load(step_biases + head)
        step = tl.maximum(step, 0) + tl.log(1 + tl.exp(-tl.abs(step)))  # softplus
        rate = tl.exp(tl.load(log_rates + head).to(tl.float32))
        tl.store(log_decay + rows * HEADS + head, -rate * step, mask=is_token)


@triton.jit(do_not_specialize=["part_stride"])
def norm_and_gate(
    x, gates, weight, out, part_stride, eps,
    WIDTH: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr, AT_ONCE: tl.constexpr,
    PARTS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Grid: (tokens, heads / AT_ONCE). `gates` are in parts, with rows of WIDTH."""
    dtype: tl.constexpr = out.dtype.element_ty
    take_turn(OVERLAP)
    token, dims = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)[None, :]
    heads = (tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE))[:, None]
    real, columns = (heads < HEADS) & (dims < DIM), heads * DIM + dims
    values = _rounded(tl.load(x + token * HEADS * DIM + columns, mask=real, other=0), dtype)
    values *= tl.rsqrt(tl.sum(values * values, 1) / DIM + eps)[:, None] * tl.load(weight + dims, mask=dims < DIM)
    gate = add_parts(gates + token * WIDTH + columns, real, part_stride, PARTS, dtype)
    tl.store(out + token * HEADS * DIM + columns, (values * gate * tl.sigmoid(gate)).to(dtype), mask=real)
