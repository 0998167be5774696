"""Attention data parallelism: each rank has a whole engine, and rank 0 deals the requests out among them."""

from collections.abc import Sequence

import msgspec

from kvrelay.core.messages import (
    Abort,
    Command,
    ReleaseHandoff,
    ResetCache,
    Stop,
    Submit,
    Update,
    decode_command,
    encode,
)
from kvrelay.core.request import Output, Request, Token
from kvrelay.core.stats import Stats, add_values
from kvrelay.engine.commands import dispatch, take_update
from kvrelay.engine.engine import Engine
from kvrelay.engine.executor.lockstep import Lockstep
from kvrelay.engine.parallel.messages import Link
from kvrelay.engine.parallel.rank_chooser import RankChooser


class _Account(msgspec.Struct, frozen=True):
    update: Update
    is_idle: bool
    num_commands: int
    """How many it has obeyed, so that an old account is not taken for idleness."""


_decode_account = msgspec.msgpack.Decoder(_Account).decode


class DataParallelEngine:
    """On rank 0. Each `step` is one round of all owners, so its pace is theirs."""

    def __init__(self, own: Engine, lockstep: Lockstep, links: Sequence[Link], chooser: RankChooser) -> None:
        self._own, self._lockstep, self._links, self._chooser = own, lockstep, links, chooser
        self._num_sent = [0] * len(links)
        self._accounts: dict[int, _Account] = {}
        self._outputs: list[Output] = []

    def submit(self, request: Request) -> None:
        self._tell(self._chooser.choose(request), Submit.of(request))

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

    def step(self) -> bool:
        progressed = self._own.step() | self._lockstep.end_round()
        outputs = self._own.take_outputs()
        for index, link in enumerate(self._links):
            for account in map(_decode_account, link.receive()):
                self._accounts[index] = account
                outputs += [*account.update.tokens, *account.update.failures]
        for output in outputs:
            if not isinstance(output, Token) or output.finish_reason:
                self._chooser.end(output.request_id)
        self._outputs += outputs
        return progressed

    def take_outputs(self) -> list[Output]:
        outputs, self._outputs = self._outputs, []
        return outputs

    @property
    def is_idle(self) -> bool:
        idle_after = [
            account.num_commands if account.is_idle else None for _, account in sorted(self._accounts.items())
        ]
        return self._own.is_idle and idle_after == self._num_sent

    def stats(self) -> Stats:
        own = self._own.stats()
        others = [account.update.stats for account in self._accounts.values()]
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


def serve_as_owner(engine: Engine, lockstep: Lockstep, link: Link) -> None:
    """On the other ranks. It never sleeps: it waits for rank 0 to begin the next round."""
    num_commands, told = 0, None
    while not lockstep.is_over:
        for command in map(decode_command, link.receive()):
            dispatch(engine, command)
            num_commands += 1
        engine.step()
        is_idle = engine.is_idle
        account = _Account(take_update(engine), is_idle, num_commands)
        if account != told or account.update.tokens:
            link.send(encode(told := account))
        lockstep.end_round()
