"""Servers with a tiny model, and greedy completions from them as token ids."""

import json
import time
from dataclasses import dataclass, field

import httpx

from kvrelay.bench.client import MAX_EVENT_BYTES
from kvrelay.web.event_stream import EventReader

_http = httpx.Client(timeout=60, trust_env=False)


def start_server(cluster, model, name, **settings):
    """Unlike a test's server, it keeps the default deadlines, and computes a prefix that loads too slowly."""
    return cluster.start_server(name, model, dtype="float32", device="cpu", **settings)


@dataclass
class Reply:
    tokens: list = field(default_factory=list)
    arrivals: list = field(default_factory=list)
    """Seconds from the request to each chunk."""
    cached: dict = None
    """Tokens by source."""

    def add(self, chunk, seconds):
        if "error" in chunk:
            raise httpx.HTTPError(str(chunk["error"]))
        for choice in chunk["choices"]:
            self.tokens += choice.get("token_ids") or ()
            self.arrivals.append(seconds)
        if chunk.get("usage"):
            self.cached = chunk["usage"]["prompt_tokens_details"]["cached_tokens_by_source"]


def complete(server, prompt, max_tokens, *, stream=False, hang_up=lambda reply: False, **fields):
    """A stream is dropped as soon as `hang_up(reply)` is true."""
    body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    body |= {"return_token_ids": True, **fields}
    body |= {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    reply, began = Reply(), time.perf_counter()
    with _http.stream("POST", f"{server.url}/v1/completions", json=body) as response:
        response.raise_for_status()
        for data in _events(response) if stream else [response.read()]:
            reply.add(json.loads(data), time.perf_counter() - began)
            if hang_up(reply):
                break
    return reply


def _events(response):
    reader = EventReader(MAX_EVENT_BYTES)
    return (data for piece in response.iter_bytes() for data in reader.feed(piece))


def abandon(server, prompt, seconds, **fields):
    """Hangs up after `seconds` at most, which may be in the middle of the prompt's load."""
    body = {"prompt": prompt, "max_tokens": 200, "ignore_eos": True, **fields}
    try:
        _http.post(
            f"{server.url}/v1/completions", json=body, timeout=httpx.Timeout(60, read=seconds)
        ).raise_for_status()
    except httpx.ReadTimeout:
        return


def steer(server, action, **body):
    """Gives the status."""
    return _http.post(f"{server.url}/cache/{action}", json=body).status_code


def pool_health(server):
    return _http.get(f"{server.url}/health").json()["pool"]
