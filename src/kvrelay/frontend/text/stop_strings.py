"""Ends a text at a stop string, without ever letting the start of one through."""

from collections.abc import Sequence


class StopStrings:
    def __init__(self, stops: Sequence[str], *, shows_stop: bool = False) -> None:
        self._stops = stops
        self._shows_stop = shows_stop
        self.held = ""
        """The end of the text so far, which may yet grow into a stop string."""
        self.found: str | None = None

    def feed(self, new_text: str, *, may_stop: bool = True) -> str:
        """The text that is now safe to show."""
        text = self.held + new_text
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
