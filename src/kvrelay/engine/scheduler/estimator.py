"""How fast this server computes a prompt, as measured on its own steps."""

from collections.abc import Sequence

from kvrelay.core.rate import Rate

_MIN_STEP_TOKENS = 64
_GUESSED_SECONDS_PER_TOKEN = 1e-3


class PrefillEstimator:
    """Late tokens weigh more, or a short prompt that follows long ones would seem dearer than it is."""

    def __init__(self, attention_share: float) -> None:
        self._attention_share = attention_share
        self._rate = Rate()
        self._last_end = float("-inf")

    def record(self, prefills: Sequence[range], planned_at: float, ended_at: float) -> None:
        """`prefills` are the positions of the prompt tokens that a step computed."""
        # A step is planned while the one before it runs, and begins only when that ends.
        seconds, self._last_end = ended_at - max(planned_at, self._last_end), ended_at
        if sum(map(len, prefills)) >= _MIN_STEP_TOKENS:  # smaller steps are all overhead
            self._rate.record(sum(map(self._work, prefills)), seconds)

    @property
    def is_known(self) -> bool:
        return self._rate.units > 0

    def seconds_for(self, positions: range) -> float:
        """A guess until a prefill has been timed: good enough for a deadline, but not to give up a hit for."""
        if not self.is_known:
            return len(positions) * _GUESSED_SECONDS_PER_TOKEN
        return self._work(positions) * self._rate.seconds / self._rate.units

    def _work(self, positions: range) -> float:
        return len(positions) * (1 + self._attention_share * (positions.start + positions.stop) / 2)
