"""Lets a parser be written from top to bottom, though its text arrives in pieces."""

from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

import regex

from kvrelay.frontend.formats.json_text import JsonEnd

T = TypeVar("T")
Waiting = Generator[None, None, T]
"""Yields whenever it needs more text, and returns a `T`."""

Write = Callable[[str], None]
Pattern = regex.Pattern[str]
Match = regex.Match[str]

_ATOM = regex.compile(r"\$[a-z]+|<[^<>$]*>?|[\w.]+|\S")
_ALIKE = {
    "$name": r"(?P<name>[\w.:/-]{1,256})",
    "$key": r'(?P<key>[^<>"\n]{1,256})',
    "$id": r"(?P<id>\w{1,64}+)",
    "arguments": "(?:arguments|parameters)",
    "parameters": "(?:arguments|parameters)",
}


@cache
def loosely(layout: str) -> Pattern:
    """Matches a layout with any whitespace before each of its parts. Its slots are groups."""
    pattern = "".join(r"\s*+" + _ALIKE.get(atom, regex.escape(atom)) for atom in _ATOM.findall(layout))
    return regex.compile(pattern + (r"(?=[\s<])" if layout.rstrip().endswith("$name") else ""))


class TextReader:
    """No result depends on where the text was cut, provided that no match of a pattern is the start of a longer one."""

    def __init__(self) -> None:
        self.unread = ""
        self.has_ended = False
        self.was_cut = False
        """Whether it ended at a limit, and not where the model chose to stop."""
        self.taken: list[str] = []

    def take(self, count: int) -> str:
        taken, self.unread = self.unread[:count], self.unread[count:]
        self.taken.append(taken)
        return taken

    def more(self) -> Waiting[bool]:
        """False if no more text will come."""
        if self.has_ended:
            return False
        yield
        return True

    def peek(self, pattern: Pattern, start: int = 0) -> Waiting[Match | None]:
        """The match at `start`, which stays unread."""
        while (match := pattern.match(self.unread, start, partial=True)) and match.partial:
            if not (yield from self.more()):
                return None
        return match

    def find(self, pattern: Pattern, start: int = 0) -> Waiting[Match | None]:
        """The first match from `start` on, which stays unread."""
        while not (match := pattern.search(self.unread, start, partial=True)) or match.partial:
            start = match.start() if match else len(self.unread)
            if not (yield from self.more()):
                return None
        return match

    def accept(self, pattern: Pattern) -> Waiting[Match | None]:
        """Reads past the pattern, if it comes next."""
        if match := (yield from self.peek(pattern)):
            self.take(match.end())
        return match

    def skip(self, characters: str, at_most: int | None = None) -> Waiting[None]:
        skipped = 0
        while skipped != at_most and (self.unread or (yield from self.more())):
            if self.unread and self.unread[0] not in characters:
                return
            skipped += len(self.take(1))

    def copy_until(self, marker: str, write: Write, newlines: int = 0) -> Waiting[int | None]:
        """Leaves the marker unread, and up to `newlines` before it. Gives where it ends, or None if it never comes."""
        while (start := self.unread.find(marker)) < 0:
            begun = next(size for size in reversed(range(len(marker))) if self.unread.endswith(marker[:size]))
            write(self.take(self._before_newlines(len(self.unread) - begun, newlines)))
            if not (yield from self.more()):
                write(self.take(len(self.unread)))
                return None
        write(text := self.take(self._before_newlines(start, newlines)))
        return start - len(text) + len(marker)

    def copy_json(self, ending: JsonEnd, write: Write) -> Waiting[None]:
        while (end := ending.find(self.unread)) is None:
            write(self.take(len(self.unread)))
            if not (yield from self.more()):
                return
        write(self.take(end))

    def find_json_end(self, start: int) -> Waiting[int | None]:
        """Of the object at `start`, which stays unread."""
        ending = JsonEnd()
        while (end := ending.find(self.unread[start:])) is None:
            start = len(self.unread)
            if not (yield from self.more()):
                return None
        return start + end

    def copy_rest(self, write: Write) -> Waiting[None]:
        write(self.take(len(self.unread)))
        while (yield from self.more()):
            write(self.take(len(self.unread)))

    def _before_newlines(self, end: int, at_most: int) -> int:
        return max(len(self.unread[:end].rstrip("\n")), end - at_most)
