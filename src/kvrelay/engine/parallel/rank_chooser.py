"""Chooses the attention-DP owner of a request: the one that has most of its prompt, unless that is much busier."""

from array import array
from collections import OrderedDict

from kvrelay.core.affinity import keeps_affinity, remember
from kvrelay.core.hashing import BlockHashes, digest
from kvrelay.core.request import Request

_MAX_HOMES = 16384


class RankChooser:
    """What each owner has cached is estimated from the prompts that it was sent. A wrong guess costs only time."""

    def __init__(self, size: int, tokens_per_block: int, blocks_per_owner: int) -> None:
        self._tokens_per_block, self._blocks_per_owner = tokens_per_block, blocks_per_owner
        self._loads = [0] * size
        self._blocks: list[OrderedDict[bytes, int]] = [OrderedDict() for _ in range(size)]
        self._homes: OrderedDict[bytes, int] = OrderedDict()
        self._open: dict[int, int] = {}
        self._last = size - 1

    def choose(self, request: Request) -> int:
        hashes, ticket = self._hashes(request), digest(ticket=request.ticket)
        conversation = digest(salt=request.cache_salt, conversation=request.conversation_id)
        # The choices of a hand-off stay together, since the first owner to be done with the ticket releases it.
        owner = self._homes[ticket] if ticket in self._homes else self._best(hashes, self._homes.get(conversation))
        self._last = self._open[request.id] = owner
        self._loads[owner] += 1
        for block_hash in reversed(hashes):  # tails are evicted first
            remember(self._blocks[owner], block_hash, owner, self._blocks_per_owner)
        for key, label in ((conversation, request.conversation_id), (ticket, request.ticket)):
            if label is not None:
                remember(self._homes, key, owner, _MAX_HOMES)
        return owner

    def end(self, request_id: int) -> None:
        if (owner := self._open.pop(request_id, None)) is not None:
            self._loads[owner] -= 1

    def forget_caches(self) -> None:
        for blocks in self._blocks:
            blocks.clear()

    def _best(self, hashes: list[bytes], home: int | None) -> int:
        size, least = len(self._loads), min(self._loads)
        in_turn = [(self._last + 1 + offset) % size for offset in range(size)]
        fit = [owner for owner in in_turn if keeps_affinity(self._loads[owner], least)]
        return max(fit, key=lambda owner: (owner == home, self._hit(owner, hashes), -self._loads[owner]))

    def _hashes(self, request: Request) -> list[bytes]:
        images = [(image.start, image.digest or b"") for image in request.images]
        hashes = BlockHashes(self._tokens_per_block, request.cache_salt, digest(adapter=request.adapter), images)
        try:
            hashes.extend(array("i", request.prompt), len(request.prompt))
        except OverflowError:  # its owner will refuse it
            return []
        return hashes.whole

    def _hit(self, owner: int, hashes: list[bytes]) -> int:
        return next((i for i, block_hash in enumerate(hashes) if block_hash not in self._blocks[owner]), len(hashes))
