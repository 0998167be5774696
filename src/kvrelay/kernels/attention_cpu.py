"""Paged attention on the CPU, by the C kernel where there is one."""

import ctypes
from array import array
from collections.abc import Iterator, Sequence
from itertools import chain

import torch
from torch import Tensor

from kvrelay.core.layout import ceil_div
from kvrelay.kernels import native
from kvrelay.kernels.attention_torch import TorchAttention
from kvrelay.kernels.paged import FlatBatch, PagedLayer, Scoring, Span

_TASK_TOKENS = 64
"""Of one span, that a thread takes at a time. They share the cost of fetching each key."""
_POINTERS = ("out", "memory", "q", "k", "v", "sinks", "spans", "tables", "overflowed")
_NUMBERS = (
    *("num_spans", "num_groups", "page_stride", "head_stride", "tokens_per_block", "window"),
    *("heads", "kv_heads", "dim", "type", "table_rows", "num_pages", "threads"),
)


class _Call(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in _POINTERS),
        *((name, ctypes.c_int64) for name in _NUMBERS),
        *((name, ctypes.c_float) for name in ("scale", "softcap")),
    )


class CpuAttention:
    def __init__(self, batch: FlatBatch) -> None:
        self._library = native.library()
        self._in_torch = TorchAttention(batch)
        self._tables, self._overflowed = batch.tables.contiguous(), batch.overflowed
        self._tasks = array("q", chain.from_iterable(_cut(batch.spans)))

    def __call__(self, layer: PagedLayer, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        _, heads, dim = q.shape
        if self._library is None or dim % native.LANES or not q.dtype == k.dtype == v.dtype == layer.memory.dtype:
            return self._in_torch(layer, q, k, v, scoring)
        out = torch.empty_like(q)
        item_bytes = q.itemsize
        sinks = None if scoring.sinks is None else scoring.sinks.float().contiguous()
        call = _Call(
            out=out.data_ptr(),
            memory=layer.memory.data_ptr(),
            q=q.data_ptr(),
            k=k.data_ptr(),
            v=v.data_ptr(),
            sinks=None if sinks is None else sinks.data_ptr(),
            spans=self._tasks.buffer_info()[0],
            tables=self._tables.data_ptr() + layer.group * self._tables.itemsize,
            overflowed=self._overflowed.data_ptr(),
            num_spans=len(self._tasks) // len(Span._fields),
            num_groups=self._tables.shape[1],
            page_stride=layer.page_stride * item_bytes,
            head_stride=layer.head_stride * item_bytes,
            tokens_per_block=layer.tokens_per_block,
            window=layer.window or 0,
            heads=heads,
            kv_heads=k.shape[1],
            dim=dim,
            type=native.TYPE_CODES[q.dtype],
            table_rows=self._tables.shape[0],
            num_pages=ceil_div(layer.memory.numel(), layer.page_stride),
            threads=torch.get_num_threads(),
            scale=scoring.scale,
            softcap=scoring.softcap or 0,
        )
        native.check(self._library.attend(ctypes.byref(call)))
        return out


def _cut(spans: Sequence[Span]) -> Iterator[Span]:
    for span in spans:
        for done in range(0, span.num_tokens, _TASK_TOKENS):
            size = min(_TASK_TOKENS, span.num_tokens - done)
            yield Span(span.first_token + done, size, span.position + done, span.table_start)
