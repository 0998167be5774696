"""Streams of events over a real connection."""

import asyncio
import json
import socket
from contextlib import asynccontextmanager

import httpx
import pytest

from kvrelay.web.drain import Drain
from kvrelay.web.responder import Responder
from kvrelay.web.server import WebServer


@asynccontextmanager
async def serving(respond):
    server = WebServer(Responder(respond), Drain(1, lambda: None), connections=10, files_each=1)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        running = asyncio.create_task(server._serve([listener]))
        yield listener.getsockname()
        server.should_exit = server.force_exit = True
        await running


def counting(count, padding):
    async def respond(writer):
        await writer.start_events()
        for number in range(count):
            await writer.event([number, "x" * padding])
            if number % 7 == 0:
                await asyncio.sleep(0)
        await writer.end_events()

    return respond


def numbers(text):
    *events, last, _ = text.split("\n\n")
    assert last == "data: [DONE]"
    return [json.loads(event.removeprefix("data: "))[0] for event in events]


@pytest.mark.parametrize("padding", [1, 30_000], ids=["gathered", "more than the connection holds"])
def test_events_arrive_whole_and_in_order_and_the_connection_serves_again(padding):
    async def ask_twice():
        async with serving(counting(300, padding)) as (host, port), httpx.AsyncClient(trust_env=False) as client:
            return [(await client.post(f"http://{host}:{port}/")).text for _ in range(2)]

    assert list(map(numbers, asyncio.run(ask_twice()))) == [list(range(300))] * 2


def test_a_client_of_http_1_0_gets_no_chunks():
    async def ask():
        async with serving(counting(20, 1)) as address:
            reader, writer = await asyncio.open_connection(*address)
            writer.write(b"POST / HTTP/1.0\r\n\r\n")
            return (await reader.read()).decode().partition("\r\n\r\n")[2]

    assert numbers(asyncio.run(ask())) == list(range(20))


def test_only_a_write_that_waits_too_long_ends_a_stream(monkeypatch):
    monkeypatch.setattr("kvrelay.web.responder.WRITE_TIMEOUT_S", 0.05)
    ended, written = asyncio.Event(), []

    async def respond(writer):
        await writer.start_events()
        try:
            await asyncio.sleep(0.2)
            for number in range(10_000):
                await writer.event("x" * 10_000)
                written.append(number)
        finally:
            ended.set()

    async def read_nothing():
        async with serving(respond) as address:
            with socket.create_connection(address) as client:
                client.sendall(b"POST / HTTP/1.1\r\nhost: a\r\n\r\n")
                await asyncio.wait_for(ended.wait(), 20)

    asyncio.run(read_nothing())
    assert 0 < len(written) < 10_000
