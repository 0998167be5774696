"""The values that pass between the engine and a connector."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple

from kvrelay.core.eviction import NORMAL, Priority
from kvrelay.core.hashing import digest
from kvrelay.core.layout import CacheSpec, HasPage, PageRef
from kvrelay.core.request import Source
from kvrelay.core.retention import Retention
from kvrelay.core.step import Chunk

PATIENCE_SECONDS: Final = 60.0
"""After this long, a connector that owes an answer is no longer waited for."""


def never_wake() -> None:
    """For an engine that does not sleep."""


def tenant_of(salt: str | None) -> str | None:
    """What a store records of a salt, so that the pages of one salt can be found."""
    return None if salt is None else digest(tenant=salt)[:16].hex()


@dataclass(frozen=True, slots=True)
class ConnectorContext:
    """What both halves are constructed with."""

    spec: CacheSpec
    model_fingerprint: str
    """Of the weights and of the config that shapes KV. A key needs this, `spec`, the group and the block hash."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """`kv_connector_config.connector_options`."""
    rank: int = 0
    tensor_parallel_size: int = 1
    """The ranks that divide each page's heads. Each attention-DP owner has whole pages, so it is rank 0 of 1."""
    wake: Callable[[], None] = never_wake
    """Call it from any thread once an offer or a report is ready. Else an idle engine asks within a millisecond."""
    ranks_per_kv_head: int = 1
    """More than 1 if there are more ranks than KV heads."""

    @property
    def num_copies(self) -> int:
        """So many neighbouring ranks have the same pages. Of a latent, all do."""
        return self.tensor_parallel_size if self.spec.is_latent else self.ranks_per_kv_head

    @property
    def num_shards(self) -> int:
        """The different pages that the ranks have for a block of a layer group."""
        return self.tensor_parallel_size // self.num_copies

    @property
    def heads(self) -> range:
        """Which of the model's KV heads this rank's pages hold."""
        first = self.rank // self.num_copies * self.spec.num_kv_heads
        return range(first, first + self.spec.num_kv_heads)


@dataclass(frozen=True, slots=True)
class ConnectorRequest:
    request_id: int
    attempt: int
    """How often it was preempted. What a connector knows of an earlier attempt is out of date."""
    block_hashes: Sequence[bytes]
    """One for each block that may be loaded. Each covers the salt and every token up to the block's end."""
    max_tokens: int
    """The longest prefix that may be loaded. The last token is always computed."""
    recompute_seconds: float
    """An estimate, for `max_tokens`."""
    spec: CacheSpec
    is_local: HasPage
    """Whether the device cache has a page at this moment, so that it need not be loaded."""
    retention: Retention | None = None
    """Which of its tokens the request asks to be kept."""
    tenant: str | None = None
    """As in its `PageSave`s, whose pages may not be found without it."""
    is_alone: bool = False
    """No other request runs, loads or waits, so a synchronous load holds up nobody."""
    snapshot_at: int = 0
    """For a hybrid model, once it is admitted: the position of its prompt's snapshot, which supersedes earlier ones."""

    def longest_prefix(self, is_stored: HasPage) -> int:
        """The tokens that the store and the device cache can serve between them, in every layer group."""
        is_local = self.is_local
        return self.spec.longest_prefix(
            self.max_tokens, lambda group, block: is_stored(group, block) or is_local(group, block)
        )


class Offer(NamedTuple):
    num_tokens: int
    """Beyond `num_computed_tokens`."""
    is_async: bool = False
    """If so the request is parked until its load is reported. If not it computes in the same step."""
    seen: int = 0
    """For a hybrid model: the prefix whose KV exists, with or without a snapshot. Prompts branch there."""


NO_OFFER: Final = Offer(0)
ASK_AGAIN: Final = None
"""The answer while a lookup is under way. The request is parked, and others run."""


@dataclass(frozen=True, slots=True)
class LoadReport:
    """The end of a load, whether or not it worked. The connector may not touch the pages afterwards."""

    reservation_id: int
    arrived: Mapping[int, Collection[int]]
    """For each layer group, the blocks whose pages now hold the right bytes. A `range` will do."""
    sources: Mapping[int, Source] = field(default_factory=dict)
    """By block, for usage figures. The default is `pool`."""
    unsafe_pages: Collection[int] = ()
    """Pages that a read which was given up may still write to. They are never used again."""
    was_skipped: bool = False
    """The pages that did not arrive were left out because computing them is quicker. See `PrefixLoad.may_skip`."""
    trimmed_to: int = 0
    """For a load that `may_trim`: a last answer to `trim_prefix_load`, if it gave up more than it could say there."""


@dataclass(frozen=True, slots=True)
class PrefixLoad:
    """Permission to write `pages`, which the load holds until it is reported, even if the client cancels."""

    reservation_id: int
    request_id: int
    start: int
    end: int
    is_async: bool
    pages: tuple[PageRef, ...]
    """In order of block. Pages that are local, or outside their group's last window, are left out."""
    recompute_seconds: float
    """An estimate. The load must be reported within this plus PATIENCE_SECONDS."""
    may_skip: bool = False
    """The estimate was measured, so a load that would take longer may as well report that nothing arrived."""
    may_trim: bool = False
    """The model can compute the start while the end loads. See `trim_prefix_load`."""
    tenant: str | None = None
    """That of its `ConnectorRequest`."""

    def report(self, arrived: Collection[PageRef], **details: Any) -> LoadReport:
        blocks: defaultdict[int, set[int]] = defaultdict(set)
        for ref in arrived:
            blocks[ref.group].add(ref.block)
        return LoadReport(self.reservation_id, dict(blocks), **details)


@dataclass(frozen=True, slots=True)
class PageSave:
    """Permission to read a computed page, which is held until `get_finished` names `save_id`."""

    save_id: int
    ref: PageRef
    reused: bool = False
    """It served a local hit, so it was offered before. The store may have lost it since."""
    expendable: bool = False
    """It is a sliding page that a follow-up to the same prompt would not need."""
    priority: Priority = NORMAL
    begun_at: float | None = None
    """When the connector was first asked about its request, by `time.monotonic`.

    A full store gives up no page that was used since then, so a long prompt does not evict its own head.
    """
    tenant: str | None = None
    """A digest of its request's salt, from `tenant_of`."""
    for_one_turn: bool = False
    """It is the first page of a snapshot that the conversation's next turn will supersede."""


@dataclass(frozen=True, slots=True)
class SchedulerOutput:
    """The transfers of one step. It is delivered even if the step computes nothing, and only if it has any."""

    prefix_loads: tuple[PrefixLoad, ...] = ()
    saves: tuple[PageSave, ...] = ()
    chunks: tuple[Chunk, ...] = ()
    """What the step computes, for the per-layer hooks."""
    pages_wanted: int = 0
    blocking_saves: tuple[int, ...] = ()
    """Requests wait for `pages_wanted` pages, and these saves alone hold some. Give up those that cannot begin soon."""


@dataclass(frozen=True, slots=True)
class Region:
    """Page `n` starts at `address + n * stride_bytes`, and is `tensor[n]`."""

    address: int
    stride_bytes: int
    num_pages: int
    tensor: Any
    """torch.uint8, `[num_pages, page_bytes]`, on the model's device."""


@dataclass(frozen=True, slots=True)
class KvCacheLayout:
    """`spec.groups` has each group's window and layers. All groups draw their pages from the one region."""

    spec: CacheSpec
    region: Region
    num_spare_pages: int = 0
    """How many `unsafe_pages`, of all ranks together, can be replaced without the cache shrinking."""
