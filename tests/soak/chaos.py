"""Makes some members of the pool fail, and brings them back."""

import time
from collections import Counter

_OUTAGE_SECONDS = (0.3, 1, 2, 4, 13)
"""The longest is enough for the master to give up on a member."""
_CALM_SECONDS = (2, 8)
_CHANCE = {"master": 0.25, "owner": 0.3, "server": 0.08}
"""That a member is among the victims of an episode."""


class Chaos:
    def __init__(self, members, rng):
        """`members` begins with the master, since the others cannot come back before it."""
        self._members, self._rng = members, rng
        self.counts = Counter()

    def episode(self):
        rng = self._rng
        faults = [(member, rng.choice(member.faults)) for member in self._victims()]
        for member, fault in faults:
            member.fail(fault)
            self.counts[f"{member.kind}: {fault}"] += 1
        time.sleep(rng.choice(_OUTAGE_SECONDS))
        for member, fault in faults:
            member.recover(fault)
        time.sleep(rng.uniform(*_CALM_SECONDS))
        return ", ".join(f"{fault} {getattr(member, 'name', member.kind)}" for member, fault in faults)

    def _victims(self):
        while not (victims := [member for member in self._members if self._rng.random() < _CHANCE[member.kind]]):
            pass
        return victims
