"""Drop plans: the window pages that only a conversation's next turn needs."""

from collections import Counter, OrderedDict, deque

from kvrelay.core.hashing import digest
from kvrelay.core.request import Request
from kvrelay.engine.cache.pages import PageAllocator, PageKey

MAX_CONVERSATIONS = 16384

Plan = frozenset[PageKey]


class Conversations:
    """A plan does not pin its pages. It says which may go early, once later turns have plans of their own."""

    def __init__(self, allocator: PageAllocator, max_num_turns: int) -> None:
        self._allocator = allocator
        self._max_num_turns = max_num_turns
        self._active: dict[bytes, int] = {}
        self._plans: OrderedDict[bytes, deque[Plan]] = OrderedDict()
        self._covered: Counter[PageKey] = Counter()

    def __len__(self) -> int:
        return len(self._active) + len(self._plans)

    def begin(self, request: Request) -> None:
        """Track `request`, unless its conversation has one running: then it is no clear successor of the last."""
        if request.conversation_id is not None:
            self._active.setdefault(_key(request), request.id)

    def end(self, request: Request, plan: Plan | None) -> None:
        """Without a new plan the old ones stay, since the next turn may still resume from them."""
        key = _key(request)
        if self._active.get(key) != request.id:
            return
        del self._active[key]
        if not plan:
            return
        plans = self._plans[key] = self._plans.pop(key, deque())
        plans.append(plan)
        self._covered.update(plan)
        while len(plans) > self._max_num_turns:
            for page_key in self._uncover(plans.popleft()):
                self._allocator.drop(page_key, "reuse_policy")
        self._forget_oldest()

    def _forget_oldest(self) -> None:
        # Plans that name far more pages than there are must be mostly about evicted ones.
        while len(self._plans) > MAX_CONVERSATIONS or len(self._covered) > 2 * self._allocator.capacity:
            for plan in self._plans.popitem(last=False)[1]:
                self._uncover(plan)

    def _uncover(self, plan: Plan) -> list[PageKey]:
        """Retire `plan`, and give the pages that no other covers."""
        self._covered.subtract(plan)
        uncovered = sorted(page_key for page_key in plan if not self._covered[page_key])
        for page_key in uncovered:
            del self._covered[page_key]
        return uncovered


def _key(request: Request) -> bytes:
    # Salted, so that one tenant cannot drop another's pages by guessing an id.
    return digest(salt=request.cache_salt, conversation=request.conversation_id)
