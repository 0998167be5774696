"""KV events as vLLM sends them: MessagePack on a ZeroMQ PUB socket, with a ROUTER socket for replay."""

import logging
import threading
from array import array
from contextlib import suppress
from typing import Any

import zmq
from msgspec.msgpack import encode

from kvrelay.config.settings import KvEventsConfig
from kvrelay.core.changes import Block
from kvrelay.errors import ConfigError
from kvrelay.frontend.events.endpoints import is_private, listens_on
from kvrelay.frontend.events.log import Batch, EventLog, attention_kind, by_group, extra_keys, runs

log = logging.getLogger(__name__)

_MEDIUM = "GPU"
"""vLLM's word for any device."""
_END_OF_REPLAY = (-1).to_bytes(8, signed=True)
_MAX_RECEIVED_BYTES = 1024
_POLL_MS = 100


class Publisher:
    """`publish` never blocks. A subscriber that falls behind loses batches, and sees that by their numbers."""

    def __init__(self, config: KvEventsConfig, events: EventLog) -> None:
        self._events, self._topic, self._context = events, config.topic.encode(), zmq.Context()
        self._stop, self._replayer = threading.Event(), None
        try:
            self._live = self._open(zmq.PUB, config.endpoint, min(config.hwm, config.max_queue_size))
            if config.replay_endpoint:
                socket = self._open(zmq.ROUTER, config.replay_endpoint, config.buffer_steps + 1)
                self._replayer = threading.Thread(
                    target=self._replay, args=[socket], name="kvrelay-replay", daemon=True
                )
                self._replayer.start()
        except ConfigError:
            self.close()
            raise
        self.publish(events.snapshot())

    def publish(self, batch: Batch) -> None:
        self._live.send_multipart(self._frames(batch))

    def close(self) -> None:
        self._stop.set()
        if self._replayer:
            self._replayer.join(5)
        self._context.destroy(linger=0)

    def _open(self, kind: int, endpoint: str, max_queued: int) -> "zmq.Socket[bytes]":
        socket = self._context.socket(kind)
        socket.sndhwm, socket.maxmsgsize, socket.ipv6 = max_queued, _MAX_RECEIVED_BYTES, "[" in endpoint
        binds = kind == zmq.ROUTER or listens_on(endpoint)
        try:
            socket.bind(endpoint) if binds else socket.connect(endpoint)
        except zmq.ZMQError as error:
            socket.close()
            verb = "listen on" if binds else "connect to"
            raise ConfigError(
                f"kv_events_config: cannot {verb} {endpoint!r}: {zmq.strerror(error.errno or 0)}"
            ) from None
        if binds and not is_private(endpoint):
            log.warning("whoever can reach %s can read every prompt and reply from the KV events", endpoint)
        return socket

    def _replay(self, socket: "zmq.Socket[bytes]") -> None:
        with socket:
            while not self._stop.is_set():
                with suppress(ValueError):  # a request of another shape gets no answer
                    if socket.poll(_POLL_MS):
                        client, _, first = socket.recv_multipart()
                        self._answer(socket, client, int.from_bytes(first))

    def _answer(self, socket: "zmq.Socket[bytes]", client: bytes, first: int) -> None:
        batches = self._events.since(first)
        for batch in [self._events.snapshot()] if batches is None else batches:
            socket.send_multipart([client, b"", *self._frames(batch)])
        socket.send_multipart([client, b"", b"", _END_OF_REPLAY, b""])

    def _frames(self, batch: Batch) -> list[bytes]:
        events = [
            *[{"type": "AllBlocksCleared"}] * batch.clears,
            *(_removed(group, hashes) for group, hashes in by_group(batch.removed).items()),
            *map(_stored, runs(batch.stored)),
        ]
        return [self._topic, batch.number.to_bytes(8), encode([batch.time, events, 0])]


def _removed(group: int, hashes: list[int]) -> dict[str, Any]:
    return {"type": "BlockRemoved", "block_hashes": hashes, "medium": _MEDIUM, "group_idx": group}


def _stored(run: list[Block]) -> dict[str, Any]:
    first, tokens = run[0], array("i", b"".join(block.tokens for block in run)).tolist()
    return {
        "type": "BlockStored",
        "block_hashes": [block.hash for block in run],
        "parent_block_hash": first.parent,
        "token_ids": tokens,
        "block_size": len(tokens) // len(run),
        "lora_id": None,
        "medium": _MEDIUM,
        "lora_name": first.adapter,
        "extra_keys": [extra_keys(block) or None for block in run],
        "group_idx": first.group,
        "kv_cache_spec_kind": attention_kind(first),
        "kv_cache_spec_sliding_window": first.window,
    }
