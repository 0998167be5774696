"""JSON as text: where an object ends, and how its members are spelt."""

import json
import re
from typing import Any

from pydantic_core import from_json

_STRUCTURE = re.compile(r'[\\"{}\[\]<]')
_PUNCTUATION = re.compile(r"[\s,:]*")


def parse_object(text: str) -> dict[str, Any] | None:
    try:
        value = from_json(text, allow_inf_nan=False)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def member_texts(valid_object: str) -> dict[str, str]:
    """Each value as it is spelt."""
    decoder, texts = json.JSONDecoder(), {}

    def after_punctuation(position: int) -> int:
        return position + len(found[0]) if (found := _PUNCTUATION.match(valid_object, position)) else position

    position = valid_object.index("{") + 1
    while valid_object[position := after_punctuation(position)] != "}":
        key, position = decoder.raw_decode(valid_object, position)
        _, position = decoder.raw_decode(valid_object, start := after_punctuation(position))
        texts[key] = valid_object[start:position]
    return texts


class JsonEnd:
    """Finds where an object ends by counting brackets. A tag outside a string ends it too, as models drop braces."""

    def __init__(self, depth: int = 0) -> None:
        self._depth = depth
        self._in_string = False
        self._position = 0
        self._escaped_position = -1

    def find(self, piece: str) -> int | None:
        """Takes the object's text piece by piece. Gives how much of the last piece belongs to it."""
        for match in _STRUCTURE.finditer(piece):
            character, position = match[0], self._position + match.start()
            if position == self._escaped_position:
                continue
            if character == "\\":
                self._escaped_position = position + 1
            elif character == '"':
                self._in_string = not self._in_string
            elif not self._in_string:
                if character == "<":
                    return match.start()
                self._depth += 1 if character in "{[" else -1
                if self._depth == 0:
                    return match.end()
        self._position += len(piece)
        return None
