"""A connector is a scheduler half, which decides, and a worker half, which moves bytes.

Every method is called on the engine's thread. None may block, but for a synchronous load.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal

from kvrelay.connector.values import (
    NO_OFFER,
    ConnectorContext,
    ConnectorRequest,
    KvCacheLayout,
    LoadReport,
    Offer,
    SchedulerOutput,
)
from kvrelay.core.layout import PageRef

SaveWhen = Literal["computed", "evicted", "never"]


class KvCacheConnectorScheduler:
    """To load, implement `reserve_prefix` and `release_prefix_reservation`, or `get_num_new_matched_tokens`."""

    save_when: SaveWhen = "computed"
    """When the worker is offered a page: as soon as it is whole, just before it is evicted, or not at all."""

    def __init__(self, context: ConnectorContext) -> None:
        self.context = context

    def reserve_prefix(self, request: ConnectorRequest, num_computed_tokens: int, reservation_id: int) -> Offer | None:
        """Offer tokens while the batch is being built, or say ASK_AGAIN. Protect the source, but move nothing."""
        return NO_OFFER

    def release_prefix_reservation(self, request: ConnectorRequest, reservation_id: int, start: int, end: int) -> None:
        """Each offered token comes back exactly once: trimmed, rejected with its candidate, or after its load."""

    def get_num_new_matched_tokens(self, request: ConnectorRequest, num_computed_tokens: int) -> tuple[int, bool]:
        """The older style: (tokens, is_async), asked once the request is in the batch. It earns no budget."""
        return 0, False

    def cancel_load(self, request: ConnectorRequest, start: int, end: int) -> None:
        """For the older style: this part of an offer will not be loaded."""

    def update_state_after_alloc(self, request: ConnectorRequest, pages: Sequence[PageRef]) -> None:
        """The offer is accepted, and will be loaded into `pages`."""

    def trim_prefix_load(self, reservation_id: int, max_tokens: int) -> int:
        """Hand up to `max_tokens` leading tokens of a load that `may_trim` over to the model, in whole blocks.

        Gives the position before which the load will write nothing, and need report nothing.
        """
        return 0

    def has_meta(self) -> bool:
        """Whether this half has something to tell its worker, even in a step that transfers nothing."""
        return False

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Any:
        """What the worker's `start_load_kv` receives."""
        return scheduler_output

    def request_finished(self, request: ConnectorRequest) -> None:
        """The request ended, in whatever way. Its load and its saves may outlive it."""

    def reset_cache(self) -> None:
        """The local cache was emptied. Only a connector that is part of it has anything to do."""


class KvCacheConnectorWorker:
    capacity_only = False
    """If true, the engine calls nothing but `is_healthy`, `stats` and `shutdown`."""

    def __init__(self, context: ConnectorContext) -> None:
        self.context = context

    def register_kv_cache_layout(self, layout: KvCacheLayout) -> None:
        """Called once, before the first step."""

    def start_load_kv(self, meta: Any) -> None:
        """Begin the step's loads and saves. The device has finished all earlier work on their pages.

        A synchronous load must be in place on return, or else by `wait_for_layer_load`.
        """

    def wait_for_layer_load(self, layer: int) -> None:
        """Before a layer's attention. Overriding this or `save_kv_layer` turns CUDA graphs off."""

    def save_kv_layer(self, layer: int) -> None:
        """After a layer's KV for the step's chunks is written, in the order of the current device stream."""

    def wait_for_save(self) -> None:
        """After the step that `start_load_kv` began has been launched."""

    def get_finished_prefix_loads(self) -> Collection[LoadReport]:
        """Every load must be reported. A step's result counts only if its synchronous loads are reported by then."""
        return ()

    def get_finished(self) -> Collection[int]:
        """The ids of the saves whose pages are no longer read, whether or not they were stored."""
        return ()

    def is_healthy(self) -> bool:
        return True

    def num_pending_saves(self) -> int:
        """Pages that were let go and are not stored yet. On stopping, the engine waits for this to be 0."""
        return int(self.stats().get("pool_saves_pending", 0))

    def stats(self) -> Mapping[str, float]:
        """Values for the `pool_*` metrics."""
        return {}

    def shutdown(self) -> None:
        """Stop touching pages, and give back what was borrowed."""
