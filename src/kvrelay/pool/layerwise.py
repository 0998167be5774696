"""Copies a prefix a few layers at a time, ahead of the step that reads it.

A *stage* is a run of layers. Its part of a page is one *piece* for each KV head.
"""

import logging
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from typing import Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from kvrelay.connector import CacheSpec, KvCacheLayout, PageRef
from kvrelay.core.layout import ceil_div

log = logging.getLogger(__name__)

Addresses = NDArray[np.int64]
Wait = Callable[[], object]

_EDGE_SHARE = 10
"""The first stage and the last have at least one layer in this many."""


@runtime_checkable
class PieceMover(Protocol):
    def queue_pieces(self, targets: Addresses, sources: Addresses, sizes: Addresses) -> Wait:
        """Copy behind the model's work so far. Gives a call that makes the model's further work wait for these copies.

        Neither waits for the device. A later `load` of these pages checks them once they are whole.
        """
        ...


def plan_stages(spec: CacheSpec, least_piece_bytes: int = 0) -> tuple[int, ...]:
    """The first layer of each stage, or nothing if the model cannot be loaded in stages.

    Nothing hides the first stage's copy or the last one's compute, so those two are about half as long as the others.
    """
    layers = sorted(layer for group in spec.groups for layer in group.layers)
    count = len(layers)
    edge = max(ceil_div(count, _EDGE_SHARE), ceil_div(least_piece_bytes * count, spec.head_bytes))
    middle = count - 2 * edge
    if middle < 0 or spec.state_groups:  # recurrent layers read their state without a call to attention
        return ()
    parts = ceil_div(middle, 2 * edge)
    firsts = [0, *(edge + middle * part // parts for part in range(parts)), count - edge]
    return tuple(layers[first] for first in firsts)


def _pieces(spec: CacheSpec, stages: Sequence[int]) -> tuple[Addresses, Addresses]:
    """Offsets within a page and sizes, both [stage, group, KV head]. The last stage takes padding and checksums too."""
    shapes = [spec.shape_of(group) for group in range(len(spec.groups))]
    edges = np.zeros((len(stages) + 1, len(shapes), spec.num_kv_heads * max(shapes).kv_heads), np.int64)
    for index, (group, shape) in enumerate(zip(spec.groups, shapes, strict=True)):
        heads, layer_bytes = (
            spec.num_kv_heads * shape.kv_heads,
            2 * spec.tokens_per_block * shape.head_dim * spec.item_bytes,
        )
        within = [*(bisect_left(group.layers, first) * layer_bytes for first in stages), spec.kv_bytes // heads]
        edges[:, index, :heads] = np.add.outer(within, np.arange(heads) * within[-1])
        edges[-1, index, heads - 1] = spec.page_bytes
    return edges[:-1], np.diff(edges, axis=0)


class LayerwiseCopy:
    """Lives on the engine's thread, and copies one load at a time.

    A step is only ever made to wait for copies that are queued, from memory on this host. So no store or peer can
    hold it up.
    """

    def __init__(self, layout: KvCacheLayout, mover: PieceMover, stages: Sequence[int]) -> None:
        self._region, self._mover, self._stages = layout.region, mover, stages
        self._offsets, self._sizes = _pieces(layout.spec, stages)
        self._pages: Addresses | None = None
        """Three rows: each page's group, its target and its source."""
        self._waits: list[Wait] = []
        self._num_awaited = 0
        self._has_failed = False

    @property
    def is_under_way(self) -> bool:
        return self._pages is not None

    def begin(self, refs: Sequence[PageRef], sources: Sequence[int]) -> None:
        assert not self.is_under_way
        self._pages = np.array([[ref.group for ref in refs], [ref.page for ref in refs], sources], np.int64)
        self._pages[1] = self._region.address + self._pages[1] * self._region.stride_bytes
        self._waits, self._num_awaited, self._has_failed = [], 0, False
        self._queue_next()

    def wait_for(self, layer: int) -> None:
        """Have the model's further work wait for this layer's stage. The next is queued first, to fill the link."""
        while self.is_under_way and self._num_awaited < bisect_right(self._stages, layer):
            self._queue_next()
            self._waits[self._num_awaited]()
            self._num_awaited += 1

    def wait_for_all(self) -> None:
        self.wait_for(self._stages[-1])

    def end(self) -> bool:
        """Gives whether the model has waited for every byte. If not, no checksum can vouch for what it read."""
        self.wait_for_all()
        self._pages = None
        return not self._has_failed

    def _queue_next(self) -> None:
        assert self._pages is not None
        if (stage := len(self._waits)) == len(self._stages):
            return
        groups, targets, sources = self._pages
        offsets, sizes = self._offsets[stage, groups], self._sizes[stage, groups]
        wanted = sizes > 0
        try:
            pieces = (targets[:, None] + offsets)[wanted], (sources[:, None] + offsets)[wanted], sizes[wanted]
            self._waits.append(self._mover.queue_pieces(*pieces))
        except Exception:  # it must cost the hit, and not the engine
            log.exception("a load failed")
            self._waits.append(lambda: None)
            self._has_failed = True
