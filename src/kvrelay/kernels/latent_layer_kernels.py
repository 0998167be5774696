"""The Triton kernels between the products of a layer like DeepSeek-V3's. `latent_layer_ops.py` launches them."""

import triton
import triton.language as tl

from kvrelay.kernels.layer_kernels import add_parts, normed
from kvrelay.kernels.overlap import take_turn


@triton.jit
def _rotated(
    starts, real, cos, sin, part_stride,
    PARTS: tl.constexpr, PAIRS: tl.constexpr, PADDED_PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
):  # fmt: skip
    """The first and the second of each pair, [vectors, pairs]. `starts` and `real` are [vectors, 1]."""
    dtype: tl.constexpr = cos.dtype.element_ty
    pairs = tl.arange(0, PADDED_PAIRS)[None, :]
    firsts = starts + (2 * pairs if INTERLEAVED else pairs)
    first = add_parts(firsts, real & (pairs < PAIRS), part_stride, PARTS, dtype)
    second = add_parts(firsts + (1 if INTERLEAVED else PAIRS), real & (pairs < PAIRS), part_stride, PARTS, dtype)
    cosines = tl.load(cos + pairs, mask=pairs < PAIRS).to(tl.float32)
    sines = tl.load(sin + pairs, mask=pairs < PAIRS).to(tl.float32)
    return (first * cosines - second * sines).to(dtype), (second * cosines + first * sines).to(dtype)


@triton.jit(do_not_specialize=["num_tokens"])
def split_latent(
    product, cos, sin, query_weight, weight, query, k, v, num_tokens, query_eps, eps,
    PARTS: tl.constexpr, QUERY_RANK: tl.constexpr, PADDED_QUERY_RANK: tl.constexpr,
    RANK: tl.constexpr, PADDED_RANK: tl.constexpr,
    PAIRS: tl.constexpr, PADDED_PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Grid: (tokens,). A row of `product` has any compressed query, the compressed KV, and the part to rotate."""
    take_turn(OVERLAP)
    dtype: tl.constexpr = k.dtype.element_ty
    width: tl.constexpr = QUERY_RANK + RANK + 2 * PAIRS
    half: tl.constexpr = RANK // 2
    token, part_stride = tl.program_id(0).to(tl.int64), num_tokens.to(tl.int64) * width
    source, row = product + token * width, token * (half + PAIRS)
    if query_weight is not None:
        places = tl.arange(0, PADDED_QUERY_RANK)
        inside = places < QUERY_RANK
        whole = add_parts(source + places, inside, part_stride, PARTS, dtype)
        whole = normed(whole, tl.load(query_weight + places, mask=inside, other=0.0), query_eps, QUERY_RANK, 0.0)
        tl.store(query + token * QUERY_RANK + places, whole.to(dtype), mask=inside)

    dims = tl.arange(0, PADDED_RANK)
    compressed = add_parts(source + QUERY_RANK + dims, dims < RANK, part_stride, PARTS, dtype)
    compressed = normed(compressed, tl.load(weight + dims, mask=dims < RANK, other=0.0), eps, RANK, 0.0).to(dtype)
    tl.store(k + row + dims, compressed, mask=dims < half)
    tl.store(v + row - half + dims, compressed, mask=(dims >= half) & (dims < RANK))

    only, pairs = tl.zeros([1, 1], tl.int32), tl.arange(0, PADDED_PAIRS)[None, :]
    first, second = _rotated(
        source + QUERY_RANK + RANK + only, only == 0, cos + token * 2 * PAIRS, sin + token * 2 * PAIRS, part_stride,
        PARTS, PAIRS, PADDED_PAIRS, INTERLEAVED,
    )  # fmt: skip
    tl.store(k + row + half + pairs, first, mask=pairs < PAIRS)
    tl.store(v + row + half + pairs, second, mask=pairs < PAIRS)


@triton.jit(do_not_specialize=["num_tokens"])
def rotate_queries(
    product, cos, sin, out, num_tokens,
    PARTS: tl.constexpr, HEADS: tl.constexpr, AT_ONCE: tl.constexpr, PLAIN: tl.constexpr, PADDED_PLAIN: tl.constexpr,
    PAIRS: tl.constexpr, PADDED_PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Grid: (tokens, heads / AT_ONCE). A head is a part that does not turn, and then the pairs."""
    take_turn(OVERLAP)
    dtype: tl.constexpr = out.dtype.element_ty
    dim: tl.constexpr = PLAIN + 2 * PAIRS
    token, part_stride = tl.program_id(0).to(tl.int64), num_tokens.to(tl.int64) * (HEADS * dim)
    heads = (tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE))[:, None]
    real, rows = heads < HEADS, (token * HEADS + heads) * dim
    dims, pairs = tl.arange(0, PADDED_PLAIN)[None, :], tl.arange(0, PADDED_PAIRS)[None, :]
    plain = add_parts(product + rows + dims, real & (dims < PLAIN), part_stride, PARTS, dtype)
    first, second = _rotated(
        product + rows + PLAIN, real, cos + token * 2 * PAIRS, sin + token * 2 * PAIRS, part_stride,
        PARTS, PAIRS, PADDED_PAIRS, INTERLEAVED,
    )  # fmt: skip
    tl.store(out + rows + dims, plain.to(dtype), mask=real & (dims < PLAIN))
    tl.store(out + rows + PLAIN + pairs, first, mask=real & (pairs < PAIRS))
    tl.store(out + rows + PLAIN + PAIRS + pairs, second, mask=real & (pairs < PAIRS))


@triton.jit
def _in_best_groups(merits, groups, GROUPS: tl.constexpr, BEST_GROUPS: tl.constexpr):
    """A group is worth its two best experts. Of two that are worth the same, the first wins."""
    places = tl.arange(0, merits.shape[0])
    worths = tl.full(merits.shape, float("-inf"), tl.float32)
    for group in tl.static_range(GROUPS):
        own = tl.where(groups == group, merits, float("-inf"))
        runner_up = tl.max(tl.where(places == tl.argmax(own, 0), float("-inf"), own), 0)
        worths = tl.where(groups == group, tl.max(own, 0) + runner_up, worths)
    is_kept = places < 0
    for _ in tl.static_range(BEST_GROUPS):
        best = tl.sum(tl.where(places == tl.argmax(worths, 0), groups, 0), 0)
        is_kept, worths = is_kept | (groups == best), tl.where(groups == best, float("-inf"), worths)
    return is_kept


@triton.jit
def choose_experts(
    logits, bias, chosen, scales, factor,
    EXPERTS: tl.constexpr, PADDED: tl.constexpr, CHOICES: tl.constexpr, GROUPS: tl.constexpr,
    BEST_GROUPS: tl.constexpr, NORMALIZE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Grid: (tokens,). A token's experts are real and all different, even if its logits are not finite."""
    take_turn(OVERLAP)
    token, experts = tl.program_id(0), tl.arange(0, PADDED)
    real = experts < EXPERTS
    scores = tl.sigmoid(tl.load(logits + token * EXPERTS + experts, mask=real, other=0.0))
    merits = scores + tl.load(bias + experts, mask=real, other=0.0).to(tl.float32)
    merits = tl.where(real, tl.where(merits > -1e30, merits, -1e30), float("-inf"))
    if BEST_GROUPS < GROUPS:
        is_kept = _in_best_groups(merits, experts // (EXPERTS // GROUPS), GROUPS, BEST_GROUPS)
        merits = tl.where(is_kept | ~real, merits, -1e38)
    places = tl.full([PADDED], -1, tl.int32)
    for place in tl.static_range(CHOICES):
        is_best = experts == tl.argmax(merits, 0)
        merits, places = tl.where(is_best, float("-inf"), merits), tl.where(is_best, place, places)
    if NORMALIZE:
        scores /= tl.sum(tl.where(places >= 0, scores, 0), 0) + 1e-20
    tl.store(chosen + token * CHOICES + places, experts, mask=places >= 0)
    tl.store(scales + token * CHOICES + places, scores * factor, mask=places >= 0)
