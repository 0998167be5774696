"""The product of a matrix and one token, on the GPU. The matrix is plain, or in a format of `quantized.py`.

It uses no matrix units, which would be nearly idle. A program loads all its weights at once, straight into registers,
and does so while the kernel before it still runs. A *lane* is 16 bytes of a row, which one thread loads.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.core.layout import ceil_div
from kvrelay.kernels import overlap
from kvrelay.kernels.overlap import take_turn

_LANE_BYTES = 16
_SHARES = (4096, 2048, 1024)
"""The columns that a program may take."""
_MAX_PARTS = 8
_IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_DOT_IN_PTX = tl.constexpr(
    "{ .reg .b32 t, s; and.b32 t, $1, 0x0F0F0F0F; dp2a.lo.s32.u32 s, $2, t, 0; dp2a.hi.s32.u32 s, $3, t, s;"
    "shr.b32 t, $1, 4; and.b32 t, t, 0x0F0F0F0F; dp2a.lo.s32.u32 s, $4, t, s; dp2a.hi.s32.u32 $0, $5, t, s; }"
)
_ROWS, _FOUR_BIT_ROWS = 4, 16
"""Of one program. Preparing the inputs for 4-bit codes takes longer, so more rows share that."""
_WARP_COLUMNS = 1024


def multiply(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    scales: Tensor | None = None,
    input_scales: Tensor | None = None,
) -> Tensor:
    """In parts, float32 [parts, 1, outputs]. `x` is [1, columns] or has more rows, which are ignored.

    `scales` are [groups, outputs], and `input_scales` [groups, rows of `x`]. 4-bit codes come as int32.
    """
    (outputs, row_items), columns = weights.shape, x.shape[1]
    lane_items = _LANE_BYTES // weights.itemsize
    lane_columns = lane_items * columns // row_items
    share, rows = _share(columns), _ROWS if weights.is_floating_point() else _FOUR_BIT_ROWS
    out = x.new_empty((ceil_div(columns, share), 1, outputs), dtype=torch.float32)
    groups, input_groups = (1 if each is None else len(each) for each in (scales, input_scales))
    _multiply[ceil_div(outputs, rows), len(out)](
        x, input_scales, weights, scales, bias, out, outputs, 0 if input_scales is None else input_scales.stride(0),
        row_items // lane_items, groups, input_groups, rows, share // lane_columns, lane_items,
        num_warps=share // _WARP_COLUMNS, **overlap.options(x.device),
    )  # fmt: skip
    return out


def has_even_shares(columns: int) -> bool:
    """If not, a plain matrix is read faster in tiles."""
    return columns % _SHARES[0] == 0 or columns in _SHARES


def _share(columns: int) -> int:
    """The one that leaves the fewest threads idle, without too many parts."""
    return min(_SHARES, key=lambda share: (share * _MAX_PARTS < columns, ceil_div(columns, share) * share))


@triton.jit
def _dot(words, pairs):
    """The eight codes in each word, times 16-bit integers. The GPU does two of these products in one instruction.

    `pairs` has two inputs in each word: for the low codes of bytes 0 and 1, of bytes 2 and 3, and then for the high.
    """
    if _IS_INTERPRETED:
        sums = tl.zeros_like(words)
        for each in tl.static_range(4):
            codes = words >> (each % 2 * 16 + each // 2 * 4)
            sums += (codes & 15) * (pairs[each] << 16 >> 16) + (codes >> 8 & 15) * (pairs[each] >> 16)
    else:
        operands = words, pairs[0], pairs[1], pairs[2], pairs[3]
        sums = tl.inline_asm_elementwise(_DOT_IN_PTX, "=r,r,r,r,r,r", operands, tl.int32, True, 1)
    return tl.sum(sums, 2)


@triton.jit
def _size(x):
    """As an integer, in which NaN is the largest, and so is not lost in a maximum."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _pairs(first, second, factor):
    """Rounds both to 16-bit integers, and joins them: for the even columns, and for the odd."""
    low, high = first * factor + 3 * 2.0**22, second * factor + 3 * 2.0**22  # where a float32 counts in ones
    joined = low.to(tl.int32, bitcast=True) & 0xFFFF | high.to(tl.int32, bitcast=True) << 16
    return tl.split(joined.reshape(joined.shape[0], 1, 4, 2))


@triton.jit
def _four_bit_sums(x, lanes, real, words, zero_points, GROUP_LANES: tl.constexpr):
    """[lanes, rows]. A lane's 32 inputs become integers with one scale, which keeps 15 bits of the largest."""
    quarter: tl.constexpr = 8 * GROUP_LANES
    first = x + (lanes // GROUP_LANES * 4 * quarter + lanes % GROUP_LANES * 8)[:, :, None] + tl.arange(0, 8)
    q = [tl.load(first + each * quarter, mask=real[:, :, None], other=0.0).to(tl.float32) for each in (0, 1, 2, 3)]
    sizes = tl.maximum(tl.maximum(_size(q[0]), _size(q[1])), tl.maximum(_size(q[2]), _size(q[3])))
    step = tl.max(sizes, 2).to(tl.float32, bitcast=True) / 32767 + 1e-37
    factor = 1 / step[:, :, None]
    pairs = _pairs(q[0], q[2], factor) + _pairs(q[1], q[3], factor)
    ones = tl.full(pairs[0].shape, 0x11111111, tl.int32)
    return (_dot(words, pairs) - zero_points * _dot(ones, pairs)).to(tl.float32) * step


@triton.jit
def _multiply(
    x, input_scales, weights, scales, bias, out, num_outputs, input_scale_stride,
    ROW_LANES: tl.constexpr, GROUPS: tl.constexpr, INPUT_GROUPS: tl.constexpr,
    ROWS: tl.constexpr, LANES: tl.constexpr, ITEMS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Grid: (outputs / ROWS, parts). A row has ROW_LANES lanes of ITEMS items, and a part has LANES of them."""
    outputs, part = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    rows, lanes = tl.minimum(outputs, num_outputs - 1), (part * LANES + tl.arange(0, LANES))[:, None]
    real, items = (lanes < ROW_LANES) | (ROW_LANES % LANES == 0), lanes[:, :, None] * ITEMS + tl.arange(0, ITEMS)
    starts = weights + rows.to(tl.int64)[None, :, None] * (ROW_LANES * ITEMS)
    own = tl.load(starts + items, mask=real[:, :, None], other=0.0)
    if scales is not None:
        own_scales = tl.load(scales + lanes // (ROW_LANES // GROUPS) * num_outputs + rows, mask=real, other=0)
    take_turn(OVERLAP)
    if own.dtype.is_int():
        sums = _four_bit_sums(x, lanes, real, own, own_scales & 15, ROW_LANES // GROUPS)
        sums *= (own_scales & -16).to(tl.float32, bitcast=True)
    else:
        sums = tl.sum(own.to(tl.float32) * tl.load(x + items, mask=real[:, :, None], other=0.0).to(tl.float32), 2)
        if scales is not None:
            sums *= own_scales
    if input_scales is not None:
        sums *= tl.load(input_scales + lanes // (ROW_LANES // INPUT_GROUPS) * input_scale_stride, mask=real, other=0)
    total = tl.sum(sums, 0)
    if bias is not None:
        total += tl.load(bias + rows, mask=part == 0, other=0.0).to(tl.float32)
    tl.store(out + part * num_outputs + outputs, total, mask=outputs < num_outputs)
