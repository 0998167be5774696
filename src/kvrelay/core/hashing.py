"""Content addresses. These bytes name stored pages, so a change here is a new stored format."""

import struct
from array import array
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from hashlib import sha256

_HASH_BYTES = 32
_TOKEN_BYTES = 4


@lru_cache(maxsize=256)
def _header(tag: str, length: int) -> bytes:
    return struct.pack("<B", len(tag)) + tag.encode() + struct.pack("<Q", length)


def digest(**fields: bytes | str | int | None) -> bytes:
    """SHA-256 of tagged, length-prefixed fields. None is left out, so a new optional field changes no old hash."""
    state = sha256()
    for tag, value in fields.items():
        if value is not None:
            data = value if isinstance(value, bytes) else str(value).encode(errors="surrogatepass")
            state.update(_header(tag, len(data)) + data)
    return state.digest()


class BlockHashes:
    """The chain of hashes of one request's whole blocks. Each covers all that shaped the KV up to its end."""

    def __init__(
        self,
        tokens_per_block: int,
        salt: str | None,
        adapter: bytes | None = None,
        images: Iterable[tuple[int, bytes]] = (),
        looks_ahead: bool = False,
    ) -> None:
        """`images` are (first token, digest). With `looks_ahead`, a hash also covers the token after its block."""
        self._size, self._ahead = tokens_per_block, int(looks_ahead)
        self._root = digest(salt=salt, adapter=adapter)
        self._images: defaultdict[int, bytes] = defaultdict(bytes)
        for start, image in images:
            self._images[start // tokens_per_block] += digest(start=start, image=image)
        self.whole: list[bytes] = []

    def extend(self, tokens: "array[int]", num_tokens: int) -> None:
        """Hash the blocks that are whole within the first `num_tokens`."""
        step = self._size * _TOKEN_BYTES
        length, end = step + self._ahead * _TOKEN_BYTES, min(num_tokens + self._ahead, len(tokens))
        data = tokens[len(self.whole) * self._size : end].tobytes()
        # The same bytes as `digest(parent=..., tokens=...)`, without its cost for each block.
        parent_header, tokens_header = _header("parent", _HASH_BYTES), _header("tokens", length)
        parent = self.parent_of(len(self.whole))
        for start in range(0, len(data) - length + 1, step):
            parent = sha256(parent_header + parent + tokens_header + data[start : start + length]).digest()
            if self._images and (images := self._images.get(len(self.whole))):
                parent = digest(block=parent, images=images)
            self.whole.append(parent)

    def parent_of(self, block: int) -> bytes:
        return self.whole[block - 1] if block else self._root
