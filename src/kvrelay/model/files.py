"""Finds a model's files. Imports neither torch nor transformers, so the HTTP process can use it."""

from pathlib import Path

from kvrelay.errors import ConfigError

_TEXT_FILES = ["*.json", "*.jinja", "*.model", "*.txt"]


def resolve_model(model: str, *, weights: bool = True) -> Path:
    """The folder of `model`, which is a folder already or a name on the Hugging Face hub."""
    folder = Path(model).expanduser()
    if not folder.is_dir():
        folder = _download(model, weights)
    if not (folder / "config.json").is_file():
        raise ConfigError(f"model {model!r} has no config.json")
    return folder.absolute()


def _download(model: str, weights: bool) -> Path:
    from huggingface_hub import snapshot_download

    if model.startswith(("/", ".", "~")):
        raise ConfigError(f"model folder {model!r} does not exist")
    patterns = [*_TEXT_FILES, "model*.safetensors"] if weights else _TEXT_FILES
    try:
        return Path(snapshot_download(model, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except Exception as error:  # the hub's errors share no base class, and differ between its releases
        reason = str(error).strip().partition("\n")[0]
        raise ConfigError(f"model {model!r} is not a folder, and the hub did not give it: {reason}") from None
