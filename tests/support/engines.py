"""A real engine in the test's own process, which starts in milliseconds."""

import time
from dataclasses import dataclass, field
from itertools import count

from kvrelay.connector.values import never_wake
from kvrelay.core.request import CachedTokens, CacheMiss, Failure, Request
from kvrelay.core.sampling import SamplingParams
from kvrelay.core.stats import SERIES
from kvrelay.core.steering import Steering
from tests.support.settings import waiting_settings
from tests.support.waiting import eventually

BLOCK = 16


@dataclass
class Answer:
    id: int
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    cached: CachedTokens = None
    miss: CacheMiss = None
    finish_reason: str = None
    failure: Failure = None
    prompt_logprobs: tuple = None
    ticket: str = None
    drafts: list = field(default_factory=list)
    """What was proposed after each step."""

    @property
    def is_done(self):
        return bool(self.finish_reason or self.failure)


def whole_blocks(prompt, block=BLOCK):
    """The most that a hit can cover."""
    return (len(prompt) - 1) // block * block


def metric_of(stats, name):
    """A counter is absent until it first rises, so a name that the test or the engine has wrong would read as 0."""
    unknown = {name, *stats.values} - set(SERIES)
    assert not unknown, f"no such metric: {unknown}"
    return stats.values.get(name, 0)


class Driver:
    """Submits requests to an engine and steps it."""

    def __init__(self, engine):
        self.engine = engine
        self.answers = {}
        self._ids = count()

    def submit(self, prompt, max_tokens=8, **options):
        """`options` are the fields of `Request` and of `SamplingParams`."""
        fields = {name: options.pop(name) for name in Request.__slots__ if name in options}
        params = SamplingParams(**{"temperature": 0, "ignore_eos": True, "max_tokens": max_tokens, **options})
        answer = Answer(next(self._ids))
        self.answers[answer.id] = answer
        self.engine.submit(Request(answer.id, list(prompt), params, **fields))
        return answer

    def steer(self, action, prompt=(), ttl_seconds=600, **fields):
        answers = []
        self.engine.steer(
            Request(next(self._ids), list(prompt), SamplingParams(), **fields), Steering(action, ttl_seconds)
        )
        self.run_until(lambda: answers.extend(self.engine.take_answers()) or answers)
        return answers[0]

    def step(self):
        if not self.engine.step():
            self.rest()
        for output in self.engine.take_outputs():
            answer = self.answers[output.request_id]
            assert not answer.is_done
            if isinstance(output, Failure):
                answer.failure = output
                continue
            answer.tokens.append(output.token)
            answer.logprobs.append(output.logprobs)
            answer.cached, answer.finish_reason = answer.cached or output.cached, output.finish_reason
            if len(answer.tokens) == 1:
                answer.prompt_logprobs, answer.ticket, answer.miss = output.prompt_logprobs, output.ticket, output.miss

    def rest(self):
        time.sleep(0.0005)

    def run_until(self, condition, seconds=60):
        eventually(condition, seconds, self.step)

    def admit(self, answer):
        """With a pool or a tier, requests are otherwise admitted in the order in which their lookups end."""
        self.run_until(lambda: not self.metric("requests_waiting"))
        return answer

    def finish(self, *answers):
        self.run_until(lambda: all(answer.is_done for answer in answers))

    def drain(self):
        """Until everything computed is stored."""
        self.run_until(lambda: self.engine.is_idle)

    def generate(self, prompt, **options):
        return self.generate_all([prompt], **options)[0]

    def generate_all(self, prompts, **options):
        answers = [self.submit(prompt, **options) for prompt in prompts]
        self.finish(*answers)
        self.drain()
        return answers

    def metric(self, name):
        return metric_of(self.engine.stats(), name)


class LocalEngine(Driver):
    def __init__(self, model, cache=None, overlap=False, wake=never_wake, **settings):
        from kvrelay.engine.runtime.build import build_engine  # here, so that the simulator needs no torch

        cache = {"tokens_per_block": BLOCK, "max_tokens": 4096, **(cache or {})}
        engine, self.ready = build_engine(
            waiting_settings(model, kv_cache_config=cache, **{"device": "cpu", **settings}), wake=wake
        )
        super().__init__(engine)
        self._is_closed = False
        self._own = engine = getattr(engine, "_own", engine)  # rank 0's, of several attention-DP owners
        if self.ready.dtype == "float32":
            self.pages[:-1].fill_(255)  # NaN, so that reading a slot that nothing wrote spoils the answer
            self.pages[0, 0].item()  # waits for the device, whose other streams may load into these pages
        if "speculative_config" in settings:
            self._record_drafts(engine._scheduler)
        if overlap:
            _hide_completion(engine._executor)

    @property
    def pages(self):
        executor = self._own._executor
        return getattr(executor, "_local", getattr(executor, "_executor", executor)).memory.pages

    @property
    def worker(self):
        return self._own._connector.worker

    def step(self):
        # A page is let go before it is written to a tier, so which tier has it would depend on timing.
        if self._own._scheduler._cache.allocator.spills:
            eventually(lambda: not self.own_metric("tier_saves_pending"))
        super().step()

    def own_metric(self, name):
        return metric_of(self._own.stats(), name)

    def _record_drafts(self, scheduler):
        settle = scheduler.settle

        def record_and_settle(result):
            for request_id, drafts in result.drafts.items():
                self.answers[request_id].drafts.append(drafts)
            settle(result)

        scheduler.settle = record_and_settle

    def close(self):
        if not self._is_closed:
            self._is_closed = True
            self.engine.shutdown()


def _hide_completion(executor):
    """Makes the CPU look like a GPU, whose step is still running when the next one is planned."""
    launch = executor.launch

    def launch_unfinished(plan):
        step = launch(plan)
        step.is_done = lambda: False
        return step

    executor.launch = launch_unfinished
