"""Lets requests on one prefix wait for the one that is already loading or computing it."""

from kvrelay.scheduler.sequence import Sequence


class Makers:
    def __init__(self, tokens_per_block: int) -> None:
        self._size = tokens_per_block
        self._by_block: dict[bytes, Sequence] = {}
        self._blocks: dict[int, list[bytes]] = {}
        self._awaited: dict[int, tuple[Sequence, int]] = {}
        """By waiting request: the maker, and the length of the prefix that the two share."""

    def add(self, seq: Sequence, start: int) -> None:
        """`seq` is admitted, and will make its blocks from token `start` on."""
        self._awaited.pop(seq.id, None)
        blocks = self._blocks[seq.id] = seq.content.hashes.whole[start // self._size :]
        self._by_block.update(dict.fromkeys(blocks, seq))

    def remove(self, seq: Sequence) -> None:
        self._awaited.pop(seq.id, None)
        for block in self._blocks.pop(seq.id, ()):
            if self._by_block.get(block) is seq:
                del self._by_block[block]

    def is_waiting(self, seq: Sequence) -> bool:
        awaited = self._awaited.get(seq.id)
        return awaited is not None and self._is_making(*awaited)

    def wait(self, seq: Sequence, start: int) -> bool:
        """Park `seq` if somebody is making the block that follows its hit of `start` tokens."""
        awaited = self._awaited.get(seq.id)
        if awaited and awaited[0].num_settled >= awaited[1] > start:
            return False  # it was made and not kept, so waiting for the next maker would gain nothing either
        hashes, block = seq.content.prefix.hashes, start // self._size
        maker = self._by_block.get(hashes[block]) if block < len(hashes) else None
        if maker is None:
            return False
        while block < len(hashes) and self._by_block.get(hashes[block]) is maker:
            block += 1
        self._awaited[seq.id] = (maker, block * self._size)
        return self.is_waiting(seq)

    def _is_making(self, maker: Sequence, num_tokens: int) -> bool:
        return maker.id in self._blocks and (maker.is_loading or maker.num_settled < num_tokens)
