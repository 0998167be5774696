"""What a protocol's services are given to serve."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from kvrelay.config.settings import Settings
from kvrelay.frontend.frontend import Frontend
from kvrelay.web.drain import STOP_REASON, Drain
from kvrelay.web.exchange import Report


@dataclass(frozen=True)
class Served:
    frontend: Frontend
    settings: Settings
    model_name: str
    address: str
    """HOST:PORT, as the server listens."""
    reports: Sequence[Report] = ()

    @cached_property
    def drain(self) -> Drain:
        return Drain(self.settings.shutdown_timeout, lambda: self.frontend.engine.end_requests(STOP_REASON))

    def is_down(self) -> bool:
        return bool(self.drain.is_stopping or self.frontend.engine.stop_reason)
