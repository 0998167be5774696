"""Deletes a tenant's pages, so that a save which was under way on any server does not bring them back.

A deletion leaves two marks in the pool: one says that the tenant was deleted, and one names the second. Only the master
is needed to look for them, so a frozen peer holds up no save.
"""

import ctypes
import math
import time
from collections.abc import Sequence
from itertools import compress

from kvrelay.pool.inspection import Deletion
from kvrelay.pool.keys import TENANT_MARK
from kvrelay.pool.stores.base import PageWrite, StoreError
from kvrelay.pool.stores.mooncake.codes import checked
from kvrelay.pool.stores.mooncake.member import Member

_REMEMBERED_SECONDS = 3600
_CLOCK_SKEW_SECONDS = 2
_ROOM_SECONDS, _RETRY_PAUSE_SECONDS = 3.0, 0.05
_CONTENT = ctypes.create_string_buffer(1)
"""Never freed, since a put that failed may read it later."""
_NOTES = (
    "Mooncake frees the pages' memory, and does not overwrite it.",
    "Any pages that were stored by version 0.1, or by an engine that does not pass the salt on, were left.",
)


class Deletions:
    def __init__(self, member: Member) -> None:
        self._library, self._store = member.library, member.store
        if member.config.protocol == "rdma":
            self._store.register_buffer(ctypes.addressof(_CONTENT), len(_CONTENT))

    def delete(self, tenant: str) -> Deletion:
        """The marks come first. A writer looks for them after its put, so either we or it removes the page."""
        second = int(time.time())
        is_marked = self._put([_mark(tenant), _mark(tenant, second)])
        if (count := self._store.remove_by_regex(f"{TENANT_MARK}{tenant}$", True)) < 0:
            raise StoreError(f"the master did not say that it had removed the pages (error {count})")
        if not is_marked:
            raise StoreError("the pages were removed, but there is no room to tell the saves under way; try again")
        time.sleep(min(1, max(0, second + 1 - time.time())))  # so that the caller's next request is stored
        return Deletion(deleted_pages=count, notes=list(_NOTES))

    def covering(self, pages: Sequence[PageWrite]) -> set[str]:
        """The keys of those whose request began before its tenant was deleted."""
        tenants = list({page.tenant for page in pages if page.tenant})
        covered: set[str] = set()
        for tenant in compress(tenants, self._exist([_mark(tenant) for tenant in tenants])):
            begun = {page.key: _unix_second(page.begun_at) for page in pages if page.tenant == tenant}
            deleted = self._last_deletion(tenant, min(begun.values()))
            covered.update(key for key, second in begun.items() if second <= deleted)
        return covered

    def _last_deletion(self, tenant: str, since: int) -> float:
        now = int(time.time())
        seconds = range(max(since, now - _REMEMBERED_SECONDS), now + _CLOCK_SKEW_SECONDS + 1)
        return max(compress(seconds, self._exist([_mark(tenant, second) for second in seconds])), default=-math.inf)

    def _put(self, keys: list[str]) -> bool:
        placement, deadline = self._library.ReplicateConfig(), time.monotonic() + _ROOM_SECONDS
        placement.soft_pin_action = self._library.SoftPinAction.ENABLE
        placement.soft_pin_ttl_ms = 1000 * _REMEMBERED_SECONDS
        while True:
            checked(
                self._store.batch_put_from(keys, [ctypes.addressof(_CONTENT)] * len(keys), [1] * len(keys), placement)
            )
            if (is_done := all(self._exist(keys))) or time.monotonic() > deadline:
                return is_done
            time.sleep(_RETRY_PAUSE_SECONDS)

    def _exist(self, keys: list[str]) -> list[bool]:
        return [code == 1 for code in checked(self._store.batch_is_exist(keys))] if keys else []


def _mark(tenant: str, second: int | None = None) -> str:
    return f"kvrelay-deleted-{tenant}" if second is None else f"kvrelay-deleted-{tenant}-{second}"


def _unix_second(monotonic: float | None) -> int:
    return int(time.time() - (0 if monotonic is None else time.monotonic() - monotonic))
