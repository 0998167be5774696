"""The engine's figures, as plain values that can cross to another process."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from kvrelay.core.request import Source

PoolHealth = Literal["ok", "degraded", "none"]

METRICS = {
    "pages_in_use": "Pages held by a request, a step or a transfer",
    "pages_capacity": "Pages in the device cache",
    "requests_running": "Requests that hold pages",
    "requests_waiting": "Requests not yet admitted",
    "prompt_tokens_computed_total": "Prompt tokens that this server ran through the model",
    "compute_seconds_saved_total": "An estimate of the time that the model would have taken for the cached tokens",
    "generation_tokens_total": "Tokens generated",
    "preemptions_total": "Times that a running request gave up its pages",
    "draft_tokens_proposed_total": "Draft tokens that the model checked",
    "draft_tokens_accepted_total": "Draft tokens that the model agreed with",
    "images_encoded_total": "Images that the vision encoder ran on",
    "handoffs_held": "Computed prompts whose pages wait for a generation server",
    "handoffs_expired_total": "Held prompts that no generation server took in time",
    "handoff_pages_sent_total": "Pages staged for a generation server",
    "handoff_pages_received_total": "Pages taken from a context server and verified",
    "handoff_failures_total": "Hand-offs that ended without all of their pages, so that the rest was computed",
    "quarantined_bytes": "Memory set aside because a read that was given up may still write to it",
    "pool_saves_pending": "Computed pages not yet stored or given up",
    "pool_lookups_total": "Requests looked up in the pool",
    "pool_hits_total": "Lookups that found a usable prefix",
    "pool_holes_total": "Lookups that met a missing block with stored ones behind it",
    "pool_pages_saved_total": "Pages stored in the pool",
    "pool_pages_loaded_total": "Pages loaded from the pool and verified",
    "pool_pages_read_directly_total": "Loaded pages that came straight from a segment on this host",
    "pool_pages_loaded_by_layer_total": "Loaded pages that arrived layer by layer, while the model computed",
    "pool_pages_rejected_total": "Pages that failed the check of their size or checksum",
    "pool_pages_shed_total": "Pages not saved, so that serving could go on",
    "pool_snapshots_superseded_total": "Snapshots of recurrent state removed because a later turn's was stored",
    "pool_bytes_saved_total": "Bytes stored in the pool",
    "pool_bytes_loaded_total": "Bytes loaded from the pool and verified",
    "pool_lookup_failures_total": "Lookups that failed or timed out",
    "pool_load_failures_total": "Loads that ended without all of their pages",
    "pool_save_failures_total": "Pages that the store did not take",
    "pool_breaker_trips_total": "Times that the master or a peer was taken out of use",
    "pool_lookup_seconds_total": "Time spent in lookups",
    "pool_read_seconds_total": "Time spent reading pages from the store",
    "pool_verify_seconds_total": "Time spent copying pages into the cache and verifying them",
    "pool_stage_seconds_total": "Time spent checksumming pages and copying them out of the cache",
    "pool_write_seconds_total": "Time spent writing pages to the store",
    "tier_saves_pending": "Pages on their way down to the host or disk tier",
    "tier_pages_saved_total": "Pages moved down to the host or disk tier",
    "tier_pages_loaded_total": "Pages brought back from the host or disk tier",
}
"""Each metric's name, less the `kvrelay_` prefix, and its help. A name that ends in `_total` is a counter."""


class Family(NamedTuple):
    """A counter with labels."""

    name: str
    about: str
    labels: tuple[str, ...]
    series: tuple[tuple[str, ...], ...]
    """The labels' values, for every series that there is."""

    def key(self, *values: str) -> str:
        """A series' name in `Stats`."""
        pairs = (f'{label}="{value}"' for label, value in zip(self.labels, values, strict=True))
        return f"{self.name}{{{','.join(pairs)}}}"


LOADED_BYTES = Family(
    "loaded_bytes_total", "Bytes that were loaded into the device cache", ("tier",), (("host",), ("disk",), ("pool",))
)
EVICTED_PAGES = Family(
    "evicted_pages_total",
    "Pages that this server removed from a tier",
    ("tier", "cause"),
    (*((tier, "capacity") for tier in get_args(Source)), ("device", "reuse_policy"), ("device", "reset")),
)
FAMILIES = (LOADED_BYTES, EVICTED_PAGES)
SERIES = (*METRICS, *(family.key(*values) for family in FAMILIES for values in family.series))


@dataclass(frozen=True, slots=True)
class Stats:
    pool: PoolHealth
    values: dict[str, float]
    """By the names in `SERIES`. One that is absent is 0."""


def add_values(total: dict[str, float], more: Mapping[str, float]) -> None:
    for name, value in more.items():
        total[name] = total.get(name, 0) + value
