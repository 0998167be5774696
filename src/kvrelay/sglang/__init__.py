"""The pool as a storage backend of SGLang's hierarchical cache. Only SGLang imports this package."""

from kvrelay.sglang.storage import KvRelayStorage

__all__ = ["KvRelayStorage"]
