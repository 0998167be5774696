"""Ends a text at a stop string, without ever letting the start of one through."""

from collections.abc import Sequence


class StopStrings:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self.held = ""
        """The end of the text so far, which may yet grow into a stop string."""
        self.found = False

    def feed(self, new_text: str, *, may_stop: bool = True) -> str:
        """The text that is now safe to show."""
        text = self.held + new_text
        stop_start = self._find_stop(text) if may_stop else None
        if stop_start is not None:
            self.held, self.found = "", True
            return text[:stop_start]
        safe_end = self._find_possible_stop(text)
        self.held = text[safe_end:]
        return text[:safe_end]

    def _find_stop(self, text: str) -> int | None:
        # A match must reach into the new text: one that lies wholly before it came too early to count.
        starts = (text.find(stop, max(0, len(self.held) - len(stop) + 1)) for stop in self._stops)
        return min((start for start in starts if start >= 0), default=None)

    def _find_possible_stop(self, text: str) -> int:
        starts = (start for start in range(len(text)) if any(stop.startswith(text[start:]) for stop in self._stops))
        return next(starts, len(text))
