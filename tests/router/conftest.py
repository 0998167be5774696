import asyncio
import threading
from contextlib import ExitStack, closing

import pytest
import uvicorn

from kvrelay.router.app import create_app
from kvrelay.router.router import RouterOptions, open_router
from kvrelay.web.listener import Listener
from tests.router.mocks import Handler, MockServer, RouterClient
from tests.support.waiting import eventually


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def mock(cleanup):
    def start(name, behave=Handler.answer):
        cleanup.callback((server := MockServer(name, behave)).stop)
        return server

    return start


@pytest.fixture
def quick_checks(monkeypatch):
    monkeypatch.setattr("kvrelay.router.backend.CHECK_INTERVAL_S", 0.02)


@pytest.fixture
def route(cleanup):
    """Starts a router on a thread, and gives a client. Without `quick_checks` it checks its servers only once."""

    def start(*servers, context=(), policy="round-robin", reply_timeout_s=60, api_key=None):
        urls = {"servers": [each.url for each in servers], "context_servers": [each.url for each in context]}
        options = RouterOptions(**urls, policy=policy, reply_timeout_s=reply_timeout_s, api_key=api_key)
        listener, running = cleanup.enter_context(closing(Listener("127.0.0.1", 0))), []

        async def serve():
            async with open_router(options) as router:
                config = uvicorn.Config(create_app(router, api_key), lifespan="off", ws="none", log_config=None)
                sockets = [listener.open()]
                running.append(uvicorn.Server(config))
                await running[0].serve(sockets)

        (thread := threading.Thread(target=asyncio.run, args=(serve(),), daemon=True)).start()
        (server,) = eventually(lambda: running)
        cleanup.callback(thread.join, 60)
        cleanup.callback(setattr, server, "should_exit", True)
        return cleanup.enter_context(RouterClient(listener.url))

    return start


@pytest.fixture(autouse=True)
def _no_later_checks(monkeypatch):
    monkeypatch.setattr("kvrelay.router.backend.CHECK_INTERVAL_S", 3600)
