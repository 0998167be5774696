"""Finds the matrices of a model that can be adapted, and where each of an adapter's updates belongs among them."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import nn

from kvrelay.errors import ConfigError
from kvrelay.model.experts import stacks_experts
from kvrelay.model.latent import EXPANSION
from kvrelay.model.lora_files import Update
from kvrelay.model.lora_layers import Stack

_IN_A_LAYER = re.compile(r"(?:language_model\.)?model\.(?:text_model\.|language_model\.)?layers\.(\d+)\.(.+)")
_OF_AN_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(\w+)")
_MIXTRALS_NAMES = {"block_sparse_moe": "mlp", "w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
_HALVES = ("gate_proj", "up_proj")


class Site(NamedTuple):
    """A matrix that can be adapted."""

    path: str
    """From the number of its layer on."""
    module: Any
    shape: tuple[int, ...]
    """[out, in], or [experts, out, in], before the model is cut for ranks"""
    projection: str = ""
    """Which of the experts' two it is."""


class Piece(NamedTuple):
    update: Update
    expert: int = 0
    rows: range | None = None
    """The outputs that it changes, if not all."""


class Sites:
    """Make it while the model is whole. It needs nothing of the model's weights afterwards."""

    def __init__(self, model: Any) -> None:
        self.by_path = {site.path: site for site in _find(model.model.layers)}
        self._dtype: torch.dtype = model.dtype

    def place(self, updates: Mapping[str, Update]) -> dict[Site, list[Piece]]:
        pieces = defaultdict(list)
        for target, update in updates.items():
            site, piece = self._locate(target, update)
            self._check(target, site, piece)
            pieces[site].append(piece)
        return pieces

    def _locate(self, target: str, update: Update) -> tuple[Site, Piece]:
        if not (match := _IN_A_LAYER.fullmatch(target)):
            raise ConfigError(f"adapting {target} is not supported: only the language model's decoder layers can be")
        if target.endswith(f".{EXPANSION}"):
            raise ConfigError(f"adapting {target} is not supported: latent attention absorbs it into its queries")
        path = ".".join([match[1], *(_MIXTRALS_NAMES.get(name, name) for name in match[2].split("."))])
        if of_expert := _OF_AN_EXPERT.fullmatch(path):
            expert, name = int(of_expert[2]), of_expert[3]
            site = self.by_path.get(f"{of_expert[1]}.{'gate_up_proj' if name in _HALVES else name}")
            if site and expert < site.shape[0]:
                return site, Piece(update, expert, _half(site, _HALVES.index(name)) if name in _HALVES else None)
        elif (site := self.by_path.get(path)) and not site.projection:
            return site, Piece(update)
        raise ConfigError(f"{target} is not a linear layer, a router or an unquantized expert of this model")

    def _check(self, target: str, site: Site, piece: Piece) -> None:
        update, (outputs, inputs) = piece.update, site.shape[-2:]
        if update.num_experts and update.num_experts < site.shape[0]:
            raise ConfigError(f"it has weights for only {update.num_experts} of the {site.shape[0]} experts")
        shape, own = [len(update.b), update.a.shape[1]], [len(piece.rows or range(outputs)), inputs]
        if shape != own:
            raise ConfigError(f"it was made for another model: its {target} has shape {shape}, and this one's {own}")
        if not all(matrix.to(self._dtype).isfinite().all() for matrix in (update.a, update.b * update.scale)):
            raise ConfigError(f"the weights for {target} are not finite in {str(self._dtype).removeprefix('torch.')}")


def _find(layers: nn.Module) -> Iterator[Site]:
    module: Any
    for path, module in layers.named_modules():
        if isinstance(module, nn.Linear) and not path.endswith(EXPANSION):
            yield Site(path, module, (module.out_features, module.in_features))
        elif type(module).__name__.endswith("Router") and hasattr(module, "weight"):  # Gemma 4's has a linear layer
            yield Site(path, module, tuple(module.weight.shape))
        elif stacks_experts(module):
            for name in ("gate_up_proj", "down_proj"):
                matrices = module.get_parameter(name)
                yield Site(f"{path}.{name}", module, (matrices.mT if module.is_transposed else matrices).shape, name)


def _half(site: Site, half: int) -> range:
    outputs = site.shape[1]
    if site.module.is_concatenated:
        return range(half * outputs // 2, (half + 1) * outputs // 2)
    return range(half, outputs, 2)


def ranks_of(pieces: Sequence[tuple[int, Piece]]) -> dict[tuple[int, range | None], int]:
    """By adapter and rows. An adapter has the same columns in every expert, and others for gates than for values."""
    ranks: dict[tuple[int, range | None], int] = defaultdict(int)
    for number, piece in pieces:
        ranks[number, piece.rows] = max(ranks[number, piece.rows], len(piece.update.a))
    return ranks


def zeros(site: Site, total: int, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    *experts, outputs, inputs = site.shape
    return torch.zeros(*experts, total, inputs, dtype=dtype), torch.zeros(*experts, outputs, total, dtype=dtype)


def stack(site: Site, pieces: Sequence[tuple[int, Piece]], dtype: torch.dtype, width: int = 0) -> Stack:
    """On the host. `pieces` come with their adapters' numbers. Matrices narrower than `width` are filled with zeros."""
    ranks = ranks_of(pieces)
    starts = dict(zip(ranks, accumulate(ranks.values(), initial=0), strict=False))
    all_a, all_b = zeros(site, max(width, sum(ranks.values())), dtype)
    for number, (update, expert, rows) in pieces:
        a, b = (all_a[expert], all_b[expert]) if site.projection else (all_a, all_b)
        columns = slice(starts[number, rows], starts[number, rows] + len(update.a))
        a[columns] = update.a
        b[slice(rows.start, rows.stop, rows.step) if rows else slice(None), columns] = update.b * update.scale
    owners = torch.tensor([number for (number, _), rank in ranks.items() for _ in range(rank)], dtype=torch.int32)
    return Stack(all_a, all_b, owners)
