"""Talks to an OpenAI-compatible server, and times its streams."""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import httpx
import msgspec
from prometheus_client.parser import text_string_to_metric_families

from kvrelay.errors import KvRelayError

REPLY_TIMEOUT_S = 1800
SAVE_TIMEOUT_S = 300


@dataclass(slots=True)
class TimedReply:
    chunk_times_s: list[float] = field(default_factory=list)
    """Since the request was sent."""
    text: str = ""
    usage: dict[str, Any] = field(default_factory=dict)

    @property
    def first_token_s(self) -> float:
        return self.chunk_times_s[0]

    @property
    def token_gap_s(self) -> float:
        """The mean, since chunks may arrive in bunches."""
        return (self.chunk_times_s[-1] - self.first_token_s) / (int(self.usage["completion_tokens"]) - 1)

    @property
    def cached_tokens(self) -> int:
        return int(self._details.get("cached_tokens") or 0)

    def cached_from(self, source: str) -> int:
        """All cached tokens, if the server does not say where they came from."""
        return int(self._details.get("cached_tokens_by_source", {}).get(source, self.cached_tokens))

    def record(self, chunk: Mapping[str, Any], time_s: float) -> None:
        self.usage = chunk.get("usage") or self.usage
        for choice in chunk.get("choices", ()):
            self.chunk_times_s.append(time_s)
            self.text += choice.get("text") or choice.get("delta", {}).get("content") or ""

    @property
    def _details(self) -> dict[str, Any]:
        return self.usage.get("prompt_tokens_details") or {}


class ServerClient:
    """Sends the key in KVRELAY_API_KEY, if there is one. Any failure is a `KvRelayError`."""

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        key = os.environ.get("KVRELAY_API_KEY")
        headers = {"content-type": "application/json"} | ({"authorization": f"Bearer {key}"} if key else {})
        # No proxy from the environment: it would be timed too.
        self._http = httpx.Client(headers=headers, timeout=httpx.Timeout(REPLY_TIMEOUT_S, connect=10), trust_env=False)

    def is_healthy(self) -> bool:
        try:
            return self._http.get(f"{self.url}/health", timeout=5).is_success
        except httpx.HTTPError:
            return False

    def model_card(self) -> dict[str, Any]:
        with self._request("GET", "/v1/models") as response:
            return dict(msgspec.json.decode(response.read())["data"][0])

    def metrics(self) -> dict[str, float]:
        """By name, less the `kvrelay_` prefix."""
        with self._request("GET", "/metrics") as response:
            families = text_string_to_metric_families(response.read().decode())
        return {each.name.removeprefix("kvrelay_"): each.value for family in families for each in family.samples}

    def wait_for_saves(self) -> None:
        """Until all that the server has computed is in the pool, or given up."""
        deadline = time.monotonic() + SAVE_TIMEOUT_S
        while self.metrics().get("pool_saves_pending"):
            if time.monotonic() > deadline:
                raise KvRelayError(f"{self.url} did not finish its saves within {SAVE_TIMEOUT_S} s")
            time.sleep(0.05)

    def stream(self, **fields: Any) -> TimedReply:
        """A streamed chat if `fields` has messages, else a streamed completion."""
        path = "/v1/chat/completions" if "messages" in fields else "/v1/completions"
        body = msgspec.json.encode({**fields, "stream": True, "stream_options": {"include_usage": True}})
        reply, start = TimedReply(), time.perf_counter()
        with self._request("POST", path, body) as response:
            for chunk in self._chunks(response):
                reply.record(chunk, time.perf_counter() - start)
        if not (reply.chunk_times_s and reply.usage):
            raise KvRelayError(f"{self.url} sent a stream with no tokens or no usage")
        return reply

    def close(self) -> None:
        self._http.close()

    def _chunks(self, response: httpx.Response) -> Iterator[dict[str, Any]]:
        for line in response.iter_lines():
            if line.startswith("data:") and not line.endswith("[DONE]"):
                chunk = msgspec.json.decode(line.removeprefix("data:"))
                if "error" in chunk:
                    raise KvRelayError(f"{self.url} broke off a stream: {chunk['error']}")
                yield chunk

    @contextmanager
    def _request(self, method: str, path: str, body: bytes | None = None) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(method, self.url + path, content=body) as response:
                if not response.is_success:
                    text = response.read()[:500].decode(errors="replace")
                    raise KvRelayError(f"{self.url}{path} answered {response.status_code}: {text}")
                yield response
        except (httpx.HTTPError, httpx.InvalidURL, msgspec.DecodeError) as error:
            raise KvRelayError(f"{self.url}{path} failed: {error}") from None
