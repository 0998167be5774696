"""Reads an adapter as PEFT saves it, and names it by its content. Our engine serves only plain LoRA."""

import json
import math
import os
import re
import shutil
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import BaseModel, Field, FiniteFloat
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from kvrelay.checkpoint.json_files import parse, read_json
from kvrelay.config.settings import MAX_RANK
from kvrelay.core.hashing import digest
from kvrelay.errors import ConfigError
from kvrelay.model.file_fingerprint import Fingerprint, unchanged
from kvrelay.model.file_hashes import stored_digest

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_TENSOR_NAME = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")
_OF_ALL_EXPERTS = re.compile(r"(.+\.experts)(\.base_layer)?")
_WEIGHT_FILES = ("*.safetensors", "adapter_model*", "new_embeddings.*", "added_tokens.json")
_NOTES = ("base_model_name_or_path", "revision", "peft_version", "inference_mode", "lora_dropout")
_FEATURES = {
    "use_dora": "DoRA",
    "lora_bias": "a bias on the update",
    "modules_to_save": "replacing whole modules",
    "trainable_token_indices": "training single embeddings",
    "alora_invocation_tokens": "activated LoRA",
    "layer_replication": "repeating layers",
}
_PLAIN_INITS = (True, False, None, "gaussian", "eva", "orthogonal")
"""Others, such as PiSSA, OLoRA and LoftQ, rewrite the base weights as the adapter is loaded."""
_PLAIN_OPTIONS = {
    *("use_rslora", "runtime_config"),
    *("eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config"),  # only an init reads these
}

_Rank = Annotated[int, Field(ge=1, le=MAX_RANK)]


@dataclass(frozen=True, slots=True)
class Update:
    """What an adapter adds to one layer's weight: `scale * b @ a`."""

    a: Tensor
    """[rank, in]"""
    b: Tensor
    """[out, rank]"""
    scale: float
    num_experts: int | None = None
    """How many the file stacked it with, itself included."""


def read_adapter(folder: Path) -> dict[str, Update]:
    """By the name of the module that each one adapts. An expert's is such as `experts.3.down_proj`."""
    config = _read_config(folder / CONFIG)
    tensors = _read_tensors(folder / WEIGHTS)
    try:
        targets = sorted(set(map(_target_of, tensors)))
        return {name: update for target in targets for name, update in _updates(target, tensors, config).items()}
    except re.error as error:
        raise ConfigError(f"{CONFIG} has a bad pattern, {error.pattern!r}: {error}") from None


def adapter_digest(updates: dict[str, Update]) -> bytes:
    """Every setting that matters has become a shape or a scale by now."""
    parts = (
        digest(target=target, scale=update.scale.hex(), a=_hash_tensor(update.a), b=_hash_tensor(update.b))
        for target, update in sorted(updates.items())
    )
    return digest(lora=b"".join(parts))


def fingerprint_adapter(folder: Path, *, loaded_after: float | None = None) -> Fingerprint:
    """For an engine that loads the adapter by itself. Plain LoRA gets the digest that our engine gives it."""
    files = _weight_files(folder)
    with unchanged([folder / CONFIG, *files], loaded_after):
        try:
            config, updates = _read_config(folder / CONFIG), read_adapter(folder)
        except ConfigError as reason:
            return Fingerprint(stored_adapter_digest(folder).hex(), str(reason))
        if config.rank_pattern or config.alpha_pattern or len(files) > 1:  # engines differ in which of these they read
            return Fingerprint(stored_adapter_digest(folder).hex(), "it has patterns of scales, or further weights")
        if config.target_parameters:
            return Fingerprint(stored_adapter_digest(folder).hex(), "it adapts bare parameters, such as experts")
        return Fingerprint(adapter_digest(updates).hex())


def stored_adapter_digest(folder: Path) -> bytes:
    """Of any adapter's files, whatever an engine makes of them."""
    values = {key: value for key, value in read_json(folder / CONFIG).items() if key not in _NOTES}
    if isinstance(values.get("target_modules"), list):  # PEFT saves a set, in any order
        values["target_modules"] = sorted(values["target_modules"], key=str)
    return digest(adapter_config=json.dumps(values, sort_keys=True), weights=stored_digest(_weight_files(folder)))


def _weight_files(folder: Path) -> list[Path]:
    if files := sorted({path for pattern in _WEIGHT_FILES for path in folder.glob(pattern)}):
        return files
    raise ConfigError(f"{folder} holds no adapter's weights")


class _Config(BaseModel):
    """The defaults are PEFT's."""

    r: _Rank = 8
    lora_alpha: FiniteFloat = 8
    use_rslora: bool = False
    rank_pattern: dict[str, _Rank] = {}
    alpha_pattern: dict[str, FiniteFloat] = {}
    target_modules: list[str] | str = "all-linear"
    target_parameters: list[str] = []
    exclude_modules: list[str] | str = []
    layers_to_transform: list[int] | int = []

    def rank(self, target: str) -> int:
        return int(_first_match(self.rank_pattern, target, self.r))

    def scale(self, target: str) -> float:
        rank, alpha = self.rank(target), _first_match(self.alpha_pattern, target, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def selects(self, target: str) -> bool:
        if _names(self.exclude_modules, target):
            return False
        if isinstance(self.target_modules, str):
            return self.target_modules == "all-linear" or _names(self.target_modules, target)
        layers = [self.layers_to_transform] if isinstance(self.layers_to_transform, int) else self.layers_to_transform
        is_in_layers = not layers or any(f".layers.{layer}." in target for layer in layers)
        return target in self.target_modules or (is_in_layers and _names(self.target_modules, target))


def _first_match(patterns: dict[str, Any], target: str, default: float) -> float:
    return next((value for key, value in patterns.items() if re.match(rf"(.*\.)?({key})$", target)), default)


def _names(modules: list[str] | str, target: str) -> bool:
    """A string is a pattern for the whole name, and a list holds endings."""
    if isinstance(modules, str):
        return re.fullmatch(modules, target) is not None
    return any(f".{target}".endswith(f".{ending}") for ending in modules)


def _read_config(path: Path) -> _Config:
    values = {key: value for key, value in read_json(path).items() if value is not None}
    if values.get("peft_type") != "LORA":
        raise ConfigError(f"peft_type is {values.get('peft_type')!r}, and only 'LORA' is supported")
    if values.get("bias", "none") != "none":
        raise ConfigError(f"training the model's biases (bias {values['bias']!r}) is not supported")
    if (init := values.get("init_lora_weights")) not in _PLAIN_INITS:
        raise ConfigError(f"init_lora_weights {init!r} is not supported; have PEFT convert the adapter to plain LoRA")
    for key, value in values.items():
        # PEFT names each new variant in one of these two ways, so those to come are refused as well.
        is_variant = (key.startswith("use_") or key.endswith("_config")) and key not in _PLAIN_OPTIONS
        if value and (key in _FEATURES or is_variant):
            raise ConfigError(f"{_FEATURES.get(key, 'this variant of LoRA')} ({key}) is not supported")
    return parse(_Config, values, CONFIG)


def _read_tensors(path: Path) -> dict[str, Tensor]:
    if not path.exists() and path.with_suffix(".bin").exists():
        raise ConfigError(f"adapter_model.bin is a pickle, which is never loaded; save it as {WEIGHTS}")
    try:
        tensors = _map_a_copy(path)
    except (OSError, SafetensorError) as error:
        raise ConfigError(f"cannot read {path}: {error}") from None
    if not tensors:
        raise ConfigError(f"{WEIGHTS} holds no tensors")
    return tensors


def _map_a_copy(path: Path) -> dict[str, Tensor]:
    """The file itself could change after its digest is taken. Parsing it from bytes would hold the GIL for long."""
    with path.open("rb") as file, os.fdopen(os.memfd_create("adapter"), "wb") as copy:
        shutil.copyfileobj(file, copy)
        copy.flush()
        return load_file(f"/proc/self/fd/{copy.fileno()}")


def _target_of(tensor_name: str) -> str:
    if not (match := _TENSOR_NAME.fullmatch(tensor_name)):
        raise ConfigError(f"tensor {tensor_name} is not supported: it is not the lora_A or lora_B of a linear layer")
    return match[1]


def _updates(target: str, tensors: dict[str, Tensor], config: _Config) -> dict[str, Update]:
    a, b = (_matrix(tensors, f"base_model.model.{target}.lora_{half}.weight") for half in "AB")
    if match := _OF_ALL_EXPERTS.fullmatch(target):
        return _updates_of_experts(match[1], a, b, config, is_wrapped=bool(match[2]))
    name = f"{target}.weight" if _names(config.target_parameters, f"{target}.weight") else target
    if name == target and not config.selects(target):
        raise ConfigError(f"there are weights for {target}, which {CONFIG} does not target")
    _check_rank(target, a, b, config.rank(name))
    return {target: Update(a, b, config.scale(name))}


def _updates_of_experts(experts: str, a: Tensor, b: Tensor, config: _Config, *, is_wrapped: bool) -> dict[str, Update]:
    """PEFT does not name the parameter. It wraps the module once for each that is targeted, in the module's order."""
    targeted = [name for name in ("gate_up_proj", "down_proj") if _names(config.target_parameters, f"{experts}.{name}")]
    if len(targeted) <= is_wrapped:
        raise ConfigError(f"there are weights for {experts}, which {CONFIG} does not target")
    name = targeted[0 if is_wrapped else -1]
    rank, scale = config.rank(f"{experts}.{name}"), config.scale(f"{experts}.{name}")
    count = max(1, len(a) // rank)
    _check_rank(f"{experts}.{name}, over all experts,", a, b, rank * count)
    pairs = zip(a.view(count, rank, -1), b.view(-1, rank, count).unbind(2), strict=True)
    return {f"{experts}.{expert}.{name}": Update(*pair, scale, count) for expert, pair in enumerate(pairs)}


def _check_rank(target: str, a: Tensor, b: Tensor, rank: int) -> None:
    if not len(a) == b.shape[1] == rank:
        raise ConfigError(f"{target} should have rank {rank}, but its shapes are {list(a.shape)} and {list(b.shape)}")


def _matrix(tensors: dict[str, Tensor], name: str) -> Tensor:
    if name not in tensors:
        raise ConfigError(f"tensor {name} is missing")
    if tensors[name].ndim != 2 or not tensors[name].is_floating_point():
        raise ConfigError(f"tensor {name} is not a matrix of floating-point numbers")
    return tensors[name].to(torch.float32)


def _hash_tensor(tensor: Tensor) -> bytes:
    return digest(shape=str(tuple(tensor.shape)), content=sha256(tensor.contiguous().numpy().data).digest())
