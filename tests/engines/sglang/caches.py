"""SGLang's own radix tree, cache controller, host pools and device pools, on the CPU.

Two things stand in. `Cache` makes the calls of the scheduler. The kernels that copy between device and host need an
accelerator, so plain indexing does their work.
"""

import json
from array import array
from functools import partial
from itertools import count
from unittest.mock import patch

import torch
from sglang.srt.mem_cache.allocator import PagedTokenToKVPoolAllocator
from sglang.srt.mem_cache.allocator.swa import SWATokenToKVPoolAllocator
from sglang.srt.mem_cache.base_prefix_cache import CacheRequestHandle, InsertParams, MatchPrefixParams
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool, ReqToTokenPool
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.mem_cache.unified_cache.components import ComponentType
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from sglang.srt.mem_cache.utils import get_storage_hash_str
from sglang.srt.runtime_context import SpawnRanks, publish, reset_context
from sglang.srt.server_args import ServerArgs

from kvrelay.core.hashing import digest
from tests.support.waiting import eventually

PAGE, TOKENS = 16, 4096
LAYERS, HEADS, DIM, LATENT = 3, 2, 16, 48
WINDOW = 48
BACKEND = {"backend_name": "kvrelay", "module_path": "kvrelay.sglang", "class_name": "KvRelayStorage"}
_ids = count()


class Cache:
    def __init__(self, model, pool, *, kind="mha", layout="page_first", dtype=torch.bfloat16, rank=0, **flags):
        flags = {"page_size": PAGE, "hicache_storage_backend": "dynamic", "attention_backend": "torch_native"} | flags
        arguments = ServerArgs(
            model_path=str(model),
            device="cpu",
            enable_hierarchical_cache=True,
            hicache_ratio=2,
            hicache_mem_layout=layout,
            hicache_io_backend="direct" if layout == "page_first_direct" else "kernel",
            hicache_storage_prefetch_policy="wait_complete",
            hicache_storage_backend_extra_config=json.dumps(BACKEND | {"prefetch_threshold": PAGE} | pool),
            **flags,
        )
        reset_context()
        arguments.resolve_once()
        arguments.check_server_args()
        publish(arguments, role="scheduler", ranks=SpawnRanks(world_rank=rank))
        self.allocator = _allocator(kind, dtype, flags["page_size"])
        parts = CacheInitParams(
            disable=False,
            req_to_token_pool=ReqToTokenPool(4, TOKENS, "cpu", False),
            token_to_kv_pool_allocator=self.allocator,
            page_size=flags["page_size"],
            sliding_window_size=WINDOW if kind == "swa" else None,
            tree_components=(ComponentType.FULL, ComponentType.SWA) if kind == "swa" else (ComponentType.FULL,),
        )
        self.tree = UnifiedRadixCache(parts)
        with patch("sglang.srt.mem_cache.pool_host.common._cuda_host_register"):
            self.tree.init_hicache(arguments, parts)
        self.controller = self.tree.cache_controller
        self.pools = {str(entry.name): entry for entry in self.controller.mem_pool_host.entries}
        for entry in self.pools.values():
            assert entry.host_pool.layout == layout
            entry.host_pool.backup_from_device_all_layer = partial(_to_host, entry.host_pool)

    @property
    def backend(self):
        return self.controller.storage_backend

    def counter(self, name):
        return self.backend.stats().get(f"pool_{name}_total", 0)

    @property
    def connection(self):
        return self.backend._pool.connection

    def page_name(self, tokens, block, group=0):
        key = get_storage_hash_str(RadixKey(array("q", tokens)), page_size=PAGE)[block]
        return self.connection.keys.name(group, digest(sglang=key))

    def compute(self, tokens, overflow_at=None, **namespace):
        """As if a request had ended. Gives its KV, by pool, once that is in the store."""
        slots = self._allocate(len(tokens))
        computed = {}
        for name, entry in self.pools.items():
            places = slots if name == "kv" else self.allocator.translate_loc_from_full_to_swa(slots)
            for buffer in _device_buffers(entry.device_pool):
                values = torch.randn(len(tokens), *buffer.shape[1:]).to(entry.device_pool.dtype)
                if overflow_at is not None:
                    values[overflow_at] = torch.inf
                buffer[places] = values.view(buffer.dtype)
            computed[name] = torch.stack([buffer[places] for buffer in _device_buffers(entry.device_pool)])
        self.tree.insert(InsertParams(key=RadixKey(array("q", tokens), **namespace), value=slots))
        self._run_until(lambda: not (self.tree.ongoing_write_through or self.tree.ongoing_backup))
        eventually(lambda: not self.backend.stats()["pool_saves_pending"])
        return computed

    def prefetch(self, tokens, **namespace):
        """As if a request had come. Gives how many of its tokens SGLang then has in host memory."""
        request, key = CacheRequestHandle(f"request-{next(_ids)}", 0), RadixKey(array("q", tokens), **namespace)
        root = self.tree.root_node_handle()
        self.tree.prefetch_from_storage(request, root, key.token_ids, None, [], [], **namespace)
        self.operation = self.tree.ongoing_prefetch[request].operation
        self._run_until(lambda: self.tree.check_prefetch_progress(request))
        return self.tree.match_prefix(MatchPrefixParams(key=key)).host_hit_length

    def prefetched(self, name="kv"):
        """The KV that the last prefetch brought, as `compute` gives it."""
        transfers = {str(each.name): each for each in self.operation.pool_transfers or ()}
        slots = (
            self.operation.host_indices[: self.operation.completed_tokens]
            if name == "kv"
            else transfers[name].host_indices
        )
        return torch.stack([part[where] for part, where in _host_parts(self.pools[name].host_pool, slots)])

    def close(self):
        self.tree.shutdown()

    def _allocate(self, num_tokens):
        if "swa" not in self.pools:
            return self.allocator.alloc(num_tokens)
        slots = self.allocator.full_attn_allocator.alloc(num_tokens)
        self.allocator.set_full_to_swa_mapping(slots, self.allocator.swa_attn_allocator.alloc(num_tokens))
        return slots

    def _run_until(self, condition):
        def step():
            self.tree.flush_pending_backups()
            self.tree.check_hicache_events()
            return condition()

        eventually(step)


def _allocator(kind, dtype, page):
    shared = {"size": TOKENS, "page_size": page, "dtype": dtype, "device": "cpu"}
    heads = {"head_num": HEADS, "head_dim": DIM, "enable_memory_saver": False}
    if kind == "swa":
        layers = {"swa_attention_layer_ids": [0, 1, 3, 4], "full_attention_layer_ids": [2, 5]}
        pool = SWAKVPool(size_swa=TOKENS, **layers, **heads, **shared)
        return SWATokenToKVPoolAllocator(size_swa=TOKENS, kvcache=pool, need_sort=False, **shared)
    if kind == "mla":
        latent = {"kv_lora_rank": LATENT - DIM, "qk_rope_head_dim": DIM, "enable_memory_saver": False}
        pool = MLATokenToKVPool(layer_num=LAYERS, **latent, **shared)
    else:
        pool = MHATokenToKVPool(
            layer_num=LAYERS, v_head_dim=2 * DIM if kind == "wide values" else DIM, **heads, **shared
        )
    return PagedTokenToKVPoolAllocator(kvcache=pool, need_sort=False, **shared)


def _device_buffers(pool):
    """Each is [token, head, dim]."""
    return pool.kv_buffer if isinstance(pool, MLATokenToKVPool) else [*pool.k_buffer, *pool.v_buffer]


def _host_parts(host, slots):
    """For each of `_device_buffers`, a tensor of the host pool and the index of these tokens in it."""
    pages, offsets = slots // host.page_size, slots % host.page_size
    for half in host.kv_buffer if hasattr(host, "head_num") else [host.kv_buffer]:
        for layer in range(host.layer_num):
            where = {
                "layer_first": (layer, slots),
                "page_first": (slots, layer),
                "page_first_direct": (pages, layer, offsets),
                "page_head": (pages, slice(None), offsets, layer),
            }
            yield half, where[host.layout]


def _to_host(host, device_pool, host_indices, device_indices, io_backend):
    for (part, where), buffer in zip(_host_parts(host, host_indices), _device_buffers(device_pool), strict=True):
        part[where] = buffer[device_indices]
