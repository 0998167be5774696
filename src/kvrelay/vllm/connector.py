"""The class that vLLM makes, once in its scheduler and once in each worker. It only passes calls on."""

import logging
from contextlib import ExitStack
from typing import Any

from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from kvrelay.vllm.layout import layer_groups
from kvrelay.vllm.messages import Identity, Report, Step
from kvrelay.vllm.metrics import Changes, Exporter, Meter
from kvrelay.vllm.scheduler import Scheduler
from kvrelay.vllm.settings import check_supported, pool_settings
from kvrelay.vllm.worker import Worker


class KvRelayConnector(KVConnectorBase_V1, SupportsHMA):
    _worker: Worker
    _scheduler: Scheduler
    _step: Step

    def __init__(self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        check_supported(vllm_config)
        self._groups, self._meter, self._cleanup = layer_groups(kv_cache_config), Meter(), ExitStack()
        # The pool may cost time, but never an answer. vLLM's scheduler reads this once it has made its connector.
        vllm_config.kv_transfer_config.kv_load_failure_policy = "recompute"
        _log_as_vllm_does()

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: VllmConfig) -> None:
        """Any will do. vLLM asks before it sizes its cache, which is the earliest that a mistake can be named."""
        pool_settings(vllm_config)

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    def shutdown(self) -> None:
        self._cleanup.close()

    # In a worker

    def register_kv_caches(self, kv_caches: dict[str, Tensor]) -> None:
        self._views = dict(kv_caches)

    def get_handshake_metadata(self) -> Identity:
        """The pool is joined only now, since its threads use the device, which no CUDA graph's capture allows."""
        if not hasattr(self, "_worker"):  # vLLM shakes hands again when it wakes from sleep
            self._worker = Worker(self._vllm_config, self._kv_cache_config, self._groups, self._views)
            self._cleanup.callback(self._worker.pool.shutdown)
        return self._worker.identity

    def bind_connector_metadata(self, connector_metadata: Step) -> None:
        """Loads begin here, as `start_load_kv` comes only after the model has run, which would cost them a step."""
        super().bind_connector_metadata(connector_metadata)
        self._step = connector_metadata
        self._worker.start_loads(self._step)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        pass

    def wait_for_layer_load(self, layer_name: str) -> None:
        pass

    def save_kv_layer(self, layer_name: str, kv_layer: Tensor, attn_metadata: Any, **kwargs: Any) -> None:
        pass

    def wait_for_save(self) -> None:
        self._worker.start_saves(self._step)

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        return self._worker.ended_loads(self._step)

    def get_block_ids_with_load_errors(self) -> set[int]:
        return self._worker.take_bad_pages()

    def build_connector_worker_meta(self) -> Report:
        return self._worker.report(self._step)

    # In the scheduler

    def set_xfer_handshake_metadata(self, metadata: dict[int, Identity]) -> None:
        if not hasattr(self, "_scheduler"):
            self._scheduler = Scheduler(self._vllm_config, metadata[0], self._kv_cache_manager)
            self._cleanup.callback(self._scheduler.shutdown)

    def on_new_request(self, request: Request) -> None:
        self._scheduler.add(request)

    def get_num_new_matched_tokens(self, request: Request, num_computed_tokens: int) -> tuple[int | None, bool]:
        """To vLLM each load is asynchronous, so that it never computes on a page that has yet to be checked."""
        num_tokens = self._scheduler.offer(request, num_computed_tokens)
        return num_tokens, bool(num_tokens)

    def update_state_after_alloc(self, request: Request, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler.admit(request, num_external_tokens)

    def has_pending_block_frees(self) -> bool:
        return self._scheduler.lacks_room()

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Step:
        return self._scheduler.plan(scheduler_output)

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        self._scheduler.settle(connector_output)

    def request_finished_all_groups(self, request: Request, block_ids: Any) -> tuple[bool, None]:
        self._scheduler.finish(request)
        return False, None

    def has_pending_push_work(self) -> bool:
        return self._scheduler.has_work

    # Metrics

    def get_kv_connector_stats(self) -> Changes | None:
        if self.role is KVConnectorRole.WORKER:
            return self._meter.changes(self._worker.stats())
        return self._meter.changes(self._scheduler.connection.client.counters.metrics())

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, float] | None = None) -> Changes:
        return Changes(dict(data or {}))

    @classmethod
    def build_prom_metrics(cls, *arguments: Any) -> Exporter:
        return Exporter(*arguments)


def _log_as_vllm_does() -> None:
    ours, theirs = logging.getLogger("kvrelay"), logging.getLogger("vllm")
    ours.handlers, ours.propagate = theirs.handlers, theirs.propagate
    ours.setLevel(theirs.level)
