"""The Triton kernel of absorbed latent attention. `latent_triton.py` launches it."""

import triton
import triton.language as tl

from kvrelay.kernels.overlap import start_next, wait_for_previous

_LOG2_E = tl.constexpr(1.4426950408889634)
_FAR_BELOW = tl.constexpr(-1e30)
"""A finite start for the running maximum, so that a row with no visible key gives 0 and not NaN."""
_LEAST_SHARE = tl.constexpr(128)
"""A graph's splits are fixed, so with few keys most stay empty. Each that does not must be written out and merged."""


@triton.jit
def _load(starts, real, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    """[rows, PADDED]. What is not real becomes 0, since a NaN survives a weight of 0."""
    dims = tl.arange(0, PADDED)
    mask = real[:, None] if WIDTH == PADDED else real[:, None] & (dims < WIDTH)[None, :]
    return tl.load(starts[:, None] + dims[None, :], mask=mask, other=0.0)


@triton.jit(
    do_not_specialize=["num_rows"], do_not_specialize_on_alignment=["positions", "table_starts", "tables", "tiles"]
)
def attend(
    absorbed, q, memory, positions, table_starts, tables, tiles, out, lse, num_rows, scale,
    ROWS: tl.constexpr, KEYS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr,
    HALF: tl.constexpr, PADDED_HALF: tl.constexpr, PAIRS: tl.constexpr, PADDED_PAIRS: tl.constexpr,
    GROUPS: tl.constexpr, PAGE_STRIDE: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Grid: (2 * tiles, splits of the keys). A row is a token's head, and a tile has rows of only one request.

    `tiles` has each one's first row. Without it, each token has tiles of its own. A whole result would not fit in the
    registers, so two programs each score all of a latent and sum one half of it. `absorbed` is [rows, rank], `q` gives
    the rotated parts, `out` is [rows, splits, rank], and `lse` the same less rank.
    """
    tile, half, split, num_splits = tl.program_id(0) // 2, tl.program_id(0) % 2, tl.program_id(1), tl.num_programs(1)
    dim: tl.constexpr = HALF + PAIRS
    wait_for_previous(OVERLAP)
    if tiles is None:
        each: tl.constexpr = (HEADS + ROWS - 1) // ROWS
        first_row, end_row = tile // each * HEADS + tile % each * ROWS, (tile // each + 1) * HEADS
    else:
        first_row, end_row = tl.load(tiles + tile), num_rows
    rows, table_start = first_row + tl.arange(0, ROWS), tl.load(table_starts + first_row // HEADS)
    real = tl.load(table_starts + rows // HEADS, mask=rows < end_row, other=-1) == table_start
    query_positions = tl.load(positions + rows // HEADS, mask=real, other=0)
    num_keys = tl.max(query_positions, 0) + 1
    share = tl.cdiv(tl.maximum(num_keys, num_splits * _LEAST_SHARE), num_splits * KEYS) * KEYS
    first_key = split * share
    end_key = tl.minimum(first_key + share, num_keys)

    rows, is_used = rows.to(tl.int64), real & (first_key < end_key)
    q_own = _load(absorbed + (2 * rows + half) * HALF, is_used, HALF, PADDED_HALF)
    q_other = _load(absorbed + (2 * rows + 1 - half) * HALF, is_used, HALF, PADDED_HALF)
    rotated = q + rows * (KEY_DIM + 2 * PAIRS) + KEY_DIM
    q_first = _load(rotated, is_used, PAIRS, PADDED_PAIRS)
    q_second = _load(rotated + PAIRS, is_used, PAIRS, PADDED_PAIRS)

    acc = tl.zeros([ROWS, PADDED_HALF], tl.float32)
    top, total = tl.full([ROWS], _FAR_BELOW, tl.float32), tl.zeros([ROWS], tl.float32)
    for start in range(first_key, end_key, KEYS):
        keys = start + tl.arange(0, KEYS)
        is_key = keys < end_key
        pages = tl.load(tables + (table_start + keys // BLOCK) * GROUPS, mask=is_key, other=0).to(tl.int64)
        slots = memory + pages * PAGE_STRIDE + keys % BLOCK * dim
        own = _load(slots + half * (BLOCK * dim), is_key, HALF, PADDED_HALF)
        other = _load(slots + (1 - half) * (BLOCK * dim), is_key, HALF, PADDED_HALF)
        first = _load(slots + HALF, is_key, PAIRS, PADDED_PAIRS)
        second = _load(slots + (BLOCK * dim + HALF), is_key, PAIRS, PADDED_PAIRS)
        scores = tl.dot(q_own, tl.trans(own), input_precision="ieee")
        scores = tl.dot(q_other, tl.trans(other), scores, input_precision="ieee")
        scores = tl.dot(q_first, tl.trans(first), scores, input_precision="ieee")
        scores = tl.dot(q_second, tl.trans(second), scores, input_precision="ieee")
        visible = is_key[None, :] & (keys[None, :] <= query_positions[:, None])
        scores = tl.where(visible, scores * (scale * _LOG2_E), float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        total = total * decay + tl.sum(weights, 1)
        acc = tl.dot(weights.to(own.dtype), own, acc * decay[:, None], input_precision="ieee")
        top = new_top

    start_next(OVERLAP)
    total, out_rows, dims = tl.maximum(total, 1e-30), rows * num_splits + split, tl.arange(0, PADDED_HALF)
    pointers = out + (2 * out_rows[:, None] + half) * HALF + dims[None, :]
    tl.store(pointers, (acc / total[:, None]).to(out.dtype.element_ty), mask=is_used[:, None] & (dims < HALF)[None, :])
    tl.store(lse + out_rows, (top + tl.log2(total)) / _LOG2_E, mask=real & (half == 0))
