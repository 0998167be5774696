"""How fast this server computes a prompt, as measured on its own steps."""

from kvrelay.core.rate import Rate

_MIN_STEP_TOKENS = 64
_GUESSED_SECONDS_PER_TOKEN = 1e-3


class Pace:
    def __init__(self) -> None:
        self._rate = Rate()
        self._last_end = float("-inf")

    def record(self, prefill_tokens: int, planned_at: float, ended_at: float) -> None:
        # A step is planned while the one before it runs, and begins only when that ends.
        seconds, self._last_end = ended_at - max(planned_at, self._last_end), ended_at
        if prefill_tokens >= _MIN_STEP_TOKENS:  # smaller steps are all overhead
            self._rate.record(prefill_tokens, seconds)

    @property
    def is_known(self) -> bool:
        return self._rate.units > 0

    def seconds_for(self, num_tokens: int) -> float:
        """A guess until a prefill has been timed: good enough for a deadline, but not to give up a hit for."""
        return num_tokens * (self._rate.seconds / self._rate.units if self.is_known else _GUESSED_SECONDS_PER_TOKEN)
