"""Reads a checkpoint's tensors, for the models that transformers cannot load from their files as they are served."""

from collections.abc import Callable
from pathlib import Path

from safetensors import safe_open
from torch import Tensor

from kvrelay.checkpoint.weights import main_path, name_in_language_model, read_index
from kvrelay.errors import ConfigError


def read_language_model(folder: Path) -> dict[str, Tensor]:
    """Under the names that they have in a model of their own."""
    return read_tensors(folder, name_in_language_model)


def read_tensors(folder: Path, rename: Callable[[str], str | None]) -> dict[str, Tensor]:
    """Those to which `rename` gives a name. They are mapped, so none is read until it is used."""
    tensors: dict[str, Tensor] = {}
    for path in _weight_files(folder):
        with safe_open(path, framework="pt") as file:
            for stored in file.offset_keys():
                if (name := rename(stored)) is None:
                    continue
                if name in tensors:
                    raise ConfigError(f"{name} is stored twice")
                tensors[name] = file.get_tensor(stored)
    return tensors


def _weight_files(folder: Path) -> list[Path]:
    main = main_path(folder)
    return [folder / name for name in read_index(main)] if main.suffix == ".json" else [main]
