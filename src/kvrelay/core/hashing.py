"""Content addresses. These bytes name stored pages, so a change here is a new stored format."""

import struct
from array import array
from hashlib import sha256

_HASH_BYTES = 32
_TOKEN_BYTES = 4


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
    """The chain of hashes of one request's whole blocks. Each covers the salt and every token up to its end."""

    def __init__(self, tokens_per_block: int, salt: str | None) -> None:
        self._size = tokens_per_block
        self._root = digest(salt=salt)
        self.whole: list[bytes] = []

    def extend(self, tokens: "array[int]", num_tokens: int) -> None:
        """Hash the blocks that are whole within the first `num_tokens`."""
        step = self._size * _TOKEN_BYTES
        data = tokens[len(self.whole) * self._size : num_tokens // self._size * self._size].tobytes()
        # The same bytes as `digest(parent=..., tokens=...)`, without its cost for each block.
        parent_header, tokens_header = _header("parent", _HASH_BYTES), _header("tokens", step)
        parent = self.parent_of(len(self.whole))
        for start in range(0, len(data), step):
            parent = sha256(parent_header + parent + tokens_header + data[start : start + step]).digest()
            self.whole.append(parent)

    def parent_of(self, block: int) -> bytes:
        return self.whole[block - 1] if block else self._root
