"""Many LoRA adapters in one batch: each layer holds them all, stacked, and each token keeps its own columns."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from kvrelay.errors import ConfigError
from kvrelay.model.lora_files import Update, adapter_digest, read_adapter
from kvrelay.model.mixins import mix_in

MAX_ADAPTERS = 64

_IN_A_LAYER = re.compile(r"(?:language_model\.)?model\.(?:text_model\.|language_model\.)?layers\.(\d+)\.(.+)")

_Placed = dict[tuple[int, str], Update]
"""One adapter, by layer and by a projection's name within the layer."""


@dataclass(slots=True)
class _Selection:
    numbers: Tensor
    """[tokens]"""


class Adapters:
    """Adds the adapters in `folders` to `module`. Number 0 is the base model, and i + 1 is the i-th adapter."""

    def __init__(self, module: Any, folders: Mapping[str, Path]) -> None:
        if len(folders) > MAX_ADAPTERS:
            raise ConfigError(f"{len(folders)} LoRA adapters are too many; the limit is {MAX_ADAPTERS}")
        self.digests: dict[str, bytes] = {}
        self._selection = _Selection(torch.zeros(1, dtype=torch.int32, device=module.device))
        layers, adapters = module.model.layers, []
        for name, folder in folders.items():
            try:
                updates = read_adapter(folder)
                adapters.append({_place(layers, target, update): update for target, update in updates.items()})
            except ConfigError as error:
                raise ConfigError(f"LoRA adapter {name!r}: {error}") from None
            self.digests[name] = adapter_digest(updates)
        for projection, ranks in _widest_ranks(adapters).items():
            for index, layer in enumerate(layers):
                if linear := _linear_at(layer, projection):
                    _adapt(linear, [placed.get((index, projection)) for placed in adapters], ranks, self._selection)

    def select(self, numbers: Tensor) -> None:
        """The adapter of each token in the next forward pass."""
        self._selection.numbers = numbers


class _LoraLinear(nn.Linear):
    lora_a: Tensor
    """[total rank, in]"""
    lora_b: Tensor
    """[out, total rank], scaled"""
    lora_owners: Tensor
    """[total rank]: the number of the adapter that each belongs to"""
    lora_selection: _Selection

    def forward(self, input: Tensor) -> Tensor:
        is_own = self.lora_selection.numbers[:, None] == self.lora_owners
        # Not a product with the mask: an overflow in another adapter's column would turn into NaN.
        low_rank = torch.where(is_own, nn.functional.linear(input, self.lora_a), 0)
        return super().forward(input) + nn.functional.linear(low_rank, self.lora_b)


def _linear_at(layer: nn.Module, projection: str) -> nn.Linear | None:
    found = dict(layer.named_modules()).get(projection)
    return found if isinstance(found, nn.Linear) else None


def _place(layers: nn.ModuleList, target: str, update: Update) -> tuple[int, str]:
    if not (match := _IN_A_LAYER.fullmatch(target)):
        raise ConfigError(f"adapting {target} is not supported: only the language model's decoder layers can be")
    index, projection = int(match[1]), match[2]
    linear = _linear_at(layers[index], projection) if index < len(layers) else None
    if linear is None:
        raise ConfigError(f"{target} is not a linear layer of this model (experts and routers cannot be adapted)")
    shape, expected = [len(update.b), update.a.shape[1]], [linear.out_features, linear.in_features]
    if shape != expected:
        raise ConfigError(f"it was made for another model: its {target} has shape {shape}, and this one's {expected}")
    dtype = linear.weight.dtype
    if not all(matrix.to(dtype).isfinite().all() for matrix in (update.a, update.b * update.scale)):
        raise ConfigError(f"the weights for {target} are not finite in {str(dtype).removeprefix('torch.')}")
    return index, projection


def _widest_ranks(adapters: Sequence[_Placed]) -> dict[str, list[int]]:
    """For each projection, each adapter's highest rank in any layer."""
    ranks: dict[str, list[int]] = defaultdict(lambda: [0] * len(adapters))
    for position, placed in enumerate(adapters):
        for (_, projection), update in placed.items():
            ranks[projection][position] = max(ranks[projection][position], len(update.a))
    return ranks


def _adapt(linear: nn.Linear, updates: Sequence[Update | None], ranks: list[int], selection: _Selection) -> None:
    a, b = torch.zeros(sum(ranks), linear.in_features), torch.zeros(linear.out_features, sum(ranks))
    for update, rows, columns in zip(updates, a.split(ranks), b.split(ranks, dim=1), strict=True):
        if update:
            rows[: len(update.a)] = update.a
            columns[:, : len(update.a)] = update.b * update.scale
    owners = torch.arange(1, len(ranks) + 1, dtype=torch.int32).repeat_interleave(torch.tensor(ranks))
    linear.register_buffer("lora_a", a.to(linear.weight), persistent=False)
    linear.register_buffer("lora_b", b.to(linear.weight), persistent=False)
    linear.register_buffer("lora_owners", owners.to(linear.weight.device), persistent=False)
    vars(linear)["lora_selection"] = selection
    mix_in(linear, _LoraLinear)
