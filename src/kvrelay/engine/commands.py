"""What a client's commands do to an engine, and what it is told in return."""

from typing import Protocol

from kvrelay.core.changes import CacheChanges
from kvrelay.core.messages import (
    Abort,
    AdapterAnswer,
    AdapterCommand,
    Command,
    FindBusySlots,
    NameAdapters,
    ReleaseHandoff,
    ResetCache,
    Steer,
    Stop,
    Submit,
    Update,
    WriteAdapter,
)
from kvrelay.core.request import Failure, Output, Request, Token
from kvrelay.core.stats import Stats
from kvrelay.core.steering import Steered, Steering


class Commandable(Protocol):
    """An `Engine`, or several that pose as one."""

    def submit(self, request: Request) -> None: ...

    def steer(self, request: Request, steering: Steering) -> None: ...

    def abort(self, request_id: int) -> None: ...

    def abort_all(self) -> None: ...

    def release_handoff(self, ticket: str) -> None: ...

    def reset_cache(self) -> None: ...

    def manage_adapters(self, command: AdapterCommand) -> None: ...

    def step(self) -> bool: ...

    def take_outputs(self) -> list[Output]: ...

    def take_answers(self) -> list[Steered]: ...

    def take_adapter_answers(self) -> list[AdapterAnswer]: ...

    def take_changes(self) -> list[CacheChanges]: ...

    @property
    def is_idle(self) -> bool: ...

    def stats(self) -> Stats: ...

    def shutdown(self) -> None: ...


def dispatch(engine: Commandable, command: Command) -> None:
    match command:
        case Submit():
            engine.submit(command.unpack())
        case Steer(prefix, steering):
            engine.steer(prefix.unpack(), steering)
        case Abort(request_id):
            engine.abort(request_id)
        case ReleaseHandoff(ticket):
            engine.release_handoff(ticket)
        case ResetCache():
            engine.reset_cache()
        case FindBusySlots() | WriteAdapter() | NameAdapters():
            engine.manage_adapters(command)
        case Stop():
            engine.abort_all()


def take_update(engine: Commandable) -> Update:
    outputs = engine.take_outputs()
    tokens = [output for output in outputs if isinstance(output, Token)]
    failures = [output for output in outputs if isinstance(output, Failure)]
    return Update(
        tokens, failures, engine.stats(), engine.take_answers(), engine.take_changes(), engine.take_adapter_answers()
    )
