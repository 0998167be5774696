"""What the pool asks of a store. Calls are batched, may block, and come from several threads at once."""

import ctypes
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from enum import Enum, auto
from typing import NamedTuple, Protocol

from kvrelay.core.eviction import NORMAL, Priority
from kvrelay.core.request import Source

KEPT_SHARE = 0.5
"""Of a store, the most that pages with a raised priority can hold on to."""


class StoreError(Exception):
    """The store as a whole did not answer."""


class Unwritable(StoreError):
    """The store takes no pages, and has let go of their memory. It may still be readable."""


class Location(NamedTuple):
    size: int
    peer: str = ""
    """Who serves the bytes. Peers fail, and are avoided, one by one."""
    address: int | None = None
    """Where the bytes can be read in place, if they are on this host."""
    anchor: object = None
    """Keeps `address` valid for as long as it is referred to."""
    source: Source = "pool"


class Mapped(NamedTuple):
    addresses: list[int]
    """Where each page can be read in place, or 0."""
    anchor: object = None
    """Keeps them valid for as long as it is referred to."""


FindMapped = Callable[[Sequence[str], int], Mapped]
"""From keys and the size of a page. It counts as a use, and for each page costs a fraction of what `locate` does."""


class PageWrite(NamedTuple):
    key: str
    block_id: str
    address: int
    priority: Priority = NORMAL
    block: int = 0
    begun_at: float | None = None
    tenant: str | None = None
    """These two are those of the `PageSave`."""


class Read(Enum):
    DONE = auto()
    MISSING = auto()
    WRONG_SIZE = auto()
    FAILED = auto()
    """The buffer may yet be written to."""


class Write(Enum):
    DONE = auto()
    """Also if the key was there already: the first writer wins."""
    NO_ROOM = auto()
    DECLINED = auto()
    """The store is full of pages that are worth more, such as the head of this one's prompt."""
    UNFINISHED = auto()
    """Another writer has begun this key, and may be dead."""
    FAILED = auto()


class Store(Protocol):
    def contains(self, keys: Sequence[str]) -> list[bool]:
        """Also counts as a use, which puts off eviction."""
        ...

    def locate(self, keys: Sequence[str]) -> list[Location | None]: ...

    def read(self, keys: Sequence[str], addresses: Sequence[int], size: int) -> list[Read]: ...

    def write(self, pages: Sequence[PageWrite], size: int) -> list[Write]:
        """A store that has raised `Unwritable` is probed with no pages, and raises it for as long as that holds."""
        ...

    def keep(self, keys: Sequence[str], priority: Priority) -> None:
        """Raise the priority of those that are stored, heads first. It expires by `time.monotonic`."""

    def remove(self, keys: Sequence[str]) -> None: ...

    def register(self, address: int, size: int) -> None:
        """Announce memory that reads and writes will use."""

    def close(self, *, in_use: bool) -> None:
        """`in_use` says that a call is still stuck in the store, or that it is not answering."""


def is_kept(priority: Priority) -> bool:
    """A shared store ignores a lowered priority, since other requests may need the same page."""
    return priority.level > NORMAL.level and priority.expires_at > time.monotonic()


def keep_as_asked(store: Store, pages: Iterable[PageWrite]) -> None:
    """With one call for each priority. Expiries that were set in the same second count as one."""
    alike: defaultdict[tuple[float, float], list[PageWrite]] = defaultdict(list)
    for page in pages:
        if is_kept(page.priority):
            alike[page.priority.level, round(page.priority.expires_at, 0)].append(page)
    for group in alike.values():
        store.keep([page.key for page in group], max(page.priority for page in group))


def view(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_ubyte * size).from_address(address)).cast("B")
