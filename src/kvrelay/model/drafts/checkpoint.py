"""Finds and reads a draft head's files."""

import json
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from torch import Tensor

from kvrelay.errors import ConfigError

_PICKLE = "pytorch_model.bin"
_INDEX = "model.safetensors.index.json"


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise ConfigError(f"cannot read {path}: {error}") from None


def read_head(name: str, folder: Path) -> dict[str, Tensor]:
    """All tensors of the checkpoint `name`, which `resolve_model` found in `folder`."""
    if _safetensors_files(folder):
        return read_safetensors(folder)
    # The heads of EAGLE's authors come only as pickles, which `resolve_model` never fetches.
    try:
        is_local = Path(name).expanduser().is_dir()
        path = folder / _PICKLE if is_local else hf_hub_download(name, _PICKLE)
        tensors = dict(torch.load(path, map_location="cpu", weights_only=True))
    except Exception as error:  # neither the hub's errors nor the unpickler's share a base class
        reason = str(error).strip().partition("\n")[0]
        raise ConfigError(f"it has no model.safetensors, and {_PICKLE} cannot be read as tensors: {reason}") from None
    if not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
        raise ConfigError(f"{_PICKLE} holds more than named tensors")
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
    if (folder / "model.safetensors").is_file():
        return [folder / "model.safetensors"]
    files = read_json(folder / _INDEX)["weight_map"] if (folder / _INDEX).is_file() else {}
    return sorted({folder / file for name, file in files.items() if name.startswith(prefix)})
