"""A router's view of a server, built from its KV events."""

import json
from contextlib import contextmanager

import httpx
import zmq

from kvrelay.bench.cluster import Cluster, free_port
from tests.support.models import random_prompt
from tests.support.servers import complete, start_server
from tests.support.waiting import eventually

BLOCK = 32
PROMPTS = [random_prompt(70, seed % 2) + random_prompt(100, 10 + seed) for seed in range(6)]
"""Two trees, which together overflow the cache."""
SMALL_CACHE = {"max_tokens": 14 * BLOCK}


class Index:
    """Goes by tokens, and insists on every parent, as llm-d does."""

    def __init__(self):
        self.prefixes, self.kinds = {}, set()

    def apply(self, event):
        self.kinds.add(event["type"])
        if event["type"] == "AllBlocksCleared":
            self.prefixes.clear()
        elif event["type"] == "BlockRemoved":
            for block_hash in event["block_hashes"]:
                del self.prefixes[block_hash]
        else:
            parent, tokens = event["parent_block_hash"], event["token_ids"]
            assert (event["block_size"], len(tokens)) == (BLOCK, BLOCK * len(event["block_hashes"]))
            head = () if parent is None else self.prefixes[parent]
            for count, block_hash in enumerate(event["block_hashes"], 1):
                assert block_hash not in self.prefixes
                self.prefixes[block_hash] = (*head, *tokens[: count * BLOCK])

    def hit(self, prompt):
        known = set(self.prefixes.values())
        return next(end for end in range(BLOCK, len(prompt) + BLOCK, BLOCK) if (*prompt[:end],) not in known) - BLOCK


class Subscriber:
    """`decode` makes a list of dicts of a payload."""

    def __init__(self, context, config, decode):
        self._context, self._config, self._decode = context, config, decode
        self.index, self.next_number, self._live = Index(), 0, None

    def connect(self):
        """Gives how many batches were replayed. Until it hears one live, it may have subscribed too late for some."""
        self._live = self._context.socket(zmq.SUB)
        self._live.subscribe(self._config["topic"])
        self._live.connect(self._config["endpoint"])
        return self._replay()

    def disconnect(self):
        self._live.close(linger=0)

    def read(self):
        """Gives how many batches came live."""
        count = 0
        while self._live.poll(20):
            _, number, payload = self._live.recv_multipart()
            if int.from_bytes(number) > self.next_number:
                self._replay()
            elif int.from_bytes(number) == self.next_number:
                self._apply(number, payload)
            count += 1
        return count

    def _replay(self):
        with self._context.socket(zmq.DEALER) as socket:
            socket.rcvtimeo = 60_000
            socket.connect(self._config["replay_endpoint"])
            socket.send_multipart([b"", self.next_number.to_bytes(8)])
            batches = list(iter(socket.recv_multipart, [b"", b"", b"\xff" * 8, b""]))
        for _, topic, number, payload in batches:
            assert topic.decode() == self._config["topic"]
            self._apply(number, payload)
        return len(batches)

    def _apply(self, number, payload):
        self.next_number = int.from_bytes(number) + 1
        for event in self._decode(payload):
            self.index.apply(event)


@contextmanager
def publishing_server(model, decode, **settings):
    endpoints = {name: f"tcp://127.0.0.1:{free_port()}" for name in ("endpoint", "replay_endpoint")}
    config = {"enable_kv_cache_events": True, "topic": "kv@here@model", "buffer_steps": 6, **endpoints}
    with Cluster() as cluster:
        flags = "--kv-events-config", json.dumps(config)
        server = start_server(cluster, model, *flags, kv_cache_config=SMALL_CACHE, **settings).wait_ready()
        context = zmq.Context()
        try:
            yield server, Subscriber(context, config, decode)
        finally:
            context.destroy(linger=0)


def check_index_through_evictions_a_reset_and_reconnects(server, subscriber):
    def hits_after(prompts):
        for prompt in prompts:
            complete(server, prompt, 1)
        replies = (httpx.post(f"{server.url}/cache/lookup", json={"prompt": each}, timeout=60) for each in PROMPTS)
        return [reply.json()["cached_tokens"] for reply in replies]

    def agrees_with(hits):
        return eventually(lambda: list(map(subscriber.index.hit, PROMPTS)) == hits, 60, subscriber.read)

    assert subscriber.connect() == 1
    eventually(lambda: complete(server, random_prompt(33, subscriber.next_number + 99), 1) and subscriber.read())
    assert agrees_with(hits := hits_after(PROMPTS)) and min(hits) < max(hits) == 160
    assert "BlockRemoved" in subscriber.index.kinds

    subscriber.index.kinds.clear()
    server.client.reset_cache()
    assert agrees_with(hits_after([])) and subscriber.index.prefixes == {}
    assert "AllBlocksCleared" in subscriber.index.kinds

    for missed, replayed in ((PROMPTS[:2], 2), (PROMPTS * 3, 1)):  # the second outruns the buffer, so gets a snapshot
        subscriber.disconnect()
        hits = hits_after(missed)
        assert subscriber.connect() == replayed and agrees_with(hits)
