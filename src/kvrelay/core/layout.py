"""The shape of a model's KV cache, and the rule for which blocks a position needs.

A *block* is a run of tokens. A *page* is the memory that holds one block for one layer group.

A hybrid model also has recurrent state. That fills several pages, each of which is a layer group of its own, and a
request needs them only for the last block of its prefix.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
FP8 = "float8_e4m3fn"
"""A dtype that only KV has. It has no infinity."""
FP8_MAX = 448.0
OPAQUE = "int16"
"""The dtype of pages that do not hold plain floats, such as another engine's quantized KV."""
CHECKSUM_BYTES = 8
CHECKSUM_HEAD_STEP = 0x9E3779B97F4A7C15
"""Added to a checksum once for each head before its own in the page."""
STATE_DTYPE = "float32"
"""Of recurrent state, whatever the model's."""
STATE_WINDOW = 0
"""That of a group of state, which sees no token."""
STATES_HELD = 2
"""A chunk reads one state, and writes another."""
_ALIGNMENT_BYTES = 256
_MAX_PADDING = 1 / 8

HasPage = Callable[[int, int], bool]
"""Answers for a (layer group, block)."""


def next_power_of_2(number: int) -> int:
    return 1 << (number - 1).bit_length()


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class HeadShape(NamedTuple):
    """What a layer keeps in one head of a page, in a model whose layers differ in their KV heads."""

    kv_heads: int
    head_dim: int

    @property
    def width(self) -> int:
        return self.kv_heads * self.head_dim


@dataclass(frozen=True, slots=True)
class LayerSpec:
    """What one layer attends to."""

    window: int | None = None
    """Tokens that a query sees, itself included. None sees all."""
    sink_tokens: int = 0
    """Leading tokens that stay visible once they have left the window."""


@dataclass(frozen=True, slots=True)
class LayerGroup:
    """Layers that need the same blocks, and so share pages."""

    layers: tuple[int, ...]
    """For a group of state: only the number of its page within the state."""
    window: int | None = None
    sink_tokens: int = 0
    shape: HeadShape | None = None
    """None if all the model's layers are alike."""


class KvScales(NamedTuple):
    """Of one layer. A key or value is its FP8 number times its scale."""

    key: float
    value: float


class KvRounding(NamedTuple):
    """How a model's KV becomes FP8."""

    model_dtype: str
    scales: tuple[KvScales, ...]
    """By layer."""


def group_layers(layers: Sequence[LayerSpec]) -> tuple[LayerGroup, ...]:
    """Split into groups of one size, the largest that pads little, so that one free list serves them all."""
    kinds: dict[LayerSpec, list[int]] = {}
    for index, layer in enumerate(layers):
        kinds.setdefault(layer, []).append(index)
    counts = [len(indices) for indices in kinds.values()]
    size = next(
        size
        for size in range(max(counts), 0, -1)
        if sum(-count % size for count in counts) <= _MAX_PADDING * len(layers)
    )
    return tuple(
        LayerGroup(tuple(indices[start : start + size]), kind.window, kind.sink_tokens)
        for kind, indices in kinds.items()
        for start in range(0, len(indices), size)
    )


def _page_width(kinds: Sequence[tuple[int | None, int]], unit: int) -> int:
    """A multiple of `unit`, given the window and the joint width of each kind of layer.

    Padding costs most in layers with no window, whose pages a request keeps for its whole length.
    """
    totals = [total for _, total in kinds]
    widths = range(ceil_div(max(totals), unit) * unit, 0, -unit)
    fitting = [width for width in widths if sum(-total % width for total in totals) <= _MAX_PADDING * sum(totals)]
    return min(fitting, key=lambda width: sum(-total % width for window, total in kinds if not window), default=unit)


@dataclass(frozen=True)
class CacheSpec:
    """A page is `[KV head][layer][K, V][token][dim]`, then a checksum for each head, in memory and in a store.

    Where groups have a `shape`, each divides the same bytes into its own KV heads and layers. `num_kv_heads` then
    counts the parts that are checksummed and dealt to ranks, and `head_dim` is a multiple of every shape's width.
    """

    groups: tuple[LayerGroup, ...]
    """Those of state come last."""
    tokens_per_block: int
    num_kv_heads: int
    head_dim: int
    dtype: str
    is_latent: bool = False
    """Its one KV head is then a latent of twice `head_dim`, of which every tensor-parallel rank has the whole."""
    rounding: KvRounding | None = None
    """With the dtype FP8. The model's fingerprint covers it."""

    @classmethod
    def of_layers(
        cls, layers: Mapping[int, tuple[int | None, HeadShape]], tokens_per_block: int, dtype: str
    ) -> "CacheSpec":
        """`layers` are those that keep KV, by number: each one's window, and all its KV heads."""
        shapes = {shape for _, shape in layers.values()}
        if len(shapes) == 1:
            numbers, groups = list(layers), group_layers([LayerSpec(window) for window, _ in layers.values()])
            groups = tuple(replace(group, layers=tuple(numbers[index] for index in group.layers)) for group in groups)
            return cls(groups, tokens_per_block, *shapes.pop(), dtype)
        heads = math.gcd(*(shape.kv_heads for shape in shapes))
        kinds: dict[tuple[int | None, HeadShape], list[int]] = {}
        for number, (window, shape) in layers.items():
            kinds.setdefault((window, HeadShape(shape.kv_heads // heads, shape.head_dim)), []).append(number)
        unit = math.lcm(*(shape.width for _, shape in kinds))
        width = _page_width([(window, len(each) * shape.width) for (window, shape), each in kinds.items()], unit)
        groups = tuple(
            LayerGroup(tuple(each[start : start + width // shape.width]), window, shape=shape)
            for (window, shape), each in kinds.items()
            for start in range(0, len(each), width // shape.width)
        )
        return cls(groups, tokens_per_block, heads, unit, dtype)

    def shape_of(self, group: int) -> HeadShape:
        return self.groups[group].shape or HeadShape(1, self.head_dim)

    @cached_property
    def item_bytes(self) -> int:
        return {**ITEM_BYTES, OPAQUE: 2, FP8: 1}[self.dtype]

    @property
    def model_dtype(self) -> str:
        return self.rounding.model_dtype if self.rounding else self.dtype

    @cached_property
    def layers_per_page(self) -> int:
        """Of `head_dim` each."""
        widths = (len(group.layers) * self.shape_of(index).width for index, group in enumerate(self.groups))
        return ceil_div(max(widths), self.head_dim)

    @cached_property
    def head_bytes(self) -> int:
        return self.layers_per_page * 2 * self.tokens_per_block * self.head_dim * self.item_bytes

    @cached_property
    def kv_bytes(self) -> int:
        return self.num_kv_heads * self.head_bytes

    @cached_property
    def page_bytes(self) -> int:
        return self.kv_bytes + self.num_kv_heads * CHECKSUM_BYTES

    @cached_property
    def page_stride_bytes(self) -> int:
        """Aligned for wide loads, and so that all pages together are whole rows of `head_dim`."""
        alignment = math.lcm(_ALIGNMENT_BYTES, self.head_dim * self.item_bytes)
        return ceil_div(self.page_bytes, alignment) * alignment

    @cached_property
    def sliding_groups(self) -> tuple[int, ...]:
        return tuple(index for index, group in enumerate(self.groups) if group.window)

    @cached_property
    def attention_groups(self) -> range:
        return range(sum(group.window != STATE_WINDOW for group in self.groups))

    @cached_property
    def state_groups(self) -> range:
        return range(len(self.attention_groups), len(self.groups))

    @cached_property
    def without_state(self) -> Self:
        return replace(self, groups=self.groups[: len(self.attention_groups)])

    def with_state(self, words_per_head: int) -> Self:
        pages = range(ceil_div(words_per_head * ITEM_BYTES[STATE_DTYPE], self.head_bytes))
        return replace(self, groups=(*self.groups, *(LayerGroup((page,), STATE_WINDOW) for page in pages)))

    def dtype_of(self, group: int) -> str:
        return STATE_DTYPE if group in self.state_groups else self.dtype

    def used_head_bytes(self, group: int) -> int:
        """The rest of each head is padding, which is zero. Only a group with fewer layers than the others has any."""
        if group in self.state_groups or self.groups[group].shape:  # whose zeros count as values
            return self.head_bytes
        return self.head_bytes // self.layers_per_page * len(self.groups[group].layers)

    def blocks_for(self, num_tokens: int) -> int:
        return ceil_div(num_tokens, self.tokens_per_block)

    def skipped_blocks(self, group: int, position: int) -> range:
        """The blocks between the sinks and the window, which nothing reads from `position`'s block on."""
        layers, size = self.groups[group], self.tokens_per_block
        if layers.window is None:
            return range(0)
        if layers.window == STATE_WINDOW:
            return range(max(0, self.blocks_for(position) - 1))
        sinks = self.blocks_for(layers.sink_tokens)
        window_start = (position // size * size - layers.window + 1) // size
        return range(sinks, window_start) if window_start > sinks else range(0)

    def needed_blocks(self, group: int, position: int) -> Iterator[int]:
        """The blocks that a request needs in order to resume at `position`."""
        skipped = self.skipped_blocks(group, position)
        yield from range(skipped.start)
        yield from range(skipped.stop, self.blocks_for(position))

    def peak_pages(self, group: int, num_tokens: int, chunk_tokens: int) -> int:
        """The most pages of `group` that a request holds while it computes `chunk_tokens` at a time."""
        layers, blocks = self.groups[group], self.blocks_for(num_tokens)
        if layers.window is None:
            return blocks
        if layers.window == STATE_WINDOW:
            return min(blocks, STATES_HELD)
        behind = self.blocks_for(layers.sink_tokens) + self.blocks_for(layers.window - 1)
        return min(blocks, behind + 1 + self.blocks_for(chunk_tokens - 1))

    def pages_for(self, num_tokens: int) -> int:
        """For the KV of so many tokens, and the state of one request that is so long."""
        state = sum(self.peak_pages(group, num_tokens, 1) for group in self.state_groups)
        return self.blocks_for(num_tokens) * len(self.attention_groups) + state

    def tokens_in(self, num_pages: int) -> int:
        """The most for which `pages_for` is no more than this."""
        beside_state = (num_pages - STATES_HELD * len(self.state_groups)) // len(self.attention_groups)
        return max(num_pages // len(self.groups), beside_state) * self.tokens_per_block

    def longest_prefix(self, max_tokens: int, has_page: HasPage) -> int:
        """The longest prefix, in tokens, that every group can serve. It is whole blocks, or all of `max_tokens`."""
        size, groups = self.tokens_per_block, range(len(self.groups))
        whole = blocks = max_tokens // size
        for group in self.attention_groups:
            layers = self.groups[group]
            leading = blocks if layers.window is None else min(blocks, self.blocks_for(layers.sink_tokens))
            blocks = next((block for block in range(leading) if not has_page(group, block)), blocks)
        while (gap := self._last_gap(blocks, has_page)) is not None:
            blocks = gap  # every prefix between the gap and here has the gap in its window
        if blocks == whole and max_tokens % size and all(has_page(group, whole) for group in groups):
            return max_tokens
        return blocks * size

    def _last_gap(self, blocks: int, has_page: HasPage) -> int | None:
        if blocks and not all(has_page(group, blocks - 1) for group in self.state_groups):
            return blocks - 1
        for group in self.sliding_groups:
            window_start = self.skipped_blocks(group, blocks * self.tokens_per_block).stop
            for block in range(blocks - 1, window_start - 1, -1):
                if not has_page(group, block):
                    return block
        return None


class PageRef(NamedTuple):
    """A page of the cache, and the content that it holds or is to hold."""

    group: int
    block: int
    block_hash: bytes
    page: int
