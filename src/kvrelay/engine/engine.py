"""Plan, launch, settle. Step n+1 is planned while step n runs."""

from collections import deque
from collections.abc import Callable
from typing import Protocol

from kvrelay.connector.halves import KvCacheConnectorWorker
from kvrelay.connector.values import SchedulerOutput
from kvrelay.core.changes import CacheChanges
from kvrelay.core.messages import AdapterAnswer, AdapterCommand, FindBusySlots, NameAdapters, WriteAdapter
from kvrelay.core.request import Failure, Output, Request
from kvrelay.core.stats import Stats, add_values
from kvrelay.core.steering import Steered, Steering
from kvrelay.core.step import StepPlan, StepResult
from kvrelay.engine.handoff.orders import TakesHandoffs
from kvrelay.engine.scheduler.connector import Connector
from kvrelay.engine.scheduler.scheduler import Scheduler
from kvrelay.errors import OverloadedError, RequestError

_NO_TRANSFERS = SchedulerOutput()


class LaunchedStep(Protocol):
    def is_done(self) -> bool: ...

    def result(self) -> StepResult:
        """Waits for the device."""
        ...


class Executor(Protocol):
    def launch(self, plan: StepPlan) -> LaunchedStep:
        """Queue the step behind the one before it. At most that one is still unsettled."""
        ...


class AdapterWriter(Protocol):
    """Neither call waits."""

    def begin(self, order: WriteAdapter) -> None: ...

    def take_answers(self) -> list[AdapterAnswer]: ...


class Engine:
    def __init__(
        self,
        scheduler: Scheduler,
        executor: Executor,
        connector: Connector | None = None,
        capacity_worker: KvCacheConnectorWorker | None = None,
        handoff_worker: TakesHandoffs | None = None,
        on_shutdown: Callable[[], None] | None = None,
        adapter_writer: AdapterWriter | None = None,
    ) -> None:
        """`connector` moves KV, to a pool or to private tiers. A `capacity_worker` only lends to a pool."""
        self._handoff_worker, self._on_shutdown = handoff_worker, on_shutdown
        self._scheduler, self._executor, self._connector = scheduler, executor, connector
        self._workers = [
            worker for worker in (connector.worker if connector else None, capacity_worker, handoff_worker) if worker
        ]
        self._shares = connector is not None and not connector.is_lower_tier
        self._pool = connector.worker if connector and self._shares else capacity_worker
        self._hooks_every_step = connector is not None and connector.uses_layer_hooks
        self._launched: deque[LaunchedStep] = deque()
        self._refusals: list[Output] = []
        self._adapter_writer = adapter_writer
        self._adapter_answers: list[AdapterAnswer] = []

    def submit(self, request: Request) -> None:
        try:
            self._scheduler.add(request)
        except RequestError as error:
            self._refusals.append(Failure(request.id, "invalid", str(error), error.field))
        except OverloadedError as error:
            self._refusals.append(Failure(request.id, "overloaded", str(error)))

    def steer(self, request: Request, steering: Steering) -> None:
        self._scheduler.steering.add(request, steering)

    def abort(self, request_id: int) -> None:
        self._scheduler.abort(request_id)

    def release_handoff(self, ticket: str) -> None:
        self._scheduler.handoffs.release(ticket)

    def abort_all(self) -> None:
        self._scheduler.abort_all()

    def reset_cache(self) -> None:
        self._scheduler.reset_cache()
        if self._connector:
            self._connector.scheduler.reset_cache()

    def manage_adapters(self, command: AdapterCommand) -> None:
        match command:
            case FindBusySlots(call_id):
                contents = self._scheduler.contents_to_compute()
                slots = (each.traits.adapter_slots[name] for each in contents if (name := each.request.adapter))
                self._adapter_answers.append(AdapterAnswer(call_id, frozenset(slots)))
            case WriteAdapter():
                assert self._adapter_writer is not None
                self._adapter_writer.begin(command)
            case NameAdapters(adapters):
                self._scheduler.intake.name_adapters(adapters)

    def step(self) -> bool:
        """Move everything on, waiting for one step at most. False means that only time can bring progress."""
        self._collect_transfers()
        self._scheduler.steering.advance()
        plan, transfers = self._scheduler.plan()
        worker_is_involved = self._start_transfers(transfers)
        self._start_handoffs()
        if plan:
            self._launched.append(self._executor.launch(plan))
        self._scheduler.encode_images()
        if self._connector and worker_is_involved:
            self._connector.worker.wait_for_save()
            self._collect_transfers()
        progressed = bool(self._launched)
        if len(self._launched) > (1 if plan else 0):
            self._settle_oldest()
        if self._launched and self._launched[0].is_done():  # on the CPU, always: its tokens need not wait a step
            self._settle_oldest()
        # Pages that have just become whole start on their way now, not after the next step.
        saves = self._scheduler.saves.take()
        self._start_transfers(SchedulerOutput(saves=saves) if saves else _NO_TRANSFERS)
        self._start_handoffs()
        return progressed

    def take_outputs(self) -> list[Output]:
        outputs, self._refusals = self._refusals, []
        return outputs + self._scheduler.take_outputs()

    def take_answers(self) -> list[Steered]:
        return self._scheduler.steering.take_answers()

    def take_adapter_answers(self) -> list[AdapterAnswer]:
        answers, self._adapter_answers = self._adapter_answers, []
        return answers + self._adapter_writer.take_answers() if self._adapter_writer else answers

    def take_changes(self) -> list[CacheChanges]:
        return self._scheduler.take_changes()

    @property
    def is_idle(self) -> bool:
        """No request, step or transfer is left, and everything computed is stored or given up."""
        scheduler, connector = self._scheduler, self._connector
        if scheduler.has_requests or self._launched or scheduler.loads or scheduler.saves or scheduler.steering:
            return False
        is_saving = connector is not None and (connector.has_meta() or connector.worker.num_pending_saves())
        return scheduler.handoffs.is_idle and not is_saving

    def stats(self) -> Stats:
        values = self._scheduler.stats()
        for worker in self._workers:
            add_values(values, worker.stats())
        if self._shares:
            values["pool_saves_pending"] = max(values.get("pool_saves_pending", 0), len(self._scheduler.saves))
        return Stats("none" if self._pool is None else "ok" if self._pool.is_healthy() else "degraded", values)

    def shutdown(self) -> None:
        for worker in self._workers:
            worker.shutdown()
        if self._on_shutdown:
            self._on_shutdown()

    def _settle_oldest(self) -> None:
        self._scheduler.settle(self._launched.popleft().result())

    def _start_transfers(self, output: SchedulerOutput) -> bool:
        """A step with nothing to transfer costs the connector nothing."""
        has_news = output.prefix_loads or output.saves or output.blocking_saves
        has_hooks = output.chunks and self._hooks_every_step
        if not (self._connector and (has_news or has_hooks or self._connector.has_meta())):
            return False
        self._connector.worker.start_load_kv(self._connector.scheduler.build_connector_meta(output))
        return True

    def _start_handoffs(self) -> None:
        if self._handoff_worker and (orders := self._scheduler.handoff_orders()):
            self._handoff_worker.start_handoffs(orders)

    def _collect_transfers(self) -> None:
        if self._handoff_worker and self._scheduler.loads:
            self._scheduler.resumption.take_reports(self._handoff_worker.get_finished_prefix_loads())
        if self._handoff_worker and self._scheduler.handoffs.holds:
            self._scheduler.handoffs.finish(self._handoff_worker.get_finished())
        if self._connector and self._scheduler.loads:
            self._scheduler.resumption.take_reports(self._connector.worker.get_finished_prefix_loads())
        if self._connector and self._scheduler.saves:
            self._scheduler.saves.finish(self._connector.worker.get_finished())
