"""The changes that are made to a folder's index. Each is part of one transaction."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from kvrelay.pool.stores.base import KEPT_SHARE, Write
from kvrelay.pool.stores.folder.database import Sql
from kvrelay.pool.stores.folder.deletions import Deletions, erase
from kvrelay.pool.stores.folder.files import Extent, Files, slot_bytes
from kvrelay.pool.stores.folder.members import Members
from kvrelay.pool.stores.folder.pages import NewPage, Pages, Victim
from kvrelay.pool.stores.folder.pins import Pins
from kvrelay.pool.stores.folder.space import Space

_MAX_ROUNDS = 32
"""Of growing or evicting in one transaction. Pages of one size need one or two."""
_VICTIMS_PER_ROUND = 64


class Claim(NamedTuple):
    """Slots that no reader knows of yet, and that no other writer is given."""

    id: int
    places: dict[NewPage, Extent]
    refused: dict[str, Write]
    num_evicted: int = 0

    @property
    def slots(self) -> list[Extent]:
        return [place._replace(size=slot_bytes(place.size)) for place in self.places.values()]


class Index:
    def __init__(self, sql: Sql, files: Files, members: Members, default_max_bytes: int) -> None:
        self._sql, self._members, self._default_max_bytes = sql, members, default_max_bytes
        self.pages, self.space = Pages(sql), Space(sql, files)
        self._now = time.time_ns()
        self._num_evicted = 0
        self._files, self._deletions, self._pins = files, Deletions(sql, self._now), Pins(sql, self._now)

    @property
    def max_bytes(self) -> int:
        return stored_limit(self._sql) or self._default_max_bytes

    def join(self, limit: int | None) -> None:
        """`limit` is for a folder that is new."""
        self._members.join()
        self._sql.run(
            "UPDATE pool SET max_bytes = ? WHERE max_bytes IS NULL AND NOT EXISTS (SELECT * FROM files)", limit
        )

    def ask_for_limit(self, asked: int | None) -> tuple[int | None, int]:
        """Gives the limit and the size. A limit is lowered only by a server that has the folder to itself."""
        has_company, total = bool(self._members.others()), self.space.total_bytes()
        if asked and not (has_company and asked < (stored_limit(self._sql) or total)):
            self._sql.run("UPDATE pool SET max_bytes = ?", asked)
        return stored_limit(self._sql), total

    def claim(self, pages: Sequence[NewPage], size: int, *, extra_bytes: int = 0) -> Claim:
        """Slots for those of `pages` that are new. `extra_bytes` are added to the limit, and then none is evicted."""
        member = self._members.join()
        if self.space.has_claims_of_others(member):
            self.space.free_claims_except([member, *self._members.others()])
        deleted = self._deletions.covering(pages)
        unwanted = deleted.union(self.pages.find([page.key for page in pages]))
        new = sorted((page for page in pages if page.key not in unwanted), key=lambda page: -page.used_at)
        max_bytes = max(self.max_bytes, self.space.total_bytes() + extra_bytes if extra_bytes else 0)
        slots = self._find_slots(new, slot_bytes(size), max_bytes, may_evict=not extra_bytes)
        places = {page: slot._replace(size=size) for page, slot in zip(new, sorted(slots), strict=False)}
        refused = {page.key: self._why_refused(page) for page in new[len(slots) :]}
        refused |= dict.fromkeys(deleted, Write.DECLINED)
        return Claim(self.space.claim(member, slots) if slots else 0, places, refused, self._num_evicted)

    def publish(self, claim: Claim) -> None:
        """The first writer of a key wins."""
        if self.space.end_claim(claim.id):
            deleted = self._deletions.covering(list(claim.places))
            erase(self._files, [at for page, at in claim.places.items() if page.key in deleted])
            unwanted = deleted.union(self.pages.find([page.key for page in claim.places]))
            self.pages.add({page: at for page, at in claim.places.items() if page.key not in unwanted}, self._now)
            self.space.free(slot for page, slot in zip(claim.places, claim.slots, strict=True) if page.key in unwanted)

    def abandon(self, claim: Claim) -> None:
        if self.space.end_claim(claim.id):
            self.space.free(claim.slots)
        self.space.forget_lost_files()

    def remove(self, keys: Sequence[str]) -> None:
        self.space.free(self.pages.remove(keys))

    def keep(self, keys: Sequence[str], priority: float, until: int) -> None:
        self._expire()
        self.pages.keep(keys, priority, until)
        self._pins.keep(keys, priority, until)
        self.pages.limit_kept(int(self.max_bytes * KEPT_SHARE))

    def _expire(self) -> None:
        self._pins.expire()
        self.pages.expire(self._now)

    def _find_slots(self, pages: list[NewPage], size: int, max_bytes: int, *, may_evict: bool) -> list[Extent]:
        slots = self.space.take(len(pages), size)
        for _ in range(_MAX_ROUNDS):
            if not (waiting := pages[len(slots) :]):
                break
            if not self.space.grow(max_bytes, size):
                if not may_evict or not (freed := self._evict(waiting, size)):
                    break
                slots += [slot for slot in freed if slot.size == size]
                self.space.free(slot for slot in freed if slot.size != size)
            if len(slots) < len(pages):
                slots += self.space.take(len(pages) - len(slots), size)
            if len(slots) < len(pages):
                self.space.drop_empty_files()
        return slots

    def _evict(self, waiting: list[NewPage], size: int) -> list[Extent]:
        """As many bytes as `waiting` needs, but no page for the sake of one that would be evicted before it."""
        self._expire()
        # A file system that is full makes the pool smaller than its limit, and kept pages must not fill that either.
        self.pages.limit_kept(int(self.space.total_bytes() * KEPT_SHARE))
        victims, freed = [], 0
        for victim in self.pages.oldest(max(len(waiting), _VICTIMS_PER_ROUND)):
            if freed >= len(waiting) * size or not self._gives_way(victim, waiting[freed // size]):
                break
            victims.append(victim.key)
            freed += victim.slot.size
        self._num_evicted += len(victims)
        return self.pages.remove(victims) if victims else []

    def _gives_way(self, victim: Victim, page: NewPage) -> bool:
        """A use in the future means that the clock was set back."""
        return not page.used_at <= victim.used_at <= self._now

    def _why_refused(self, page: NewPage) -> Write:
        is_outranked = any(not self._gives_way(victim, page) for victim in self.pages.oldest(1))
        return Write.DECLINED if is_outranked else Write.NO_ROOM


def stored_limit(sql: Sql) -> int | None:
    limit: int | None = sql.value("SELECT max_bytes FROM pool")
    return limit
