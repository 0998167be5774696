"""The KV cache's memory, and how much of it there is."""

from array import array
from collections.abc import Sequence
from itertools import compress

import psutil
import torch

from kvrelay.config.settings import KvCacheConfig
from kvrelay.connector.values import Region
from kvrelay.core.layout import CacheSpec, PageRef
from kvrelay.core.step import Chunk, Draw, PageCopy, StatePages
from kvrelay.errors import ConfigError
from kvrelay.kernels import huge_pages
from kvrelay.kernels.finite import vet_pages
from kvrelay.kernels.paged import paged_layers, upload
from kvrelay.system.memory import available_memory, memory_limit
from kvrelay.system.sizes import GIB, format_size

_DEFAULT_CPU_BYTES = 2 * GIB
_DEFAULT_MAX_PAGES = 1 << 17
"""A tiny model would otherwise get millions of pages, whose accounts outweigh them."""


class KvMemory:
    """Page-major, so that a page is one copy. After the last page comes a scratch page, for padding to write to."""

    def __init__(self, spec: CacheSpec, num_pages: int, device: torch.device) -> None:
        self.spec = spec
        self.num_pages = num_pages
        try:
            self.pages = _allocate(num_pages + 1, spec.page_stride_bytes, device)
        except (RuntimeError, MemoryError) as error:
            size = format_size(num_pages * spec.page_stride_bytes)
            raise ConfigError(f"no memory for a KV cache of {size}; lower kv_cache_config.max_tokens") from error
        self.pages[num_pages].zero_()
        self.layers = paged_layers(spec.without_state, self.pages)

    def region(self) -> Region:
        tensor = self.pages[: self.num_pages, : self.spec.page_bytes]
        return Region(tensor.data_ptr(), self.spec.page_stride_bytes, self.num_pages, tensor)

    def clear(self, pages: list[int]) -> None:
        if pages:
            self.pages.view(torch.int64).index_fill_(0, upload(torch.tensor(pages), self.pages.device), 0)

    def copy(self, copy: PageCopy) -> None:
        """The source's later slots are another prompt's, so they stay behind."""
        slot_bytes = self.spec.shape_of(copy.group).head_dim * self.spec.item_bytes
        slots = self.pages[:, : self.spec.kv_bytes].unflatten(1, (-1, self.spec.tokens_per_block, slot_bytes))
        self.pages[copy.target].zero_()
        slots[copy.target, :, : copy.num_tokens] = slots[copy.source, :, : copy.num_tokens]

    def finite(self, refs: Sequence[PageRef]) -> list[PageRef]:
        """Those of some loaded pages that may be used. It waits for the device."""
        return list(compress(refs, vet_pages(self.spec, self.pages, refs).tolist())) if refs else []

    def scratch_chunk(self, num_tokens: int = 1, start: int = 0, draws: tuple[Draw, ...] = ()) -> Chunk:
        """Work that touches no request's pages."""
        pages = array("i", [self.num_pages]) * self.spec.blocks_for(start + num_tokens)
        state = array("i", [self.num_pages]) * len(self.spec.state_groups)
        return Chunk(
            -1,
            start,
            array("i", [0]) * num_tokens,
            (pages,) * len(self.spec.attention_groups),
            draws,
            next_token=None if draws else 0,
            state=StatePages(state, state) if state else None,
        )


def _allocate(pages: int, stride: int, device: torch.device) -> torch.Tensor:
    if device.type == "cpu":
        return huge_pages.empty_bytes(pages * stride).view(pages, stride)
    return torch.empty((pages, stride), dtype=torch.uint8, device=device)


def count_pages(config: KvCacheConfig, spec: CacheSpec, device: torch.device, sharers: int) -> int:
    """The smallest limit wins. On a GPU, call this once the largest step has taken its working memory."""
    free = (torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else available_memory()) // sharers
    limits = [int(free * config.free_gpu_memory_fraction) // spec.page_stride_bytes]
    if config.max_tokens:
        limits.append(spec.pages_for(config.max_tokens))
    if config.max_gpu_total_bytes:
        limits.append(config.max_gpu_total_bytes // spec.page_bytes)
    if len(limits) == 1:
        limits.append(_DEFAULT_MAX_PAGES)
        if device.type == "cpu":
            limits.append(min(_DEFAULT_CPU_BYTES, free // 4) // spec.page_stride_bytes)
    if config.gpu_memory_utilization:
        limits.append(_room_within(config.gpu_memory_utilization, device, sharers) // spec.page_stride_bytes)
    if min(limits) < len(spec.groups):
        block = format_size(len(spec.groups) * spec.page_stride_bytes)
        raise ConfigError(f"kv_cache_config leaves no room for even one block, of {block}; {format_size(free)} is free")
    return min(limits)


def _room_within(share: float, device: torch.device, sharers: int) -> int:
    """The bytes that this process may still take, if the server is to hold `share` of the device's whole memory."""
    if device.type == "cuda":
        total, held = torch.cuda.mem_get_info(device)[1], torch.cuda.memory_reserved(device)
    else:
        total, held = memory_limit(), psutil.Process().memory_info().rss
    allowed = int(share * total) // sharers
    if held >= allowed:
        sizes = f"allows {format_size(allowed)}, but the model already takes {format_size(held)}"
        raise ConfigError(f"gpu_memory_utilization of {share} {sizes}")
    return allowed - held
