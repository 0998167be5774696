"""Talks to an OpenAI-compatible server, and times its streams."""

import os
import re
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection, IncompleteRead
from socket import socket
from typing import Any, cast
from urllib.parse import urlsplit

import msgspec
from prometheus_client.parser import text_string_to_metric_families

from kvrelay.bench.recording import Recording, record
from kvrelay.errors import KvRelayError
from kvrelay.system.sizes import MIB
from kvrelay.web.errors import HttpError
from kvrelay.web.event_stream import EventReader

REPLY_TIMEOUT_S = 1800
CONNECT_TIMEOUT_S = 10
SAVE_TIMEOUT_S = 300
MAX_EVENT_BYTES = 16 * MIB
MAX_RECORDED_BYTES = 4096 * MIB
PEER_BLOCK_TOKENS = 256
"""Allowed for on a server that does not state its block size."""
PEER_SAVE_WAIT_S = 2
"""Given to a server that does not say when its saves are done."""
PLAIN_SAMPLING = {"temperature": 0, "repetition_penalty": 1.0}
"""A checkpoint's own penalty would apply even to a greedy reply, and change both its tokens and the cost of a step."""
_READ_BYTES = 64 * 1024
_OUR_PREFIX = re.compile("^(vllm:)?kvrelay_")


class RefusedError(KvRelayError):
    """The server answered, with a 4xx."""


@dataclass(slots=True)
class TimedReply:
    sent_at: float = 0
    """By `time.perf_counter`."""
    chunk_times_s: list[float] = field(default_factory=list)
    """Since the request was sent."""
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    usage: dict[str, Any] = field(default_factory=dict)

    @property
    def first_token_s(self) -> float:
        return self.chunk_times_s[0]

    @property
    def chunks_at(self) -> list[float]:
        return [self.sent_at + time_s for time_s in self.chunk_times_s]

    @property
    def token_gap_s(self) -> float:
        """The mean, since chunks may arrive in bunches."""
        return (self.chunk_times_s[-1] - self.first_token_s) / (int(self.usage["completion_tokens"]) - 1)

    @property
    def cached_tokens(self) -> int:
        return int(self._details.get("cached_tokens") or 0)

    @property
    def cached_by_source(self) -> dict[str, int]:
        return self._details.get("cached_tokens_by_source") or {}

    def cached_from(self, source: str) -> int:
        """All cached tokens, if the server does not say where they came from."""
        return self.cached_by_source.get(source, self.cached_tokens)

    def record(self, chunk: Mapping[str, Any], now: float) -> None:
        self.usage = chunk.get("usage") or self.usage
        for choice in chunk.get("choices", ()):
            self.chunk_times_s.append(now - self.sent_at)
            self.text += choice.get("text") or choice.get("delta", {}).get("content") or ""
            self.token_ids += choice.get("token_ids") or ()

    @property
    def _details(self) -> dict[str, Any]:
        return self.usage.get("prompt_tokens_details") or {}


class ServerClient:
    """Sends the key in KVRELAY_API_KEY, if there is one. Any failure is a `KvRelayError`. Threads may share it.

    It is built on `http.client`, since a GPU server sends ten thousand chunks a second. httpx takes twice the processor
    time for each, and at that rate the benchmarks would be timing their own client.
    """

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        key = os.environ.get("KVRELAY_API_KEY")
        self._headers = {"content-type": "application/json"} | ({"authorization": f"Bearer {key}"} if key else {})

    @cached_property
    def card(self) -> dict[str, Any]:
        with self._request("GET", "/v1/models") as response:
            return dict(msgspec.json.decode(response.read())["data"][0])

    @property
    def engine(self) -> dict[str, Any]:
        """What the server says of its device and cache. Empty if it is not kvrelay."""
        return self.card.get("engine") or {}

    @property
    def block_tokens(self) -> int:
        return int(self.engine.get("tokens_per_block", PEER_BLOCK_TOKENS))

    def is_healthy(self) -> bool:
        try:
            with self._request("GET", "/health", timeout_s=CONNECT_TIMEOUT_S):
                return True
        except KvRelayError:
            return False

    def metrics(self) -> dict[str, float]:
        """By name, less the `kvrelay_` prefix, which in vLLM is `vllm:kvrelay_`."""
        with self._request("GET", "/metrics") as response:
            families = text_string_to_metric_families(response.read().decode())
        return {_OUR_PREFIX.sub("", each.name): each.value for family in families for each in family.samples}

    def wait_for_saves(self) -> None:
        """Until all that the server has computed is in the pool, or given up."""
        if not (self.engine or self._has_our_connector()):
            return time.sleep(PEER_SAVE_WAIT_S)
        deadline = time.monotonic() + SAVE_TIMEOUT_S
        while self.metrics().get("pool_saves_pending"):
            if time.monotonic() > deadline:
                raise KvRelayError(f"{self.url} did not finish its saves within {SAVE_TIMEOUT_S} s")
            time.sleep(0.05)
        return None

    def reset_cache(self) -> None:
        with self._request("POST", "/reset_prefix_cache") as response:
            response.read()

    def tokenize_chat(self, text: str) -> list[int]:
        """The prompt of a chat in which the user has said `text`."""
        body = {"model": self.card["id"], "messages": [{"role": "user", "content": text}]}
        with self._request("POST", "/tokenize", msgspec.json.encode(body)) as response:
            return list(msgspec.json.decode(response.read())["tokens"])

    def stream(self, **fields: Any) -> TimedReply:
        """A streamed chat if `fields` has messages, else a streamed completion."""
        reply = TimedReply()
        for _ in self.follow(reply, **fields):
            pass
        if not (reply.chunk_times_s and reply.usage):
            raise KvRelayError(f"{self.url} sent a stream with no tokens or no usage")
        return reply

    def stream_at_once(self, requests: Sequence[Mapping[str, Any]], chunks: int) -> list[TimedReply]:
        """Sends requests of one kind together, and cancels them once each has brought so many chunks, or has ended.

        Until then their streams are only recorded, and not parsed.
        """
        path, bodies = _stream_path(requests[0]), [_stream_body(fields) for fields in requests]
        with self._failures(path):
            with ExitStack() as stack:
                sockets = [stack.enter_context(closing(self._all_but_last_byte(path, body))).sock for body in bodies]
                sent_at = time.perf_counter()
                for each, body in zip(sockets, bodies, strict=True):
                    each.sendall(body[-1:])
                recordings = record(sockets, chunks, REPLY_TIMEOUT_S, MAX_RECORDED_BYTES)
            return [self._replay(path, recording, sent_at) for recording in recordings]

    def follow(self, reply: TimedReply, /, **fields: Any) -> Generator[None, None, None]:
        """Like `stream`, but pauses after each chunk that it adds to `reply`. Closing it cancels the request."""
        path, body = _stream_path(fields), _stream_body(fields)
        reply.sent_at = time.perf_counter()
        with self._request("POST", path, body) as response:
            for chunk in self._chunks(response):
                reply.record(chunk, time.perf_counter())
                yield

    def _all_but_last_byte(self, path: str, body: bytes) -> HTTPConnection:
        """A server that streams is slow to take connections, so all are made before any request begins."""
        connection = self._connect(REPLY_TIMEOUT_S)
        headers = self._headers | {"connection": "close", "content-length": str(len(body))}
        connection.request("POST", urlsplit(self.url).path + path, body[:-1], headers)
        return connection

    def _replay(self, path: str, recording: Recording, sent_at: float) -> TimedReply:
        reply = TimedReply(sent_at)
        with HTTPResponse(cast(socket, recording)) as response, suppress(IncompleteRead):  # it was cancelled
            response.begin()
            self._check_status(path, response)
            for chunk in self._chunks(response):
                reply.record(chunk, recording.arrived_at)
        return reply

    def _has_our_connector(self) -> bool:
        with suppress(KvRelayError):  # it may have no metrics at all
            return "pool_saves_pending" in self.metrics()
        return False

    def _chunks(self, response: HTTPResponse) -> Iterator[dict[str, Any]]:
        events = EventReader(MAX_EVENT_BYTES)
        while piece := response.read1(_READ_BYTES):
            for chunk in map(msgspec.json.decode, events.feed(piece)):
                if "error" in chunk:
                    raise KvRelayError(f"{self.url} broke off a stream: {chunk['error']}")
                yield chunk

    @contextmanager
    def _request(
        self, method: str, path: str, body: bytes | None = None, timeout_s: float = REPLY_TIMEOUT_S
    ) -> Iterator[HTTPResponse]:
        with self._failures(path), closing(self._connect(timeout_s)) as connection:
            connection.request(method, urlsplit(self.url).path + path, body, self._headers)
            with connection.getresponse() as response:
                self._check_status(path, response)
                yield response

    def _check_status(self, path: str, response: HTTPResponse) -> None:
        if response.status != 200:
            text = response.read(500).decode(errors="replace")
            kind = RefusedError if 400 <= response.status < 500 else KvRelayError
            raise kind(f"{self.url}{path} answered {response.status}: {text}")

    @contextmanager
    def _failures(self, path: str) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, HTTPException, HttpError, msgspec.DecodeError) as error:
            raise KvRelayError(f"{self.url}{path} failed: {error}") from None

    def _connect(self, timeout_s: float) -> HTTPConnection:
        """Anew for each request, since a server may close an idle connection just as it is reused."""
        parts = urlsplit(self.url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("a server's URL must be like http://HOST:PORT")
        kind = HTTPSConnection if parts.scheme == "https" else HTTPConnection
        connection = kind(parts.netloc, timeout=CONNECT_TIMEOUT_S)
        connection.connect()
        connection.sock.settimeout(timeout_s)
        return connection


def _stream_path(fields: Mapping[str, Any]) -> str:
    return "/v1/chat/completions" if "messages" in fields else "/v1/completions"


def _stream_body(fields: Mapping[str, Any]) -> bytes:
    return msgspec.json.encode({**PLAIN_SAMPLING, **fields, "stream": True, "stream_options": {"include_usage": True}})
