import asyncio
import os
import threading
import time
from types import SimpleNamespace

import pytest

from kvrelay.pool.background import Background, StoreThreads
from kvrelay.pool.client import StoreClient
from kvrelay.pool.stores.base import StoreError
from tests.support.waiting import eventually


def own_priority():
    return os.getpriority(os.PRIO_PROCESS, threading.get_native_id())


@pytest.mark.skipif(own_priority() == 19, reason="there is no lower priority")
def test_a_call_that_lasts_gives_way_and_later_calls_do_not(monkeypatch):
    began = threading.Event()

    def last_until_demoted():
        began.set()
        eventually(lambda: own_priority() == 19)

    async def main():
        threads = StoreThreads(asyncio.get_running_loop(), limit=1)
        lasting = threads.call(last_until_demoted)
        assert began.wait(60)  # on the loop, so that its timer finds the call running
        with pytest.raises(StoreError, match="1 calls are stuck"):
            threads.call(own_priority)
        await lasting
        monkeypatch.setattr("kvrelay.pool.background._PROMPT_SECONDS", 60)
        assert await threads.call(own_priority) == own_priority()
        threads.shutdown()

    asyncio.run(main())


def test_a_slow_lookup_keeps_its_priority():
    def contains(keys):
        time.sleep(0.3)
        return [own_priority()]

    background = Background()
    client = StoreClient(SimpleNamespace(contains=contains), background, 1, 60)
    try:
        assert background.wait(background.start(client.contains(["key"]))) == [own_priority()]
    finally:
        background.stop()
