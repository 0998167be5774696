"""Which of a sequence's tokens go to the client, and when."""

from collections.abc import Iterator

from kvrelay.frontend.generation import Delta, Generation
from kvrelay.frontend.text.tokenizer import Tokenizer


class StopFilter:
    """Leaves out the token that stopped a sequence, or those that spell its stop string.

    Tokens cannot be split, so a stop string that starts inside one stays in, whole, for the client to cut off.
    """

    def __init__(self, generation: Generation, tokenizer: Tokenizer, *, keeps_stop: bool) -> None:
        self._generation, self._tokenizer, self._keeps_stop = generation, tokenizer, keeps_stop
        self._stops = [] if keeps_stop else [stop.encode() for stop in generation.request.params.stop]
        self._held: list[Delta] = []
        self._pieces: list[bytes] = []
        """The text of each held token, if there are stop strings."""

    def add(self, delta: Delta) -> list[Delta]:
        """The tokens that can now be sent."""
        self._held.append(delta)
        if self._stops:
            self._pieces.append(self._tokenizer.token_bytes(delta.token))
        count = self._count_at_end(delta) if delta.finish_reason else self._count_before_possible_stop()
        ready = self._held[:count]
        del self._held[:count], self._pieces[:count]
        return ready

    def _count_before_possible_stop(self) -> int:
        starts = (start for start, tail in self._tails() if tail and any(stop.startswith(tail) for stop in self._stops))
        return next(starts, len(self._held))

    def _count_at_end(self, last: Delta) -> int:
        if self._keeps_stop or last.finish_reason != "stop":
            return len(self._held)
        if self._generation.stop_string is None:
            return len(self._held) - 1
        stop = self._generation.stop_string.encode()
        return next((start for start, tail in self._tails() if tail.startswith(stop)), len(self._held))

    def _tails(self) -> Iterator[tuple[int, bytes]]:
        """For each held token, the text from there on."""
        return ((start, b"".join(self._pieces[start:])) for start in range(len(self._pieces)))
