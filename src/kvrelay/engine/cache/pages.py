"""Every page of the device cache: who holds it, and what it can be found by."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable

from kvrelay.core.eviction import NORMAL, Clock, EvictionQueue, Priority
from kvrelay.core.layout import PageRef

PageKey = tuple[int, bytes]
"""(layer group, block hash)"""


class PageAllocator:
    """Requests, steps, loads and saves all hold pages through one reference count.

    A page that nobody holds is *cached* if it has a key, and *blank* if not. Where there is a tier below
    (`spills`), a cached page may be overwritten only once it is *spilled*, that is, copied down.
    """

    def __init__(self, num_pages: int, clock: Clock, *, num_spare: int = 0, spills: bool = False) -> None:
        total = num_pages + num_spare
        self.capacity = num_pages
        self.spills = spills
        self.evictions: Counter[str] = Counter()
        """By cause."""
        self.on_forget: Callable[[PageKey], None] | None = None
        self._holders = [0] * total
        self._keys: list[PageKey | None] = [None] * total
        self._tenants: list[str | None] = [None] * total
        self._priorities = [NORMAL] * total
        self._index: dict[PageKey, int] = {}
        self._transient: set[int] = set()
        self._blank = list(reversed(range(num_pages)))
        self._spare = list(range(num_pages, total))
        self._cached: EvictionQueue[int] = EvictionQueue(clock)
        self._spilled: OrderedDict[int, None] = OrderedDict()
        self._copied_down: set[int] = set()
        """The spilled pages, and those of them that a candidate holds until it is admitted or rejected."""

    @property
    def num_unheld(self) -> int:
        return len(self._blank) + len(self._spilled) + len(self._cached)

    @property
    def num_ready(self) -> int:
        """Pages that `allocate` can give now."""
        return self.num_unheld - len(self._cached) if self.spills else self.num_unheld

    @property
    def num_held(self) -> int:
        return self.capacity - self.num_unheld

    def holders(self, page: int) -> int:
        return self._holders[page]

    def find(self, key: PageKey) -> int | None:
        return self._index.get(key)

    def allocate(self) -> int:
        """Give a blank page with one holder, evicting if need be."""
        if self._blank:
            page = self._blank.pop()
        else:
            page = self._spilled.popitem(last=False)[0] if self._spilled else self._cached.pop()
            self._unkey(page)
            self.evictions["capacity"] += 1
        self._holders[page] = 1
        return page

    def hold(self, page: int) -> None:
        """Add a holder to a page that is held or cached."""
        if not self._holders[page]:
            self._unqueue(page)
        self._holders[page] += 1

    def release(self, pages: Iterable[int]) -> None:
        """Let go. Of those that become cached, the first is evicted first."""
        for page in pages:
            assert self._holders[page] > 0, f"page {page} is released twice"
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if self._keys[page] is None or page in self._transient:
                self._unkey(page)
                self._blank.append(page)
            elif page in self._copied_down:
                self._spilled[page] = None
            else:
                self._cached.push(page, self._priorities[page])

    def publish(self, page: int, key: PageKey, *, transient: bool = False, tenant: str | None = None) -> None:
        """Make a held page findable. A transient one turns blank when its last holder lets go."""
        twin = self._index.get(key)
        if twin is not None and self._holders[twin]:
            return
        self._unkey(page)
        if twin is not None:
            # The newer copy takes over, so that a head is never older than the tail computed behind it.
            self._priorities[page], transient = self._priorities[twin], False
            self.drop(key)
        self._keys[page], self._index[key], self._tenants[page] = key, page, tenant
        if transient:
            self._transient.add(page)

    def publish_new(self, refs: Iterable[PageRef], *, transient: bool, tenant: str | None) -> None:
        """The same, for pages that have had no key or priority since they were allocated. It takes a third as long."""
        index, keys, tenants = self._index, self._keys, self._tenants
        for group, _, block_hash, page in refs:
            key = group, block_hash
            if transient or index.setdefault(key, page) != page:
                self.publish(page, key, transient=transient, tenant=tenant)
            else:
                keys[page], tenants[page] = key, tenant

    def keep(self, page: int) -> None:
        """A held page is wanted after all: it is no longer transient, nor first to go for having a copy below."""
        self._transient.discard(page)
        self._copied_down.discard(page)

    def priority(self, page: int) -> Priority:
        return self._priorities[page]

    def set_priority(self, page: int, priority: Priority) -> None:
        """Takes effect when the page, which must be held, is next released."""
        self._priorities[page] = priority

    def drop(self, key: PageKey, cause: str | None = None) -> None:
        """Blank the page of `key`, unless something holds it. With a `cause`, that counts as an eviction."""
        page = self._index.get(key)
        if page is not None and not self._holders[page]:
            self._unqueue(page)
            self._unkey(page)
            self._blank.append(page)
            if cause:
                self.evictions[cause] += 1

    def clear(self) -> None:
        self.evictions["reset"] += self.forget(self._index)

    def forget(self, keys: Iterable[PageKey]) -> int:
        """Gives how many there were. Held pages stay with their holders, but can no longer be found."""
        pages = {key: self._index[key] for key in keys if key in self._index}
        for key, page in pages.items():
            self.drop(key)
            self._unkey(page)
        return len(pages)

    def tenant(self, page: int) -> str | None:
        """Of a page that has a key."""
        return self._tenants[page]

    def keys_of(self, tenant: str | None) -> list[PageKey]:
        return [key for key, page in self._index.items() if self._tenants[page] == tenant]

    def begin_spill(self) -> tuple[int, PageKey] | None:
        """Hold the next page that eviction would take."""
        if not self._cached:
            return None
        page = self._cached.pop()
        self._holders[page] = 1
        key = self._keys[page]
        assert key is not None
        return page, key

    def end_spill(self, page: int, key: PageKey) -> None:
        """Let go of a page that is now in the tier below. It can still be hit, until it is allocated."""
        if self._holders[page] == 1 and self._keys[page] == key:
            self._copied_down.add(page)
        self.release([page])

    def quarantine(self, page: int) -> None:
        """Keep a held page out of use for good, and put a spare one in its place."""
        self._holders[page] += 1
        if self._spare:
            self._blank.append(self._spare.pop())
        else:
            self.capacity -= 1

    def _unqueue(self, page: int) -> None:
        self._cached.discard(page)
        self._spilled.pop(page, None)

    def _unkey(self, page: int) -> None:
        key = self._keys[page]
        if key is not None:
            del self._index[key]
            if self.on_forget:
                self.on_forget(key)
        self._keys[page], self._priorities[page] = None, NORMAL
        self.keep(page)
