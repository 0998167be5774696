"""The modules that take the place of linear layers and of experts."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from kvrelay.errors import ConfigError
from kvrelay.kernels import quantized
from kvrelay.kernels.quantized import Matrix, Rounding
from kvrelay.model.residual import add_parts


class QuantizedLinear(nn.Linear):
    """An `nn.Linear`, so that adapters apply to it. Its `weight` is empty, and tells them the dtype and the device."""

    def __init__(self, plain: nn.Linear, matrix: Matrix, rounding: Rounding | None) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features = plain.in_features, matrix.num_outputs
        self.matrix, self.rounding = matrix, rounding
        self.register_buffer("weight", plain.weight.new_empty(0), persistent=False)
        self.register_parameter("bias", plain.bias)

    def forward(self, input: Tensor) -> Tensor:
        out = add_parts(self.in_parts(input.flatten(0, -2))).to(input.dtype)
        return out.view(*input.shape[:-1], self.out_features)

    def in_parts(self, x: Tensor) -> Tensor:
        """[parts, tokens, outputs], from [tokens, inputs]."""
        arguments = (self.matrix.arrange(x), self.matrix, self.bias, self.rounding)
        if x.is_cpu:
            return quantized.multiply(*arguments)[None]
        from kvrelay.kernels.quantized_products import multiply  # CPU builds of torch come without Triton

        return multiply(*arguments)

    def keep_outputs(self, kept: Sequence[range]) -> None:
        """Of the matrix alone."""
        self.matrix = self.matrix.with_outputs(kept)
        self.out_features = self.matrix.num_outputs

    def keep_inputs(self, kept: range) -> None:
        if self.rounding and self.rounding.by_group and len(kept) % self.matrix.group:
            raise ConfigError(
                f"this tensor_parallel_size would cut a matrix of {self.in_features} inputs inside its FP8 blocks of "
                f"{self.matrix.group}; use one that divides {self.in_features / self.matrix.group:g}"
            )
        self.matrix, self.in_features = self.matrix.with_inputs(kept), len(kept)


class QuantizedExperts(nn.Module):
    """Their inputs are never quantized."""

    widening_bias: Tensor | None
    narrowing_bias: Tensor | None

    def __init__(self, plain: Any, widening: Matrix, narrowing: Matrix) -> None:
        """`plain` is transformers' module. It loses its tensors, and is kept for its way to join gates and values."""
        super().__init__()
        self.widening, self.narrowing = widening, narrowing
        self.register_parameter("widening_bias", getattr(plain, "gate_up_proj_bias", None))
        self.register_parameter("narrowing_bias", getattr(plain, "down_proj_bias", None))
        self.num_experts, self._own = len(widening.codes), range(len(widening.codes))
        self.is_concatenated: bool = plain.is_concatenated
        self._gate: Callable[[Tensor], Tensor] = plain._apply_gate
        plain._parameters.clear()

    @property
    def width(self) -> int:
        return self.widening.num_outputs // 2

    def forward(self, x: Tensor, chosen: Tensor, scales: Tensor) -> Tensor:
        """`x` is [tokens, inputs], and the others are [tokens, choices]."""
        choices = self._group(chosen)
        gated = self._gate(choices.multiply(self.widening.arrange(x)[:, None], self.widening, self.widening_bias))
        out: Tensor = choices.multiply(self.narrowing.arrange(gated), self.narrowing, self.narrowing_bias)
        return (out * scales[:, :, None]).sum(1).to(x.dtype)

    def keep_experts(self, own: range) -> None:
        self._own = own
        for name, tensor in self.named_parameters():
            if not name.endswith("sources"):
                tensor.data = tensor.data[own.start : own.stop].clone()

    def keep_width(self, kept: range) -> None:
        """That part of every expert."""
        second_half = range(self.width + kept.start, self.width + kept.stop)
        outputs = [kept, second_half] if self.is_concatenated else [range(2 * kept.start, 2 * kept.stop)]
        self.widening, self.narrowing = self.widening.with_outputs(outputs), self.narrowing.with_inputs(kept)
        if (bias := self.widening_bias) is not None:
            bias.data = torch.cat([bias.data[:, each.start : each.stop] for each in outputs], dim=1)

    def _group(self, chosen: Tensor) -> Any:
        if chosen.is_cpu:
            return quantized.TorchChoices(chosen, self._own)
        from kvrelay.kernels.quantized_products import TritonChoices

        return TritonChoices(chosen, self._own, has_all=len(self._own) == self.num_experts)


def describe(model: nn.Module) -> dict[str, Any]:
    """All that shapes its quantized products and is in no tensor. Empty if it has none."""
    named = list(model.named_modules())
    formats = {name: [each.kind, each.group] for name, each in named if isinstance(each, Matrix)}
    return formats | {name: each.rounding for name, each in named if isinstance(each, QuantizedLinear)}


def depends_on_ranks(model: nn.Module) -> bool:
    """A token's one scale comes from the inputs that a rank has, so other shares round them in another way."""
    roundings = (each.rounding for each in model.modules() if isinstance(each, QuantizedLinear))
    return any(each and not each.by_group and each.scale is None for each in roundings)


def join_quantized(linears: Sequence[Any]) -> QuantizedLinear | None:
    """One with the outputs of them all, whose tensors theirs become views of. None if they cannot be joined."""
    if any(type(each) is not QuantizedLinear or each.rounding != linears[0].rounding for each in linears):
        return None
    if not quantized.are_alike(matrices := [each.matrix for each in linears]):
        return None
    joined = QuantizedLinear(linears[0], quantized.join(matrices), linears[0].rounding)
    if joined.bias is not None:
        joined.bias = nn.Parameter(torch.cat([each.bias for each in linears]), False)
    sizes = [each.num_outputs for each in matrices]
    for name, dim in (("codes", 0), ("scales", 1)):
        for matrix, own in zip(matrices, getattr(joined.matrix, name).split(sizes, dim), strict=True):
            getattr(matrix, name).data = own
    return joined
