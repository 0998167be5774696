"""Seconds for a unit of work, from recent measurements."""

_DECAY = 0.8


class Rate:
    """Large samples count for more than small ones, whose time is mostly overhead."""

    def __init__(self) -> None:
        self.units = 0.0
        self.seconds = 0.0

    def record(self, units: float, seconds: float) -> None:
        self.units = _DECAY * self.units + units
        self.seconds = _DECAY * self.seconds + seconds
