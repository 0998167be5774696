"""Has the ranks agree on how much of a slow load the model takes over, without waiting for any of them."""

from collections.abc import Callable
from dataclasses import replace

from kvrelay.connector.values import LoadReport

Ask = Callable[[int, int], None]
"""(at_least, max_tokens): has every rank give up the tokens before `at_least`, and up to `max_tokens` more."""


class Agreement:
    """Of one load. A rank's *floor* is the position before which it writes nothing, and only ever rises.

    In one round each rank raises its floor by its own link's rate. If they then differ, another round asks all for the
    highest, since a block that one rank lacks has to be computed. The model is never given more than the lowest.
    """

    def __init__(self, size: int, ask: Ask) -> None:
        self._ask = ask
        self._floors = [0] * size
        self._loading = set(range(size))
        self._may_write = set(range(size))
        """Those that are loading, and those that left a read behind which may still arrive."""
        self._unanswered: set[int] = set()
        self._was_free_choice = False
        self._given = 0

    def hear_floor(self, rank: int, floor: int) -> None:
        self._floors[rank] = floor
        self._unanswered.discard(rank)

    def hear_end(self, rank: int, report: LoadReport) -> None:
        self._loading.discard(rank)
        self._unanswered.discard(rank)
        if not report.unsafe_pages:
            self._may_write.discard(rank)

    def trim(self, max_tokens: int) -> int:
        """As `trim_prefix_load`. What it asks for now is given by a later call."""
        if self._unanswered:
            return self._given
        highest, safe = max(self._floors), self._safe_floor
        if safe > self._given and (safe == highest or not self._was_free_choice):
            self._given = safe
        else:
            self._was_free_choice, self._unanswered = safe == highest, set(self._loading)
            self._ask(highest, max_tokens if self._was_free_choice else 0)
        return self._given

    def conclude(self, report: LoadReport) -> LoadReport:
        """A load often ends just because its ranks gave up the rest, before the model has been told."""
        return replace(report, trimmed_to=self._safe_floor)

    @property
    def _safe_floor(self) -> int:
        return min((self._floors[rank] for rank in self._may_write), default=max(self._floors))
