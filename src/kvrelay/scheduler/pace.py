"""How fast this server computes a prompt, as measured on its own steps."""

from kvrelay.core.rate import Rate

_MIN_STEP_TOKENS = 64


class Pace:
    def __init__(self) -> None:
        self._rate = Rate()
        self._last_end = float("-inf")

    def record(self, prefill_tokens: int, planned_at: float, ended_at: float) -> None:
        # A step is planned while the one before it runs, and begins only when that ends.
        seconds, self._last_end = ended_at - max(planned_at, self._last_end), ended_at
        if prefill_tokens >= _MIN_STEP_TOKENS:  # smaller steps are all overhead
            self._rate.record(prefill_tokens, seconds)

    def seconds_for(self, num_tokens: int) -> float | None:
        """None until a prefill has been timed."""
        return num_tokens * self._rate.seconds / self._rate.units if self._rate.units else None
