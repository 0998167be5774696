"""`kvrelay plan`: what a pool of each size would give a trace.

It plays the trace on a model of the servers' caches and their pools, which keeps pieces whole and takes no time.
"""

import functools
import math
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING

from rich import box
from rich.table import Column, Table

from kvrelay.bench.model_shape import ModelShape
from kvrelay.bench.output import percent, plot, progress
from kvrelay.bench.trace_file import Excerpt, TraceRow, read_trace
from kvrelay.config.settings import Settings
from kvrelay.system.sizes import format_size

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_DEFAULT_DOUBLINGS = 8
_FILLS = {"folder": (1.0, 0.9), "mooncake": (0.9, 0.85)}
"""The share of a store at which it evicts, and the share that is left afterwards."""


@dataclass(frozen=True, slots=True)
class Request:
    pieces: list[tuple[int, int]]
    """What it leaves in a cache, from the head on: an id and its tokens. The last is its reply, which never hits."""
    prompt_tokens: int


def requests_of(rows: Sequence[TraceRow], excerpt: Excerpt, block_tokens: int) -> Iterator[Request]:
    """In the order of their timestamps. Only whole blocks are kept, each with the piece that it ends in."""
    for number, row in enumerate(sorted(rows, key=lambda row: row.timestamp)):
        prompt_tokens = excerpt.input_tokens(row)
        ends = [*range(excerpt.tokens_per_id, prompt_tokens, excerpt.tokens_per_id), prompt_tokens]
        ends.append(prompt_tokens + excerpt.output_tokens(row) - 1)  # a reply's last token has no KV
        ends = [end - end % block_tokens for end in ends]
        spans = zip((*row.hash_ids, -1 - number), (0, *ends), ends, strict=False)
        yield Request([(piece, end - start) for piece, start, end in spans if end > start], prompt_tokens)


class Cache:
    """Evicts what was used longest ago, and of one request its tail before its head."""

    def __init__(self, full_tokens: float, tokens_after_eviction: float) -> None:
        self._full_tokens, self._tokens_after_eviction = full_tokens, tokens_after_eviction
        self.pieces: OrderedDict[int, int] = OrderedDict()
        self.tokens = 0

    def use(self, request: Request) -> None:
        pieces = self.pieces
        for piece, tokens in reversed(request.pieces):
            held = pieces.pop(piece, 0)
            pieces[piece] = tokens if tokens > held else held
            self.tokens += pieces[piece] - held
        if self.tokens > self._full_tokens:
            while self.tokens > self._tokens_after_eviction:
                self.tokens -= pieces.popitem(last=False)[1]


def cached_tokens(requests: Sequence[Request], heads: Sequence[int], caches: Sequence[Cache]) -> list[int]:
    """Each request goes to the next of `caches`, and extends from it the head that it has already."""
    found = []
    for request, head, cache in zip(requests, heads, cycle(caches), strict=False):
        found.append(_extend(request, head, cache))
        cache.use(request)
    return found


def _extend(request: Request, head: int, cache: Cache) -> int:
    start = 0
    for piece, tokens in request.pieces:
        if start + tokens > head and (held := cache.pieces.get(piece, 0)) < tokens:
            return max(head, start + held)
        start += tokens
    return start


@dataclass(frozen=True, slots=True)
class Outcome:
    cached_tokens: int
    hit_rate: float
    prefill_saved: float
    """The share of the arithmetic. It is below the hit rate, since a prompt's head is its cheapest part."""


@dataclass(frozen=True, slots=True)
class Row:
    pool_bytes: int | None
    """None is endless."""
    shared: Outcome
    unshared: Outcome
    """Each server has an equal part of the memory to itself."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Report:
    model: str
    dtype: str
    kv_bytes_per_token: int
    trace: str
    requests: int
    prompt_tokens: int
    servers: int
    cache_tokens: int
    store: str
    rows: list[Row]

    @property
    def caption(self) -> str:
        return (
            f"{self.model} in {self.dtype}, {format_size(self.kv_bytes_per_token)} a token\n"
            f"{self.trace}: {self.requests:,} requests, {self.prompt_tokens:,} prompt tokens\n"
            f"servers {self.servers}, each caching {self.cache_tokens:,} tokens; {self.store} pool"
        )

    def tables(self) -> list[Table]:
        headings = (f"{kind}:\n{name}" for kind in ("shared", "not shared") for name in ("hit rate", "prefill saved"))
        table = Table(*(Column(heading, justify="right") for heading in ("pool", *headings)), box=box.SIMPLE_HEAD)
        for row in self.rows:
            size = "endless" if row.pool_bytes is None else format_size(row.pool_bytes) if row.pool_bytes else "none"
            shares = (share for each in (row.shared, row.unshared) for share in (each.hit_rate, each.prefill_saved))
            table.add_row(size, *map(percent, shares))
        return [table]

    def save_plot(self, path: Path) -> None:
        with plot(path, width_inches=11) as figure:
            left, right = figure.subplots(1, 2, sharey=True)
            self._draw(left, "hit_rate")
            self._draw(right, "prefill_saved")
            left.set_ylim(bottom=0)
            left.legend()
            figure.suptitle(self.caption, fontsize="medium", parse_math=False)

    def _draw(self, axes: "Axes", field: str) -> None:
        none, *rows, endless = self.rows
        sizes = [row.pool_bytes or 0 for row in rows]
        axes.set_xscale("log", base=2)
        axes.plot(sizes, [100 * getattr(row.shared, field) for row in rows], "o-", label="shared")
        axes.plot(sizes, [100 * getattr(row.unshared, field) for row in rows], "s-", label="not shared")
        axes.axhline(100 * getattr(endless.shared, field), color="black", linestyle="--", label="endless, shared")
        axes.axhline(100 * getattr(none.shared, field), color="black", linestyle=":", label="no pool")
        axes.set_xticks(sizes, map(format_size, sizes), fontsize="small")
        axes.set(xlabel="pool size", ylabel=f"{field.replace('_', ' ')} (%)")
        axes.grid(alpha=0.3)


@dataclass(frozen=True, slots=True, kw_only=True)
class Deployment:
    servers: int
    cache_tokens: int
    """On each server's device."""
    store: str


def run_plan(path: Path, excerpt: Excerpt, settings: Settings, deployment: Deployment, sizes: list[int]) -> Report:
    """With no `sizes`, they double up to the first that holds the whole trace."""
    block_tokens = settings.kv_cache_config.tokens_per_block
    requests = list(requests_of(read_trace(path, excerpt.limit), excerpt, block_tokens))
    shape = ModelShape.read(settings.model, settings.dtype, settings.kv_cache_config.dtype)
    planner = _Planner(_with_snapshots(requests, shape, block_tokens), shape, deployment, block_tokens)
    all_sizes, rows = [*sorted({0, *(sizes or planner.default_sizes())}), None], []
    with progress(1) as steps:
        steps.begin("trying the sizes")
        for size in all_sizes:
            rows.append(planner.row(size))
            steps.count(len(rows), len(all_sizes))
    return Report(
        model=settings.model,
        dtype=shape.dtype,
        kv_bytes_per_token=shape.kv_bytes_per_token,
        trace=path.name,
        requests=len(requests),
        prompt_tokens=planner.prompt_tokens,
        **asdict(deployment),
        rows=rows,
    )


def _with_snapshots(requests: list[Request], shape: ModelShape, block_tokens: int) -> list[Request]:
    """They take room like so many tokens: one at the prompt's end, and one at the end of a reply of two blocks."""
    if not shape.state_bytes:
        return requests
    each, longer = shape.snapshot_tokens, []
    for number, request in enumerate(requests, len(requests)):
        reply = sum(tokens for piece, tokens in request.pieces if piece < 0)
        snapshots = (-1 - number, each * (2 if reply >= 2 * block_tokens else 1))
        longer.append(Request([*request.pieces, snapshots], request.prompt_tokens))
    return longer


class _Planner:
    def __init__(self, requests: list[Request], shape: ModelShape, deployment: Deployment, block_tokens: int) -> None:
        self._requests, self._num_servers, self._block_tokens = requests, deployment.servers, block_tokens
        self._token_bytes, self._fills = shape.kv_bytes_per_token, _FILLS[deployment.store]
        devices = [Cache(deployment.cache_tokens, deployment.cache_tokens) for _ in range(deployment.servers)]
        self._on_device = cached_tokens(requests, [0] * len(requests), devices)  # no pool changes these
        self._work = functools.cache(shape.prefill_products)
        self._all_work = sum(self._work(request.prompt_tokens) for request in requests)
        self.prompt_tokens = sum(request.prompt_tokens for request in requests)

    def default_sizes(self) -> list[int]:
        tokens = sum(dict(piece for request in self._requests for piece in request.pieces).values())
        largest = 1 << int(tokens * self._token_bytes / self._fills[0]).bit_length()
        return [largest >> halvings for halvings in range(_DEFAULT_DOUBLINGS + 1)]

    def row(self, size_bytes: int | None) -> Row:
        tokens = math.inf if size_bytes is None else size_bytes / self._token_bytes
        return Row(size_bytes, shared=self._outcome(tokens, 1), unshared=self._outcome(tokens, self._num_servers))

    def _outcome(self, tokens: float, num_pools: int) -> Outcome:
        pools = [Cache(*(fill * tokens / num_pools for fill in self._fills)) for _ in range(num_pools)]
        found = cached_tokens(self._requests, self._on_device, pools)
        # A prompt's last token is always computed, and so is the rest of its block.
        limits = ((request.prompt_tokens - 1) // self._block_tokens * self._block_tokens for request in self._requests)
        hits = list(map(min, found, limits))
        return Outcome(sum(hits), sum(hits) / self.prompt_tokens, sum(map(self._work, hits)) / self._all_work)
