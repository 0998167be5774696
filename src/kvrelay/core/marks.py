"""A snapshot that serves only a conversation's next turn has a *mark* in the pool, so that any server may remove it.

To the server that resumes from it, such a snapshot looks like one at the end of a shared document. The mark is a second
copy of its first page under another hash, so it is stored, checked, evicted and deleted like any page.
"""

LONG_TOKENS = 4096
"""Computing so many tokens again costs more than keeping one more snapshot."""


def mark_of(block_hash: bytes) -> bytes:
    """A sweep names one for every block of a prompt, which a second digest would make slow."""
    return block_hash[::-1]
