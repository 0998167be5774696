"""Plans steps, and settles their results."""

import logging
from collections import Counter, OrderedDict
from collections.abc import Callable

from kvrelay.config.settings import Settings
from kvrelay.connector.values import SchedulerOutput
from kvrelay.core.changes import CacheChanges
from kvrelay.core.eviction import Clock
from kvrelay.core.request import CachedTokens, Failure, Output, Request
from kvrelay.core.stats import EVICTED_PAGES
from kvrelay.core.step import StepPlan, StepResult
from kvrelay.core.traits import ModelTraits
from kvrelay.engine.cache.manager import CacheManager
from kvrelay.engine.cache.table import Content
from kvrelay.engine.handoff.orders import HandoffOrders, Tickets
from kvrelay.engine.scheduler.admission import Admission, Verdict, is_open_ended
from kvrelay.engine.scheduler.batch import Batch, StepsInFlight, add_chunk
from kvrelay.engine.scheduler.connector import Connector, Trim
from kvrelay.engine.scheduler.deadlock import DeadlockWatch
from kvrelay.engine.scheduler.estimator import PrefillEstimator
from kvrelay.engine.scheduler.handoffs import Handoffs
from kvrelay.engine.scheduler.images import ImageEncoder, Images
from kvrelay.engine.scheduler.intake import Intake
from kvrelay.engine.scheduler.loads import Loads, Resumption
from kvrelay.engine.scheduler.prefixes import InFlightPrefixes
from kvrelay.engine.scheduler.saves import Saves
from kvrelay.engine.scheduler.sequence import Sequence
from kvrelay.engine.scheduler.settling import Settling
from kvrelay.engine.scheduler.steering import SteeringCalls
from kvrelay.errors import OverloadedError

log = logging.getLogger(__name__)


class Scheduler:
    """`plan` may be called while one step is in flight. Steps settle in the order in which they were planned."""

    def __init__(
        self,
        settings: Settings,
        traits: ModelTraits,
        cache: CacheManager,
        connector: Connector | None,
        clock: Clock,
        tickets: Tickets | None = None,
        compile_grammar: Callable[[str], bool] = lambda grammar: True,
        image_encoder: ImageEncoder | None = None,
    ) -> None:
        """`compile_grammar` never blocks: it begins the work if need be, and says whether that is done."""
        self._compile_grammar = compile_grammar
        self._settings, self._cache, self._clock = settings, cache, clock
        half = connector.scheduler if connector else None
        self.intake = Intake(settings, traits, cache)
        self.estimator = PrefillEstimator(traits.attention_share)
        self._prefixes = InFlightPrefixes(cache.spec.tokens_per_block, self.estimator, clock)
        self._images = Images(image_encoder) if image_encoder else None
        self.loads = Loads(cache, half, self.estimator, clock, _trim_of(connector, settings), self._images)
        self.handoffs = Handoffs(cache, tickets, settings.max_queued_requests)
        self.saves = Saves(cache, half.save_when if half else "never", settings.max_num_tokens, clock)
        asks_late = connector is not None and connector.asks_late
        self._admission = Admission(settings, cache, self.loads, self.saves, self._prefixes, asks_late)
        self._watch = DeadlockWatch(cache.allocator, self.loads, self.saves, self.handoffs, clock)

        self._waiting: OrderedDict[int, Sequence] = OrderedDict()
        self._running: dict[int, Sequence] = {}
        """Oldest first, but those with room for their whole reply before the others. The last is preempted first."""
        self._in_flight = StepsInFlight(cache.allocator)
        self.resumption = Resumption(cache, self.loads, self._in_flight, connector)
        self._must_drain = False
        self._outputs: list[Output] = []
        self._counts: Counter[str] = Counter()
        self._saved_seconds = 0.0
        self._settling = Settling(cache, self.saves, self.handoffs, self._counts)
        self.steering = SteeringCalls(settings, self.intake, cache, self.saves, connector, self._contents, clock)

    # Requests

    @property
    def has_requests(self) -> bool:
        return bool(self._waiting or self._running)

    def add(self, request: Request) -> None:
        if len(self._waiting) >= self._settings.max_queued_requests:
            raise OverloadedError(f"{len(self._waiting)} requests are queued, which is max_queued_requests")
        self.handoffs.check(request)
        seq = self._waiting[request.id] = self.intake.accept(request)
        seq.arrived_at = self._clock()
        self.handoffs.add(seq)
        self._cache.retention.begin(request)
        self._has_its_grammar(seq)

    def abort(self, request_id: int) -> None:
        if seq := self._running.get(request_id) or self._waiting.get(request_id):
            self._remove(seq)
        self.handoffs.cancel(request_id)

    def abort_all(self) -> None:
        for request_id in [*self._running, *self._waiting]:
            self.abort(request_id)

    def reset_cache(self) -> None:
        self._cache.allocator.clear()

    def take_outputs(self) -> list[Output]:
        outputs, self._outputs = self._outputs, []
        return outputs

    def take_changes(self) -> list[CacheChanges]:
        return self._cache.changes.take() if self._cache.changes else []

    def stats(self) -> dict[str, float]:
        return {
            **self._counts,
            **self.loads.stats(),
            **{EVICTED_PAGES.key("device", cause): count for cause, count in self._cache.allocator.evictions.items()},
            "compute_seconds_saved_total": self._saved_seconds,
            "pages_in_use": self._cache.allocator.num_held,
            "pages_capacity": self._cache.allocator.capacity,
            "requests_running": len(self._running),
            "requests_waiting": len(self._waiting),
            "handoffs_held": len(self.handoffs.holds),
        }

    def contents_to_compute(self) -> list[Content]:
        """Of all that the model may still run, which includes a request that has ended under a step in flight."""
        return [*self._contents(), *(seq.content for batch in self._in_flight for seq, _, _ in batch.entries)]

    def _contents(self) -> list[Content]:
        return [seq.content for seq in (*self._waiting.values(), *self._running.values(), *self.loads.sequences())]

    # Planning

    def plan(self) -> tuple[StepPlan | None, SchedulerOutput]:
        """The next step, if there is anything to compute, and the transfers to begin before it."""
        batch = Batch(self._settings.max_num_tokens, self._clock(), self._images)
        self._must_drain &= bool(self._in_flight)
        if not self._must_drain:
            self.resumption.give_up_overdue()
            streams = len(self._running) - len(self.loads)
            self.loads.trim(batch.budget - streams)
            self._continue_running(batch)
            self._admit_waiting(batch)
        self.saves.spill(batch.pages_wanted)
        plan = batch.to_plan()
        if plan:
            self._in_flight.append(batch)
        self._check_deadlock(None if self._in_flight or (self._images and self._images.is_encoding) else batch.stuck)
        chunks = plan.chunks if plan else ()
        blocking = self.saves.blocking() if batch.pages_wanted else ()
        return plan, SchedulerOutput(self.loads.take(), self.saves.take(), chunks, batch.pages_wanted, blocking)

    def encode_images(self) -> None:
        """After each plan, once its step has been launched and has taken the embeddings that it needs."""
        if self._images:
            self._images.encode_next(self._running.values())

    def handoff_orders(self) -> HandoffOrders | None:
        return self.handoffs.orders(self.loads.take_handoffs())

    def _continue_running(self, batch: Batch) -> None:
        runnable = [(seq, num_tokens) for seq in self._running.values() if (num_tokens := seq.num_runnable)]
        # Set aside, so that an older request's prefill does not hold up a newer one's stream.
        set_aside = sum(num_tokens for seq, num_tokens in runnable if num_tokens == 1 or seq.drafts)
        for seq, num_tokens in runnable:
            is_stream = num_tokens == 1 or bool(seq.drafts)
            set_aside -= is_stream * num_tokens
            budget = batch.budget - set_aside
            if budget < 1:
                budget = min(batch.budget, is_stream)
            while seq.table and not add_chunk(self._cache, seq, batch, budget):
                if batch.stuck or not self._make_room(seq):
                    batch.stuck = batch.stuck or seq
                    break
                batch.pages_wanted = 0

    def _make_room(self, seq: Sequence) -> bool:
        """Preempt the last request, unless waiting for a transfer will do or `seq` is itself the last."""
        assert seq.table is not None
        needed = self._cache.pages_to_grow(seq.table, seq.num_scheduled + seq.least_runnable)
        if self._cache.allocator.num_unheld >= max(needed, len(self._cache.spec.groups)) or self.saves.blocking():
            return False
        victim = next(other for other in reversed(self._running.values()) if not other.is_loading)
        if victim is seq:
            return False
        if self._in_flight:  # the victim's pages are in use until then, and the step may free others
            self._must_drain = True
            return False
        assert victim.table is not None
        self._cache.suspend(victim.table, victim.num_settled)
        self._detach(victim)
        victim.attempt += 1
        self._waiting[victim.id] = self._running.pop(victim.id)
        self._waiting.move_to_end(victim.id, last=False)
        self._counts["preemptions_total"] += 1
        return True

    def _admit_waiting(self, batch: Batch) -> None:
        free_seats = self._settings.max_batch_size - len(self._running)
        if batch.pages_wanted or not free_seats or not self._waiting:
            return
        has_rivals = bool(len(self._waiting) > 1 or self._running or self._in_flight or self.loads)
        self._admission.open(self._running.values(), bool(self.handoffs.holds), has_rivals=has_rivals)
        admitted = []
        for seq in self._waiting.values():
            verdict = self._admission.consider(seq, batch, is_ready=self._has_its_grammar)
            if verdict is Verdict.ADMITTED:
                admitted.append(seq.id)
            if verdict is Verdict.REJECTED or len(admitted) == free_seats:
                break
        for request_id in admitted:
            seq = self._running[request_id] = self._waiting.pop(request_id)
            if seq.queued_seconds is None:
                seq.queued_seconds = batch.planned_at - seq.arrived_at
        if admitted and self._admission.reserves_some_replies:
            self._running = {seq.id: seq for seq in sorted(self._running.values(), key=is_open_ended)}

    def _has_its_grammar(self, seq: Sequence) -> bool:
        return not seq.params.grammar or self._compile_grammar(seq.params.grammar)

    def _check_deadlock(self, stuck: Sequence | None) -> None:
        if self._watch.is_deadlocked(stuck is not None) and stuck:
            message = self._watch.explain()
            log.error("request %d: %s", stuck.id, message)
            self._outputs.append(Failure(stuck.id, "engine", message))
            self._remove(stuck)

    # Settling

    def settle(self, result: StepResult) -> None:
        batch = self._in_flight.popleft()
        num_draws, prefills = 0, []
        for seq, table, chunk in batch.entries:
            first_draw, num_draws = num_draws, num_draws + len(chunk.draws)
            if seq.table is not table or (seq.is_loading and chunk.end > seq.load_start):
                continue  # it has ended or started over, or it ran on pages whose load nobody has vouched for
            outputs = self._settling.settle(seq, chunk, result, first_draw)
            if chunk.start < seq.content.prompt_length:
                prefills.append(range(chunk.start, min(chunk.end, seq.content.prompt_length)))
            if isinstance(outputs, Failure):
                self._outputs.append(outputs)
                self._remove(seq)
                continue
            self._outputs += outputs
            if outputs and outputs[0].cached:
                self._count_saving(outputs[0].cached)
            if seq.ticket:
                self.handoffs.done_with(seq)
            if seq.has_finished:
                self._remove(seq)
        self._cache.allocator.release(batch.held)
        self._counts["prompt_tokens_computed_total"] += sum(map(len, prefills))
        self._counts["images_encoded_total"] += result.images_encoded
        self.estimator.record([] if batch.has_loads else prefills, batch.planned_at, self._clock())
        self.resumption.take_reports([])

    def _count_saving(self, cached: CachedTokens) -> None:
        if self.estimator.is_known:
            self._saved_seconds += self.estimator.seconds_for(range(cached.total))

    # Leaving

    def _remove(self, seq: Sequence) -> None:
        table = seq.table
        if table and not seq.is_loading:
            self.saves.offer(seq.content, self._cache.retire(table, seq.num_settled))
        self._detach(seq)
        del (self._running if table else self._waiting)[seq.id]
        self._cache.retention.end(seq.content.request, table if seq.has_finished else None)
        self.handoffs.done_with(seq)
        self.loads.request_finished(seq)

    def _detach(self, seq: Sequence) -> None:
        self._prefixes.remove(seq)
        self._in_flight.release_table(seq)
        seq.resume(None, 0)


def _trim_of(connector: Connector | None, settings: Settings) -> Trim | None:
    """A load can hand blocks over to the model only if it is known that no rank still writes them."""
    if not (connector and settings.enable_chunked_prefill):
        return None
    is_one_rank = settings.tensor_parallel_size == 1 or settings.enable_attention_dp
    return connector.scheduler.trim_prefix_load if is_one_rank else connector.trim_on_all_ranks
