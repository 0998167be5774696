"""Refuses, from its JSON files alone, a checkpoint that would not be served as its makers meant."""

from pathlib import Path
from typing import Any

from kvrelay.checkpoint.architectures import check_architecture, decoder_section
from kvrelay.checkpoint.json_files import read_json
from kvrelay.checkpoint.rope import read_rope
from kvrelay.checkpoint.weights import main_file
from kvrelay.errors import ConfigError

_ADAPTER_FILE = "adapter_config.json"
_MODELOPT_FILE = "hf_quant_config.json"
QUANTIZATION_FILES = (
    _MODELOPT_FILE,
    "quantize_config.json",  # GPTQ
    "quant_config.json",  # AWQ
    "quantization_config.json",  # AutoRound, EXL3
    "quant_model_description.json",  # ModelSlim
    "quanto_qmap.json",
)
_QUANTIZATION_KEYS = ("quantization_config", "compression_config", "quantization")

CHECKED_FILES = ("config.json", _ADAPTER_FILE, *QUANTIZATION_FILES)


def check_checkpoint(folder: Path) -> None:
    raw = read_json(folder / "config.json")
    try:
        check_architecture(raw)
        check_plain_weights(folder, raw, decoder_section(raw))
        read_rope(decoder_section(raw))
        main_file(raw)
    except (ArithmeticError, AttributeError, KeyError, TypeError) as error:
        raise ConfigError(f"{folder / 'config.json'} is malformed: {error!r}") from error


def check_plain_weights(folder: Path, *sections: dict[str, Any]) -> None:
    """That the stored weights are the ones to compute with. `sections` are those of the folder's config.json."""
    check_no_adapter(folder)
    declared = [key for section in sections for key in _QUANTIZATION_KEYS if section.get(key)]
    declared += [name for name in QUANTIZATION_FILES if _declares_quantization(folder / name)]
    if declared:
        raise ConfigError(f"quantized checkpoints ({declared[0]}) are not supported")


def check_no_adapter(folder: Path) -> None:
    """transformers applies such an adapter if peft is installed, and ignores it if not."""
    if (folder / _ADAPTER_FILE).exists():
        raise ConfigError(
            f"{folder} holds a PEFT adapter ({_ADAPTER_FILE}). Serve a folder that holds only the model, and either "
            "name the adapter's own folder in lora_adapters, or merge the adapter into the weights"
        )


def _declares_quantization(path: Path) -> bool:
    if not path.is_file():
        return False
    values = read_json(path)
    section = values.get("quantization")
    if path.name == _MODELOPT_FILE and isinstance(section, dict) and "quant_algo" in section:
        return bool(section["quant_algo"] or section.get("kv_cache_quant_algo"))  # it is written for any export
    return bool(values)
