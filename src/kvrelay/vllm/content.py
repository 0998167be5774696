"""Hashes a vLLM request's blocks with our own chain."""

import logging
from array import array
from collections import OrderedDict
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from hashlib import sha256
from typing import Any, NamedTuple

import torch
from vllm.config import VllmConfig
from vllm.v1.request import Request

from kvrelay.core.hashing import BlockHashes, digest
from kvrelay.vllm.adapters import Adapter, adapter_digest, look_at
from kvrelay.vllm.messages import Identity

log = logging.getLogger(__name__)

_MAX_MEDIA = 1 << 16


class Names(NamedTuple):
    """Of all but the tokens."""

    adapter: Adapter | None = None
    adapter_digest: bytes | None = None
    media: tuple[tuple[int, bytes], ...] = ()
    num_tokens: int | None = None
    """If set, what follows these tokens has no name, and stays out of the pool."""


_NAMELESS = Names(num_tokens=0)


class Content:
    def __init__(self, request: Request, identity: Identity, names: Names) -> None:
        self.adapter = names.adapter
        self._request, self._limit, self._tokens = request, names.num_tokens, array("i")
        size, salt = identity.spec.tokens_per_block, request.cache_salt or None
        self._hashes = BlockHashes(size, salt, names.adapter_digest, names.media, identity.looks_ahead)

    def hashes(self) -> list[bytes]:
        """Of the whole blocks that are known by now."""
        self._tokens.extend(self._request.all_token_ids[len(self._tokens) : self._limit])
        self._hashes.extend(self._tokens, len(self._tokens))
        return self._hashes.whole


class Namer:
    """Hashes adapters and media on a thread of its own, so that other requests do not wait for that."""

    def __init__(self, config: VllmConfig) -> None:
        self._lora_config = config.lora_config
        self._thread = ThreadPoolExecutor(1, "kvrelay-names")
        self._media: OrderedDict[str, bytes | None] = OrderedDict()

    def name(self, request: Request) -> Future[Names]:
        # Embeddings have no token ids, a resumable request rewrites its tokens, and pooling has inputs of its own.
        is_nameless = request.prompt_embeds is not None or request.resumable or request.pooling_params is not None
        media = [(item.mm_position.offset, item.identifier, item.data) for item in request.mm_features]
        if request.lora_request or media:
            return self._thread.submit(self._name, request.lora_request, media, is_nameless)
        names: Future[Names] = Future()
        names.set_result(_NAMELESS if is_nameless else Names())
        return names

    def shutdown(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _name(self, lora: Any, media: list[tuple[int, str, Any]], is_nameless: bool) -> Names:
        try:
            adapter = lora and look_at(lora)
            content = adapter and adapter_digest(adapter.files, lora, self._lora_config)
            digests = [(start, self._media_digest(identifier, data)) for start, identifier, data in media]
        except Exception:  # it must cost this request its hit, and not the engine its life
            log.exception("a request could not be named, and does not use the pool")
            return _NAMELESS
        if is_nameless or (adapter and not content):
            return _NAMELESS
        limit = min((start for start, each in digests if not each), default=None)
        return Names(adapter, content, tuple((start, each) for start, each in digests if each), limit)

    def _media_digest(self, identifier: str, data: Any) -> bytes | None:
        """A client may choose the identifier. vLLM's own caches trust it, so one that had two meanings has no name."""
        is_at_hand = data is not None and "address" not in data  # in shared memory, only the workers can read it
        content = _hash({key: field.data for key, field in data.items()}) if is_at_hand else None
        if self._media.setdefault(identifier, content) != content and is_at_hand:
            self._media[identifier] = None
        self._media.move_to_end(identifier)
        if len(self._media) > _MAX_MEDIA:
            self._media.popitem(last=False)
        return self._media[identifier]


def _hash(value: Any) -> bytes:
    """Of what the processor made of an image, a video or a sound."""
    if isinstance(value, torch.Tensor):
        data = value.cpu().contiguous().view(-1).view(torch.uint8).numpy().data
        return digest(shape=str(tuple(value.shape)), dtype=str(value.dtype), content=sha256(data).digest())
    if isinstance(value, Mapping):
        return digest(fields=b"".join(digest(key=key, value=_hash(value[key])) for key in sorted(value)))
    if isinstance(value, list | tuple):
        return digest(items=b"".join(map(_hash, value)))
    if value is None or isinstance(value, int | float | str):
        return digest(value=repr(value))
    raise TypeError(f"cannot hash a {type(value).__name__}")
