"""Attention of an image's tokens to each other in both directions, as Gemma 3 has it.

Causal attention writes the step's KV as ever. The images' rows are then computed again, over keys read from the pages.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from kvrelay.kernels.paged import FlatBatch, PagedAttention, PagedLayer, Scoring, Span


class ImageAttention:
    def __init__(self, causal: PagedAttention, batch: FlatBatch, images: Sequence[Span]) -> None:
        """Each of `images` ends where its image does. It may begin later, behind a hit."""
        self._causal, self._tables, self._images = causal, batch.tables, images
        self._by_group: dict[int, list[tuple[Tensor, Tensor | None]]] = {}

    def __call__(self, layer: PagedLayer, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        assert scoring.softcap is None and scoring.sinks is None
        out, (_, kv_heads, dim) = self._causal(layer, q, k, v, scoring), k.shape
        sharing, dtype = q.shape[1] // kv_heads, torch.float32 if q.is_cpu else q.dtype
        if layer.group not in self._by_group:
            self._by_group[layer.group] = [self._index(layer, image, kv_heads, dim, sharing) for image in self._images]
        for image, (rows, visible) in zip(self._images, self._by_group[layer.group], strict=True):
            # The heads that share a KV head pose as more queries: [1, KV heads, heads of each * tokens, dim].
            queries = q[image.tokens].transpose(0, 1).reshape(1, kv_heads, -1, dim).to(dtype)
            keys, values = _read(layer, rows, dim, dtype)
            result = scaled_dot_product_attention(queries, keys, values, visible, scale=scoring.scale)
            out[image.tokens] = result.reshape(-1, image.num_tokens, dim).transpose(0, 1)
        return out

    def _index(
        self, layer: PagedLayer, image: Span, kv_heads: int, dim: int, sharing: int
    ) -> tuple[Tensor, Tensor | None]:
        """The rows of its keys as [1, KV heads, keys], and which of them each query's window leaves visible."""
        device, size, window = layer.memory.device, layer.tokens_per_block, layer.window
        first = max(0, image.position - window + 1) if window else 0
        positions = torch.arange(first, image.position + image.num_tokens, device=device)
        pages = self._tables[image.table_start + positions // size, layer.group].long()
        heads = torch.arange(kv_heads, device=device)[None, :, None] * (layer.head_stride // dim)
        rows = pages * (layer.page_stride // dim) + positions % size + heads
        return rows, positions > positions[-image.num_tokens :].repeat(sharing)[:, None] - window if window else None


def _read(layer: PagedLayer, rows: Tensor, dim: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """As bytes, since torch cannot index FP8 on every device."""
    memory = layer.memory.view(-1, dim).view(torch.uint8)
    keys, values = (each[rows].view(layer.memory.dtype) for each in (memory, memory[layer.tokens_per_block :]))
    if scales := layer.scales:
        keys, values = keys.float() * scales.key, values.float() * scales.value
    return keys.to(dtype), values.to(dtype)
