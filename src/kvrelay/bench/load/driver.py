"""The calls of a workload, and the driver that sends them, a bounded number at a time."""

import queue
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from kvrelay.bench.client import REPLY_TIMEOUT_S, ServerClient, TimedReply
from kvrelay.bench.prompts import Prompts, Tokens
from kvrelay.errors import KvRelayError


@dataclass(frozen=True, slots=True, eq=False)
class Call:
    pieces: tuple[Tokens, ...]
    """The prompt, in pieces that calls share, so that a long workload fits in memory."""
    max_tokens: int
    server: int = 0
    """Counted around the servers, however many there are."""
    due_s: float | None = None
    """Since the run began. None is as soon as there is room."""
    conversation: int | None = None
    turn: int = 0
    may_end_early: bool = False
    """At the model's end-of-text token, which is otherwise ignored."""
    fields: Mapping[str, Any] = field(default_factory=dict)
    """Of the request, beyond those of a greedy completion."""

    @property
    def prompt(self) -> Tokens:
        return np.concatenate(self.pieces)

    @property
    def prompt_tokens(self) -> int:
        return sum(map(len, self.pieces))


@dataclass(frozen=True, slots=True)
class Exchange:
    call: Call
    reply: TimedReply
    late_s: float | None = None
    """How long after it was due the call was sent."""

    @property
    def output_tokens(self) -> int:
        return int(self.reply.usage["completion_tokens"]) if self.call.may_end_early else self.call.max_tokens


class Workload(Protocol):
    """Its methods are called by one thread at a time."""

    def __len__(self) -> int: ...

    def take(self) -> Call | None:
        """None if every call that remains has to follow one that is in flight."""

    def finish(self, exchange: Exchange) -> None: ...


class FixedCalls:
    """A workload whose calls do not depend on any reply."""

    def __init__(self, calls: Iterable[Call]) -> None:
        self._calls = list(calls)
        self._remaining = iter(self._calls)

    def __len__(self) -> int:
        return len(self._calls)

    def take(self) -> Call | None:
        return next(self._remaining, None)

    def finish(self, exchange: Exchange) -> None:
        pass


def distinct_calls(prompts: Prompts, purpose: str, count: int, input_tokens: int, output_tokens: int) -> FixedCalls:
    """Calls that share no prefix, and take turns over the servers."""
    return FixedCalls(Call((prompts.tokens(input_tokens, purpose, n),), output_tokens, server=n) for n in range(count))


class Driver:
    def __init__(self, servers: Sequence[ServerClient], prompts: Prompts, concurrency: int) -> None:
        self.servers, self.prompts, self.concurrency = servers, prompts, concurrency

    def run(self, workload: Workload, on_progress: Callable[[int, int], None] | None = None) -> list[Exchange]:
        """In the order in which they were sent. The first failure ends the run."""
        run, exchanges = _Run(workload, self._send), list[Exchange]()
        try:
            for _ in range(min(self.concurrency, len(workload))):
                # Daemons, so that a failure or Ctrl-C does not wait for the streams that are open.
                threading.Thread(target=run.work, daemon=True).start()
            while len(exchanges) < len(workload):
                exchanges.append(run.next_exchange())
                if on_progress:
                    on_progress(len(exchanges), len(workload))
        finally:
            run.stopped.set()
        return sorted(exchanges, key=lambda exchange: exchange.reply.sent_at)

    def run_at_once(self, calls: Sequence[Call], tokens: int) -> list[Exchange]:
        """On the first server, until every reply has so many `tokens`. Replies have their token ids, but no usage."""
        server = self.servers[0]
        requests = [self._fields(server, call) | {"return_token_ids": True} for call in calls]
        replies = server.stream_at_once(requests, tokens)
        if (fewest := min(len(reply.token_ids or reply.chunk_times_s) for reply in replies)) < tokens:
            raise KvRelayError(f"{server.url} was asked for {tokens} tokens or more, but a stream had {fewest}")
        return list(map(Exchange, calls, replies))

    def _send(self, call: Call) -> TimedReply:
        server = self.servers[call.server % len(self.servers)]
        return _checked(server, call, server.stream(**self._fields(server, call)))

    def _fields(self, server: ServerClient, call: Call) -> dict[str, Any]:
        fields = self.prompts.fields(server, call.prompt, call.max_tokens)
        if call.conversation is not None:
            fields |= {"conversation_params": {"conversation_id": f"c{call.conversation}"}, "return_token_ids": True}
        return {**fields, "ignore_eos": not call.may_end_early, **call.fields}


def _checked(server: ServerClient, call: Call, reply: TimedReply) -> TimedReply:
    lengths = range(1 if call.may_end_early else call.max_tokens, call.max_tokens + 1)
    if reply.usage.get("prompt_tokens") != call.prompt_tokens or reply.usage.get("completion_tokens") not in lengths:
        raise KvRelayError(
            f"{server.url} was asked for {call.max_tokens} tokens after {call.prompt_tokens}, "
            f"but its usage was {reply.usage}"
        )
    return reply


class _Run:
    """What the threads of one run share."""

    def __init__(self, workload: Workload, send: Callable[[Call], TimedReply]) -> None:
        self._workload, self._send = workload, send
        self._lock = threading.Lock()
        self._results: queue.Queue[Exchange | Exception] = queue.Queue(len(workload))
        self._began = self._last_due = time.perf_counter()
        self.stopped = threading.Event()

    def work(self) -> None:
        try:
            while call := self._take():
                exchange = self._exchange(call)
                with self._lock:
                    self._workload.finish(exchange)
                self._results.put(exchange)
        except Exception as error:
            self._results.put(error)

    def next_exchange(self) -> Exchange:
        while True:
            try:
                result = self._results.get(timeout=REPLY_TIMEOUT_S)
            except queue.Empty:
                if time.perf_counter() > self._last_due + REPLY_TIMEOUT_S:  # else it is a lull in a trace
                    raise KvRelayError(f"no request ended within {REPLY_TIMEOUT_S} s") from None
            else:
                if isinstance(result, Exception):
                    raise result
                return result

    def _take(self) -> Call | None:
        """The next call, once it is due."""
        with self._lock:
            call = self._workload.take()
            due = self._began + (call.due_s or 0 if call else 0)
            self._last_due = max(self._last_due, due)
        return None if self.stopped.wait(max(0, due - time.perf_counter())) else call

    def _exchange(self, call: Call) -> Exchange:
        reply = self._send(call)
        return Exchange(call, reply, None if call.due_s is None else reply.sent_at - self._began - call.due_s)
