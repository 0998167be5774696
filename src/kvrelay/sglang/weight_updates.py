"""Notices that the weights of a running SGLang are replaced. It tells a backend nothing of that."""

import logging
import threading
from collections.abc import Callable
from functools import wraps
from typing import Any

from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater
from sglang.srt.runtime_context import get_memory
from sglang.srt.utils.weight_checker import WeightChecker

from kvrelay.errors import ConfigError

log = logging.getLogger(__name__)

_WRITERS = {
    WeightUpdater: ("update_weights_", "load_weights_", "begin_weight_update"),
    WeightChecker: ("_reset_tensors",),
}
"""How the names of the methods that write weights begin. A peer's own writes follow `begin_weight_update`."""


class WeightUpdates:
    """One for the process, since a backend can be detached and attached again."""

    def __init__(self) -> None:
        self._is_watching = False
        self._happened = threading.Event()

    @property
    def happened(self) -> bool:
        return self._happened.is_set()

    def watch(self) -> None:
        if self.happened:
            raise ConfigError("the weights have been replaced since SGLang started, so the pool cannot name them")
        if self._is_watching:
            return
        if get_memory().hicache_storage_backend is None:  # a running server sets it once the backend is attached
            raise ConfigError("name the pool when SGLang starts: by now its weights may have been replaced")
        for owner, beginnings in _WRITERS.items():
            for beginning in beginnings:
                if not (names := [name for name in vars(owner) if name.startswith(beginning)]):
                    raise ConfigError(f"this SGLang is not supported: its {owner.__name__} has no {beginning}")
                for name in names:
                    setattr(owner, name, self._noticing(getattr(owner, name)))
        self._is_watching = True

    def _noticing(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def call(*arguments: Any, **options: Any) -> Any:
            if not self.happened:
                log.warning("the weights are being replaced, so the pool is not used until SGLang is started again")
            self._happened.set()  # first, as an update that fails may have written some
            return method(*arguments, **options)

        return call


weight_updates = WeightUpdates()
