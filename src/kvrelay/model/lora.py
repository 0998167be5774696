"""Many LoRA adapters in one batch: finds where each of their updates belongs in a model, and stacks them there."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kvrelay.config.settings import Settings
from kvrelay.errors import ConfigError
from kvrelay.model import lora_layers
from kvrelay.model.experts import stacks_experts
from kvrelay.model.lora_files import Update, adapter_digest, read_adapter
from kvrelay.model.lora_layers import Selection, Stack

MAX_ADAPTERS = 64

_IN_A_LAYER = re.compile(r"(?:language_model\.)?model\.(?:text_model\.|language_model\.)?layers\.(\d+)\.(.+)")
_OF_AN_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(\w+)")
_MIXTRALS_NAMES = {"block_sparse_moe": "mlp", "w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
_HALVES = ("gate_proj", "up_proj")


class _Site(NamedTuple):
    """A matrix that can be adapted."""

    module: nn.Module
    shape: tuple[int, ...]
    """[out, in], or [experts, out, in]"""
    projection: str = ""
    """Which of the experts' two it is."""


class _Piece(NamedTuple):
    update: Update
    expert: int = 0
    rows: range | None = None
    """The outputs that it changes, if not all."""


class Adapters:
    """Adds the adapters in `folders` to `module`. Number 0 is the base model, and i + 1 is the i-th adapter."""

    def __init__(self, module: Any, folders: Mapping[str, Path]) -> None:
        if len(folders) > MAX_ADAPTERS:
            raise ConfigError(f"{len(folders)} LoRA adapters are too many; the limit is {MAX_ADAPTERS}")
        self.digests: dict[str, bytes] = {}
        self._selection = Selection(torch.zeros(1, dtype=torch.int32, device=module.device))
        pieces: dict[_Site, list[tuple[int, _Piece]]] = defaultdict(list)
        for number, (name, folder) in enumerate(folders.items(), 1):
            try:
                updates = read_adapter(folder)
                for target, update in updates.items():
                    site, piece = _place(module, target, update)
                    pieces[site].append((number, piece))
            except ConfigError as error:
                raise ConfigError(f"LoRA adapter {name!r}: {error}") from None
            self.digests[name] = adapter_digest(updates)
        for site, placed in pieces.items():
            _adapt(site, _stack(site, placed, module.dtype, module.device), self._selection)

    def select(self, numbers: Tensor) -> None:
        """The adapter of each token in the next forward pass."""
        self._selection.numbers = numbers


def attach_adapters(module: Any, settings: Settings) -> Adapters | None:
    return Adapters(module, settings.lora_adapters) if settings.lora_adapters else None


def _place(model: Any, target: str, update: Update) -> tuple[_Site, _Piece]:
    if not (match := _IN_A_LAYER.fullmatch(target)):
        raise ConfigError(f"adapting {target} is not supported: only the language model's decoder layers can be")
    path = ".".join([match[1], *(_MIXTRALS_NAMES.get(name, name) for name in match[2].split("."))])
    if of_expert := _OF_AN_EXPERT.fullmatch(path):
        found = _place_in_experts(_module_at(model, of_expert[1]), int(of_expert[2]), of_expert[3], update)
    else:
        found = _place_in_layer(_module_at(model, path), update)
    if found is None:
        raise ConfigError(f"{target} is not a linear layer, a router or an unquantized expert of this model")
    site, piece = found
    if update.num_experts and update.num_experts < site.shape[0]:
        raise ConfigError(f"it has weights for only {update.num_experts} of the {site.shape[0]} experts")
    shape, expected = [len(update.b), update.a.shape[1]], [len(piece.rows or range(site.shape[-2])), site.shape[-1]]
    if shape != expected:
        raise ConfigError(f"it was made for another model: its {target} has shape {shape}, and this one's {expected}")
    if not all(matrix.to(model.dtype).isfinite().all() for matrix in (update.a, update.b * update.scale)):
        raise ConfigError(f"the weights for {target} are not finite in {str(model.dtype).removeprefix('torch.')}")
    return found


def _module_at(model: Any, path: str) -> Any:
    try:
        return model.model.layers.get_submodule(path)
    except AttributeError:
        return None


def _place_in_layer(module: Any, update: Update) -> tuple[_Site, _Piece] | None:
    if isinstance(module, nn.Linear):
        return _Site(module, (module.out_features, module.in_features)), _Piece(update)
    is_router = type(module).__name__.endswith("Router")
    return (_Site(module, tuple(module.weight.shape)), _Piece(update)) if is_router else None


def _place_in_experts(experts: Any, expert: int, name: str, update: Update) -> tuple[_Site, _Piece] | None:
    projection = "gate_up_proj" if name in _HALVES else name
    if not stacks_experts(experts) or expert >= experts.num_experts or projection not in ("gate_up_proj", "down_proj"):
        return None
    matrices = experts.get_parameter(projection)
    site = _Site(experts, tuple((matrices.mT if experts.is_transposed else matrices).shape), projection)
    if name not in _HALVES:
        return site, _Piece(update, expert)
    half, outputs = _HALVES.index(name), site.shape[1]
    rows = range(half * outputs // 2, (half + 1) * outputs // 2) if experts.is_concatenated else range(half, outputs, 2)
    return site, _Piece(update, expert, rows)


def _stack(site: _Site, pieces: Sequence[tuple[int, _Piece]], dtype: torch.dtype, device: torch.device) -> Stack:
    """An adapter has the same columns in every expert, and others for gates than for their values."""
    ranks: dict[tuple[int, range | None], int] = defaultdict(int)
    for number, piece in pieces:
        ranks[number, piece.rows] = max(ranks[number, piece.rows], len(piece.update.a))
    starts, total = dict(zip(ranks, accumulate(ranks.values(), initial=0), strict=False)), sum(ranks.values())
    experts, outputs, inputs = (1, *site.shape)[-3:]
    a, b = torch.zeros(experts, total, inputs, dtype=dtype), torch.zeros(experts, outputs, total, dtype=dtype)
    for number, (update, expert, rows) in pieces:
        columns = slice(starts[number, rows], starts[number, rows] + len(update.a))
        a[expert, columns] = update.a
        b[expert, slice(rows.start, rows.stop, rows.step) if rows else slice(None), columns] = update.b * update.scale
    owners = torch.tensor([number for (number, _), rank in ranks.items() for _ in range(rank)], dtype=torch.int32)
    return Stack(*(tensor.to(device) for tensor in ((a, b, owners) if site.projection else (a[0], b[0], owners))))


def _adapt(site: _Site, stack: Stack, selection: Selection) -> None:
    if site.projection:
        lora_layers.adapt_experts(site.module, site.projection, stack, selection)
    elif isinstance(site.module, nn.Linear):
        lora_layers.adapt_linear(site.module, stack, selection)
    else:
        lora_layers.adapt_router(site.module, stack, selection)
