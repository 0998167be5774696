"""Tensor parallelism as the engine sees it: one executor and one worker, each of which stands for all ranks.

Rank 0 has the scheduler. It sends the others its plans and transfers, and they send back what has ended. Nobody
waits for that news, so transfers put no collective on the path of a step.
"""

from collections import OrderedDict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Generic, TypeVar, cast, get_type_hints

from kvrelay.connector.halves import KvCacheConnectorWorker
from kvrelay.connector.values import LoadReport
from kvrelay.core.messages import AdapterAnswer, WriteAdapter
from kvrelay.core.stats import add_values
from kvrelay.core.step import StepPlan
from kvrelay.engine.engine import AdapterWriter, Executor, LaunchedStep
from kvrelay.engine.handoff.orders import HandoffOrders, TakesHandoffs
from kvrelay.engine.parallel.messages import (
    DropImage,
    EncodeImage,
    Launch,
    Link,
    News,
    Order,
    Report,
    Start,
    StartHandoffs,
    TrimLoad,
    WaitForSave,
    decode_news,
    decode_order,
    encode,
)
from kvrelay.engine.parallel.trims import Agreement
from kvrelay.engine.scheduler.connector import Connector
from kvrelay.engine.scheduler.images import ImageEncoder, ImageKey
from kvrelay.pool.worker import PoolWorker

T = TypeVar("T")

_MAX_INCOMPLETE = 1 << 20
"""Only a worker that reports things twice could come near it."""


class Followers:
    """Ranks 1 and up."""

    def __init__(self, links: Sequence[Link]) -> None:
        self._links = links
        self._workers: list[WorkerOnAllRanks] = []
        self.adapter_answers: list[AdapterAnswer] = []

    def tell(self, order: Order) -> None:
        data = encode(order)
        for link in self._links:
            link.send(data)

    def listen(self) -> None:
        for rank, link in enumerate(self._links, 1):
            for news in map(decode_news, link.receive()):
                if isinstance(news, AdapterAnswer):
                    self.adapter_answers.append(news)
                else:
                    self._workers[news.worker].hear(rank, news)

    def beside(self, local: KvCacheConnectorWorker) -> "WorkerOnAllRanks":
        """Call this for each worker, in the order in which the followers have theirs."""
        self._workers.append(WorkerOnAllRanks(local, self, len(self._workers), 1 + len(self._links)))
        return self._workers[-1]

    def spread(self, connector: Connector) -> Connector:
        """`beside`, for a connector's worker. Only the pool's workers can each be asked to give up part of a load."""
        worker = self.beside(connector.worker)
        trim = worker.trim if isinstance(connector.worker, PoolWorker) else None
        return replace(connector, worker=worker, trim_on_all_ranks=trim)


class ExecutorOnAllRanks:
    def __init__(self, local: Executor, followers: Followers) -> None:
        self._local, self._followers = local, followers

    def launch(self, plan: StepPlan) -> LaunchedStep:
        """Each layer's attention ends in a collective, so when this rank is done with the pages, all are."""
        self._followers.tell(Launch.of(plan))
        return self._local.launch(plan)


class EncoderOnAllRanks:
    """Each rank encodes every image. They begin together, so rank 0's end stands for all."""

    def __init__(self, local: ImageEncoder, followers: Followers) -> None:
        self._local, self._followers = local, followers

    def begin(self, key: ImageKey, data: bytes, first: int) -> None:
        self._followers.tell(EncodeImage(key, data, first))
        self._local.begin(key, data, first)

    def is_done(self, key: ImageKey) -> bool:
        return self._local.is_done(key)

    def drop(self, key: ImageKey) -> None:
        self._followers.tell(DropImage(key))
        self._local.drop(key)

    def seconds_for(self, placeholders: int) -> float:
        return self._local.seconds_for(placeholders)


class WriterOnAllRanks:
    def __init__(self, local: AdapterWriter, followers: Followers) -> None:
        self._local, self._followers = local, followers

    def begin(self, order: WriteAdapter) -> None:
        self._followers.tell(order)
        self._local.begin(order)

    def take_answers(self) -> list[AdapterAnswer]:
        self._followers.listen()
        answers, self._followers.adapter_answers = self._followers.adapter_answers, []
        return answers + self._local.take_answers()


class WorkerOnAllRanks(TakesHandoffs):
    """A load or a save has ended when it has on every rank."""

    def __init__(self, local: KvCacheConnectorWorker, followers: Followers, index: int, size: int) -> None:
        super().__init__(local.context)
        self._local, self._followers, self._index, self._size = local, followers, index, size
        self._reports: _Tally[LoadReport] = _Tally(size)
        self._finished: _Tally[int] = _Tally(size)
        self._latest: dict[int, News] = {}
        self._agreements: dict[int, Agreement] = {}
        """Of the open loads that the model may share."""

    def hear(self, rank: int, news: News) -> None:
        self._latest[rank] = news
        for reservation_id, floor in news.floors.items():
            if agreement := self._agreements.get(reservation_id):
                agreement.hear_floor(rank, floor)
        self._hear_reports(rank, [report.as_load_report() for report in news.reports])
        self._finished.add(rank, zip(news.finished, news.finished, strict=True))

    def start_load_kv(self, meta: Any) -> None:
        self._followers.tell(Start.of(self._index, meta))
        self._local.start_load_kv(meta)
        for load in meta.prefix_loads if isinstance(self._local, PoolWorker) else ():
            if load.may_trim:
                self._agreements[load.reservation_id] = Agreement(self._size, partial(self._ask, load.reservation_id))

    def trim(self, reservation_id: int, max_tokens: int) -> int:
        agreement = self._agreements.get(reservation_id)
        return agreement.trim(max_tokens) if agreement else 0

    def start_handoffs(self, orders: HandoffOrders) -> None:
        self._followers.tell(StartHandoffs(self._index, orders))
        cast(TakesHandoffs, self._local).start_handoffs(orders)

    def wait_for_save(self) -> None:
        self._followers.tell(WaitForSave(self._index))
        self._local.wait_for_save()

    def get_finished_prefix_loads(self) -> list[LoadReport]:
        self._followers.listen()
        self._hear_reports(0, self._local.get_finished_prefix_loads())
        return [self._conclude(_on_all_ranks(reports)) for reports in self._reports.take_complete()]

    def get_finished(self) -> list[int]:
        self._followers.listen()
        self._finished.add(0, ((save_id, save_id) for save_id in self._local.get_finished()))
        return [save_id for save_id, *_ in self._finished.take_complete()]

    def is_healthy(self) -> bool:
        return self._local.is_healthy() and all(news.is_healthy for news in self._latest.values())

    def num_pending_saves(self) -> int:
        self._followers.listen()
        return self._local.num_pending_saves() + sum(news.num_pending_saves for news in self._latest.values())

    def stats(self) -> Mapping[str, float]:
        self._followers.listen()
        total = dict(self._local.stats())
        for news in self._latest.values():
            add_values(total, news.stats)
        return total

    def shutdown(self) -> None:
        self._local.shutdown()

    def _ask(self, reservation_id: int, at_least: int, max_tokens: int) -> None:
        self._followers.tell(TrimLoad(self._index, reservation_id, at_least, max_tokens))
        if (floor := cast(PoolWorker, self._local).trim_load(reservation_id, at_least, max_tokens)) is not None:
            self._agreements[reservation_id].hear_floor(0, floor)

    def _hear_reports(self, rank: int, reports: Collection[LoadReport]) -> None:
        self._reports.add(rank, ((report.reservation_id, report) for report in reports))
        for report in reports:
            if agreement := self._agreements.get(report.reservation_id):
                agreement.hear_end(rank, report)

    def _conclude(self, report: LoadReport) -> LoadReport:
        agreement = self._agreements.pop(report.reservation_id, None)
        return agreement.conclude(report) if agreement else report


class _Tally(Generic[T]):
    def __init__(self, size: int) -> None:
        self._size = size
        self._incomplete: OrderedDict[int, dict[int, T]] = OrderedDict()
        self._complete: list[list[T]] = []

    def add(self, rank: int, items: Iterable[tuple[int, T]]) -> None:
        for key, item in items:
            by_rank = self._incomplete.setdefault(key, {})
            by_rank.setdefault(rank, item)
            if len(by_rank) == self._size:
                self._complete.append(list(self._incomplete.pop(key).values()))
            elif len(self._incomplete) > _MAX_INCOMPLETE:
                self._incomplete.popitem(last=False)

    def take_complete(self) -> list[list[T]]:
        complete, self._complete = self._complete, []
        return complete


def _on_all_ranks(reports: Sequence[LoadReport]) -> LoadReport:
    """A page that one rank lacks has not arrived, and one that is unsafe on one rank is unsafe."""
    first = reports[0]
    arrived: dict[int, Collection[int]] = {
        group: set(blocks).intersection(*(report.arrived.get(group, ()) for report in reports))
        for group, blocks in first.arrived.items()
    }
    unsafe = {page for report in reports for page in report.unsafe_pages}
    return LoadReport(first.reservation_id, arrived, first.sources, unsafe, any(each.was_skipped for each in reports))


class Follower:
    def __init__(
        self,
        executor: Executor,
        encoder: ImageEncoder,
        workers: Sequence[KvCacheConnectorWorker],
        link: Link,
        adapter_writer: AdapterWriter | None = None,
    ) -> None:
        self._adapter_writer = adapter_writer
        self._executor, self._encoder, self._workers, self._link = executor, encoder, workers, link
        self._floors: list[dict[int, int]] = [{} for _ in workers]
        self._meta_types = [_meta_type(worker) for worker in workers]
        self._told: dict[int, tuple[int, bool, dict[str, float]]] = {}

    def step(self, wait: float) -> bool:
        """Gives whether a transfer began or moved on."""
        is_active = False
        for order in map(decode_order, self._link.receive(wait)):
            self._dispatch(order)
            # At once, since the result of a step counts only if its synchronous loads are reported by its end.
            is_active |= self._tell_news() | isinstance(order, Start | StartHandoffs)
        for answer in self._adapter_writer.take_answers() if self._adapter_writer else ():
            self._link.send(encode(answer))
        return self._tell_news() | is_active

    def _dispatch(self, order: Order) -> None:
        match order:
            case Launch():
                step = self._executor.launch(order.plan())
                if not order.bare.chunks:  # no collective tells rank 0 that these copies are done
                    step.result()
            case Start(worker=index):
                self._workers[index].start_load_kv(order.meta(self._meta_types[index]))
            case StartHandoffs(worker=index):
                cast(TakesHandoffs, self._workers[index]).start_handoffs(order.orders)
            case WaitForSave(worker=index):
                self._workers[index].wait_for_save()
            case TrimLoad(index, reservation_id, at_least, max_tokens):
                floor = cast(PoolWorker, self._workers[index]).trim_load(reservation_id, at_least, max_tokens)
                if floor is not None:
                    self._floors[index][reservation_id] = floor
            case EncodeImage(key, data, first):
                self._encoder.begin(key, data, first)
            case DropImage(key):
                self._encoder.drop(key)
            case WriteAdapter():
                assert self._adapter_writer is not None
                self._adapter_writer.begin(order)

    def _tell_news(self) -> bool:
        has_told = False
        for index, worker in enumerate(self._workers):
            reports = [] if worker.capacity_only else list(map(Report.of, worker.get_finished_prefix_loads()))
            finished = [] if worker.capacity_only else list(worker.get_finished())
            # Last, so that it is no older than what has ended.
            state = 0 if worker.capacity_only else worker.num_pending_saves(), worker.is_healthy(), dict(worker.stats())
            floors, self._floors[index] = self._floors[index], {}
            if floors or reports or finished or state != self._told.get(index):
                self._link.send(encode(News(index, floors, reports, finished, *state)))
                self._told[index], has_told = state, True
        return has_told


def _meta_type(worker: KvCacheConnectorWorker) -> Any:
    with suppress(NameError):
        return next((kind for name, kind in get_type_hints(worker.start_load_kv).items() if name != "return"), Any)
    return Any
