"""How fast this server computes a prompt, as measured on its own steps."""

_GUESS_SECONDS_PER_TOKEN = 1e-3
_MIN_STEP_TOKENS = 64
_DECAY = 0.8


class Pace:
    def __init__(self) -> None:
        self._tokens = 0.0
        self._seconds = 0.0
        self._last_end = float("-inf")

    def record(self, prefill_tokens: int, planned_at: float, ended_at: float) -> None:
        # A step is planned while the one before it runs, and begins only when that ends.
        seconds, self._last_end = ended_at - max(planned_at, self._last_end), ended_at
        if prefill_tokens >= _MIN_STEP_TOKENS:  # smaller steps are all overhead
            self._tokens = _DECAY * self._tokens + prefill_tokens
            self._seconds = _DECAY * self._seconds + seconds

    def seconds_for(self, num_tokens: int) -> float:
        return num_tokens * (self._seconds / self._tokens if self._tokens else _GUESS_SECONDS_PER_TOKEN)
