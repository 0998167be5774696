"""Refuses, from its JSON files alone, a checkpoint that would not be served as its makers meant."""

from pathlib import Path
from typing import Any

from kvrelay.checkpoint.architectures import check_architecture, decoder_section, is_loaded_whole
from kvrelay.checkpoint.families import WRAPPERS
from kvrelay.checkpoint.json_files import read_json
from kvrelay.checkpoint.quantization import QUANTIZATION_FILES, declarations, read_scheme
from kvrelay.checkpoint.rope import read_rope
from kvrelay.checkpoint.weights import has_quantized_vision, main_file
from kvrelay.errors import ConfigError

_ADAPTER_FILE = "adapter_config.json"
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")

CHECKED_FILES = ("config.json", _ADAPTER_FILE, *QUANTIZATION_FILES, *_PROCESSOR_FILES)


def check_checkpoint(folder: Path) -> None:
    raw = read_json(folder / "config.json")
    try:
        check_architecture(raw)
        check_no_adapter(folder)
        read_scheme(folder, raw)
        read_rope(decoder_section(raw))
        main_file(raw)
    except (ArithmeticError, AttributeError, KeyError, TypeError) as error:
        raise ConfigError(f"{folder / 'config.json'} is malformed: {error!r}") from error


def image_family(folder: Path) -> str | None:
    """That of a checkpoint that is served with images. It needs a processor, and an unquantized vision tower."""
    raw = read_json(folder / "config.json")
    wrapper = WRAPPERS.get(raw.get("model_type", ""))
    has_processor = any((folder / name).is_file() for name in _PROCESSOR_FILES)
    if not (wrapper and wrapper.images and (is_loaded_whole(raw) or has_processor)):
        return None
    return None if read_scheme(folder, raw) and has_quantized_vision(folder) else wrapper.images


def check_plain_weights(folder: Path, *sections: dict[str, Any]) -> None:
    """That the stored weights are the ones to compute with. `sections` are those of the folder's config.json."""
    check_no_adapter(folder)
    if declared := list(declarations(folder, *sections)):
        raise ConfigError(f"quantized checkpoints ({declared[0]}) are not supported in this role")


def check_no_adapter(folder: Path) -> None:
    """transformers applies such an adapter if peft is installed, and ignores it if not."""
    if (folder / _ADAPTER_FILE).exists():
        raise ConfigError(
            f"{folder} holds a PEFT adapter ({_ADAPTER_FILE}). Serve a folder that holds only the model, and either "
            "name the adapter's own folder in lora_adapters, or merge the adapter into the weights"
        )
