"""Mooncake Store as the pool's store. It stays the index, allocator and evictor, even for pages read in place."""

from collections.abc import Iterable, Sequence
from itertools import compress
from typing import Any, TypeVar

from kvrelay.core.eviction import Priority
from kvrelay.errors import ConfigError
from kvrelay.pool.config import MooncakeStoreConfig
from kvrelay.pool.inspection import Deletion
from kvrelay.pool.keys import TENANT_MARK, plain_key
from kvrelay.pool.memory import Pinner
from kvrelay.pool.stores.base import Location, Mapped, PageWrite, Read, Write, is_kept, keep_as_asked
from kvrelay.pool.stores.mooncake.codes import (
    BAD_PARAMETER,
    EXISTS,
    LEASE_EXPIRED,
    MASTER_ERRORS,
    NO_SPACE,
    NOT_FOUND,
    NOT_READY,
    checked,
)
from kvrelay.pool.stores.mooncake.deletions import Deletions
from kvrelay.pool.stores.mooncake.kept import KeptPages
from kvrelay.pool.stores.mooncake.leases import Leases
from kvrelay.pool.stores.mooncake.manifest import Manifest
from kvrelay.pool.stores.mooncake.member import Member
from kvrelay.pool.stores.mooncake.segments import LocalSegments

T = TypeVar("T")

_READS = {
    # The bytes did arrive, and the checksum will tell whether the page was replaced meanwhile.
    LEASE_EXPIRED: Read.DONE,
    BAD_PARAMETER: Read.WRONG_SIZE,
    **dict.fromkeys([NOT_READY, NOT_FOUND, *MASTER_ERRORS], Read.MISSING),
}
_WRITES = {0: Write.DONE, EXISTS: Write.DONE, NO_SPACE: Write.NO_ROOM}


class MooncakeStore:
    def __init__(
        self,
        member: Member,
        config: MooncakeStoreConfig,
        manifest: Manifest,
        pinner: Pinner,
        *,
        has_groups: bool,
        max_kept_pages: int = 0,
    ) -> None:
        self._member, self._store, self._config = member, member.store, config
        self._groups_blocks = config.group_blocks and has_groups
        own_segment = member.config.local_hostname if member.segment else None
        self._home = manifest.master_segment or own_segment
        reads_directly = config.direct_reads and config.loads
        self._local_segments = LocalSegments(manifest.master_server_address, pinner) if reads_directly else None
        self._deletions = Deletions(member)
        self._kept, self.leases = KeptPages(max_kept_pages), Leases()
        self.leases.renew(self._kept.keys, self.contains)

    def contains(self, keys: Sequence[str]) -> list[bool]:
        found = [code == 1 for code in checked(self._store.batch_is_exist(list(keys)))]
        if not all(found) and (plain := _plain_keys(keys, found)):
            _fill(found, plain, self.contains([*plain.values()]))
        return found

    def locate(self, keys: Sequence[str]) -> list[Location | None]:
        replicas = self._store.batch_get_replica_desc(list(keys))
        places = [self._best(replicas.get(key, ())) for key in keys]
        if not all(places) and (plain := _plain_keys(keys, places)):
            _fill(places, plain, self.locate([*plain.values()]))
        return places

    def find_mapped(self, keys: Sequence[str], size: int) -> Mapped:
        """Each attribute of a replica is a call into the library, so none is read twice."""
        mappings = self._local_segments.by_endpoint if self._local_segments else {}
        replicas, addresses = self._store.batch_get_replica_desc(list(keys)) if mappings else {}, [0] * len(keys)
        for index, key in enumerate(keys):
            for replica in replicas.get(key, ()):
                place = replica.get_memory_descriptor().buffer_descriptor if replica.is_memory_replica() else None
                if place and (mapping := mappings.get(place.transport_endpoint)) and place.size == size:
                    addresses[index] = mapping.address_of(place.buffer_address, size) or 0
        return Mapped(addresses, mappings)

    def read(self, keys: Sequence[str], addresses: Sequence[int], size: int) -> list[Read]:
        assert len(set(keys)) == len(keys), "Mooncake fills only one buffer for a key that comes twice"
        codes = self._store.batch_get_into(list(keys), list(addresses), [size] * len(keys))
        results = [_read_result(code, size) for code in codes]
        if plain := _plain_keys(keys, (code != NOT_FOUND for code in codes)):
            _fill(results, plain, self.read([*plain.values()], [addresses[index] for index in plain], size))
        return results

    def write(self, pages: Sequence[PageWrite], size: int) -> list[Write]:
        deleted = self._deletions.covering(pages)
        wanted = [page for page in pages if page.key not in deleted]
        results = self._write(wanted, size) if wanted or not pages else {}
        if deleted_meanwhile := self._deletions.covering(wanted):
            self.remove(list(deleted_meanwhile))
        results |= dict.fromkeys(deleted | deleted_meanwhile, Write.DECLINED)
        keep_as_asked(self, (page for page in pages if results[page.key] is Write.DONE))
        return [results[page.key] for page in pages]

    def keep(self, keys: Sequence[str], priority: Priority) -> None:
        if is_kept(priority):
            self._kept.add(keys, priority)

    def delete_pages(self, keys: Sequence[str]) -> Deletion:
        """A page that is being written is not stored yet, and so is left."""
        stored = list(compress(keys, self.contains(keys))) if keys else []
        if stored:
            self.remove(stored)
        return Deletion(deleted_pages=len(stored))

    def delete_tenant(self, tenant: str) -> Deletion:
        return self._deletions.delete(tenant)

    def remove(self, keys: Sequence[str]) -> None:
        names = list({*keys, *map(plain_key, keys)})
        checked(self._store.batch_remove(names, True))  # by force: our own lookup has just leased them

    def register(self, address: int, size: int) -> None:
        if self._member.config.protocol == "rdma" and (code := self._store.register_buffer(address, size)) != 0:
            raise ConfigError(f"Mooncake cannot register {size} bytes for RDMA (error {code})")

    def close(self, *, in_use: bool) -> None:
        if self._local_segments:
            self._local_segments.close()
        self._member.close(in_use=not self.leases.close() or in_use)

    def _write(self, pages: Sequence[PageWrite], size: int) -> dict[str, Write]:
        unique = {page.key: page for page in pages}
        results = self._put(list(unique.values()), size)
        if absent := self._lease(results):
            again = self._put([unique[key] for key in absent], size)
            results |= again | dict.fromkeys(self._lease(again), Write.UNFINISHED)
        if self._member.ledger:
            stored = self._store.batch_get_replica_desc(_done(results))
            self._member.ledger.count(place.transport_endpoint for page in stored.values() for place in _places(page))
        return results

    def _put(self, pages: Sequence[PageWrite], size: int) -> dict[str, Write]:
        keys, addresses = [page.key for page in pages], [page.address for page in pages]
        codes = checked(self._store.batch_put_from(keys, addresses, [size] * len(keys), self._placement(pages)))
        return {key: _WRITES.get(code, Write.FAILED) for key, code in zip(keys, codes, strict=True)}

    def _lease(self, results: dict[str, Write]) -> list[str]:
        """A put grants no lease, so a busy pool would make room for a prompt's tail by evicting its new head.

        Gives the keys that are not there: this came too late, or another writer has begun them, which a put calls
        a success.
        """
        keys = _done(results)
        codes = self._store.batch_is_exist(keys) if keys else []
        return [key for key, code in zip(keys, codes, strict=True) if code in (0, NOT_READY)]

    def _placement(self, pages: Sequence[PageWrite]) -> Any:
        library, config = self._member.library, self._config
        placement = library.ReplicateConfig()
        placement.replica_num = config.replica_num
        if self._home:
            placement.preferred_segment = self._home
        if self._groups_blocks:
            placement.group_ids = [page.block_id for page in pages]
        if config.soft_pin_ttl_ms:
            placement.soft_pin_action = library.SoftPinAction.ENABLE
            placement.soft_pin_ttl_ms = config.soft_pin_ttl_ms
        return placement

    def _best(self, replicas: Sequence[Any]) -> Location | None:
        """A replica on this host if there is one, or else the one that a get would take: our own, or the first."""
        places, mappings = _places(replicas), self._local_segments.by_endpoint if self._local_segments else {}
        for place in places:
            mapping = mappings.get(place.transport_endpoint)
            if mapping and (address := mapping.address_of(place.buffer_address, place.size)):
                return Location(place.size, place.transport_endpoint, address, mapping)
        own = self._member.segment.endpoint if self._member.segment else None
        place = min(places, key=lambda place: place.transport_endpoint != own, default=None)
        return Location(place.size, place.transport_endpoint) if place else None


def _done(results: dict[str, Write]) -> list[str]:
    return [key for key, result in results.items() if result is Write.DONE]


def _places(replicas: Sequence[Any]) -> list[Any]:
    return [replica.get_memory_descriptor().buffer_descriptor for replica in replicas if replica.is_memory_replica()]


def _plain_keys(keys: Sequence[str], found: Iterable[object]) -> dict[int, str]:
    """By index, for those that were not found and name a tenant. Version 0.1 stored such pages without that."""
    missing = (index for index, each in enumerate(found) if not each)
    return {index: plain_key(keys[index]) for index in missing if TENANT_MARK in keys[index]}


def _fill(results: list[T], indices: Iterable[int], values: list[T]) -> None:
    for index, value in zip(indices, values, strict=True):
        results[index] = value


def _read_result(code: int, size: int) -> Read:
    if code >= 0:
        return Read.DONE if code == size else Read.WRONG_SIZE
    return _READS.get(code, Read.FAILED)
