"""Names a model by what it computes, from its files, for an engine that loads them by itself.

A checkpoint that our engine serves too gets the fingerprint that our engine takes from the loaded model. Of any other,
everything counts that may matter.
"""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from huggingface_hub import try_to_load_from_cache

from kvrelay.checkpoint.architectures import DENSE, check_architecture
from kvrelay.checkpoint.checks import check_plain_weights
from kvrelay.checkpoint.config_keys import all_that_may_matter, shaping_values, unjudged_keys
from kvrelay.checkpoint.quantization import QUANTIZATION_FILES
from kvrelay.checkpoint.rope import read_rope
from kvrelay.checkpoint.weights import INDEX, SINGLE_FILE, is_never_used, read_index
from kvrelay.core.hashing import digest
from kvrelay.errors import ConfigError
from kvrelay.model.file_hashes import Span, hash_spans, spans_of, stored_digest, tensor_digest

_SAFETENSORS_FORMATS = ("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer", "layered")
_OTHER_FILE_FORMATS = ("mistral", "pt", "npcache", "gguf", "bitsandbytes")
_PICKLES_AND_GGUF = ("*.bin", "*.pt", "*.pth", "*.gguf")
_TRAINING_STATE = ("training_args", "optimizer", "scheduler", "scaler", "rng_state")
_SETTINGS_FILES = (*QUANTIZATION_FILES, "*processor_config.json", "params.json")
_LANDMARKS = (INDEX, SINGLE_FILE, "config.json", "params.json", "consolidated.safetensors", "pytorch_model.bin")
_EMBEDDINGS, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_BIASES = {"attention_bias": "self_attn.k_proj.bias", "mlp_bias": "mlp.up_proj.bias"}


class Fingerprint(NamedTuple):
    value: str
    """In hex."""
    why_not_ours: str | None = None
    """None if our own engine gives the same value. If not, the reason, for a log."""


def model_digest(config: dict[str, Any], tensors: Iterable[bytes]) -> str:
    """`tensors` are the `tensor_digest` of each weight, in order of name."""
    return digest(config=json.dumps(config, sort_keys=True), weights=b"".join(tensors)).hex()


def fingerprint_checkpoint(
    model: str | Path,
    config: Any,
    dtype: torch.dtype,
    *,
    quantization: str | None = None,
    load_format: str = "auto",
    revision: str | None = None,
    download_dir: str | None = None,
    loaded_after: float | None = None,
) -> Fingerprint:
    """`model` is a folder, a GGUF file, or the name of a model that the engine has fetched from the hub.

    `config` is transformers' config as the engine uses it, overrides included. `loaded_after` is a Unix time before
    which the engine read no weights: local files that have changed since may not be the ones that it holds.
    """
    if load_format not in _SAFETENSORS_FORMATS + _OTHER_FILE_FORMATS:
        raise ConfigError(f"load format {load_format!r} is not supported: the pool names a model by its weight files")
    is_local = Path(model).exists()
    place = Path(model) if is_local else _snapshot(str(model), revision, download_dir)
    folder = place if place.is_dir() else place.parent
    indexed, others = _weight_files(place, load_format)
    # Engines fetch only the weights into `download_dir`.
    settings = _settings_files(folder if is_local else _snapshot(str(model), revision, None, download_dir), config)
    with unchanged([*indexed, *others, *settings], loaded_after if is_local else None):
        try:
            _check_loaded_as_by_us(quantization, load_format, others)
            tensors = _tensors_as_served(folder, config, indexed)
        except ConfigError as reason:
            whole = digest(
                whole_config=json.dumps(all_that_may_matter(config.to_dict()), sort_keys=True, default=repr),
                dtype=str(dtype),
                quantization=quantization,
                load_format=None if load_format in _SAFETENSORS_FORMATS else load_format,
                weights=stored_digest(indexed),
                other_files=stored_digest([*others, *settings]),
            )
            return Fingerprint(whole.hex(), str(reason))
        return Fingerprint(model_digest(shaping_values(config), _hash_as_loaded(tensors, config, dtype)))


@contextmanager
def unchanged(paths: list[Path], since: float | None = None) -> Iterator[None]:
    """Refuses files that change within the block, or have changed after the Unix time `since`."""
    before = list(map(_changed_at, paths))
    yield
    for path, changed_at in zip(paths, before, strict=True):
        if _changed_at(path) != changed_at or (since is not None and changed_at > since):
            raise ConfigError(f"{path} has changed since the engine began to load it; start the engine again")


def _changed_at(path: Path) -> float:
    """Unlike the time of modification, no copying tool can set it back."""
    try:
        return max(path.stat().st_ctime, path.lstat().st_ctime)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None


def _snapshot(model: str, revision: str | None, *caches: str | None) -> Path:
    try:
        found = [try_to_load_from_cache(model, name, cache, revision) for cache in caches for name in _LANDMARKS]
    except ValueError:  # it is no name of a repository
        found = []
    if paths := [path for path in found if isinstance(path, str)]:
        return Path(paths[0]).parent
    raise ConfigError(f"model {model!r} is neither on this host nor in the hub's cache, and the pool must read it")


def _weight_files(place: Path, load_format: str) -> tuple[list[Path], list[Path]]:
    """Those that transformers would load, and all others that an engine might."""
    if not place.is_dir():
        return [], sorted(place.parent.glob("*.gguf")) if place.suffix == ".gguf" else [place]  # it may have parts
    indexed = [path for name in read_index(place / INDEX) or [SINGLE_FILE] if (path := place / name).exists()]
    found = {*indexed, *place.glob("*.safetensors")}
    if not found or load_format in _OTHER_FILE_FORMATS:
        pickles = (path for pattern in _PICKLES_AND_GGUF for path in place.glob(pattern))
        found.update(path for path in pickles if not path.name.startswith(_TRAINING_STATE))
    if not found:
        raise ConfigError(f"{place} holds no weights")
    return indexed, sorted(found.difference(indexed))


def _settings_files(folder: Path, config: Any) -> list[Path]:
    """They say how weights are quantized and media prepared, or hold the model's own code."""
    patterns = (*_SETTINGS_FILES, "*.py") if getattr(config, "auto_map", None) else _SETTINGS_FILES
    return sorted(path for pattern in patterns for path in folder.glob(pattern))


def _check_loaded_as_by_us(quantization: str | None, load_format: str, other_files: list[Path]) -> None:
    if quantization:
        raise ConfigError(f"it is quantized ({quantization})")
    if load_format not in _SAFETENSORS_FORMATS:
        raise ConfigError(f"its load format is {load_format}")
    if other_files:
        raise ConfigError(f"the engine may have loaded {other_files[0].name}, which kvrelay would not")


def _tensors_as_served(folder: Path, config: Any, files: list[Path]) -> dict[str, Span]:
    """By the name that each has in our engine's model. Raises unless that model is the one that `config` describes."""
    values = config.to_dict()
    _check_dense_and_judged(values)
    check_plain_weights(folder, values)
    spans = [span for path in files for span in spans_of(path) if not is_never_used(span.name)]
    tensors = {span.name if span.name.startswith(("model.", _HEAD)) else f"model.{span.name}": span for span in spans}
    if len(tensors) < len(spans) or not all(span.is_float for span in spans):
        raise ConfigError("some of its tensors are stored twice, or are not plain floating-point numbers")
    # Our fingerprint leaves these keys to the weights, and an engine may skip the tensors that its config denies.
    layers = {name.split(".")[2] for name in tensors if name.startswith("model.layers.")}
    stated = {key: values[key] for key in ("num_hidden_layers", *_BIASES) if values.get(key) is not None}
    stored = {"num_hidden_layers": len(layers)} | {key: f"model.layers.0.{_BIASES[key]}" in tensors for key in _BIASES}
    if differing := [key for key in stated if stated[key] != stored[key]]:
        raise ConfigError(f"its {differing[0]} is not that of its weights")
    return tensors


def _check_dense_and_judged(values: dict[str, Any]) -> None:
    model_type = values["model_type"]
    if model_type not in DENSE:
        raise ConfigError(f"{model_type} is not one of the dense architectures that kvrelay serves")
    # Engines choose their model's class by this name, and transformers by `model_type`.
    families = {model_type.removesuffix("_text"), model_type.replace("ministral", "mistral")}
    for name in values.get("architectures") or ():
        if name.removesuffix("ForCausalLM").lower() not in families:
            raise ConfigError(f"architecture {name} is not that of {model_type}")
    if keys := unjudged_keys(values):
        raise ConfigError(f"its config has the key {keys[0]}, which kvrelay does not read")
    check_architecture(values)
    if any(section.get("rope_type") == "longrope" for section in read_rope(values).values()):
        raise ConfigError("with RoPE type longrope, its keys depend on the engine's longest context")


def _hash_as_loaded(tensors: dict[str, Span], config: Any, dtype: torch.dtype) -> list[bytes]:
    hashed = hash_spans(list(tensors.values()), dtype)
    contents = {name: (span.shape, hashed[span]) for name, span in tensors.items()}
    if config.tie_word_embeddings and _HEAD in contents:
        # The two are then one parameter, unless both are stored and they differ.
        contents.setdefault(_EMBEDDINGS, contents[_HEAD])
        if contents[_EMBEDDINGS] == contents[_HEAD]:
            del contents[_HEAD]
    return [tensor_digest(name, shape, dtype, content) for name, (shape, content) in sorted(contents.items())]
