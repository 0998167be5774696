"""Which server gets a request."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from hashlib import blake2b
from itertools import count

from kvrelay.core.affinity import keeps_affinity, remember
from kvrelay.router.backend import Backend
from kvrelay.router.cache_aware import CacheAware
from kvrelay.router.placement import Job, Placement, Policy

MAX_CONVERSATIONS = 65536


class RoundRobin:
    """The server that was chosen longest ago, which keeps turns fair while servers come and go."""

    def __init__(self) -> None:
        self._turns = count()
        self._last_turns: dict[Backend, int] = {}

    def place(self, candidates: Sequence[Backend], job: Job) -> Placement[Backend]:
        return Placement(self.choose(candidates, job.conversation))

    def choose(self, candidates: Sequence[Backend], conversation: str | None) -> Backend:
        chosen = min(candidates, key=lambda each: self._last_turns.get(each, -1))
        self._last_turns[chosen] = next(self._turns)
        return chosen

    def suggest(self, conversation: str, server: Backend) -> None:
        pass

    def forget(self, server: Backend) -> None:
        self._last_turns.pop(server, None)


class LeastLoad(RoundRobin):
    """Turns among the servers with the fewest open requests."""

    def choose(self, candidates: Sequence[Backend], conversation: str | None) -> Backend:
        least = min(each.load for each in candidates)
        return super().choose([each for each in candidates if each.load == least], conversation)


class ConversationAffinity(LeastLoad):
    """The server of the conversation's last turn, unless it is much busier than another."""

    def __init__(self) -> None:
        super().__init__()
        self._homes: OrderedDict[bytes, Backend] = OrderedDict()

    def choose(self, candidates: Sequence[Backend], conversation: str | None) -> Backend:
        if conversation is None:
            return super().choose(candidates, None)
        key = _key(conversation)
        home, least = self._homes.get(key), min(each.load for each in candidates)
        if home is None or home not in candidates or not keeps_affinity(home.load, least):
            home = super().choose(candidates, conversation)
        remember(self._homes, key, home, MAX_CONVERSATIONS)
        return home

    def suggest(self, conversation: str, server: Backend) -> None:
        remember(self._homes, _key(conversation), server, MAX_CONVERSATIONS)


def _key(conversation: str) -> bytes:
    return blake2b(conversation.encode(), digest_size=16).digest()  # an id may be as long as a body


POLICIES: dict[str, Callable[[], Policy[Backend]]] = {
    "cache-aware": CacheAware,
    "round-robin": RoundRobin,
    "least-load": LeastLoad,
    "conversation": ConversationAffinity,
}
