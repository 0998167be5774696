"""Many LoRA adapters in one batch: a fixed set that is packed tightly, or slots that can be written while serving."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from kvrelay.config.settings import MAX_ADAPTERS, Settings
from kvrelay.errors import ConfigError
from kvrelay.model import lora_layers
from kvrelay.model.lora_files import adapter_digest, read_adapter
from kvrelay.model.lora_layers import Selection, Stack
from kvrelay.model.lora_sites import Piece, Site, Sites, ranks_of, stack, zeros


class Adapters:
    """Adds the adapters in `folders` to `module`. Number 0 is the base model, and i + 1 is the i-th adapter."""

    def __init__(self, module: Any, folders: Mapping[str, Path]) -> None:
        if len(folders) > MAX_ADAPTERS:
            raise ConfigError(f"{len(folders)} LoRA adapters are too many; the limit is {MAX_ADAPTERS}")
        self.digests: dict[str, bytes] = {}
        """Of those in `folders`."""
        self._sites, self._dtype, self._device = Sites(module), module.dtype, module.device
        self._selection = Selection(torch.zeros(1, dtype=torch.int32, device=module.device))
        self._add(folders)

    def select(self, numbers: Tensor) -> None:
        """The adapter of each token in the next forward pass."""
        self._selection.numbers = numbers

    def _add(self, folders: Mapping[str, Path]) -> None:
        pieces: dict[Site, list[tuple[int, Piece]]] = defaultdict(list)
        for number, (name, folder) in enumerate(folders.items(), 1):
            with _blaming(name):
                updates = read_adapter(folder)
                for site, placed in self._sites.place(updates).items():
                    pieces[site] += [(number, piece) for piece in placed]
            self.digests[name] = adapter_digest(updates)
        for site, numbered in pieces.items():
            self._adapt(site, stack(site, numbered, self._dtype))

    def _adapt(self, site: Site, on_host: Stack) -> None:
        held = Stack(*(tensor.to(self._device) for tensor in on_host))
        if site.projection:
            lora_layers.adapt_experts(site.module, site.projection, held, self._selection)
        elif isinstance(site.module, nn.Linear):
            lora_layers.adapt_linear(site.module, held, self._selection)
        else:
            lora_layers.adapt_router(site.module, held, self._selection)


class AdapterSlots(Adapters):
    """Room at fixed addresses, as CUDA graphs need it. The adapters in `folders` take the first slots."""

    def __init__(
        self, module: Any, folders: Mapping[str, Path], count: int, max_rank: int, targets: Sequence[str] = ()
    ) -> None:
        """There is room in the modules that `targets` name, or else in all."""
        self._count, self._max_rank, self._targets = count, max_rank, targets
        self._widths: dict[Site, int] = {}
        super().__init__(module, folders)

    @property
    def numbers_per_slot(self) -> int:
        """Of the whole model."""
        return sum(
            width * sum(site.shape[-2:]) * (site.shape[0] if site.projection else 1)
            for site, width in self._widths.items()
        )

    def write(self, slot: int, folder: Path) -> bytes:
        """Gives the digest. Steps may run meanwhile on other slots, since they multiply this one's numbers by zero."""
        if not 1 <= slot <= self._count:
            raise ConfigError("one of the ranks has a smaller max_loras than rank 0")
        updates = read_adapter(folder)
        pieces = {site: [(slot, piece) for piece in placed] for site, placed in self._sites.place(updates).items()}
        for site, numbered in pieces.items():
            self._check_room(site, sum(ranks_of(numbered).values()))
        for site, width in self._widths.items():  # all of them, to erase the adapter that was here
            a, b, _ = stack(site, pieces.get(site, ()), self._dtype, width)
            lora_layers.write(site.module, site.projection, slice((slot - 1) * width, slot * width), a, b)
        return adapter_digest(updates)

    def _add(self, folders: Mapping[str, Path]) -> None:
        for site in self._targeted():
            # Experts' gates and values are one matrix, and each half may have a rank of its own.
            width = self._widths[site] = self._max_rank * (2 if site.projection == "gate_up_proj" else 1)
            owners = torch.arange(1, self._count + 1, dtype=torch.int32).repeat_interleave(width)
            self._adapt(site, Stack(*zeros(site, len(owners), self._dtype), owners))
        for slot, (name, folder) in enumerate(folders.items(), 1):
            with _blaming(name):
                self.digests[name] = self.write(slot, folder)

    def _targeted(self) -> list[Site]:
        sites = self._sites.by_path.values()
        known = sorted(set(map(_name_of, sites)))
        if unknown := [name for name in self._targets if name not in known]:
            raise ConfigError(f"lora_target_modules names {unknown[0]!r}, and this model has only {', '.join(known)}")
        return [site for site in sites if _name_of(site) in (self._targets or known)]

    def _check_room(self, site: Site, rank: int) -> None:
        if site not in self._widths:
            raise ConfigError(f"it adapts {_name_of(site)}, which lora_target_modules leaves out")
        if rank > self._widths[site]:
            room = f"max_lora_rank {self._max_rank} leaves room for {self._widths[site]}"
            raise ConfigError(f"it has rank {rank} in layers.{site.path}, where {room}")


def attach_adapters(module: Any, settings: Settings) -> Adapters | None:
    folders = settings.lora_adapters
    if settings.lora_root:
        return AdapterSlots(module, folders, settings.lora_slots, settings.max_lora_rank, settings.lora_target_modules)
    return Adapters(module, folders) if folders else None


def _name_of(site: Site) -> str:
    return "experts" if site.projection else site.path.rpartition(".")[2]


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"LoRA adapter {name!r}: {error}") from None
