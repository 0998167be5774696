"""What passes between vLLM's scheduler and its workers. vLLM carries these, and joins those of the ranks."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from kvrelay.connector import CacheSpec
from kvrelay.pool.orders import PoolOrders
from kvrelay.vllm.adapters import Adapter


@dataclass(frozen=True)
class Identity(KVConnectorHandshakeMetadata):
    """What the workers' pages are. Only they see the model and its cache, so they tell the scheduler at start-up."""

    spec: CacheSpec
    fingerprint: str
    num_shards: int
    """The ranks that hold different heads. Any further ranks hold copies."""
    looks_ahead: bool
    """The pages hold a draft head's KV, which depends on the following token."""
    attention_share: float


class Timing(NamedTuple):
    """Goes out with a step and comes back with its result, since two steps may be under way."""

    prefills: list[range]
    planned_at: float


@dataclass
class Step(KVConnectorMetadata):
    loads: PoolOrders
    """Begun before the model runs."""
    saves: PoolOrders
    """Begun once it has run."""
    requests: dict[int, str]
    """vLLM's name for the request of each load."""
    adapters: dict[int, Adapter]
    """By load or save, the adapter that its keys name."""
    is_idle: bool
    """The step computes nothing."""
    timing: Timing | None


@dataclass
class Report(KVConnectorWorkerMetadata):
    let_go: Counter[int] = field(default_factory=Counter)
    """By save, the ranks that have finished with its page in this step."""
    is_saving: bool = False
    has_new_weights: bool = False
    timing: Timing | None = None

    def aggregate(self, other: "Report") -> "Report":
        is_saving, has_new_weights = self.is_saving or other.is_saving, self.has_new_weights or other.has_new_weights
        return Report(self.let_go + other.let_go, is_saving, has_new_weights, self.timing)
