"""Turns tokens into text one at a time, and never splits a character."""

from collections.abc import Sequence

from kvrelay.frontend.text.tokenizer import BROKEN_CHARACTER, Decode

CONTEXT_TOKENS = 4
MAX_PENDING_TOKENS = 64
"""A run of bytes that never forms a character is let through at this length."""


class Detokenizer:
    """A token's text depends on its neighbours, so new tokens are decoded behind a few that were already read."""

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
