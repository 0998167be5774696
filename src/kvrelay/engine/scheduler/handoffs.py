"""The pages that a context server keeps for a generation server, and the tickets that this server is done with."""

from collections import Counter
from collections.abc import Iterable

from kvrelay.core.layout import PageRef
from kvrelay.core.request import Request
from kvrelay.engine.cache.manager import CacheManager
from kvrelay.engine.handoff.orders import HandoffOrders, Hold, Take, Tickets
from kvrelay.engine.scheduler.sequence import Sequence
from kvrelay.errors import OverloadedError, RequestError


class Handoffs:
    """A hold has its request's id. The worker ends it: when it is released, or at its deadline."""

    def __init__(self, cache: CacheManager, tickets: Tickets | None, max_holds: int) -> None:
        self._cache, self._tickets, self._max_holds = cache, tickets, max_holds
        self.holds: dict[int, Hold] = {}
        self._undelivered: list[Hold] = []
        self._releases: dict[str, None] = {}
        self._users: Counter[str] = Counter()
        """The choices of one request all come with its ticket."""

    @property
    def is_idle(self) -> bool:
        return not (self.holds or self._releases)

    def check(self, request: Request) -> None:
        if not request.hands_off and request.ticket is None:
            return
        if self._tickets is None:
            raise RequestError("disaggregated_params", "this server has no cache_transceiver_config")
        if request.ticket is not None:
            self._tickets.check(request.ticket)
        elif len(self.holds) >= self._max_holds:
            raise OverloadedError(f"{len(self.holds)} prompts wait for a generation server")

    def hold(self, seq: Sequence) -> str:
        """Keep what is needed to resume at the prompt's last whole block. Gives the ticket."""
        assert self._tickets is not None and seq.table is not None
        spec, content, ticket = self._cache.spec, seq.content, self._tickets.issue()
        num_tokens = (content.prompt_length - 1) // spec.tokens_per_block * spec.tokens_per_block
        pages = tuple(
            PageRef(group, block, content.hashes.whole[block], seq.table.get(group, block))
            for group in range(len(spec.groups))
            for block in spec.needed_blocks(group, num_tokens)
        )
        for ref in pages:
            self._cache.allocator.hold(ref.page)
        if pages:
            self.holds[seq.id] = Hold(seq.id, ticket, pages)
            self._undelivered.append(self.holds[seq.id])
        return ticket

    def release(self, ticket: str) -> None:
        self._releases[ticket] = None

    def add(self, seq: Sequence) -> None:
        if seq.ticket is not None:
            self._users[seq.ticket] += 1

    def done_with(self, seq: Sequence) -> None:
        """`seq` has taken its pages, or has no more need of them."""
        if (ticket := seq.ticket) is None:
            return
        seq.ticket = None
        self._users[ticket] -= 1
        if not self._users[ticket]:
            del self._users[ticket]
            self.release(ticket)

    def cancel(self, request_id: int) -> None:
        """The client left just as its ticket was on the way."""
        if hold := self.holds.get(request_id):
            self.release(hold.ticket)

    def orders(self, takes: tuple[Take, ...]) -> HandoffOrders | None:
        if not (takes or self._undelivered or self._releases):
            return None
        orders = HandoffOrders(tuple(self._undelivered), takes, tuple(self._releases))
        self._undelivered, self._releases = [], {}
        return orders

    def finish(self, hold_ids: Iterable[int]) -> None:
        for hold_id in hold_ids:
            if hold := self.holds.pop(hold_id, None):
                self._cache.allocator.release(ref.page for ref in sorted(hold.pages, key=lambda ref: -ref.block))
