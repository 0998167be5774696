"""The Triton kernels between a layer's products. `layer_ops.py` launches them."""

import triton
import triton.language as tl

from kvrelay.kernels.overlap import take_turn


@triton.jit
def add_parts(pointers, mask, part_stride, PARTS: tl.constexpr, dtype: tl.constexpr):
    """In float32, but rounded as the whole product would be, so that it overflows where that would."""
    total = tl.load(pointers, mask=mask, other=0.0).to(tl.float32)
    for part in tl.static_range(1, PARTS):
        total += tl.load(pointers + part * part_stride, mask=mask, other=0.0).to(tl.float32)
    return total.to(dtype).to(tl.float32)


@triton.jit
def normed(x, weights, eps, WIDTH: tl.constexpr, OFFSET: tl.constexpr):
    return x * tl.rsqrt(tl.sum(x * x, 0) / WIDTH + eps) * (weights.to(tl.float32) + OFFSET)


@triton.jit
def add_and_norm(
    x, update, update_weight, weight, total, out, part_stride, token_stride, eps,
    PARTS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, OFFSET: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Grid: (tokens,)."""
    dtype: tl.constexpr = out.dtype.element_ty
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    real, offsets = columns < WIDTH, token * WIDTH + columns
    weights = tl.load(weight + columns, mask=real, other=0.0)
    take_turn(OVERLAP)
    values = tl.load(x + offsets, mask=real, other=0.0).to(tl.float32)
    if update is not None:
        added = add_parts(update + token * token_stride + columns, real, part_stride, PARTS, dtype)
        if update_weight is not None:
            added = normed(added, tl.load(update_weight + columns, mask=real, other=0.0), eps, WIDTH, OFFSET)
        values = (values + added).to(dtype).to(tl.float32)
        tl.store(total + offsets, values.to(dtype), mask=real)
    tl.store(out + offsets, normed(values, weights, eps, WIDTH, OFFSET).to(dtype), mask=real)


@triton.jit
def _head_weights(q_weight, k_weight, is_query, dims, end, OFFSET: tl.constexpr):
    of_queries, of_keys = tl.load(q_weight + dims, mask=dims < end), tl.load(k_weight + dims, mask=dims < end)
    return tl.where(is_query, of_queries[None, :], of_keys[None, :]).to(tl.float32) + OFFSET


@triton.jit(do_not_specialize=["num_tokens"])
def split_and_rotate(
    qkv, cos, sin, q_weight, k_weight, out, num_tokens, angle_stride, eps,
    PARTS: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, AT_ONCE: tl.constexpr,
    PAIRS: tl.constexpr, PADDED_PAIRS: tl.constexpr, PADDED_REST: tl.constexpr, OFFSET: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """Grid: (tokens, all heads / AT_ONCE). `out` has all queries, then all keys, then all values.

    A head is the first of each pair that turns, the second of each, and a rest that does not turn.
    """
    dtype: tl.constexpr = out.dtype.element_ty
    token, num_tokens = tl.program_id(0).to(tl.int64), num_tokens.to(tl.int64)
    heads = (tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE))[:, None]
    pairs, others = tl.arange(0, PADDED_PAIRS), 2 * PAIRS + tl.arange(0, PADDED_REST)
    width: tl.constexpr = (HEADS + 2 * KV_HEADS) * DIM
    is_query, is_value, real = heads < HEADS, heads >= HEADS + KV_HEADS, heads < HEADS + 2 * KV_HEADS
    in_pairs, in_rest = real & (pairs < PAIRS)[None, :], real & (others < DIM)[None, :]
    if q_weight is not None:
        first_weights = _head_weights(q_weight, k_weight, is_query, pairs, PAIRS, OFFSET)
        second_weights = _head_weights(q_weight, k_weight, is_query, PAIRS + pairs, 2 * PAIRS, OFFSET)
        rest_weights = _head_weights(q_weight, k_weight, is_query, others, DIM, OFFSET)
    take_turn(OVERLAP)

    source = qkv + token * width + heads * DIM
    first = add_parts(source + pairs[None, :], in_pairs, num_tokens * width, PARTS, dtype)
    second = add_parts(source + PAIRS + pairs[None, :], in_pairs, num_tokens * width, PARTS, dtype)
    rest = add_parts(source + others[None, :], in_rest, num_tokens * width, PARTS, dtype)
    cosines = tl.load(cos + token * angle_stride + pairs, mask=pairs < PAIRS).to(tl.float32)[None, :]
    sines = tl.load(sin + token * angle_stride + pairs, mask=pairs < PAIRS).to(tl.float32)[None, :]
    if q_weight is not None:
        squares = tl.sum(first * first + second * second, 1) + tl.sum(rest * rest, 1)
        scale = tl.rsqrt(squares / DIM + eps)[:, None]
        first *= tl.where(is_value, 1, scale * first_weights)
        second *= tl.where(is_value, 1, scale * second_weights)
        rest *= tl.where(is_value, 1, scale * rest_weights)

    before = tl.where(is_query, 0, tl.where(is_value, HEADS + KV_HEADS, HEADS))
    target = out + (before * num_tokens + token * tl.where(is_query, HEADS, KV_HEADS) + heads - before) * DIM
    turned_first = tl.where(is_value, first, first * cosines - second * sines)
    turned_second = tl.where(is_value, second, second * cosines + first * sines)
    tl.store(target + pairs[None, :], turned_first.to(dtype), mask=in_pairs)
    tl.store(target + PAIRS + pairs[None, :], turned_second.to(dtype), mask=in_pairs)
    tl.store(target + others[None, :], rest.to(dtype), mask=in_rest)


@triton.jit
def choose_experts(
    logits, chosen, scales, part_stride, dtype: tl.constexpr,
    PARTS: tl.constexpr, EXPERTS: tl.constexpr, PADDED: tl.constexpr, CHOICES: tl.constexpr, NORMALIZE: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """Grid: (tokens,). A token's experts are real and all different, even if its logits are not finite."""
    take_turn(OVERLAP)
    token, experts = tl.program_id(0), tl.arange(0, PADDED)
    real = experts < EXPERTS
    scores = add_parts(logits + token * EXPERTS + experts, real, part_stride, PARTS, dtype)
    left, places = (
        tl.where(real, tl.where(scores > -1e38, scores, -1e38), float("-inf")),
        tl.full([PADDED], -1, tl.int32),
    )
    weights = tl.where(real, tl.exp(scores - tl.max(left, 0)), 0)
    for place in tl.static_range(CHOICES):
        is_best = experts == tl.argmax(left, 0)
        left, places = tl.where(is_best, float("-inf"), left), tl.where(is_best, place, places)
    weights /= tl.sum(tl.where(places >= 0, weights, 0) if NORMALIZE else weights, 0)
    tl.store(chosen + token * CHOICES + places, experts, mask=places >= 0)
    tl.store(scales + token * CHOICES + places, weights, mask=places >= 0)
