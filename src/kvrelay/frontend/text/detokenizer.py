"""Turns tokens into text one at a time, holding back what may be part of a character or of a stop string."""

from collections.abc import Sequence

from kvrelay.frontend.text.tokenizer import Decode

BROKEN_CHARACTER = "\ufffd"
"""What bytes decode to when they are not, or not yet, a whole character."""
CONTEXT_TOKENS = 4
MAX_PENDING_TOKENS = 64
"""A run of bytes that never forms a character is let through at this length."""


class Detokenizer:
    """A token's text depends on its neighbours, so new tokens are decoded behind a few that were already read.

    tokenizers' `DecodeStream` will not do: it raises when a stray byte follows a character made of bytes, repeats
    a prompt that ends inside a character, and cannot give up what it holds when a reply ends.
    """

    def __init__(self, decode: Decode, prompt: Sequence[int]) -> None:
        self._decode = decode
        self._pending: list[int] = []
        self._set_context(prompt)

    def add(self, token: int) -> str:
        """The text that this token completes, which may be none."""
        self._pending.append(token)
        text = self.pending_text()
        is_whole = bool(text) and not text.endswith(BROKEN_CHARACTER)
        if not is_whole and len(self._pending) < MAX_PENDING_TOKENS:
            return ""
        self._set_context(self._pending)
        self._pending = []
        return text

    def pending_text(self) -> str:
        """What `add` has held back."""
        return self._decode(self._context + self._pending)[self._context_chars :]

    def _set_context(self, tokens: Sequence[int]) -> None:
        self._context = list(tokens[-CONTEXT_TOKENS:])
        # Part of a character would change its length, or spoil its neighbours, as more bytes arrive.
        while BROKEN_CHARACTER in (text := self._decode(self._context)):
            del self._context[0]
        self._context_chars = len(text)


class StopStrings:
    """Ends a text at a stop string, without ever letting the start of one through."""

    def __init__(self, stops: Sequence[str], *, shows_stop: bool = False) -> None:
        self._stops = stops
        self._first_characters = frozenset(stop[0] for stop in stops)
        self._shows_stop = shows_stop
        self.held = ""
        """The end of the text so far, which may yet grow into a stop string."""
        self.found: str | None = None

    def feed(self, new_text: str, *, may_stop: bool = True) -> str:
        """The text that is now safe to show."""
        text = self.held + new_text
        if not self._stops or self._first_characters.isdisjoint(text):
            return text
        if may_stop and (match := self._find_stop(text)):
            start, stop = match
            self.held, self.found = "", stop
            return text[:start] + (stop if self._shows_stop else "")
        safe_end = self._find_possible_stop(text)
        self.held = text[safe_end:]
        return text[:safe_end]

    def _find_stop(self, text: str) -> tuple[int, str] | None:
        # A match must reach into the new text: one that lies wholly before it came too early to count.
        matches = ((text.find(stop, max(0, len(self.held) - len(stop) + 1)), stop) for stop in self._stops)
        return min((match for match in matches if match[0] >= 0), default=None)

    def _find_possible_stop(self, text: str) -> int:
        starts = (start for start in range(len(text)) if any(stop.startswith(text[start:]) for stop in self._stops))
        return next(starts, len(text))
