"""A client that leaves, or stops reading, holds nothing."""

import asyncio
import json
from http.client import HTTPConnection
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

from kvrelay import SamplingParams
from kvrelay.core.request import Request, Token
from kvrelay.errors import OverloadedError
from kvrelay.frontend.frontend import Job
from kvrelay.frontend.generation import Generation
from kvrelay.frontend.metrics import RequestMetrics
from kvrelay.frontend.text.tokenizer import NoTokenizer
from kvrelay.server.delta_stream import MAX_UNREAD_TOKENS, MergedStream
from tests.support.models import random_prompt
from tests.support.waiting import eventually


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_frees_its_pages(tiny, stream):
    body = {"prompt": random_prompt(40, seed=300), "max_tokens": 130_000, "ignore_eos": True, "stream": stream}
    connection = HTTPConnection(urlsplit(tiny.url).netloc)
    connection.request("POST", "/v1/completions", json.dumps(body))
    assert eventually(lambda: tiny.client.metrics()["requests_running"]) == 1

    connection.close()
    assert eventually(lambda: tiny.client.metrics()["pages_in_use"] == 0, timeout_s=20)
    assert "Traceback" not in tiny.process.log_file.read_text()


def stream_with_backlog(count, abort):
    def start(job, deliver):
        for number in range(1, count + 1):
            deliver(Token(7, 3, finish_reason="length" if number == count else None))
        return Generation(Request(7, job.prompt, job.params), abort, NoTokenizer())

    deltas = MergedStream(SimpleNamespace(start=start, metrics=RequestMetrics()))
    deltas.submit([Job([3], SamplingParams())])
    return deltas


def test_a_reader_that_falls_too_far_behind_is_dropped():
    aborted = []

    async def read_late():
        deltas = stream_with_backlog(MAX_UNREAD_TOKENS + 1, aborted.append)
        await asyncio.sleep(0)
        assert aborted == [7]
        return [delta async for delta in deltas]

    with pytest.raises(OverloadedError, match="behind"):
        asyncio.run(read_late())


@pytest.mark.parametrize(("turn_s", "expected"), [(0, [0, 1] * 3), (3600, [0, 0, 0, 1, 1, 1])])
def test_readers_with_a_backlog_take_turns(turn_s, expected, monkeypatch):
    for name in ("TURN_S_EACH", "MAX_TURN_S"):
        monkeypatch.setattr(f"kvrelay.server.delta_stream.{name}", turn_s)
    order = []

    async def read(reader, deltas):
        async for _ in deltas:
            order.append(reader)

    async def read_both():
        await asyncio.gather(*[read(reader, stream_with_backlog(3, None)) for reader in (0, 1)])

    asyncio.run(read_both())
    assert order == expected
