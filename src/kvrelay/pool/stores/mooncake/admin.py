"""A Mooncake pool as its operator sees it."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from kvrelay.errors import ConfigError
from kvrelay.pool.config import MooncakeStoreConfig
from kvrelay.pool.inspection import Deletion, ModelPages, Page, Status, key_prefix
from kvrelay.pool.keys import FORMAT_VERSION, TENANT_MARK
from kvrelay.pool.stores.base import StoreError
from kvrelay.pool.stores.mooncake.client_config import render, wait_for_master
from kvrelay.pool.stores.mooncake.codes import NOT_FOUND
from kvrelay.pool.stores.mooncake.deletions import Deletions
from kvrelay.pool.stores.mooncake.master_http import MasterHttp
from kvrelay.pool.stores.mooncake.member import Member

_OURS = f"kv{FORMAT_VERSION}-"
_MASTER_SECONDS, _HTTP_SECONDS = 1.0, 30.0
_RPC_MS = 30_000
_MAX_FAILED_READS = 64
_failed_reads: list[Page] = []
"""Never freed, since a read that failed may write to its buffer later."""


class MooncakeAdmin:
    def __init__(self, config: MooncakeStoreConfig) -> None:
        self._config = config.model_copy(update={"master_timeout": _MASTER_SECONDS})
        self._manifest = wait_for_master(self._config)

    def status(self) -> Status:
        keys = self._keys()
        counts = Counter(map(key_prefix, keys))
        segments = self._http().list_segments()
        return Status(
            store="mooncake",
            pages=counts.total(),
            used_bytes=sum(segment.allocator_used_bytes for segment in segments),
            max_bytes=sum(segment.allocator_capacity_bytes for segment in segments),
            members=len(segments),
            models=[ModelPages(key_prefix=prefix, pages=pages) for prefix, pages in sorted(counts.items())],
            salts=len({key.partition(TENANT_MARK)[2] for key in keys} - {""}),
            notes=["Mooncake records no ages or pins. Only members that lend memory are counted."],
        )

    def read_pages(self) -> Iterator[tuple[str, Page | None]]:
        keys = self._keys()
        with self._member() as member:
            store = member.store
            for key in keys:
                if (size := store.get_size(key)) <= 0:
                    if store.batch_is_exist([key])[0] < -800:
                        raise StoreError("the master no longer answers")
                    continue  # it was evicted, or is still being written
                page = np.empty(size, np.uint8)
                [code] = store.batch_get_into([key], [page.ctypes.data], [size])
                if code == size:
                    yield key, page
                elif code != NOT_FOUND:
                    _failed_reads.append(page)
                    if len(_failed_reads) > _MAX_FAILED_READS:
                        raise StoreError(f"more than {_MAX_FAILED_READS} pages cannot be read (error {code})")
                    yield key, None

    def delete_all(self) -> Deletion:
        with self._member() as member:
            if (count := member.store.remove_by_regex(f"^{_OURS}", True)) < 0:
                raise StoreError(f"the master did not remove the pages (error {count})")
        return Deletion(deleted_pages=count, notes=["Mooncake frees the pages' memory, and does not overwrite it."])

    def delete_tenant(self, tenant: str) -> Deletion:
        with self._member() as member:
            return Deletions(member).delete(tenant)

    def _keys(self) -> list[str]:
        return [key for key in self._http().list_keys() if key.startswith(_OURS)]

    def _http(self) -> MasterHttp:
        manifest = self._manifest
        if manifest.metrics_port is None:
            raise ConfigError("listing a Mooncake pool needs the master's HTTP port; name the pool as file://MANIFEST")
        return MasterHttp(manifest.master_server_address, manifest.metrics_host, manifest.metrics_port, _HTTP_SECONDS)

    @contextmanager
    def _member(self) -> Iterator[Member]:
        # A removal scans every key, which in a large pool takes longer than the second that a server waits.
        os.environ.setdefault("MC_RPC_TIMEOUT_MS", str(_RPC_MS))
        config = self._config.model_copy(update={"segment_size": 0})
        member = Member(render(config, self._manifest).model_copy(update={"global_segment_size": 0}))
        try:
            yield member
        finally:
            member.close(in_use=False)
