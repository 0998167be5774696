"""Notices when vLLM's weights stop being those that the keys name.

vLLM gives a connector no model, and tells it nothing when weights are replaced. So this finds the worker that made the
connector, and watches the calls through which weights come. For code that writes straight into the parameters, it also
keeps a sample of them.
"""

import logging
import traceback
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from vllm.v1.worker.worker_base import WorkerBase

from kvrelay.core.layout import ceil_div
from kvrelay.errors import ConfigError
from kvrelay.vllm.adapters import LoadedAdapters, look_at

log = logging.getLogger(__name__)

_WORKER_CALLS = ("reload_weights", "start_weight_update", "update_weights")
_MODEL_CALLS = ("load_weights", "load_state_dict")
_SAMPLED_MATRICES, _SAMPLE_BYTES = 8, 16 << 10


def calling_worker() -> Any:
    for frame, _ in traceback.walk_stack(None):
        if isinstance(worker := frame.f_locals.get("self"), WorkerBase):
            return worker
    raise ConfigError("KvRelayConnector cannot find vLLM's worker, and so could not notice new weights")


class Weights:
    def __init__(self, worker: Any) -> None:
        self.are_replaced = False
        self.adapters = LoadedAdapters()
        model: torch.nn.Module = worker.get_model()
        for name in _WORKER_CALLS:
            _call_first(worker, name, self._note_replacement)
        for module in (model, *model.children()):  # trainers reach for the language model inside a wrapper, too
            for name in _MODEL_CALLS:
                if hasattr(module, name):
                    _call_first(module, name, self._note_replacement)
        if worker.vllm_config.lora_config:
            self._watch_adapters(worker.model_runner.lora_manager)
        # Offloaded layers take turns in the same memory.
        self._sampled = [] if worker.vllm_config.offload_config.prefetch.offload_group_size else _some_matrices(model)
        self._first_sample = self._sample()

    def check_sample(self) -> None:
        """Waits for the device's current stream."""
        if not torch.equal(self._sample(), self._first_sample):
            self._note_replacement()

    def _sample(self) -> torch.Tensor:
        starts = [matrix.data.view(-1).view(torch.uint8)[:_SAMPLE_BYTES] for matrix in self._sampled]
        return torch.cat(starts) if starts else torch.empty(0)

    def _note_replacement(self) -> None:
        if not self.are_replaced:
            log.warning("the model's weights have been replaced, so this engine no longer uses the pool")
        self.are_replaced = True

    def _watch_adapters(self, manager: Any) -> None:
        read = manager._load_adapter

        def read_and_note(request: Any) -> Any:
            before = look_at(request)
            adapter = read(request)
            if before.files:  # there are none yet if vLLM had to fetch them
                self.adapters.note(before)
            self.adapters.note(look_at(request))
            return adapter

        manager._load_adapter = read_and_note


def _some_matrices(model: torch.nn.Module) -> list[torch.nn.Parameter]:
    """Not those of experts, which vLLM may move between ranks."""
    device = next(model.parameters()).device
    matrices = [
        each
        for name, each in model.named_parameters()
        if each.ndim == 2 and each.numel() and each.is_contiguous() and each.device == device and "expert" not in name
    ]
    return matrices[:: ceil_div(len(matrices), _SAMPLED_MATRICES) or 1]


def _call_first(owner: Any, name: str, first: Callable[[], None]) -> None:
    method = getattr(owner, name)

    @wraps(method)
    def watched(*arguments: Any, **named: Any) -> Any:
        first()
        return method(*arguments, **named)

    setattr(owner, name, watched)
