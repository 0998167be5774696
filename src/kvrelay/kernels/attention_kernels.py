"""The Triton kernels of paged attention. `attention_triton.py` launches them."""

import triton
import triton.language as tl

from kvrelay.core.layout import FP8_MAX
from kvrelay.kernels.overlap import start_next, take_turn, wait_for_previous

_LOG2_E = tl.constexpr(1.4426950408889634)
_FP8_MAX = tl.constexpr(FP8_MAX)
_FAR_BELOW = tl.constexpr(-1e30)
"""A finite start for the running maximum, so that a row with no visible key gives 0 and not NaN."""

# These point into the middle of the step's inputs. Left to specialise, Triton would compile again for each alignment.
_UNALIGNED = ["positions", "table_starts", "tables", "tiles"]


@triton.jit
def _key_offsets(
    table, positions, mask, GROUPS: tl.constexpr, PAGE_STRIDE: tl.constexpr, BLOCK: tl.constexpr, DIM: tl.constexpr
):
    """In int64: 32 bits overflow within a few gigabytes of pages."""
    pages = tl.load(table + positions // BLOCK * GROUPS, mask=mask, other=0).to(tl.int64)
    return pages * PAGE_STRIDE + positions % BLOCK * DIM


@triton.jit
def _widened(stored, dtype: tl.constexpr):
    """Every FP8 number is exact in each of the models' dtypes."""
    if stored.dtype != dtype:
        stored = stored.to(tl.float32).to(dtype)
    return stored


@triton.jit
def _write_finite(paged, dense, values, mask, overflowed, inverse_scale):
    """What is not finite becomes 0 in both places, and its token is noted."""
    is_finite = tl.abs(values.to(tl.float32)) < float("inf")
    kept = tl.where(is_finite, values, tl.zeros_like(values))
    if inverse_scale is not None:
        kept = tl.clamp(kept.to(tl.float32) * inverse_scale, -_FP8_MAX, _FP8_MAX).to(tl.float8e4nv)
    tl.store(paged, kept, mask=mask)
    tl.store(dense, tl.zeros_like(values), mask=mask & ~is_finite)
    tl.store(overflowed, 1, mask=tl.max((mask & ~is_finite).to(tl.int32), 1) > 0)


@triton.jit(do_not_specialize=["num_tokens"], do_not_specialize_on_alignment=[*_UNALIGNED[:3], "overflowed"])
def move_kv(
    k, v, memory, positions, table_starts, tables, overflowed, num_tokens, inverse_key_scale, inverse_value_scale,
    TO_PAGES: tl.constexpr, TOKENS: tl.constexpr,
    GROUPS: tl.constexpr, PAGE_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr, BLOCK: tl.constexpr,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Between dense [tokens, KV heads, dim] and the pages. Grid: (tokens / TOKENS, KV heads).

    The scales are for writing FP8, and otherwise None. FP8 is read out as it is, with no scale applied.
    """
    start_next(OVERLAP)
    if not TO_PAGES:  # the positions are then not the step's inputs
        wait_for_previous(OVERLAP)
    tokens, head, dims = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), tl.program_id(1), tl.arange(0, PADDED_DIM)
    real = tokens < num_tokens
    table = tables + tl.load(table_starts + tokens, mask=real, other=0) * GROUPS
    offsets = _key_offsets(
        table, tl.load(positions + tokens, mask=real, other=0), real, GROUPS, PAGE_STRIDE, BLOCK, DIM
    )
    paged = memory + head * HEAD_STRIDE + offsets[:, None] + dims[None, :]
    dense = (tokens.to(tl.int64)[:, None] * KV_HEADS + head) * DIM + dims[None, :]
    mask = real[:, None] & (dims < DIM)[None, :]
    if TO_PAGES:
        wait_for_previous(OVERLAP)
        keys, values = tl.load(k + dense, mask=mask), tl.load(v + dense, mask=mask)
        _write_finite(paged, k + dense, keys, mask, overflowed + tokens, inverse_key_scale)
        _write_finite(paged + BLOCK * DIM, v + dense, values, mask, overflowed + tokens, inverse_value_scale)
    else:
        tl.store(k + dense, _widened(tl.load(paged, mask=mask), k.dtype.element_ty), mask=mask)
        tl.store(v + dense, _widened(tl.load(paged + BLOCK * DIM, mask=mask), v.dtype.element_ty), mask=mask)


@triton.jit
def _scan(
    acc, top, total, queries, query_positions, head_memory, table, first_key, end_key, scale,
    MASKED: tl.constexpr, KEYS: tl.constexpr, WINDOW: tl.constexpr, SOFTCAP: tl.constexpr,
    GROUPS: tl.constexpr, PAGE_STRIDE: tl.constexpr, BLOCK: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr,
):  # fmt: skip
    """Online softmax, in base 2, over a range of keys. Without MASKED every row must see every key."""
    dims = tl.arange(0, PADDED_DIM)
    for start in range(first_key, end_key, KEYS):
        keys = start + tl.arange(0, KEYS)
        real = keys < end_key
        pointers = (
            head_memory + _key_offsets(table, keys, real, GROUPS, PAGE_STRIDE, BLOCK, DIM)[:, None] + dims[None, :]
        )
        if MASKED or DIM != PADDED_DIM:
            # Slots past the end hold whatever was there before, and a NaN survives a weight of 0.
            mask = real[:, None] & (dims < DIM)[None, :]
            k = tl.load(pointers, mask=mask, other=0.0)
            v = tl.load(pointers + BLOCK * DIM, mask=mask, other=0.0)
        else:
            k = tl.load(pointers)
            v = tl.load(pointers + BLOCK * DIM)
        scores = tl.dot(queries, tl.trans(_widened(k, queries.dtype)), input_precision="ieee")
        if SOFTCAP > 0:
            scores = (2 * tl.sigmoid(scores * (2 * scale / SOFTCAP)) - 1) * (SOFTCAP * _LOG2_E)
        else:
            scores *= scale * _LOG2_E
        if MASKED:
            visible = real[None, :] & (keys[None, :] <= query_positions[:, None])
            if WINDOW > 0:
                visible &= keys[None, :] > query_positions[:, None] - WINDOW
            scores = tl.where(visible, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        total = total * decay + tl.sum(weights, 1)
        v = _widened(v, queries.dtype)
        acc = tl.dot(weights.to(v.dtype), v, acc * decay[:, None], input_precision="ieee")
        top = new_top
    return acc, top, total


@triton.jit(do_not_specialize=["out_first_token"], do_not_specialize_on_alignment=_UNALIGNED)
def attend(
    q, memory, positions, table_starts, tables, tiles, sinks, out, lse, out_first_token, scale, value_scale,
    ROWS: tl.constexpr, KEYS: tl.constexpr, WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, HEADS: tl.constexpr,
    GROUPS: tl.constexpr, PAGE_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr, BLOCK: tl.constexpr,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Grid: (KV heads, splits of the keys, tiles). A tile is (first token, tokens, first key) within one request.

    Without `tiles`, each token is one. A tile's rows are its tokens times the heads that share the KV head,
    so each key is read once for all of them. `out` is [tokens, heads, splits, dim], and `lse` the same less dim.
    With FP8 pages `scale` includes that of the keys. Without them `value_scale` is None.
    """
    kv_head, split, num_splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    if tiles is None:
        first_token, num_tokens, first_key = tl.program_id(2), 1, 0
    else:
        wait_for_previous(OVERLAP)
        tile = tiles + 3 * tl.program_id(2)
        first_token, num_tokens, first_key = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    position, table = tl.load(positions + first_token), tables + tl.load(table_starts + first_token) * GROUPS

    rows, dims = tl.arange(0, ROWS), tl.arange(0, PADDED_DIM)
    tokens, heads = rows // (HEADS // KV_HEADS), kv_head * (HEADS // KV_HEADS) + rows % (HEADS // KV_HEADS)
    real = tokens < num_tokens
    q_rows = (first_token + tokens).to(tl.int64) * HEADS + heads

    if WINDOW > 0:
        first_key = tl.maximum(first_key, position - WINDOW + 1)
    # A graph's splits are fixed, so with few keys most stay empty. Writing a split out costs as much as ROWS keys.
    share = tl.cdiv(tl.maximum(position + num_tokens - first_key, num_splits * 4 * ROWS), num_splits * KEYS) * KEYS
    first_key += split * share
    end_key = tl.minimum(first_key + share, position + num_tokens)
    mask = (real & (first_key < end_key))[:, None] & (dims < DIM)[None, :]
    wait_for_previous(OVERLAP)
    queries = tl.load(q + q_rows[:, None] * DIM + dims[None, :], mask=mask, other=0.0)

    acc = tl.zeros([ROWS, PADDED_DIM], tl.float32)
    top, total = tl.full([ROWS], _FAR_BELOW, tl.float32), tl.zeros([ROWS], tl.float32)
    if sinks is not None:
        top = tl.where(split == 0, tl.load(sinks + heads).to(tl.float32) * _LOG2_E, top)
        total = tl.where(split == 0, total + 1, total)
    head_memory = memory + kv_head * HEAD_STRIDE
    if WINDOW == 0 and tiles is not None:  # a decode gains less from sparing the mask than a second loop costs
        seen_by_all = first_key + tl.maximum(tl.minimum(end_key, position + 1) - first_key, 0) // KEYS * KEYS
        acc, top, total = _scan(
            acc, top, total, queries, position + tokens, head_memory, table, first_key, seen_by_all, scale,
            False, KEYS, WINDOW, SOFTCAP, GROUPS, PAGE_STRIDE, BLOCK, DIM, PADDED_DIM,
        )  # fmt: skip
        first_key = seen_by_all
    acc, top, total = _scan(
        acc, top, total, queries, position + tokens, head_memory, table, first_key, end_key, scale,
        True, KEYS, WINDOW, SOFTCAP, GROUPS, PAGE_STRIDE, BLOCK, DIM, PADDED_DIM,
    )  # fmt: skip

    start_next(OVERLAP)
    total = tl.maximum(total, 1e-30)
    if value_scale is not None:
        acc *= value_scale
    out_rows = (q_rows - out_first_token.to(tl.int64) * HEADS) * num_splits + split
    tl.store(out + out_rows[:, None] * DIM + dims[None, :], (acc / total[:, None]).to(out.dtype.element_ty), mask=mask)
    tl.store(lse + out_rows, (top + tl.log2(total)) / _LOG2_E, mask=real)


@triton.jit(do_not_specialize=["num_splits"])
def merge_splits(
    parts, lse, out, num_splits,
    MAX_SPLITS: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Grid: (tokens * heads,). Weighs each split's result by its share of the softmax."""
    take_turn(OVERLAP)
    row, splits, dims = tl.program_id(0).to(tl.int64), tl.arange(0, MAX_SPLITS), tl.arange(0, PADDED_DIM)
    real, part_rows = splits < num_splits, row * num_splits + splits
    sums = tl.load(lse + part_rows, mask=real, other=float("-inf"))
    values = tl.load(parts + part_rows[:, None] * DIM + dims[None, :], mask=real[:, None] & (dims < DIM)[None, :])
    weights = tl.exp(sums - tl.max(sums, 0))
    values = tl.where((weights > 0)[:, None], values, 0)  # an empty split has written nothing but its `lse`
    merged = tl.sum(values * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(out + row * DIM + dims, merged.to(out.dtype.element_ty), mask=dims < DIM)


@triton.jit(do_not_specialize_on_alignment=["lse"])
def fold(
    out, lse, more, more_lse, token_stride, head_stride, lse_head_stride,
    HEADS: tl.constexpr, PADDED_HEADS: tl.constexpr, DIM: tl.constexpr,
):  # fmt: skip
    """Grid: (tokens,). Adds attention over further keys, `more`, to `out` [tokens, heads, dim] and its `lse`."""
    token, heads, dims = tl.program_id(0), tl.arange(0, PADDED_HEADS), tl.arange(0, DIM)
    real, rows = heads < HEADS, token * HEADS + heads
    ours, theirs = tl.load(lse + rows, mask=real), tl.load(more_lse + heads * lse_head_stride + token, mask=real)
    our_share = tl.sigmoid(ours - theirs)[:, None]
    pointers = out + rows[:, None] * DIM + dims[None, :]
    added = tl.load(more + token * token_stride + heads[:, None] * head_stride + dims[None, :], mask=real[:, None])
    merged = tl.load(pointers, mask=real[:, None]) * our_share + added * (1 - our_share)
    tl.store(pointers, merged.to(out.dtype.element_ty), mask=real[:, None])
    tl.debug_barrier()  # other warps read the same `lse`
    tl.store(lse + rows, tl.maximum(ours, theirs) + tl.log(1 + tl.exp(-tl.abs(ours - theirs))), mask=real)
