"""Attention data parallelism: each rank has a whole engine, and rank 0 deals the requests out among them."""

from collections.abc import Sequence
from dataclasses import replace

import msgspec
import torch

from kvrelay.core.changes import CacheChanges
from kvrelay.core.messages import (
    Abort,
    AdapterAnswer,
    AdapterCommand,
    Command,
    ReleaseHandoff,
    ResetCache,
    Steer,
    Stop,
    Submit,
    Update,
    decode_command,
    encode,
)
from kvrelay.core.request import Output, Request, Token
from kvrelay.core.stats import Stats, add_values
from kvrelay.core.steering import Steered, Steering
from kvrelay.core.step import StepPlan
from kvrelay.engine.commands import dispatch, take_update
from kvrelay.engine.engine import Engine
from kvrelay.engine.executor.executor import ModelExecutor
from kvrelay.engine.executor.results import RunningStep
from kvrelay.engine.parallel.collectives import TorchGroup
from kvrelay.engine.parallel.messages import Link
from kvrelay.engine.parallel.rank_chooser import RankChooser

_LEAVING = -1


class Lockstep:
    """Keeps the owners in step. They meet once a round, to learn whether any brings tokens to the MLPs.

    An owner comes to the meeting whether or not it has work, and never waits for a transfer on the way. So one whose
    requests are all parked, or whose saves are slow, holds nobody up.
    """

    def __init__(self, executor: ModelExecutor, group: TorchGroup) -> None:
        model = executor.model
        assert model.attached.shared_mlps is not None
        self._executor, self._group, self._mlps = executor, group, model.attached.shared_mlps
        self._no_tokens = torch.zeros((1, 0, model.config.hidden_size), dtype=model.module.dtype, device=model.device)
        self._counts: list[int] | None = None
        self.is_over = False

    def launch(self, plan: StepPlan) -> RunningStep:
        """At most once a round."""
        self._meet(sum(len(chunk.tokens) for chunk in plan.chunks))
        return self._executor.launch(plan)

    def end_round(self) -> bool:
        """Gives whether any owner computed."""
        counts, self._counts = self._counts or self._meet(0), None
        return max(counts) > 0

    def leave(self) -> None:
        """For rank 0, once no owner has work. The others then find that it `is_over`."""
        self._meet(_LEAVING)

    @torch.inference_mode()
    def _meet(self, num_tokens: int) -> list[int]:
        counts = self._counts = self._group.counts(num_tokens)
        self.is_over = _LEAVING in counts
        if num_tokens <= 0 < max(counts):
            self._mlps.stand_in(self._no_tokens)
        return counts


class _Status(msgspec.Struct, frozen=True):
    update: Update
    is_idle: bool
    num_commands: int
    """How many it has carried out, so that an old status is not taken for idleness."""


_decode_status = msgspec.msgpack.Decoder(_Status).decode


class DataParallelEngine:
    """On rank 0. Each `step` is one round of all owners, so its pace is theirs."""

    def __init__(self, own: Engine, lockstep: Lockstep, links: Sequence[Link], chooser: RankChooser) -> None:
        self._own, self._lockstep, self._links, self._chooser = own, lockstep, links, chooser
        self._num_sent = [0] * len(links)
        self._statuses: dict[int, _Status] = {}
        self._outputs: list[Output] = []
        self._changes: list[CacheChanges] = []
        self._adapter_answers: list[AdapterAnswer] = []
        self._calls: dict[int, tuple[int, list[Steered]]] = {}
        """Of each steering call: how many owners were asked, and their answers so far."""

    def submit(self, request: Request) -> None:
        self._tell(self._chooser.choose(request), Submit.of(request))

    def steer(self, request: Request, steering: Steering) -> None:
        """Each owner has a cache of its own. Pins are the pool's, so one owner keeps them all."""
        owners = range(1 if steering.action in ("pin", "release") else 1 + len(self._links))
        self._calls[request.id] = len(owners), []
        for owner in owners:
            self._tell(owner, Steer(Submit.of(request), steering))

    def abort(self, request_id: int) -> None:
        self._chooser.end(request_id)
        self._tell_all(Abort(request_id))  # it may have ended, and its owner still hold its pages for a hand-off

    def abort_all(self) -> None:
        self._tell_all(Stop())

    def release_handoff(self, ticket: str) -> None:
        self._tell(0, ReleaseHandoff(ticket))

    def reset_cache(self) -> None:
        self._chooser.forget_caches()
        self._tell_all(ResetCache())

    def manage_adapters(self, command: AdapterCommand) -> None:
        self._tell_all(command)

    def step(self) -> bool:
        progressed = self._own.step() | self._lockstep.end_round()
        outputs, answers = self._own.take_outputs(), self._own.take_answers()
        for index, link in enumerate(self._links):
            for status in map(_decode_status, link.receive()):
                self._statuses[index] = status
                outputs += [*status.update.tokens, *status.update.failures]
                answers += status.update.answers
                self._changes += status.update.changes
                self._adapter_answers += status.update.adapter_answers
        for answer in answers:
            self._calls[answer.request_id][1].append(answer)
        for output in outputs:
            if not isinstance(output, Token) or output.finish_reason:
                self._chooser.end(output.request_id)
        self._outputs += outputs
        return progressed

    def take_outputs(self) -> list[Output]:
        outputs, self._outputs = self._outputs, []
        return outputs

    def take_answers(self) -> list[Steered]:
        done = [request_id for request_id, (asked, answers) in self._calls.items() if len(answers) == asked]
        return [_merged(self._calls.pop(request_id)[1]) for request_id in done]

    def take_adapter_answers(self) -> list[AdapterAnswer]:
        answers, self._adapter_answers = self._adapter_answers, []
        return answers + self._own.take_adapter_answers()

    def take_changes(self) -> list[CacheChanges]:
        changes, self._changes = self._changes, []
        return changes + self._own.take_changes()

    @property
    def is_idle(self) -> bool:
        idle_after = [status.num_commands if status.is_idle else None for _, status in sorted(self._statuses.items())]
        return self._own.is_idle and idle_after == self._num_sent

    def stats(self) -> Stats:
        own = self._own.stats()
        others = [status.update.stats for status in self._statuses.values()]
        for other in others:
            add_values(own.values, other.values)
        return Stats("degraded" if any(other.pool == "degraded" for other in others) else own.pool, own.values)

    def shutdown(self) -> None:
        self._lockstep.leave()
        self._own.shutdown()

    def _tell_all(self, command: Command) -> None:
        for owner in range(1 + len(self._links)):
            self._tell(owner, command)

    def _tell(self, owner: int, command: Command) -> None:
        if owner == 0:
            dispatch(self._own, command)
        else:
            self._links[owner - 1].send(encode(command))
            self._num_sent[owner - 1] += 1


def _merged(answers: list[Steered]) -> Steered:
    """Any refusal, or else the longest hit and the sum of the counts."""
    best = max(answers, key=lambda each: (each.refusal is not None, each.cached.total, each.cached.device))
    return replace(best, count=sum(each.count for each in answers))


def serve_as_owner(engine: Engine, lockstep: Lockstep, link: Link) -> None:
    """On the other ranks. It never sleeps: it waits for rank 0 to begin the next round."""
    num_commands, told = 0, None
    while not lockstep.is_over:
        for command in map(decode_command, link.receive()):
            dispatch(engine, command)
            num_commands += 1
        engine.step()
        is_idle = engine.is_idle
        status = _Status(take_update(engine), is_idle, num_commands)
        if status != told or status.update.tokens:
            link.send(encode(told := status))
        lockstep.end_round()
