"""What a policy is told, and what it answers. None of it does I/O, so a simulation can stand in for all of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from kvrelay.core.stats import PoolHealth
from kvrelay.router.prompt import Prompt


class Server(Protocol):
    load: int
    """Requests that are open on it."""
    cache_tokens: int
    pool: PoolHealth | None
    """None if it does not say."""
    restarts: int


class Job(Protocol):
    @property
    def conversation(self) -> str | None: ...

    @property
    def prompt(self) -> Prompt: ...

    @property
    def is_streamed(self) -> bool: ...


S = TypeVar("S", bound=Server)


@dataclass(frozen=True, slots=True)
class Placement(Generic[S]):
    server: S
    settle: Callable[[bool], None] = lambda has_begun: None
    """Call it once: when the reply has begun, or with False when the attempt has ended without one."""


class Policy(Protocol[S]):
    def place(self, candidates: Sequence[S], job: Job) -> Placement[S]: ...

    def suggest(self, conversation: str, server: S) -> None:
        """This server had the conversation's last turn, which may have come with no name."""

    def forget(self, server: S) -> None:
        """It has left the fleet."""
