"""What became of one request, for the metrics, the access log and traces. It holds none of the request's content."""

from dataclasses import dataclass, field
from typing import Literal

from kvrelay.core.request import CachedTokens, MissReason, Phase

Outcome = Literal["stop", "length", "cancelled", "invalid", "overloaded", "error"]


@dataclass(slots=True)
class Record:
    """Times are by `time.monotonic`."""

    model: str
    prompt_tokens: int
    arrived_at: float
    submitted_at: float
    first_token_at: float | None = None
    last_token_at: float | None = None
    output_tokens: int = 0
    cached: CachedTokens = field(default_factory=CachedTokens)
    queued_seconds: float | None = None
    lookup: Phase | None = None
    load: Phase | None = None
    miss: MissReason | None = None
    outcome: Outcome | None = None
    """None while it runs."""
