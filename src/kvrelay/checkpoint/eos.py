"""The tokens that end a reply."""

from pathlib import Path
from typing import Any

from kvrelay.checkpoint.json_files import read_json


def eos_tokens(folder: Path, config: Any) -> frozenset[int]:
    """The model's and the tokenizer's: a chat model often keeps the configs of its base model."""
    eos = _read(folder / "generation_config.json").get("eos_token_id")
    eos = config.eos_token_id if eos is None else eos
    tokens = [*(eos if isinstance(eos, list) else [eos]), *_tokenizers_ends(folder)]
    return frozenset(token for token in tokens if token is not None and 0 <= token < config.vocab_size)


def _tokenizers_ends(folder: Path) -> list[int | None]:
    settings = _read(folder / "tokenizer_config.json")
    added = {token["content"]: int(index) for index, token in (settings.get("added_tokens_decoder") or {}).items()}
    if not added:  # the older layout, in which this file has the last word
        settings |= _read(folder / "special_tokens_map.json")
    ends = [settings[key] for key in ("eos_token", "eot_token") if settings.get(key)]
    texts = [end["content"] if isinstance(end, dict) else end for end in ends]
    ids = added if all(text in added for text in texts) else _vocabulary(folder) | added
    return [ids.get(text) for text in texts]


def _vocabulary(folder: Path) -> dict[str, int]:
    if not (whole := _read(folder / "tokenizer.json")):
        return _read(folder / "vocab.json") | _read(folder / "added_tokens.json")
    pieces = whole["model"]["vocab"]
    ids = pieces if isinstance(pieces, dict) else {piece: index for index, (piece, _) in enumerate(pieces)}
    return ids | {token["content"]: token["id"] for token in whole.get("added_tokens") or ()}


def _read(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}
