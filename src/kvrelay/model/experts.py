"""Runs a layer's experts as grouped products, in place of transformers' own code for them."""

from typing import Any

import torch
from torch import Tensor, nn

from kvrelay.kernels.grouped import Groups, TorchGroups, Weights
from kvrelay.model.mixins import mix_in


class Experts(nn.Module):
    num_experts: int
    own: range
    """The experts that this rank has."""
    is_transposed: bool
    is_concatenated: bool
    _apply_gate: Any

    def forward(self, x: Tensor, chosen: Tensor, scales: Tensor) -> Tensor:
        return self.each_choice(x, chosen, scales).sum(1)

    def each_choice(self, x: Tensor, chosen: Tensor, scales: Tensor) -> Tensor:
        """[tokens, choices, width], scaled. `x` is [tokens, width], and the others are [tokens, choices]."""
        groups = groups_of(chosen, self.own, self.num_experts)
        return self.project("down_proj", self.widen(x[:, None], groups), groups, scales)

    def widen(self, x: Tensor, groups: Groups) -> Tensor:
        gated: Tensor = self._apply_gate(self.project("gate_up_proj", x, groups))
        return gated

    def project(self, name: str, x: Tensor, groups: Groups, scales: Tensor | None = None) -> Tensor:
        out, lora = groups.multiply(x, self.weights(name), scales), self._modules.get(f"{name}_lora")
        return out if lora is None else out.add_(lora(x, groups, scales))

    def weights(self, name: str) -> Weights:
        matrix = getattr(self, name)
        return Weights(matrix.mT if self.is_transposed else matrix, getattr(self, f"{name}_bias", None))


def groups_of(chosen: Tensor, own: range, num_experts: int) -> Groups:
    if chosen.is_cpu:
        return TorchGroups(chosen, own)
    from kvrelay.kernels.products import TritonGroups  # CPU builds of torch come without Triton

    return TritonGroups(chosen, own, has_all=len(own) == num_experts)


def experts_per_token(config: Any) -> int:
    return getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None) or 0


def stacks_experts(module: nn.Module) -> bool:
    """Whether it is transformers' kind, with all experts' plain weights in two tensors."""
    matrix = getattr(module, "gate_up_proj", None)
    return isinstance(matrix, Tensor) and matrix.itemsize > 1 and hasattr(module, "_apply_gate")


def group_experts(model: nn.Module) -> None:
    """Call it once the weights are cut to this rank's share, and lie in memory of their own."""
    for experts in filter(stacks_experts, model.modules()):
        vars(experts).setdefault("own", range(len(experts.get_parameter("down_proj"))))
        for name in ("gate_up_proj", "down_proj") if experts.is_transposed else ():
            _make_columns_contiguous(experts.get_parameter(name))
        mix_in(experts, Experts)


@torch.no_grad()
def _make_columns_contiguous(matrices: Tensor) -> None:
    """In place, since a second copy may not fit. Its shape and values stay as they are."""
    columns = matrices.data.view(matrices.mT.shape)
    for matrix, target in zip(matrices, columns, strict=True):
        target.copy_(matrix.T.clone(memory_format=torch.contiguous_format))
    matrices.data = columns.mT
