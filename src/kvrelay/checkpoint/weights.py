"""Which files hold a checkpoint's tensors, and which of the tensors a model may leave unused."""

import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import Any

from safetensors import SafetensorError, safe_open

from kvrelay.checkpoint.json_files import read_json
from kvrelay.core.layout import ITEM_BYTES
from kvrelay.errors import ConfigError

SINGLE_FILE, INDEX = "model.safetensors", "model.safetensors.index.json"

_ROTARY_BUFFER = r"(^|\.)rotary_emb\.\w*(inv_freq|cos_cached|sin_cached)$"
_OTHER_HEAD = r"^(model\.)?(mtp|mtp_layers|v_head)\."
"""They read the model's output and add nothing to it. `v_head` is left over from reinforcement learning."""
_KV_SCALE = re.compile(r"(^|\.)self_attn\.(\w+\.)?(q|k|v|kv|prob)_(scale|zero_point)$")
_MTP_LAYER = re.compile(r"(model\.layers\.\d+\.)eh_proj\.weight")
_VISION = re.compile(r"(model\.)?(vision_tower|visual|multi_modal_projector|audio_tower|embed_vision|embed_audio)\.")
_QUANTIZED = (".qweight", ".weight_packed", ".weight_scale", ".weight_scale_inv")
"""A quantized matrix has one of these tensors in every layout that a multimodal model may have."""
_WRAPPED = {"language_model.": "", "model.language_model.": "model."}
"""As published, and as transformers holds them in memory, which is how some tools save them."""


def read_index(path: Path, prefix: str = "") -> list[str]:
    """The files that hold the tensors whose names start with `prefix`. Empty if there is no index."""
    return sorted({file for name, file in _read_weight_map(path).items() if name.startswith(prefix)})


def _read_weight_map(path: Path) -> dict[str, str]:
    files = read_json(path).get("weight_map") if path.is_file() else {}
    if not isinstance(files, dict) or not all(isinstance(file, str) for file in files.values()):
        raise ConfigError(f"{path} has no weight_map from tensors to files")
    return files


def main_file(raw_config: dict[str, object]) -> str | None:
    """The file or index that a config.json names in place of the usual ones."""
    if (name := raw_config.get("transformers_weights")) is None:
        return None
    if ".safetensors" not in PurePosixPath(str(name)).suffixes:
        raise ConfigError(f"transformers_weights names {name!r}, and only safetensors are loaded")
    return str(name)


def main_path(folder: Path) -> Path:
    """The only file of tensors, or the index of several."""
    usual = INDEX if (folder / INDEX).is_file() and not (folder / SINGLE_FILE).is_file() else SINGLE_FILE
    return folder / (main_file(read_json(folder / "config.json")) or usual)


def has_quantized_vision(folder: Path) -> bool:
    """By the names of the tensors. Most quantizers leave vision alone, so that is assumed where there are none."""
    if not (main := main_path(folder)).is_file():
        return False
    return any(_VISION.match(name) and name.endswith(_QUANTIZED) for name in _tensor_names(main))


def _tensor_names(main: Path) -> list[str]:
    if main.suffix == ".json":
        return list(_read_weight_map(main))
    try:
        with safe_open(main, framework="numpy") as file:
            return list(file.offset_keys())
    except SafetensorError as error:
        raise ConfigError(f"cannot load the weights in {main.parent}: {error}") from None


def unstated_dtype(raw_config: dict[str, Any]) -> str:
    """Of a config that names none. gpt-oss is published so, with bfloat16 beside its MXFP4."""
    is_mxfp4 = (raw_config.get("quantization_config") or {}).get("quant_method") == "mxfp4"
    return "bfloat16" if is_mxfp4 else "float32"


def check_dtype(dtype: str) -> str:
    if dtype not in ITEM_BYTES:
        raise ConfigError(f"the model's dtype is {dtype}; choose one of {', '.join(ITEM_BYTES)}")
    return dtype


def name_in_language_model(tensor_name: str) -> str | None:
    """None for the tensors with which a multimodal model reads images and sound."""
    for prefix, replacement in _WRAPPED.items():
        if tensor_name.startswith(prefix):
            return replacement + tensor_name.removeprefix(prefix)
    return None if _VISION.match(tensor_name) else tensor_name


def name_in_part(part: str, tensor_name: str) -> str | None:
    """The same for the tensors of another part of a multimodal model, such as its `vision_tower`."""
    head, _, rest = tensor_name.removeprefix("model.").partition(".")
    return rest if head == part else None


def is_never_used(tensor_name: str) -> bool:
    return re.search(f"{_ROTARY_BUFFER}|{_OTHER_HEAD}", tensor_name) is not None


def is_kv_scale(tensor_name: str) -> bool:
    """These are no weights, and only attention over FP8 KV has a use for them."""
    return _KV_SCALE.search(tensor_name) is not None


def check_tensors(folder: Path, missing: Collection[str], unused: Collection[str]) -> None:
    """An unused bias, norm or scale means that the makers compute something else than the model's class does."""
    if missing:
        raise ConfigError(f"the checkpoint in {folder} lacks {len(missing)} tensors, such as {min(missing)}")
    mtp_layers = tuple(match[1] for name in unused if (match := _MTP_LAYER.fullmatch(name)))
    if others := [
        name for name in unused if not (name.startswith(mtp_layers) or is_never_used(name) or is_kv_scale(name))
    ]:
        raise ConfigError(
            f"the checkpoint in {folder} has {len(others)} tensors that the model in its config.json does not use, "
            f"such as {min(others)}; it would answer wrongly without them"
        )
