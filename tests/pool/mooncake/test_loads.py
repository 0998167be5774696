"""Each way of reading a page, when the page or its owner is at fault."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

from tests.pool.mooncake.helpers import (
    BLOCKS,
    SHORT_SECONDS,
    Growth,
    Prompt,
    SharedPool,
    health,
    locate_only_in_loads,
    member_of,
    once_before,
    read_page,
    replace_page,
    segment_of,
    store_of,
)
from tests.support.engines import BLOCK
from tests.support.waiting import eventually

pytestmark = pytest.mark.mooncake

CACHE_TOKENS = 1024
READERS = {
    "direct": {},
    "get": {"direct_reads": False, "async_load": False},
    "in place": {"direct_reads": False, "stage_through_host": False},
}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with SharedPool(tmp_path_factory.mktemp("pool")) as shared:
        yield shared


@pytest.fixture(scope="module")
def readers(shared, tiny_model):
    start = partial(shared.engine, tiny_model("llama"), {"max_tokens": CACHE_TOKENS}, load_timeout_ms=5000)
    return {name: start(**settings) for name, settings in READERS.items()}


def is_mapped(engine, endpoint):
    return endpoint in store_of(engine)._local_segments.by_endpoint


def move_tail(engine, prompt, owner):
    """Leaves the first two blocks where they are."""
    for key in prompt.keys(engine)[2:]:
        replace_page(engine, key, read_page(engine, key), [owner.segment_name])


def give_up_soon_on(owner, engine, monkeypatch):
    client = engine.worker.client
    read = client.read

    def read_impatiently(peer, keys, addresses, timeout):
        return read(peer, keys, addresses, SHORT_SECONDS if peer == owner.endpoint else timeout)

    monkeypatch.setattr(client, "read", read_impatiently)


def maps(owner):
    return owner.memory_name in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize("name", READERS)
def test_a_prefix_comes_from_another_engines_segment(readers, llama, name):
    reader, writer, prompt = readers[name], readers["in place" if name == "direct" else "direct"], Prompt(llama)
    eventually(lambda: is_mapped(readers["direct"], member_of(writer).segment.endpoint))
    assert prompt.from_pool(writer) == 0
    grown = Growth(reader)
    assert prompt.from_pool(reader) == prompt.whole
    assert grown["pool_pages_loaded_total"] == BLOCKS
    assert grown["pool_pages_read_directly_total"] == (BLOCKS if name == "direct" else 0)
    assert grown["prompt_tokens_computed_total"] == len(prompt.tokens) - prompt.whole


def test_a_segment_that_cannot_be_mapped_is_read_by_a_get(readers, llama, monkeypatch):
    reader, writer, prompt = readers["direct"], readers["get"], Prompt(llama)
    monkeypatch.setattr(store_of(reader)._local_segments, "_exporters", set)  # as from another host
    eventually(lambda: not is_mapped(reader, member_of(writer).segment.endpoint))
    assert prompt.from_pool(writer) == 0
    grown = Growth(reader)
    assert prompt.from_pool(reader) == prompt.whole
    assert (grown["pool_pages_loaded_total"], grown["pool_pages_read_directly_total"]) == (BLOCKS, 0)


DAMAGE = {
    "altered": lambda page: page[:100] + bytes([page[100] ^ 1]) + page[101:],
    "short": lambda page: page[:-8],
    "gone": lambda page: None,
}


@pytest.mark.parametrize("block", [0, 3, BLOCKS - 1], ids=["first", "middle", "last"])
@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(("name", "call"), [("direct", "locate"), ("get", "read"), ("in place", "read")])
def test_a_page_spoiled_after_the_lookup_is_computed_and_stored_again(
    readers, llama, monkeypatch, name, call, damage, block
):
    reader, writer, prompt = readers[name], readers["direct"], Prompt(llama)
    assert prompt.from_pool(writer) == 0
    key = prompt.keys(writer)[block]
    spoiled = DAMAGE[damage](read_page(writer, key))
    locate_only_in_loads(monkeypatch, reader)
    once_before(monkeypatch, reader, call, lambda: replace_page(writer, key, spoiled))
    grown = Growth(reader)
    assert prompt.from_pool(reader) == block * BLOCK
    assert grown["pool_pages_rejected_total"] == (damage != "gone")
    assert grown["quarantined_bytes"] == 0
    assert prompt.from_pool(writer) == prompt.whole


def test_a_second_replica_survives_its_first_owner(readers, shared, llama):
    reader, prompt = readers["get"], Prompt(llama)
    writer = shared.engine(llama, replica_num=2)
    eventually(lambda: len(shared.master.used_bytes()) == len(readers) + 1)  # a killed owner is listed for 10 s
    assert prompt.from_pool(writer) == 0
    replicas = member_of(writer).store.batch_get_replica_desc(prompt.keys(writer))
    assert [len(each) for each in replicas.values()] == [2] * BLOCKS
    assert shared.master.used_bytes()[segment_of(writer)] > 0
    writer.close()
    assert segment_of(writer) not in shared.master.used_bytes()
    assert prompt.from_pool(reader) == prompt.whole


@pytest.mark.parametrize("fault", ["stop", "kill", "freeze"])
def test_an_owner_fails(readers, shared, llama, start_owner, fault):
    """One owner holds the tail of a prompt for each reader."""
    owner, prompts = start_owner(shared.master), {name: Prompt(llama) for name in readers}
    eventually(lambda: is_mapped(readers["direct"], owner.endpoint))
    assert maps(owner)
    for name, prompt in prompts.items():
        assert prompt.from_pool(readers[name]) == 0
        move_tail(readers[name], prompt, owner)
        assert prompt.from_pool(readers[name]) == prompt.whole

    getattr(owner, fault)()
    if fault == "stop":
        eventually(lambda: owner.segment_name not in shared.master.used_bytes())
    if fault != "freeze":
        eventually(lambda: not maps(owner))  # or the dead owner's memory would never be freed

    def read_after_the_fault(name):
        prompt, reader, grown = prompts[name], readers[name], Growth(readers[name])
        needs_no_owner = (name, fault) == ("direct", "freeze")
        assert prompt.from_pool(reader) == (prompt.whole if needs_no_owner else 2 * BLOCK)
        get_failed = fault != "stop" and not needs_no_owner
        assert grown["pool_breaker_trips_total"] == get_failed
        assert (grown["quarantined_bytes"] > 0) == get_failed

    with ThreadPoolExecutor() as threads:  # in turn, their timeouts would last until the master gave the owner up
        list(threads.map(read_after_the_fault, prompts))
    owner.thaw()  # now the bytes of the failed reads may arrive
    for name, prompt in prompts.items():
        assert prompt.from_pool(readers[name]) == prompt.whole


def test_a_failed_read_in_place_does_not_shrink_the_cache(readers, shared, llama, start_owner, monkeypatch):
    reader, owner, prompt = readers["in place"], start_owner(shared.master), Prompt(llama)
    assert prompt.from_pool(reader) == 0
    move_tail(reader, prompt, owner)
    owner.freeze()
    give_up_soon_on(owner, reader, monkeypatch)
    grown = Growth(reader)
    assert prompt.from_pool(reader) == 2 * BLOCK
    assert grown["quarantined_bytes"] == (BLOCKS - 2) * reader.worker.context.spec.page_bytes
    owner.thaw()
    assert reader.metric("pages_capacity") == CACHE_TOKENS // BLOCK
    assert Prompt(llama, blocks=CACHE_TOKENS // BLOCK - 1).from_pool(reader) == 0
    eventually(lambda: health(reader) == "ok")
