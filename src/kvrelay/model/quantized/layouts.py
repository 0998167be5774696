"""Reads the tensors that each quantizer stores for a matrix into a `Matrix`."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from kvrelay.checkpoint.quantization import GROUPS, MXFP4_GROUP, Scheme
from kvrelay.core.layout import ceil_div
from kvrelay.errors import ConfigError
from kvrelay.kernels.quantized import (
    FP8,
    MIDDLE,
    Kind,
    Matrix,
    Rounding,
    pack,
    run_of,
    stack,
    unless_in_order,
    with_zero_points,
)

_IN_A_WORD = 8
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]
"""Where in a word each of its outputs lies."""
_FP8_SCALES = ("weight_scale_inv", "weight_scale")
"""Despite its name, the first multiplies too."""
_INPUT_SCALES = ("input_scale", "activation_scale")
_GROUP_INDEXES = ("g_idx", "weight_g_idx")


class Stored(NamedTuple):
    """One matrix of a checkpoint. A tensor leaves `tensors` as it is read, so what is left is what nothing uses."""

    tensors: dict[str, Tensor]
    prefix: str
    outputs: int
    inputs: int

    def has(self, name: str) -> bool:
        return self.prefix + name in self.tensors

    def take(self, name: str, dtype: torch.dtype | None, *shapes: tuple[int, ...]) -> Tensor:
        """It must have one of `shapes`, but for dimensions of 1, and is given in that. No `dtype` means any float."""
        if (tensor := self.tensors.pop(self.prefix + name, None)) is None:
            raise ConfigError(f"it lacks {self.prefix}{name}")
        fitting = [shape for shape in shapes if [size for size in shape if size != 1] == list(tensor.squeeze().shape)]
        if not fitting or not (tensor.dtype == dtype if dtype else tensor.is_floating_point()):
            raise ConfigError(
                f"{self.prefix}{name} is {tensor.dtype} {list(tensor.shape)}, "
                f"and the config means {dtype or 'floats'} {list(shapes[0])}"
            )
        return tensor.reshape(fitting[0])

    def name_among(self, names: tuple[str, ...]) -> str:
        return next(filter(self.has, names), names[0])


class _Integers(NamedTuple):
    values: Tensor
    """Bytes [outputs, inputs]."""
    scales: Tensor
    """[groups, outputs], as are the zero points."""
    zeros: Tensor | int


def is_quantized(stored: Stored) -> bool:
    """Whatever the config lists as left out, the tensors are what there is to compute with."""
    weight = stored.tensors.get(stored.prefix + "weight")
    return stored.has("qweight") or stored.has("weight_packed") or (weight is not None and weight.itemsize == 1)


def read_matrix(stored: Stored, scheme: Scheme, dtype: torch.dtype) -> Matrix:
    if scheme.layout == "fp8":
        shapes = [(stored.outputs, 1), (1, 1)]
        if block := scheme.group:
            shapes = [(ceil_div(stored.outputs, block), ceil_div(stored.inputs, block))]
        codes = stored.take("weight", FP8, (stored.outputs, stored.inputs))
        return fp8_matrix(codes, stored.take(stored.name_among(_FP8_SCALES), None, *shapes).float(), scheme.group)
    groups = ceil_div(stored.inputs, scheme.group or stored.inputs)
    read = {"awq": _read_awq, "compressed": _read_compressed}.get(scheme.layout, _read_gptq)
    values, scales, zeros = read(stored, scheme, groups)
    order = _read_order(stored, scheme.group or stored.inputs)
    return four_bit_matrix("int4", scheme.group, values, with_zero_points(scales.to(dtype), zeros), order)


def read_rounding(stored: Stored, scheme: Scheme) -> Rounding | None:
    if not scheme.activations:
        return None
    if scheme.activations != "static":
        return Rounding(by_group=scheme.activations == "group", has_powers_of_2=scheme.has_powers_of_2)
    name = stored.name_among(_INPUT_SCALES)
    if not 0 < (scale := stored.take(name, None, ()).item()) < math.inf:
        raise ConfigError(f"{stored.prefix}{name} is {scale}")
    return Rounding(scale=scale)


def fp8_matrix(codes: Tensor, scales: Tensor, block: int | None) -> Matrix:
    """`scales` has one for each block, for each row, or for all."""
    outputs, inputs = codes.shape
    scales = scales.repeat_interleave(block, 0)[:outputs] if block else scales.expand(outputs, 1)
    group = block or _group_for(inputs)
    padded, sources = _in_whole_runs(codes.view(torch.uint8), torch.arange(inputs), group)
    return Matrix("fp8", group, padded.view(FP8), scales.T.float(), sources, bool(block))


def four_bit_matrix(
    kind: Kind, group: int | None, values: Tensor, scales: Tensor, order: Tensor | None = None
) -> Matrix:
    """`values` are bytes [outputs, inputs]. `order` has the inputs group by group, if they do not lie so."""
    group, inputs = group or _group_for(values.shape[1]), torch.arange(values.shape[1])
    run = run_of(kind, group)
    values, sources = _in_whole_runs(*((values, inputs) if order is None else (values[:, order], order)), run)
    # The last scale also serves the padding, and so one for the whole row serves every group.
    groups = torch.arange(values.shape[1] // group, device=values.device).clamp(max=len(scales) - 1)
    return Matrix(kind, group, pack(values, run), scales[groups], sources)


def read_mxfp4(stored: Stored, experts: int) -> Matrix:
    shape = (experts, stored.outputs, stored.inputs // MXFP4_GROUP)
    blocks = stored.take("blocks", torch.uint8, (*shape, MXFP4_GROUP // 2))
    each = zip(blocks, stored.take("scales", torch.uint8, shape), strict=True)
    return stack([four_bit_matrix("mxfp4", MXFP4_GROUP, _nibbles(own), scales.T) for own, scales in each])


def _group_for(inputs: int) -> int:
    """Of a matrix whose rows have one scale."""
    return next((group for group in GROUPS if inputs % group == 0), GROUPS[-1])


def _in_whole_runs(columns: Tensor, sources: Tensor, run: int) -> tuple[Tensor, Tensor | None]:
    if missing := -len(sources) % run:
        columns, sources = nn.functional.pad(columns, (0, missing)), nn.functional.pad(sources, (0, missing), value=-1)
    return columns, unless_in_order(sources)


def _nibbles(words: Tensor) -> Tensor:
    """Bytes [rows, values] of the 4-bit values in each row of words, the lowest first."""
    both = words.flatten().view(torch.uint8).view(len(words), -1)
    return torch.stack([both & 15, both >> 4], dim=2).flatten(1)


def _read_gptq(stored: Stored, scheme: Scheme, groups: int) -> _Integers:
    words = stored.take("qweight", torch.int32, (stored.inputs // _IN_A_WORD, stored.outputs))
    zeros = stored.take("qzeros", torch.int32, (groups, stored.outputs // _IN_A_WORD))
    if scheme.layout == "gptq":  # each is stored less one, and a zero point of 0 has borrowed from the next
        zeros = zeros + 0x11111111
    scales = stored.take("scales", None, (groups, stored.outputs))
    return _Integers(_nibbles(words.T.contiguous()), scales, _nibbles(zeros))


def _read_awq(stored: Stored, scheme: Scheme, groups: int) -> _Integers:
    words = stored.take("qweight", torch.int32, (stored.inputs, stored.outputs // _IN_A_WORD)).T.contiguous()
    zeros = stored.take("qzeros", torch.int32, (groups, stored.outputs // _IN_A_WORD)).T
    scales = stored.take("scales", None, (groups, stored.outputs))
    return _Integers(_awq_rows(words), scales, _awq_rows(zeros).T)


def _awq_rows(words: Tensor) -> Tensor:
    """[outputs, n] from [outputs / 8, n]."""
    return torch.stack([(words >> 4 * place).to(torch.uint8) & 15 for place in _AWQ_PLACES], dim=1).flatten(0, 1)


def _read_compressed(stored: Stored, scheme: Scheme, groups: int) -> _Integers:
    """Its values and zero points are signed, and stored plus 8, which their difference does not show."""
    stored.tensors.pop(stored.prefix + "weight_shape", None)
    words = stored.take("weight_packed", torch.int32, (stored.outputs, ceil_div(stored.inputs, _IN_A_WORD)))
    scales = stored.take("weight_scale", None, (stored.outputs, groups)).T
    zeros: Tensor | int = MIDDLE
    if scheme.has_zero_points:
        packed = stored.take("weight_zero_point", torch.int32, (ceil_div(stored.outputs, _IN_A_WORD), groups))
        zeros = _nibbles(packed.T.contiguous())[:, : stored.outputs]
    return _Integers(_nibbles(words)[:, : stored.inputs], scales, zeros)


def _read_order(stored: Stored, group: int) -> Tensor | None:
    """A quantizer that takes the inputs by their importance stores the group of each."""
    if not stored.has(name := stored.name_among(_GROUP_INDEXES)):
        return None
    groups, order = stored.take(name, torch.int32, (stored.inputs,)).sort(stable=True)
    if not torch.equal(groups, torch.arange(stored.inputs, dtype=torch.int32) // group):
        raise ConfigError(f"the groups in {stored.prefix}{name} do not have the size that the config gives")
    return unless_in_order(order)
