"""A model of servers' caches and their pools, which keeps a trace's pieces whole and takes no time."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle

from kvrelay.bench.load.trace_file import Excerpt, TraceRow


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


def device_hits(requests: Sequence[Request], num_servers: int, cache_tokens: int) -> list[int]:
    """For each request, the leading tokens on the device of the server whose turn it is. No pool changes them."""
    return cached_tokens(requests, [0] * len(requests), [Cache(cache_tokens, cache_tokens) for _ in range(num_servers)])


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
