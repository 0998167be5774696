"""The Triton kernels for the formats of `quantized.py`. `quantized_products.py` launches them.

As in `product_kernels.py`, a tile is [outputs, tokens]. The weights are then the operand that may stay in registers.
DEPTH is a run of columns, and 4-bit codes come as 16-bit words.
"""

import triton
import triton.language as tl

from kvrelay.core.layout import FP8_MAX
from kvrelay.kernels import quantized
from kvrelay.kernels.overlap import start_next, take_turn, wait_for_previous

_FP8_MAX, _SMALLEST_PEAK = tl.constexpr(FP8_MAX), tl.constexpr(quantized.SMALLEST_PEAK)
_IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def _divide(values, scale):
    """Rounded as a division is. The GPU's own branches for each value, and is slowest for zeros."""
    if _IS_INTERPRETED:  # whose `fma` rounds twice
        quotients = tl.div_rn(values, scale)
    else:
        inverse = tl.div_rn(1.0, scale)
        quotients = tl.fma(tl.fma(values * inverse, -scale, values), inverse, values * inverse)
    return quotients


@triton.jit(do_not_specialize=["num_tokens", "padded_tokens"])
def to_fp8(
    x, codes, scales, num_tokens, padded_tokens, num_groups, group, static_scale,
    GROUPS: tl.constexpr, GROUP: tl.constexpr, IS_STATIC: tl.constexpr, ROUNDED_BITS: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """Grid: (padded tokens, groups / GROUPS). `scales` is [groups, padded tokens], and GROUP is at least `group`."""
    take_turn(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    groups, within = tl.program_id(1) * GROUPS + tl.arange(0, GROUPS), tl.arange(0, GROUP)
    places = ((token * num_groups + groups) * group)[:, None] + within[None, :]
    inside = (groups < num_groups)[:, None] & (within < group)[None, :]
    values = tl.load(x + places, mask=inside & (token < num_tokens), other=0.0).to(tl.float32)
    if IS_STATIC:
        scale = tl.zeros([GROUPS], tl.float32) + static_scale
    else:
        scale = tl.div_rn(tl.maximum(tl.max(tl.abs(values), 1), _SMALLEST_PEAK), _FP8_MAX)
    if ROUNDED_BITS:
        scale = ((scale.to(tl.int32, bitcast=True) + ROUNDED_BITS) & (-1 - ROUNDED_BITS)).to(tl.float32, bitcast=True)
    scaled = tl.clamp(_divide(values, scale[:, None]), -_FP8_MAX, _FP8_MAX)
    scaled += values * 0.0  # NaN unless finite, or the clamp would hide it from the checks that guard the cache
    tl.store(codes + places, scaled.to(codes.dtype.element_ty), mask=inside)
    tl.store(scales + groups * padded_tokens + token, scale, mask=groups < num_groups)


@triton.constexpr_function
def _field_in_ptx(shift, mask, base):
    """The table 0xEA makes `lop3` compute a & b | c."""
    move = f"shr.b32 t, $1, {shift}" if shift >= 0 else f"shl.b32 t, $1, {-shift}"
    return f"{{ .reg .b32 t; {move}; lop3.b32 $0, t, {mask * 0x10001}, {base * 0x10001}, 0xEA; }}"


@triton.jit
def _field(words, SHIFT: tl.constexpr, MASK: tl.constexpr, BASE: tl.constexpr, HALF: tl.constexpr):
    """The 16-bit floats whose bits are `(words >> SHIFT) & MASK | BASE`. The compiler would not do two at once."""
    if _IS_INTERPRETED:
        moved = words.to(tl.int32) << 16 >> (16 + SHIFT)
        floats = (moved & MASK | BASE).to(tl.uint16).to(HALF, bitcast=True)
    else:
        floats = tl.inline_asm_elementwise(_field_in_ptx(SHIFT, MASK, BASE), "=r,r", [words], HALF.value, True, 2)
    return floats


@triton.jit
def _scales_of_run(scales, num_outputs, step, GROUP: tl.constexpr, DEPTH: tl.constexpr):
    """For each half of a run. `scales` points to each row's first."""
    first = scales + step * (DEPTH // GROUP) * num_outputs
    return tl.load(first), tl.load(first + DEPTH // 2 // GROUP * num_outputs)


@triton.jit
def _widen(words, halves, QUARTER: tl.constexpr, KIND: tl.constexpr, DTYPE: tl.constexpr):
    """[outputs, run / 4]: a quarter of a run's weights.

    Their bits are moved into those of floats, which is several times faster than converting them.
    """
    IS_BRAIN: tl.constexpr = DTYPE.is_bf16()
    HALF: tl.constexpr = tl.bfloat16 if IS_BRAIN else tl.float16
    MANTISSA: tl.constexpr = 7 if IS_BRAIN else 10
    BIAS: tl.constexpr = 127 if IS_BRAIN else 15
    stored = halves[QUARTER // 2].to(tl.int32)
    if KIND == "mxfp4":
        # Its exponent has a bias of 1, so the sign comes with a factor that makes up the difference.
        size = _field(words, 4 * QUARTER - (MANTISSA - 1), 7 << (MANTISSA - 1), 0, HALF)
        values = size * _field(words, 4 * QUARTER - 12, 0x8000, (2 * BIAS - 1) << MANTISSA, HALF)
        scale = stored << 23
    else:
        # With this exponent the mantissa counts in ones, from 2 ** MANTISSA.
        offset = (stored & 15 | (BIAS + MANTISSA) << MANTISSA).to(tl.uint16).to(HALF, bitcast=True)[:, None]
        values = _field(words, 4 * QUARTER, 15, (BIAS + MANTISSA) << MANTISSA, HALF) - offset
        scale = stored & -16
    return values.to(DTYPE) * scale.to(tl.float32, bitcast=True).to(DTYPE)[:, None]


@triton.jit
def _fp8_tile(
    inputs, real, input_scales, input_scale_stride, codes, scales, num_outputs, first, end,
    DEPTH: tl.constexpr, BY_ROW: tl.constexpr,
):  # fmt: skip
    """Over the runs `first` to `end`. The inputs' pointers are each token's, and the weights' each row's."""
    sums = tl.zeros([codes.shape[0], inputs.shape[0]], tl.float32)
    for step in range(first, end):
        columns = step * DEPTH + tl.arange(0, DEPTH)
        x = tl.load(inputs[None, :] + columns[:, None], mask=real[None, :], other=0.0)
        weights = tl.load(codes[:, None] + columns[None, :])
        if x.dtype.is_bf16():  # the direct conversion is slow
            weights = weights.to(tl.float32)
        # Added up here, since the matrix units keep too few bits of a long sum of FP8 products.
        part = tl.dot(weights.to(x.dtype), x, input_precision="ieee")
        if not BY_ROW:
            part *= tl.load(scales + step * num_outputs)[:, None]
        if input_scale_stride is not None:
            part *= tl.load(input_scales + step * input_scale_stride, mask=real, other=0.0)[None, :]
        sums += part
    if BY_ROW:
        sums *= tl.load(scales)[:, None]
    return sums


@triton.jit
def _four_bit_tile(
    inputs, real, codes, scales, num_outputs, first, end,
    KIND: tl.constexpr, GROUP: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    sums, within = tl.zeros([codes.shape[0], inputs.shape[0]], tl.float32), tl.arange(0, DEPTH // 4)
    for step in range(first, end):
        halves = _scales_of_run(scales, num_outputs, step, GROUP, DEPTH)
        words = tl.load(codes[:, None] + (step * (DEPTH // 4) + within)[None, :])
        for quarter in tl.static_range(4):
            columns = step * DEPTH + quarter * (DEPTH // 4) + within
            x = tl.load(inputs[None, :] + columns[:, None], mask=real[None, :], other=0.0)
            sums = tl.dot(_widen(words, halves, quarter, KIND, x.dtype), x, sums, input_precision="ieee")
    return sums


@triton.jit(do_not_specialize=["num_tokens", "input_scale_stride", "share"])
def multiply(
    x, input_scales, input_scale_stride, codes, scales, bias, out, num_tokens, num_outputs, num_columns,
    row_items, share, KIND: tl.constexpr, GROUP: tl.constexpr, BY_ROW: tl.constexpr, BY_GROUP: tl.constexpr,
    TOKENS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Grid: (outputs / OUTPUTS, parts, tokens / TOKENS). `out` is [parts, tokens, outputs].

    A part sums `share` runs. BY_ROW says that a row has one scale, and BY_GROUP that a token has several.
    """
    wait_for_previous(OVERLAP)
    outputs, part = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS), tl.program_id(1)
    tokens = (tl.program_id(2) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)
    real, rows = tokens < num_tokens, outputs % num_outputs
    inputs, weights = x + tokens * num_columns, codes + rows.to(tl.int64) * row_items
    first, end = part * share, tl.minimum((part + 1) * share, num_columns // DEPTH)
    if KIND != "fp8":
        sums = _four_bit_tile(inputs, real, weights, scales + rows, num_outputs, first, end, KIND, GROUP, DEPTH)
    else:
        sums = _fp8_tile(
            inputs, real, input_scales + tokens if BY_GROUP else None, input_scale_stride if BY_GROUP else None,
            weights, scales + rows, num_outputs, first, end, DEPTH, BY_ROW,
        )  # fmt: skip
    start_next(OVERLAP)
    if input_scales is not None and not BY_GROUP:
        sums *= tl.load(input_scales + tokens, mask=real, other=0.0)[None, :]
    if bias is not None:
        sums += tl.load(bias + rows, mask=part == 0, other=0.0).to(tl.float32)[:, None]
    pointers = out + ((part * num_tokens + tokens) * num_outputs)[None, :] + outputs[:, None]
    tl.store(pointers, sums.to(out.dtype.element_ty), mask=real[None, :] & (outputs < num_outputs)[:, None])


@triton.jit(do_not_specialize=["num_tokens", "choices_per_input"])
def multiply_by_experts(
    x, codes, scales, bias, out, counts, choices, num_tokens, choices_per_input, num_outputs, num_columns,
    row_items, expert_scales, EXPERTS: tl.constexpr, PADDED_EXPERTS: tl.constexpr,
    KIND: tl.constexpr, GROUP: tl.constexpr, BY_ROW: tl.constexpr,
    TOKENS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Grid: (outputs / OUTPUTS, the most tiles of tokens that there can be). `out` has a row for each choice."""
    take_turn(OVERLAP)
    tile, experts = tl.program_id(1), tl.arange(0, PADDED_EXPERTS)
    tiles = tl.cdiv(tl.load(counts + experts, mask=experts < EXPERTS, other=0), TOKENS)
    is_before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(is_before.to(tl.int64), 0)
    if expert >= EXPERTS:
        return
    places = (tile - tl.sum(tl.where(is_before, tiles, 0), 0)) * TOKENS + tl.arange(0, TOKENS)
    real = places < tl.load(counts + expert)
    chosen = tl.load(choices + expert * num_tokens + places, mask=real, other=0).to(tl.int64)
    outputs = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    rows = outputs % num_outputs
    inputs, weights = x + chosen // choices_per_input * num_columns, codes + (expert * num_outputs + rows) * row_items
    own, end = expert * expert_scales + rows, num_columns // DEPTH
    if KIND != "fp8":
        sums = _four_bit_tile(inputs, real, weights, scales + own, num_outputs, 0, end, KIND, GROUP, DEPTH)
    else:
        sums = _fp8_tile(inputs, real, None, None, weights, scales + own, num_outputs, 0, end, DEPTH, BY_ROW)
    if bias is not None:
        sums += tl.load(bias + expert * num_outputs + rows).to(tl.float32)[:, None]
    pointers = out + (chosen * num_outputs)[None, :] + outputs[:, None]
    tl.store(pointers, sums.to(out.dtype.element_ty), mask=real[None, :] & (outputs < num_outputs)[:, None])


@triton.jit
def widen(
    codes, scales, out, num_outputs, num_columns, row_items, KIND: tl.constexpr, GROUP: tl.constexpr,
    BY_ROW: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Grid: (columns / DEPTH, outputs / OUTPUTS). `out` is [outputs, columns]."""
    take_turn(OVERLAP)
    DTYPE: tl.constexpr = out.dtype.element_ty
    step, outputs = tl.program_id(0), tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    start, rows, real = step * DEPTH, (outputs % num_outputs).to(tl.int64), (outputs < num_outputs)[:, None]
    sources, targets = codes + rows * row_items, (out + rows * num_columns + start)[:, None]
    if KIND == "fp8":
        columns = tl.arange(0, DEPTH)[None, :]
        scale = tl.load(scales + rows + (0 if BY_ROW else step * num_outputs))[:, None]
        values = tl.load(sources[:, None] + start + columns).to(tl.float32) * scale
        tl.store(targets + columns, values.to(DTYPE), mask=real)
    else:
        within = tl.arange(0, DEPTH // 4)[None, :]
        words = tl.load(sources[:, None] + step * (DEPTH // 4) + within)
        halves = _scales_of_run(scales + rows, num_outputs, step, GROUP, DEPTH)
        for quarter in tl.static_range(4):
            tl.store(targets + quarter * (DEPTH // 4) + within, _widen(words, halves, quarter, KIND, DTYPE), mask=real)
