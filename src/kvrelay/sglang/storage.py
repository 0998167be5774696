"""Translates the calls of SGLang's cache controller into those of the pool."""

import logging
import time
from collections.abc import Sequence
from typing import Any, NoReturn

from sglang.srt.mem_cache.hicache_storage import HiCacheStorage, PoolHitPolicy, PoolTransferResult
from torch import Tensor

from kvrelay.config.load import load_pool_settings
from kvrelay.connector import PageRef
from kvrelay.core.hashing import digest
from kvrelay.errors import ConfigError
from kvrelay.sglang.blocking import BlockingPool, with_window
from kvrelay.sglang.host_pools import FULL, view_pools
from kvrelay.sglang.identity import check_settings, fingerprint
from kvrelay.sglang.weight_updates import weight_updates

log = logging.getLogger(__name__)

_SGLANGS_KEYS = ("backend_name", "module_path", "class_name", "interface_v1", "file_storage_path")


class KvRelayStorage(HiCacheStorage):
    """A backend sees neither tokens nor the device. So its pages are SGLang's alone, and are checked in host memory."""

    def __init__(self, config: Any, options: object = None) -> None:
        extra = config.extra_config
        self._settings = load_pool_settings({key: extra[key] for key in extra if key not in _SGLANGS_KEYS})
        extra["interface_v1"] = 1  # the controller reads this next, to choose the calls that name host pages
        check_settings()
        weight_updates.watch()
        self._ranks = config
        self._host_pools: dict[str, Any] = {}
        self._groups: dict[str, tuple[int, ...]] = {}
        self._pool: BlockingPool | None = None
        self._last_saved, self._begun_at = "", 0.0

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        self._host_pools[FULL] = mem_pool_host

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: str) -> None:
        if self._pool is not None:
            raise ConfigError(f"SGLang's {host_pool_name} host pool is not supported")
        self._host_pools[str(host_pool_name)] = host_pool

    def on_host_pools_registered(self) -> None:
        viewed = view_pools(self._host_pools)
        self._groups = dict(viewed.groups)
        self._pool = BlockingPool(self._settings, viewed.layout, fingerprint(self._ranks, self._host_pools))
        log.info("kvrelay's pool: %s", self._pool.connection.description)

    def batch_exists(self, keys: Sequence[str], extra_info: Any = None) -> int:
        return int(self.batch_exists_v2(keys).kv_hit_pages)

    def batch_exists_v2(self, keys: Sequence[str], pool_transfers: Any = None, extra_info: Any = None) -> Any:
        if (pool := self._usable()) is None:
            return PoolTransferResult(0, {}, [])
        trailing = {name: 0 for name in self._groups if name != FULL}  # a pool that is not asked for needs no pages
        for transfer in pool_transfers or ():
            is_trailing = transfer.hit_policy == PoolHitPolicy.TRAILING_PAGES
            trailing[str(transfer.name)] = max(1, len(transfer.keys or ())) if is_trailing else len(keys)
        spec = pool.spec
        for name, blocks in trailing.items():
            spec = with_window(spec, self._groups[name], blocks)
        ends = pool.look_up(_hashes(keys), spec)
        longest = max(ends, default=0)
        hits = {transfer.name: longest for transfer in pool_transfers or () if longest}
        return PoolTransferResult(longest, hits, ends if pool_transfers else None)

    def batch_get_v1(self, keys: Sequence[str], host_indices: Tensor, extra_info: Any = None) -> list[bool]:
        arrived = self._get(FULL, keys, host_indices)
        self._renew(keys, extra_info)
        return arrived

    def batch_set_v1(self, keys: Sequence[str], host_indices: Tensor, extra_info: Any = None) -> list[bool]:
        taken = self._set(FULL, keys, host_indices, _prefix(extra_info))
        self._renew(keys, extra_info)
        return taken

    def batch_get_v2(self, transfers: Sequence[Any], extra_info: Any = None) -> dict[str, list[bool]]:
        return {each.name: self._get(str(each.name), each.keys or (), each.host_indices) for each in transfers}

    def batch_set_v2(self, transfers: Sequence[Any], extra_info: Any = None) -> dict[str, list[bool]]:
        prefix = _prefix(extra_info)
        return {each.name: self._set(str(each.name), each.keys or (), each.host_indices, prefix) for each in transfers}

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    def clear(self) -> NoReturn:
        """SGLang would otherwise report that it has been done."""
        raise NotImplementedError("other servers share the pool, so one of them cannot clear it")

    def close(self) -> None:
        pool, self._pool = self._pool, None
        if pool is not None:
            pool.close()

    def stats(self) -> dict[str, float]:
        """The pool's counters, under the names that our own server gives them."""
        return self._pool.stats() if self._pool else {}

    def _by_value(self, *arguments: object, **options: object) -> NoReturn:
        raise NotImplementedError("pages are checked where they lie in the host pool, so they cannot pass by value")

    get = set = batch_get = batch_set = _by_value

    def _usable(self) -> BlockingPool | None:
        return None if weight_updates.happened else self._pool

    def _get(self, name: str, keys: Sequence[str], host_indices: Tensor) -> list[bool]:
        if not keys or (pool := self._usable()) is None:
            return [False] * len(keys)
        blocks = self._pages(name, keys, host_indices)
        arrived = pool.load([page for block in blocks for page in block])
        return [arrived.issuperset(block) and not weight_updates.happened for block in blocks]

    def _set(self, name: str, keys: Sequence[str], host_indices: Tensor, prefix: Sequence[str]) -> list[bool]:
        if not keys or (pool := self._usable()) is None:
            return [False] * len(keys)
        if not prefix or prefix[-1] != self._last_saved:  # a long prompt comes in batches, and must not evict its head
            self._begun_at = time.monotonic()
        if name == FULL:
            self._last_saved = keys[-1]
        blocks = self._pages(name, keys, host_indices, len(prefix))
        return [pool.save([page for block in blocks for page in block], self._begun_at)] * len(keys)

    def _renew(self, keys: Sequence[str], extra_info: Any) -> None:
        if pool := self._usable():
            pool.renew(_hashes([*_prefix(extra_info), *keys]))

    def _pages(self, name: str, keys: Sequence[str], host_indices: Tensor, first_block: int = 0) -> list[list[PageRef]]:
        """For each key. SGLang gives the place of every token."""
        size = self._host_pools[name].page_size
        pages = (host_indices[::size] // size).tolist()
        return [
            [PageRef(group, block, block_hash, page) for group in self._groups[name]]
            for block, (block_hash, page) in enumerate(zip(_hashes(keys), pages, strict=True), first_block)
        ]


def _prefix(extra_info: Any) -> Sequence[str]:
    """The keys before those of a call. SGLang gives them only with `hicache_storage_pass_prefix_keys`."""
    return getattr(extra_info, "prefix_keys", None) or ()


def _hashes(keys: Sequence[str]) -> list[bytes]:
    return [digest(sglang=key) for key in keys]
