"""The Triton kernels of matrix products, for a few tokens and for experts. `products.py` launches them.

A tile is [outputs, tokens], since Hopper's matrix units take as few as 8 columns but no fewer than 64 rows.
"""

import triton
import triton.language as tl

from kvrelay.kernels.layer_kernels import add_parts
from kvrelay.kernels.overlap import start_next, take_turn, wait_for_previous


@triton.jit
def _gated(gate, up, GATING: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr):
    """See `Gating`. In float32."""
    if GATING == "clamped":
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up)) + 1
    if GATING == "gelu_tanh":
        return gate * tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)) * up
    return gate * tl.sigmoid(ALPHA * gate) * up


@triton.jit
def _tile(
    inputs, real, weight, up_weight, rows, bias, up_bias, bias_rows, has_bias, first, end,
    DEPTH: tl.constexpr, EVEN: tl.constexpr, GATING: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr,
):  # fmt: skip
    """Over the inputs `first` to `end`. `inputs` points to each token's, and `rows` has the offsets of the weights."""
    depths = tl.arange(0, DEPTH)
    sums = tl.zeros([rows.shape[0], inputs.shape[0]], tl.float32)
    up_sums = tl.zeros_like(sums)
    for start in range(first, end, DEPTH):
        places = tl.multiple_of(start, DEPTH) + depths
        inside = (depths >= 0) if EVEN else (places < end)
        x = tl.load(inputs[None, :] + places[:, None], mask=real[None, :] & inside[:, None], other=0.0)
        offsets = rows[:, None] + places[None, :]
        sums = tl.dot(tl.load(weight + offsets, mask=inside[None, :], other=0.0), x, sums, input_precision="ieee")
        if up_weight is not None:
            ups = tl.load(up_weight + offsets, mask=inside[None, :], other=0.0)
            up_sums = tl.dot(ups, x, up_sums, input_precision="ieee")
    if bias is not None:
        sums += tl.load(bias + bias_rows, mask=has_bias, other=0.0).to(tl.float32)[:, None]
    if up_bias is not None:
        up_sums += tl.load(up_bias + bias_rows).to(tl.float32)[:, None]
    if up_weight is not None:
        sums = _gated(sums, up_sums, GATING, ALPHA, LIMIT)
    return sums


@triton.jit(do_not_specialize=["num_tokens"])
def multiply(
    x, weight, up_weight, bias, up_bias, out, num_tokens, num_outputs, num_inputs, share,
    TOKENS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, EVEN: tl.constexpr,
    GATING: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Grid: (outputs / OUTPUTS, parts). `out` is [parts, tokens, outputs], and a part sums `share` of the inputs."""
    part, tokens = tl.program_id(1), tl.arange(0, TOKENS)
    outputs = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    first = part * share
    wait_for_previous(OVERLAP)
    real, rows = tokens < num_tokens, outputs % num_outputs
    sums = _tile(
        x + tokens * num_inputs, real, weight, up_weight, rows.to(tl.int64) * num_inputs, bias, up_bias, rows,
        part == 0, first, tl.minimum(first + share, num_inputs), DEPTH, EVEN, GATING, ALPHA, LIMIT,
    )  # fmt: skip
    start_next(OVERLAP)  # no sooner, or the next product would take room from this one
    pointers = out + ((part * num_tokens + tokens) * num_outputs)[None, :] + outputs[:, None]
    tl.store(pointers, sums.to(out.dtype.element_ty), mask=real[None, :] & (outputs < num_outputs)[:, None])


@triton.jit(do_not_specialize=["num_tokens", "choices_per_input"])
def multiply_by_experts(
    x, weight, up_weight, bias, up_bias, out, scales, counts, choices, num_tokens, choices_per_input,
    num_outputs, num_inputs, expert_stride, row_stride, bias_expert_stride, bias_stride,
    EXPERTS: tl.constexpr, PADDED_EXPERTS: tl.constexpr,
    TOKENS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, EVEN: tl.constexpr,
    GATING: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Grid: (outputs / OUTPUTS, the most tiles of tokens that there can be). `out` has a row for each choice."""
    take_turn(OVERLAP)
    tile, experts = tl.program_id(1), tl.arange(0, PADDED_EXPERTS)
    loads = tl.load(counts + experts, mask=experts < EXPERTS, other=0)
    tiles = tl.cdiv(loads, TOKENS)
    is_before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(is_before.to(tl.int32), 0)
    if expert >= EXPERTS:
        return
    places = (tile - tl.sum(tl.where(is_before, tiles, 0), 0)) * TOKENS + tl.arange(0, TOKENS)
    real = places < tl.load(counts + expert)
    chosen = tl.load(choices + expert * num_tokens + places, mask=real, other=0).to(tl.int64)
    outputs = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    rows = outputs % num_outputs
    sums = _tile(
        x + chosen // choices_per_input * num_inputs, real, weight, up_weight,
        expert.to(tl.int64) * expert_stride + rows * row_stride, bias, up_bias,
        expert * bias_expert_stride + rows * bias_stride, True, 0, num_inputs, DEPTH, EVEN, GATING, ALPHA, LIMIT,
    )  # fmt: skip
    if scales is not None:
        sums *= tl.load(scales + chosen).to(tl.float32)[None, :]
    pointers = out + (chosen * num_outputs)[None, :] + outputs[:, None]
    tl.store(pointers, sums.to(out.dtype.element_ty), mask=real[None, :] & (outputs < num_outputs)[:, None])


@triton.jit
def gate_values(
    gate, up, out, width, part_stride, row_stride, PARTS: tl.constexpr,
    BLOCK: tl.constexpr, GATING: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Grid: (tokens, width / BLOCK)."""
    dtype: tl.constexpr = out.dtype.element_ty
    take_turn(OVERLAP)
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    real, offsets = columns < width, token * row_stride + columns
    gates = add_parts(gate + offsets, real, part_stride, PARTS, dtype)
    ups = add_parts(up + offsets, real, part_stride, PARTS, dtype)
    tl.store(out + token * width + columns, _gated(gates, ups, GATING, ALPHA, LIMIT).to(dtype), mask=real)


@triton.jit(do_not_specialize=["num_choices", "num_tokens"])
def group_choices(
    experts, counts, choices, num_choices, num_tokens, first_expert, BLOCK: tl.constexpr, OVERLAP: tl.constexpr
):
    """Grid: (experts,). Lists the choices that fell on each. `choices` is [experts, tokens]."""
    take_turn(OVERLAP)
    expert, count = tl.program_id(0), 0
    for start in range(0, num_choices, BLOCK):
        numbers = start + tl.arange(0, BLOCK)
        is_own = tl.load(experts + numbers, mask=numbers < num_choices, other=-1) == first_expert + expert
        places = count + tl.cumsum(is_own.to(tl.int32), 0) - 1
        tl.store(choices + expert * num_tokens + places, numbers, mask=is_own)
        count += tl.sum(is_own.to(tl.int32), 0)
    tl.store(counts + expert, count)
