"""Reads a model's tokenizer for llguidance."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from llguidance import LLTokenizer


class _Added(msgspec.Struct):
    id: int
    content: str
    special: bool = False


class _Model(msgspec.Struct):
    vocab: dict[str, int] | list[msgspec.Raw]


class _File(msgspec.Struct):
    """What matters here of tokenizer.json."""

    model: _Model
    added_tokens: list[_Added] = []
    padding: Any = None
    truncation: Any = None


def read_vocabulary(folder: Path, vocab_size: int, eos_tokens: frozenset[int]) -> LLTokenizer:
    if not (folder / "tokenizer.json").is_file() or not eos_tokens:
        raise ValueError("the model needs a tokenizer.json and an end-of-text token")
    text, size = _as_stored(folder) or _through_transformers(folder)
    return LLTokenizer(text, n_vocab=max(vocab_size, size), eos_token=sorted(eos_tokens))


def _as_stored(folder: Path) -> tuple[str, int] | None:
    """tokenizer.json and its size, unless the files beside it add to it. That spares parsing it twice."""
    text = (folder / "tokenizer.json").read_text("utf-8").lstrip()
    file = msgspec.json.decode(text, type=_File)
    config, special_map = _read(folder / "tokenizer_config.json"), _read(folder / "special_tokens_map.json")
    stored = {token.content: token.special for token in file.added_tokens}
    listed = config.get("added_tokens_decoder", {}).values()
    named = [
        value for each in (config, special_map) for key, value in each.items() if key.endswith(("_token", "_tokens"))
    ]
    is_whole = (
        all(stored.get(token["content"]) == token.get("special", False) for token in listed)
        and all(map(stored.get, _texts(named)))
        and _read(folder / "added_tokens.json").keys() <= stored.keys()
    )
    if not is_whole or file.padding or file.truncation:
        return None
    return text, max([len(file.model.vocab), *(token.id + 1 for token in file.added_tokens)])


def _read(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.is_file() else {}


def _texts(value: Any) -> Iterator[str]:
    """Special tokens are given as strings or as objects, alone, in lists or by name."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _texts(value.get("content", list(value.values())))
    elif isinstance(value, list):
        for each in value:
            yield from _texts(each)


def _through_transformers(folder: Path) -> tuple[str, int]:
    from transformers import PreTrainedTokenizerFast

    backend = PreTrainedTokenizerFast.from_pretrained(folder).backend_tokenizer
    backend.no_padding()
    backend.no_truncation()
    return backend.to_str(), backend.get_vocab_size()
