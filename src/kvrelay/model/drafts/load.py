"""Decides from the checkpoints which kind of draft head is asked for, and loads it."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from kvrelay.checkpoint.checks import check_plain_weights
from kvrelay.checkpoint.families import FAMILIES
from kvrelay.checkpoint.files import HEAD_PICKLE, resolve_head, resolve_model
from kvrelay.checkpoint.json_files import read_json
from kvrelay.checkpoint.weights import INDEX, SINGLE_FILE, read_index
from kvrelay.config.settings import SpeculativeConfig
from kvrelay.errors import ConfigError
from kvrelay.model.cpu import use_cpu_products
from kvrelay.model.drafts.eagle3 import Eagle3Head, eagle3_tensors, layer_section, read_eagle3_config
from kvrelay.model.drafts.head import DraftHead
from kvrelay.model.drafts.mtp import MtpHead, check_mtp_config, mtp_tensors

_DUMMY_SEED = 1
_SEPARATE_MODEL = "a separate draft model with its own KV pool is not supported"


def load_draft(config: SpeculativeConfig, target_folder: Path, target: Any, attention: str, dummy: bool) -> DraftHead:
    """A head for `target`, transformers' module as loaded from `target_folder`, on its device and in its dtype."""
    mode, name = config.decoding_type.replace("_", "").replace("-", ""), config.speculative_model
    if FAMILIES[target.config.model_type].is_latent:
        raise ConfigError(f"drafts (decoding_type {config.decoding_type}) are not supported with latent attention")
    if mode == "mtp":
        with _blaming("decoding_type MTP"):
            head = _load_mtp(name, target_folder, target, attention, dummy)
    elif mode in ("eagle3", "eagle"):  # TensorRT-LLM takes either; the checkpoint says which generation it is
        if not name:
            raise ConfigError("decoding_type Eagle3 needs speculative_model, the head's folder or name on the hub")
        with _blaming(f"speculative_model {name}"):
            head = _load_eagle3(name, target, attention, dummy)
    elif mode == "drafttarget":
        raise ConfigError(f"decoding_type DraftTarget: {_SEPARATE_MODEL}; use Eagle3 or MTP")
    else:
        raise ConfigError(f"decoding_type {config.decoding_type!r} is not supported; use Eagle3 or MTP")
    if target.device.type == "cpu":
        use_cpu_products(head, target.dtype)
    return head.eval().requires_grad_(False)


def _load_mtp(name: str | None, folder: Path, target: Any, attention: str, dummy: bool) -> DraftHead:
    if name and resolve_model(name, weights=False).resolve() != folder.resolve():
        raise ConfigError("the layer comes from the model's own checkpoint, so leave speculative_model out")
    check_mtp_config(read_json(folder / "config.json"))
    with _building_like(target):
        head = MtpHead(target, attention)
    if dummy:
        return _randomise(head, target.config.initializer_range)
    prefix = f"model.layers.{target.config.num_hidden_layers}."
    if not (stored := read_safetensors(folder, prefix)):
        raise ConfigError(f"the checkpoint was saved without its MTP layer ({prefix}*)")
    return _fill(head, mtp_tensors(stored))


def _load_eagle3(name: str, target: Any, attention: str, dummy: bool) -> DraftHead:
    folder = resolve_model(name, weights=False)
    raw = read_json(folder / "config.json")
    read_config = partial(read_eagle3_config, raw, target.config.get_text_config(), attention)
    # All that can be refused before the weights are downloaded for nothing.
    _check_is_one_layer(raw)
    check_plain_weights(folder, raw, layer_section(raw))
    config = read_config() if _says_eagle3(raw) else None
    stored = {} if dummy else read_head(resolve_head(name))
    _check_is_eagle3(raw, stored)
    config = config or read_config()
    tensors = eagle3_tensors(stored, config)
    with _building_like(target):
        head = Eagle3Head(config, target, attention, tensors)
    return _randomise(head, config.layer.initializer_range) if dummy else _fill(head, tensors)


def _check_is_one_layer(raw: dict[str, Any]) -> None:
    if (kind := raw.get("speculators_model_type", "eagle3")) not in ("eagle3", "eagle"):
        raise ConfigError(f"speculators_model_type {kind!r} is not supported")
    if (count := layer_section(raw).get("num_hidden_layers", 1)) != 1:
        reason = "an EAGLE-3 head of more than one is not supported" if _says_eagle3(raw) else _SEPARATE_MODEL
        raise ConfigError(f"it has {count} layers; {reason}")


def _check_is_eagle3(raw: dict[str, Any], stored: dict[str, Tensor]) -> None:
    """All generations may call themselves LlamaForCausalLM, so the tensors decide where there are any."""
    if any(name.endswith(".hidden_norm.weight") for name in stored) or _says_eagle3(raw):
        return
    if stored and not any(name.endswith("fc.weight") for name in stored):
        raise ConfigError(f"it is a whole language model; {_SEPARATE_MODEL}")
    raise ConfigError("it is an EAGLE-1 or EAGLE-2 head, and only EAGLE-3 is supported")


def _says_eagle3(raw: dict[str, Any]) -> bool:
    return "draft_vocab_size" in raw or "eagle3" in str(raw.get("architectures")).lower()


def _fill(head: DraftHead, tensors: dict[str, Tensor]) -> DraftHead:
    """Copies, so that a file that changes later cannot change weights whose fingerprint is taken."""
    wanted = head.state_dict()
    if missing := sorted(wanted.keys() - tensors.keys()):
        raise ConfigError(f"the checkpoint lacks {len(missing)} tensors, such as {missing[0]}")
    if unknown := sorted(tensors.keys() - wanted.keys()):
        raise ConfigError(f"the checkpoint has {len(unknown)} tensors of an unsupported variant, such as {unknown[0]}")
    for name, tensor in tensors.items():
        if tensor.shape != wanted[name].shape:
            raise ConfigError(f"{name} has shape {list(tensor.shape)}, and the config means {list(wanted[name].shape)}")
    head.load_state_dict(tensors)
    return head


@torch.no_grad()
def _randomise(head: DraftHead, deviation: float) -> DraftHead:
    generator = torch.Generator(head.target.device).manual_seed(_DUMMY_SEED)
    for name, parameter in head.named_parameters():
        if parameter.ndim > 1 or name.endswith(".bias"):
            parameter.normal_(std=deviation, generator=generator)
    return head


@contextmanager
def _building_like(target: Any) -> Iterator[None]:
    """Casting afterwards would also round what must stay in float32: RoPE's frequencies, and a router's bias."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(target.dtype)
    try:
        with target.device:
            yield
    finally:
        torch.set_default_dtype(before)


@contextmanager
def _blaming(setting: str) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{setting}: {error}") from error
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ConfigError(f"{setting}: the checkpoint is malformed: {error!r}") from error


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
