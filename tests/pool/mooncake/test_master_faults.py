"""The master is killed or frozen under one engine, which is never restarted."""

import pytest

from tests.pool.mooncake.helpers import (
    SHORT_SECONDS,
    Growth,
    Prompt,
    SharedPool,
    health,
    locate_only_in_loads,
    segment_of,
)
from tests.support.waiting import eventually

pytestmark = pytest.mark.mooncake


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with SharedPool(tmp_path_factory.mktemp("pool")) as shared:
        yield shared


@pytest.fixture(scope="module")
def engine(shared, tiny_model):
    return shared.engine(tiny_model("llama"))


@pytest.mark.parametrize("when", ["before", "during"])
@pytest.mark.parametrize("fault", ["freeze", "kill"])
def test_requests_are_right_and_hits_resume(shared, engine, llama, monkeypatch, fault, when):
    master, prompt, later = shared.master, Prompt(llama), Prompt(llama)
    assert prompt.from_pool(engine) == 0
    assert prompt.from_pool(engine) == prompt.whole

    client, locate = engine.worker.client, engine.worker.client.locate

    def fail():
        getattr(master, fault)()
        monkeypatch.setattr(client, "timeout", SHORT_SECONDS)

    def fail_then_locate(keys, timeout):
        fail()
        return locate(keys, SHORT_SECONDS)

    locate_only_in_loads(monkeypatch, engine)
    fail() if when == "before" else monkeypatch.setattr(client, "locate", fail_then_locate)
    try:
        assert prompt.from_pool(engine) == 0
        eventually(lambda: health(engine) == "degraded")
        grown = Growth(engine)
        assert (prompt.from_pool(engine), later.from_pool(engine)) == (0, 0)
        assert grown["pool_lookups_total"] == grown["pool_lookup_failures_total"] == 0
        assert grown["pool_lookup_seconds_total"] == 0
    finally:
        monkeypatch.undo()
        master.thaw() if fault == "freeze" else master.start()

    eventually(lambda: health(engine) == "ok" and segment_of(engine) in master.used_bytes())
    assert prompt.from_pool(engine) == (prompt.whole if fault == "freeze" else 0)  # a new master has no keys
    assert later.from_pool(engine) == 0
    assert later.from_pool(engine) == later.whole
