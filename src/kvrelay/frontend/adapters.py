"""The adapters that requests can choose, and the steps by which all ranks load one or none does."""

import itertools
import logging
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from kvrelay.config.settings import Settings
from kvrelay.core.adapters import Adapter
from kvrelay.core.messages import AdapterAnswer, FindBusySlots, NameAdapters, WriteAdapter
from kvrelay.errors import OverloadedError, RequestError
from kvrelay.frontend.client import EngineClient
from kvrelay.frontend.text.prompts import utf8

log = logging.getLogger(__name__)

MAX_NAME_CHARS = 256
MAX_PATH_CHARS = 4096
MAX_OPEN_CALLS = 64
SLOT_SECONDS = 10.0
"""How long a load waits for the requests on an unloaded adapter to end, if it needs their slot."""
ANSWER_SECONDS = 300.0
_POLL_SECONDS = 0.05


class LoadingIsOff(RequestError):
    pass


class AdapterExists(RequestError):
    pass


class AdapterMissing(RequestError):
    pass


@dataclass(frozen=True, slots=True)
class Loaded:
    name: str
    path: str
    id: int
    """The number that OpenEngine's clients know it by."""
    weights: Adapter


class AdapterSet:
    """Safe to use from any thread. Loads and unloads are carried out one at a time, in the order of their calls."""

    def __init__(self, settings: Settings, engine: EngineClient, at_start: Mapping[str, Adapter]) -> None:
        self.current: Mapping[str, Loaded] = {
            name: Loaded(name, str(settings.lora_adapters[name].absolute()), weights.slot, weights)
            for name, weights in at_start.items()
        }
        """It is replaced and never changed, so whoever has read it needs no lock."""
        self._settings, self._engine = settings, engine
        self._watchers: list[Callable[[Mapping[str, Loaded]], None]] = []
        self._thread = ThreadPoolExecutor(1, "kvrelay-adapters")
        self._open_calls = threading.Semaphore(MAX_OPEN_CALLS)
        self._call_ids = itertools.count()

    def watch(self, watcher: Callable[[Mapping[str, Loaded]], None]) -> None:
        """It is called now, and on another thread after each change."""
        self._watchers.append(watcher)
        watcher(self.current)

    def load(self, name: str, path: str, *, replaces: bool = False, id: int | None = None) -> Future[Loaded]:
        """With an `id`, neither that nor the path may be another adapter's."""
        self.require_root()
        _check_text("lora_name", name, MAX_NAME_CHARS)
        _check_text("lora_path", path, MAX_PATH_CHARS)
        if name != name.strip():
            raise RequestError("lora_name", "an adapter's name may not begin or end with a space")
        return self._in_turn(partial(self._load, name, path, replaces, id))

    def unload(self, name: str) -> Future[Loaded]:
        """Requests that have reached the engine end with its weights."""
        self.require_root()
        _check_text("lora_name", name, MAX_NAME_CHARS)
        return self._in_turn(partial(self._unload, name))

    def close(self) -> None:
        self._engine.end_requests("the engine was shut down")  # which ends any wait for it
        self._thread.shutdown()

    def require_root(self) -> None:
        if self._settings.lora_root is None:
            raise LoadingIsOff("", "this server's adapters are fixed; start it with --lora-root to load and unload")

    def _in_turn(self, work: Callable[[], Loaded]) -> Future[Loaded]:
        self._engine.require_running()
        if not self._open_calls.acquire(blocking=False):
            raise OverloadedError(f"{MAX_OPEN_CALLS} loads and unloads are under way")
        result = self._thread.submit(work)
        result.add_done_callback(lambda _: self._open_calls.release())
        return result

    def _load(self, name: str, path: str, replaces: bool, id: int | None) -> Loaded:
        self._check_place(name, path, replaces, id)
        slot = self._free_slot()
        answers = self._ask(WriteAdapter(next(self._call_ids), slot, path), self._settings.tensor_parallel_size)
        loaded = Loaded(name, path, id or slot, Adapter(slot, _agreed_digest(name, answers)))
        self._change({**self.current, name: loaded})
        log.info("loaded the adapter %r from %r", name, path)
        return loaded

    def _unload(self, name: str) -> Loaded:
        if not (loaded := self.current.get(name)):
            raise AdapterMissing("lora_name", f"there is no adapter {name!r}, only {list(self.current)}")
        self._change({other: each for other, each in self.current.items() if other != name})
        log.info("unloaded the adapter %r", name)
        return loaded

    def _check_place(self, name: str, path: str, replaces: bool, id: int | None) -> None:
        if name in self.current and not replaces:
            raise AdapterExists("lora_name", f"the adapter {name!r} has already been loaded")
        for other in self.current.values() if id else ():
            if id == other.id or path == other.path:
                raise AdapterExists("lora_id" if id == other.id else "lora_path", f"the adapter {other.name!r} has it")
        if name not in self.current and len(self.current) >= self._settings.max_loras:
            raise RequestError("", f"{len(self.current)} adapters are loaded, which is max_loras; unload one first")

    def _free_slot(self) -> int:
        """No request can come to a slot that has no name, so one that every scheduler has found idle stays so."""
        settings, deadline = self._settings, time.monotonic() + SLOT_SECONDS
        unnamed = set(range(1, settings.lora_slots + 1)) - {each.weights.slot for each in self.current.values()}
        schedulers = settings.tensor_parallel_size if settings.enable_attention_dp else 1
        while True:
            answers = self._ask(FindBusySlots(next(self._call_ids)), schedulers)
            if free := unnamed.difference(*(answer.busy_slots for answer in answers)):
                return min(free)
            if time.monotonic() >= deadline:
                raise OverloadedError("requests still run on the adapters that were unloaded or replaced; try again")
            time.sleep(_POLL_SECONDS)

    def _ask(self, command: FindBusySlots | WriteAdapter, ranks: int) -> list[AdapterAnswer]:
        try:
            return self._engine.ask_ranks(command, ranks).result(ANSWER_SECONDS)
        except TimeoutError:
            raise OverloadedError(f"a rank did not answer within {ANSWER_SECONDS:g} s; nothing was loaded") from None

    def _change(self, adapters: dict[str, Loaded]) -> None:
        """The engine takes its commands in order, so it knows a name before any request that uses it."""
        self._engine.name_adapters(NameAdapters({name: each.weights for name, each in adapters.items()}))
        self.current = adapters
        for watcher in self._watchers:
            watcher(adapters)


def _agreed_digest(name: str, answers: list[AdapterAnswer]) -> bytes:
    if refusal := next((answer.refusal for answer in answers if answer.refusal), None):
        message = f"cannot load the adapter {name!r}: {refusal.message[:1000]}"
        if refusal.kind == "unavailable":
            raise OverloadedError(message)
        raise (AdapterMissing if refusal.kind == "missing" else RequestError)("lora_path", message)
    if len({answer.digest for answer in answers}) > 1:
        raise RequestError("lora_path", f"cannot load the adapter {name!r}: the ranks read different weights")
    return answers[0].digest


def _check_text(field: str, text: str, max_chars: int) -> None:
    if not 0 < len(text) <= max_chars or "\0" in text:
        raise RequestError(field, f"{field} must have 1 to {max_chars} characters, and none may be NUL")
    utf8(field, text)
