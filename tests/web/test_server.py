"""The connections of a server or a router."""

import asyncio
import resource
from contextlib import closing, nullcontext, suppress

import pytest
from starlette.responses import PlainTextResponse

from kvrelay.web.drain import Drain
from kvrelay.web.listener import Listener
from kvrelay.web.server import WebServer

KEEP_ALIVE_S = 0.5
REQUEST = b"GET / HTTP/1.1\r\nHost: here\r\n\r\n"


async def slow_app(scope, receive, send):
    await asyncio.sleep(2 * KEEP_ALIVE_S)
    await PlainTextResponse("done")(scope, receive, send)


async def drip(writer):
    writer.write(b"GET / HTTP/1.1\r\nNote: ")
    while True:
        await asyncio.sleep(0.02)
        writer.write(b"a")


async def heard_until_closed(listener, first, *, drips):
    reader, writer = await asyncio.open_connection(*listener.address.split(":"))
    with closing(writer):
        writer.write(first)
        heard = await reader.readuntil(b"done") if first else b""
        dripping = asyncio.create_task(drip(writer) if drips else asyncio.sleep(0))
        with suppress(ConnectionError):
            heard += await reader.read()
        dripping.cancel()
        return heard


def test_headers_have_a_deadline_that_a_slow_reply_does_not(monkeypatch):
    monkeypatch.setattr("kvrelay.web.server.KEEP_ALIVE_S", KEEP_ALIVE_S)
    server = WebServer(slow_app, Drain(0, lambda: None), connections=10, files_each=1)
    server.capture_signals = nullcontext

    async def scenario(listener):
        serving = asyncio.create_task(server.serve([listener.open()]))
        cases = [(b"", False), (b"", True), (REQUEST, True)]
        async with asyncio.timeout(60):
            heard = await asyncio.gather(*[heard_until_closed(listener, first, drips=drips) for first, drips in cases])
        server.should_exit = True
        await serving
        return heard

    with closing(Listener("127.0.0.1", 0)) as listener:
        assert [each[-4:] for each in asyncio.run(scenario(listener))] == [b"", b"", b"done"]


@pytest.mark.parametrize("files_each", [1, 2])
def test_connections_are_as_many_as_the_hard_limit_on_files_allows(files_each):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most - 1, most))
    server = WebServer(slow_app, Drain(0, lambda: None), connections=most, files_each=files_each)
    assert resource.getrlimit(resource.RLIMIT_NOFILE) == (most, most)
    assert server.config.limit_concurrency == most // (files_each + 1)
