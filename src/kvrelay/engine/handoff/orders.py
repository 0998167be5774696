"""What the scheduler asks of the worker that hands prompts from one server to another."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from kvrelay.connector import KvCacheConnectorWorker
from kvrelay.connector.values import PrefixLoad
from kvrelay.core.layout import PageRef


class Hold(NamedTuple):
    """Permission to send `pages` to whoever has the ticket, until `get_finished` names the id."""

    id: int
    ticket: str
    pages: tuple[PageRef, ...]


class Take(NamedTuple):
    ticket: str
    load: PrefixLoad


@dataclass(frozen=True, slots=True)
class HandoffOrders:
    holds: tuple[Hold, ...] = ()
    takes: tuple[Take, ...] = ()
    releases: tuple[str, ...] = ()
    """Tickets, of this server or another, whose pages nobody will ask for any more."""


class TakesHandoffs(KvCacheConnectorWorker, ABC):
    """It reports a take like a load, and the end of a hold like that of a save."""

    @abstractmethod
    def start_handoffs(self, orders: HandoffOrders) -> None: ...


class Tickets(Protocol):
    def issue(self) -> str: ...

    def check(self, ticket: str) -> None:
        """Raises `RequestError` unless a server that shares our secret issued it."""
