"""Names the prefixes of a request's prompt, with no tokenizer. A wrong guess here costs time, and never an answer."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any, Self

import numpy as np
from pydantic_core import to_json

from kvrelay.router.body import TokenIds

CHARS_PER_TOKEN = 4
IMAGE_TOKENS = 512
MAX_TOKENS = 1 << 20
MAX_VALUES = 20_000
"""No more of a prompt is read than this many tokens, or this many JSON values."""

_MAX_ID_CHARS = 8
_IMAGES = ("image", "image_url", "input_image")
_NOT_TEXT = frozenset(
    ("role", "type", "id", "status", "signature", "encrypted_content", "cache_control", "prompt_cache_breakpoint")
)
"""Clients move, add or drop these when they send a turn back."""


def _cuts() -> Iterator[int]:
    """Every 32 tokens, and later eight to each doubling, so that 32,768 tokens have only 64 prefixes to remember."""
    tokens = 0
    while tokens < MAX_TOKENS:
        tokens += max(32, (1 << tokens.bit_length()) // 16)
        yield tokens


_CUTS = list(_cuts())


@dataclass(frozen=True, slots=True)
class Prompt:
    keys: list[int]
    """Each names a longer prefix than the one before, and the last names the whole."""
    lengths: list[int]
    """In tokens, of the first so many keys. So it begins with 0."""

    @classmethod
    def of(cls, content: str | TokenIds, scope: object = None) -> Self:
        """Prompts of different scopes share no key."""
        lengths, pieces = _cut_text(content) if isinstance(content, str) else _cut_ids(content)
        key = hash(to_json(scope))
        return cls([key := hash((key, piece)) for piece in pieces], lengths)

    @property
    def tokens(self) -> int:
        return self.lengths[-1]


def read_prompt(fields: Mapping[str, Any], header_salt: str | None, adapter_version: int = 0) -> Prompt:
    """Of a body of any API, which nobody has checked. A batch counts as its first prompt."""
    scope = [fields.get("model"), fields.get("cache_salt") or header_salt, fields.get("lora_request"), adapter_version]
    prompt = fields.get("prompt")
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        prompt = prompt[0]
    if isinstance(prompt, list):
        prompt = TokenIds(to_json(prompt)[1:-1])
    return Prompt.of(prompt if isinstance(prompt, TokenIds) else _text(prompt or _parts(fields)), scope)


def _lengths(tokens: int) -> list[int]:
    tokens = min(tokens, MAX_TOKENS)
    return [0, *_CUTS[: bisect_left(_CUTS, tokens)], tokens]


def _cut_text(text: str) -> tuple[list[int], list[str]]:
    lengths = _lengths(len(text) // CHARS_PER_TOKEN)
    return lengths, [text[start * CHARS_PER_TOKEN : end * CHARS_PER_TOKEN] for start, end in pairwise(lengths)]


def _cut_ids(ids: TokenIds) -> tuple[list[int], list[bytes]]:
    """By the last two digits of each id, which tell prompts apart and are found by the commas, whatever the blanks."""
    text = np.frombuffer(b",%b," % ids.text[: _MAX_ID_CHARS * MAX_TOKENS].rstrip(), np.uint8)
    places = np.flatnonzero(text[2:] == ord(","))
    tens = np.maximum(text.take(places), ord("0"))  # a comma or a blank is less, and counts as a leading zero
    marks, lengths = (10 * tens + text[1:].take(places)).tobytes(), _lengths(len(places))
    return lengths, [marks[start:end] for start, end in pairwise(lengths)]


def _parts(fields: Mapping[str, Any]) -> list[object]:
    """From what changes least to what changes most."""
    tools = given if isinstance(given := fields.get("tools"), list) else []
    schemas = [to_json(_unmarked(tool)).decode() for tool in tools[:MAX_VALUES]]
    return [schemas, *map(fields.get, ("system", "instructions", "stored_items", "messages", "input"))]


def _unmarked(tool: object) -> object:
    return {name: value for name, value in tool.items() if name not in _NOT_TEXT} if isinstance(tool, dict) else tool


def _text(document: object) -> str:
    """Its strings alone, so that a message is the same whether it is written as a string or as a list of parts."""
    return "".join(islice(_strings([document]), MAX_VALUES))


def _strings(values: Sequence[object]) -> Iterator[str]:
    """One for each value however deep, so that bounding their number bounds the work."""
    for value in values:
        yield value if isinstance(value, str) else ""
        if isinstance(value, list):
            yield from _strings(value)
        elif isinstance(value, dict) and value.get("type") in _IMAGES:
            yield str(hash(to_json(_unmarked(value)))).ljust(IMAGE_TOKENS * CHARS_PER_TOKEN)
        elif isinstance(value, dict):
            yield from _strings([each for name, each in value.items() if name not in _NOT_TEXT])
