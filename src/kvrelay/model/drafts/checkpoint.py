"""Reads a draft head's files."""

from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from kvrelay.checkpoint.files import HEAD_PICKLE
from kvrelay.checkpoint.weights import INDEX, SINGLE_FILE, read_index
from kvrelay.errors import ConfigError


def read_head(folder: Path) -> dict[str, Tensor]:
    if _safetensors_files(folder):
        return read_safetensors(folder)
    if not (folder / HEAD_PICKLE).is_file():
        raise ConfigError(f"it has neither model.safetensors nor {HEAD_PICKLE}")
    # The heads of EAGLE's authors come only as pickles. `weights_only` keeps any code in one from running.
    try:
        tensors = dict(torch.load(folder / HEAD_PICKLE, map_location="cpu", weights_only=True))
    except Exception as error:  # the unpickler raises many kinds, and advises to turn that protection off
        raise ConfigError(f"{HEAD_PICKLE} is damaged, or holds more than tensors ({type(error).__name__})") from None
    if not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
        raise ConfigError(f"{HEAD_PICKLE} holds more than tensors")
    return tensors


def read_safetensors(folder: Path, prefix: str = "") -> dict[str, Tensor]:
    """The tensors whose names start with `prefix`, named without it."""
    tensors: dict[str, Tensor] = {}
    for path in _safetensors_files(folder, prefix):
        try:
            with safe_open(path, framework="pt") as file:
                names = [name for name in file.offset_keys() if name.startswith(prefix)]
                tensors |= {name.removeprefix(prefix): file.get_tensor(name) for name in names}
        except Exception as error:  # safetensors raises many kinds for a bad file
            raise ConfigError(f"cannot read {path}: {error}") from error
    return tensors


def _safetensors_files(folder: Path, prefix: str = "") -> list[Path]:
    if (folder / SINGLE_FILE).is_file():
        return [folder / SINGLE_FILE]
    return [folder / file for file in read_index(folder / INDEX, prefix)]
