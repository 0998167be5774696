"""One call over HTTP or gRPC, from its arrival to its end: its id, and what it asked of the engine."""

import json
import logging
import re
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from kvrelay.core.record import Record

log = logging.getLogger("kvrelay.access")

_FIT_FOR_AN_ID = re.compile(r"[ -~]{1,200}")


@dataclass(slots=True)
class Exchange:
    """Only its id, its client and its `traceparent` are the client's text."""

    id: str
    client: str
    traceparent: str
    began_at: float = field(default_factory=time.monotonic)
    method: str = ""
    route: str = ""
    status: int | str = ""
    """HTTP's number, or the name of gRPC's."""
    model: str = ""
    records: list[Record] = field(default_factory=list)
    """One for each choice."""

    @property
    def outcomes(self) -> list[str]:
        return sorted({record.outcome or "cancelled" for record in self.records})


Report = Callable[[Exchange], None]

current_exchange: ContextVar[Exchange | None] = ContextVar("exchange", default=None)


@contextmanager
def exchanging(
    offered_id: str, client: str, headers: Mapping[str, str], reports: Sequence[Report]
) -> Iterator[Exchange]:
    """An id that could not be sent back in a header is replaced, since no request should fail for it."""
    request_id = offered_id if _FIT_FOR_AN_ID.fullmatch(offered_id) else uuid.uuid4().hex
    exchange = Exchange(request_id, client[:64], headers.get("traceparent", ""))
    token = current_exchange.set(exchange)
    try:
        yield exchange
    finally:
        current_exchange.reset(token)
        for report in reports:
            report(exchange)


def log_exchange(exchange: Exchange) -> None:
    """Text is quoted as in JSON, so that a client can forge neither a field nor a line."""
    fields = [
        f"id={json.dumps(exchange.id)}",
        f"client={json.dumps(exchange.client)}",
        f"seconds={time.monotonic() - exchange.began_at:.3f}",
    ]
    if records := exchange.records:
        fields += [
            f"model={json.dumps(records[0].model)}",
            f"outcome={','.join(exchange.outcomes)}",
            f"prompt_tokens={sum(record.prompt_tokens for record in records)}",
            f"cached_tokens={sum(record.cached.total for record in records)}",
            f"output_tokens={sum(record.output_tokens for record in records)}",
        ]
    log.info("%s %s %s %s", exchange.method, exchange.route, exchange.status, " ".join(fields))
