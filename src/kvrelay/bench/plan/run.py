"""Plays a trace on the model of the caches, once for each size of pool."""

import math
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path

from kvrelay.bench.load.trace_file import Excerpt, read_trace
from kvrelay.bench.model_shape import ModelShape
from kvrelay.bench.plan.caches import Cache, Request, cached_tokens, device_hits, requests_of
from kvrelay.bench.plan.report import Outcome, Report, Row
from kvrelay.bench.progress import progress
from kvrelay.config.settings import Settings

_DEFAULT_DOUBLINGS = 8
_FILLS = {"folder": (1.0, 0.9), "mooncake": (0.9, 0.85)}
"""The share of a store at which it evicts, and the share that is left afterwards."""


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
    shape = ModelShape.read(settings.model, settings.dtype)
    planner = _Planner(requests, shape, deployment, block_tokens)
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


class _Planner:
    def __init__(self, requests: list[Request], shape: ModelShape, deployment: Deployment, block_tokens: int) -> None:
        self._requests, self._num_servers, self._block_tokens = requests, deployment.servers, block_tokens
        self._token_bytes, self._fills = shape.kv_bytes_per_token, _FILLS[deployment.store]
        self._on_device = device_hits(requests, deployment.servers, deployment.cache_tokens)
        self._work = cache(shape.prefill_products)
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
