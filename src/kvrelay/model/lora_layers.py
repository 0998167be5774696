"""Modules that add LoRA's low-rank products to their own. They hold all adapters, and a token keeps its own columns."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kvrelay.kernels.grouped import Groups, Weights
from kvrelay.model.mixins import mix_in


@dataclass(slots=True)
class Selection:
    numbers: Tensor
    """[tokens]: the adapter of each."""


class Stack(NamedTuple):
    """All adapters' matrices for one projection. For experts, `a` and `b` have those of each in front."""

    a: Tensor
    """[total rank, in]"""
    b: Tensor
    """[out, total rank], scaled"""
    owners: Tensor
    """[total rank]: the number of the adapter that each belongs to"""


class _Stacked(nn.Module):
    lora_a: Tensor
    lora_b: Tensor
    lora_owners: Tensor
    lora_selection: Selection

    def is_own(self) -> Tensor:
        """For `where`, and not for a product: an overflow in another adapter's column would turn into NaN."""
        return self.lora_selection.numbers[:, None] == self.lora_owners

    def low_rank(self, x: Tensor) -> Tensor:
        return torch.where(self.is_own(), nn.functional.linear(x, self.lora_a), 0)


class _LoraLinear(_Stacked):
    def forward(self, input: Tensor) -> Any:
        return super().forward(input) + nn.functional.linear(self.low_rank(input), self.lora_b)


class _LoraRouter(_Stacked):
    """Each family's router uses its weight in its own way, so the update comes as further inputs and columns."""

    def forward(self, x: Tensor) -> Any:
        return super().forward(torch.cat([x, self.low_rank(x)], dim=-1))


class ExpertLora(_Stacked):
    def forward(self, x: Tensor, groups: Groups, scales: Tensor | None) -> Tensor:
        low_rank = torch.where(self.is_own()[:, None], groups.multiply(x, Weights(self.lora_a)), 0)
        return groups.multiply(low_rank, Weights(self.lora_b), scales)


def adapt_linear(linear: nn.Linear, stack: Stack, selection: Selection) -> None:
    _hold(linear, stack, selection)
    mix_in(linear, _LoraLinear)


def adapt_router(router: Any, stack: Stack, selection: Selection) -> None:
    _hold(router, stack, selection)
    router.weight.data = torch.cat([router.weight.data, stack.b.to(router.weight)], dim=1)
    router.hidden_dim = router.weight.shape[1]
    mix_in(router, _LoraRouter)


def adapt_experts(experts: nn.Module, projection: str, stack: Stack, selection: Selection) -> None:
    """`Experts` looks for it under this name."""
    experts.add_module(f"{projection}_lora", lora := ExpertLora())
    _hold(lora, stack, selection)


@torch.inference_mode()
def write(module: Any, projection: str, columns: slice, a: Tensor, b: Tensor) -> None:
    """In place. `a` and `b` are the whole model's, and are cut here as the module's own matrices were."""
    holder = module.get_submodule(f"{projection}_lora") if projection else module
    whole = {"lora_a": a, "lora_b": b}
    for name, dim, kept in vars(holder).get("cuts", ()):
        if name in whole:
            whole[name] = torch.cat([whole[name].narrow(dim, own.start, len(own)) for own in kept], dim)
    all_b = module.weight[:, -len(holder.lora_owners) :] if isinstance(holder, _LoraRouter) else holder.lora_b
    holder.lora_a[..., columns, :].copy_(whole["lora_a"])
    all_b[..., columns].copy_(whole["lora_b"])


def _hold(module: nn.Module, stack: Stack, selection: Selection) -> None:
    for name, tensor in stack._asdict().items():
        module.register_buffer(f"lora_{name}", tensor, persistent=False)
    vars(module)["lora_selection"] = selection
