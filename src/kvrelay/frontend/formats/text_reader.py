"""Lets a parser be written from top to bottom, though its text arrives in pieces."""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Waiting = Generator[None, None, T]
"""Yields whenever it needs more text, and returns a `T`."""

_STRUCTURE = re.compile(r'[\\"{}\[\]<]')


class TextReader:
    def __init__(self) -> None:
        self.unread = ""
        self.has_ended = False

    def take(self, count: int) -> str:
        taken, self.unread = self.unread[:count], self.unread[count:]
        return taken

    def more(self) -> Waiting[bool]:
        """False if no more text will come."""
        if self.has_ended:
            return False
        yield
        return True

    def sees(self, word: str) -> Waiting[bool]:
        """Whether `word` comes next, after any whitespace."""
        while not (text := self.unread.lstrip()).startswith(word):
            if not word.startswith(text) or not (yield from self.more()):
                return False
        return True

    def accept(self, word: str) -> Waiting[bool]:
        """The same, and if it does come, reads past it."""
        if found := (yield from self.sees(word)):
            self.unread = self.unread.lstrip().removeprefix(word)
        return found

    def skip(self, characters: str) -> Waiting[None]:
        self.unread = self.unread.lstrip(characters)
        while not self.unread and (yield from self.more()):
            self.unread = self.unread.lstrip(characters)

    def copy_until(self, marker: str, write: Callable[[str], None]) -> Waiting[str]:
        """Returns the marker with the whitespace before it, neither of which is written, or "" if it never comes."""
        while (start := self.unread.find(marker)) < 0:
            begun = next(size for size in reversed(range(len(marker))) if self.unread.endswith(marker[:size]))
            write(self.take(len(self.unread[: len(self.unread) - begun].rstrip())))
            if not (yield from self.more()):
                write(self.take(len(self.unread)))
                return ""
        end = len(text := self.unread[:start].rstrip())
        write(text)
        return self.take(start + len(marker))[end:]

    def copy_json(self, ending: "JsonEnd", write: Callable[[str], None]) -> Waiting[bool]:
        """False if the text ends before the object does."""
        while (end := ending.find(self.unread)) is None:
            write(self.take(len(self.unread)))
            if not (yield from self.more()):
                return False
        write(self.take(end))
        return True

    def copy_rest(self, write: Callable[[str], None]) -> Waiting[None]:
        write(self.take(len(self.unread)))
        while (yield from self.more()):
            write(self.take(len(self.unread)))


class JsonEnd:
    """Finds where an object ends by counting brackets. A tag outside a string ends it too, as models drop braces."""

    def __init__(self, depth: int = 0) -> None:
        self._depth = depth
        self._in_string = False
        self._position = 0
        self._escaped_position = -1

    @property
    def is_closed(self) -> bool:
        """Whether the object ended with its own bracket."""
        return self._depth == 0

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
