"""Finds a model's files. Imports neither torch nor transformers, so the HTTP process can use it."""

from pathlib import Path

from kvrelay.config.paths import expand_user
from kvrelay.errors import ConfigError

_TEXT_FILES = ["*.json", "*.jinja", "*.model", "*.txt"]
_SAFETENSORS = "model*.safetensors"
_BIN = "pytorch_model.bin"


def resolve_model(model: str, *, weights: bool = True, allow_bin: bool = False) -> Path:
    """The folder of `model`, which is a folder already or a name on the Hugging Face hub.

    With `allow_bin`, a repository that has no safetensors gives its `pytorch_model.bin` instead.
    """
    folder = expand_user(model)
    if not folder.is_dir():
        folder = _from_hub(model, weights, allow_bin)
    if not (folder / "config.json").is_file():
        raise ConfigError(f"model {model!r} has no config.json")
    return folder.absolute()


def _from_hub(model: str, weights: bool, allow_bin: bool) -> Path:
    if model.startswith(("/", ".", "~")):
        raise ConfigError(f"model folder {model!r} does not exist")
    from kvrelay.model.download import download

    folder = download(model, [*_TEXT_FILES, _SAFETENSORS] if weights else _TEXT_FILES)
    if weights and allow_bin and not any(folder.glob(_SAFETENSORS)):
        return download(model, [*_TEXT_FILES, _BIN])
    return folder
