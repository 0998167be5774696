"""A tensor-parallel rank other than 0. It does as it is told, and says what has ended."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, get_type_hints

from kvrelay.connector.halves import KvCacheConnectorWorker
from kvrelay.engine.engine import Executor
from kvrelay.engine.rank_messages import Launch, Link, News, Order, Report, Start, WaitForSave, decode_order, encode


class Follower:
    def __init__(self, executor: Executor, workers: Sequence[KvCacheConnectorWorker], link: Link) -> None:
        self._executor, self._workers, self._link = executor, workers, link
        self._meta_types = [_meta_type(worker) for worker in workers]
        self._told: dict[int, tuple[bool, dict[str, float]]] = {}

    def step(self, wait: float) -> bool:
        """Gives whether a transfer began or moved on."""
        is_active = False
        for order in map(decode_order, self._link.receive(wait)):
            self._obey(order)
            # At once, since the result of a step counts only if its synchronous loads are reported by its end.
            is_active |= self._tell_news() | isinstance(order, Start)
        return self._tell_news() | is_active

    def _obey(self, order: Order) -> None:
        match order:
            case Launch():
                step = self._executor.launch(order.plan())
                if not order.bare.chunks:  # no collective tells rank 0 that these copies are done
                    step.result()
            case Start(worker=index):
                self._workers[index].start_load_kv(order.meta(self._meta_types[index]))
            case WaitForSave(worker=index):
                self._workers[index].wait_for_save()

    def _tell_news(self) -> bool:
        has_told = False
        for index, worker in enumerate(self._workers):
            reports = [] if worker.capacity_only else list(map(Report.of, worker.get_finished_prefix_loads()))
            finished = [] if worker.capacity_only else list(worker.get_finished())
            state = worker.is_healthy(), dict(worker.stats())  # last, so that it is no older than what has ended
            if reports or finished or state != self._told.get(index):
                self._link.send(encode(News(index, reports, finished, *state)))
                self._told[index], has_told = state, True
        return has_told


def _meta_type(worker: KvCacheConnectorWorker) -> Any:
    with suppress(NameError):
        return next((kind for name, kind in get_type_hints(worker.start_load_kv).items() if name != "return"), Any)
    return Any
