"""The pool's counters. Written on the event loop, read from anywhere."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from kvrelay.core.eviction import Clock
from kvrelay.system.sizes import format_size

_PHASES = ("lookup", "read", "verify", "stage", "write")


class Counters:
    def __init__(self, clock: Clock, prefix: str = "pool_") -> None:
        self._clock, self._prefix = clock, prefix
        self._totals: defaultdict[str, float] = defaultdict(float)
        self._metrics: dict[str, float] = {}
        """The totals under their published names, which other ranks read after every order."""

    def add(self, name: str, amount: float = 1) -> None:
        self._totals[name] += amount
        self._metrics[f"{self._prefix}{name}_total"] = self._totals[name]

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        began = self._clock()
        try:
            yield
        finally:
            self.add(f"{phase}_seconds", self._clock() - began)

    def metrics(self) -> dict[str, float]:
        return self._metrics.copy()

    def summary(self) -> str:
        n = self._totals.copy()
        seconds = ", ".join(f"{phase} {n[f'{phase}_seconds']:.2f}" for phase in _PHASES)
        return (
            f"{n['lookups']:.0f} lookups, {n['hits']:.0f} hits, {n['holes']:.0f} holes; "
            f"loaded {format_size(n['bytes_loaded'])}, saved {format_size(n['bytes_saved'])}; "
            f"failed: {n['lookup_failures']:.0f} lookups, {n['load_failures']:.0f} loads, "
            f"{n['save_failures']:.0f} saves; pages rejected {n['pages_rejected']:.0f}, shed {n['pages_shed']:.0f}; "
            f"seconds in {seconds}"
        )
