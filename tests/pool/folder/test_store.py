"""What a folder keeps and evicts, and how large it gets."""

import ctypes
import logging
import random
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvrelay.core.eviction import Priority
from kvrelay.pool.memory import no_pinning
from kvrelay.pool.stores.base import Write
from kvrelay.pool.stores.folder import database
from kvrelay.system.sizes import GIB, MIB
from tests.support.folders import SIZE, check_accounts, content, data_bytes, held, names, query, write
from tests.support.pages import stored_pages
from tests.support.waiting import eventually

KEPT = Priority(100)


def pass_through(store, count, prefix="traffic"):
    for key in names(prefix, count):
        assert write(store, [key]) == [Write.DONE]


def test_a_prompt_that_is_too_long_keeps_its_head(open_store):
    store, began = open_store(22 * SIZE), time.monotonic()
    keys = names("block", 23)
    write(store, keys[:22], begun_at=began)
    assert write(store, keys, begun_at=began) == [Write.DONE] * 22 + [Write.DECLINED]

    began = time.monotonic()  # a second request hits the head, and offers the rest again
    assert store.contains(keys) == [True] * 22 + [False]
    assert write(store, keys[22:], begun_at=began) == [Write.DECLINED]
    assert held(store, keys) == keys[:22]


def test_the_least_recently_used_go_one_at_a_time_and_tails_first(open_store):
    store, old, new = open_store(8 * SIZE), names("old", 4), names("new", 4)
    write(store, old)
    write(store, new)
    store.contains(old)
    pass_through(store, 2)
    assert held(store, old + new) == old + new[:2]


def test_a_clock_that_was_set_back_does_not_stop_saves(open_store, in_memory):
    store = open_store(4 * SIZE)
    write(store, names("old", 4))
    query(in_memory, "UPDATE pages SET used_at = used_at + 3600e9")
    assert write(store, ["new"]) == [Write.DONE]


def test_eviction_does_no_more_work_in_a_large_pool(open_store, in_memory, monkeypatch):
    steps, connect = [], database.sqlite3.connect

    def counting(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.set_progress_handler(lambda: steps.append(1), 100)
        return connection

    monkeypatch.setattr(database.sqlite3, "connect", counting)
    costs = []
    for count in (200, 20_000):
        store = open_store(count * 256, in_memory / str(count))
        write(store, names("old", count), 256)
        steps.clear()
        assert write(store, names("new", 10), 256) == [Write.DONE] * 10
        assert store.contains(names("new", 10)) == [True] * 10
        write(store, [])
        costs.append(len(steps))
    assert 0 < costs[1] < 1.2 * costs[0]


def test_memory_is_taken_only_as_the_pool_fills(open_store, in_memory):
    store = open_store(8 * GIB)
    assert data_bytes(in_memory) == 0
    write(store, ["first"])
    assert data_bytes(in_memory) == 16 * MIB
    keys = names("large", 20)
    write(store, keys, MIB)
    assert data_bytes(in_memory) == 32 * MIB and held(store, keys, MIB) == keys


def test_pages_of_several_sizes_make_room_for_each_other(open_store, in_memory):
    store, rng, sizes = open_store(256 * SIZE), random.Random(0), {}
    for number in range(150):
        size, keys = rng.choice((100, SIZE, 3000, 20_000)), names(number, rng.randint(1, 4))
        sizes |= dict.fromkeys(keys, size)
        assert write(store, keys, size) == [Write.DONE] * len(keys)
        store.contains(rng.sample(list(sizes), min(3, len(sizes))))
        store.remove(rng.sample(list(sizes), 1))
        check_accounts(in_memory)
    pages = stored_pages(in_memory)
    assert all(held(store, [key], sizes[key]) for key in pages)
    assert 100 * SIZE < sum(page.size for page in pages.values()) <= data_bytes(in_memory) <= 256 * SIZE


def test_a_page_that_is_larger_than_every_file_gets_a_new_one(open_store, in_memory):
    store = open_store(32 * MIB)
    write(store, names("small", 32), MIB)
    assert write(store, ["large"], 20 * MIB) == [Write.DONE]
    assert held(store, ["large"], 20 * MIB) and data_bytes(in_memory) <= 32 * MIB
    check_accounts(in_memory)


def test_writers_that_start_together_keep_to_one_limit(open_store, in_memory):
    def run(name):
        store = open_store(50 * SIZE)
        return {result for i in range(40) for result in write(store, [*names(f"{name}{i}", 4), f"common{i}"])}

    with ThreadPoolExecutor(4) as threads:
        assert set().union(*threads.map(run, "abcd")) <= {Write.DONE, Write.DECLINED}
    keys = list(stored_pages(in_memory))
    assert 45 <= len(keys) <= 50 and held(open_store(), keys) == keys and data_bytes(in_memory) == 50 * SIZE
    check_accounts(in_memory)


def test_a_joiner_adopts_the_limit_and_can_raise_it_but_not_lower_it(open_store, caplog):
    first, keys = open_store(384 * SIZE), names("page", 384)
    write(first, keys)
    assert open_store().max_bytes == 384 * SIZE and not caplog.records

    small = open_store(19 * SIZE)
    write(small, ["new"])
    assert (small.max_bytes, held(small, keys)) == (384 * SIZE, keys[:-1])
    assert [record.levelno for record in caplog.records if "though max_size is 19KiB" in record.message] == [
        logging.WARNING
    ]

    open_store(400 * SIZE)
    pass_through(first, 16)
    assert held(first, keys) == keys[:-1]


def test_a_server_that_is_alone_lowers_the_limit_and_loses_no_page(in_memory, open_store):
    first = open_store(GIB)
    write(first, ["page"])
    first._session.close(in_use=False).result()
    second = open_store(32 * MIB)
    assert (second.max_bytes, held(second, ["page"])) == (32 * MIB, ["page"])


def test_the_limit_outlives_the_folder(open_store, in_memory):
    open_store(5 * SIZE)
    store = open_store()
    shutil.rmtree(in_memory)
    assert store.contains(["page"]) == [False] and not in_memory.exists()
    pass_through(store, 20)
    assert data_bytes(in_memory) == 5 * SIZE


def test_files_are_pinned_once_ahead_of_need_and_let_go_when_deleted(open_store, in_memory):
    pinned = []

    def pin(address, size):
        pinned.append(size)
        return lambda: pinned.remove(size)

    writer, reader = open_store(), open_store(pinner=pin)
    write(writer, ["page"])
    eventually(lambda: reader.locate(["page"])[0].address)
    [place] = reader.locate(["page"])
    shutil.rmtree(in_memory)
    assert reader.locate(["page"]) == [None]
    assert (ctypes.string_at(place.address, SIZE), sum(pinned)) == (content("page"), 16 * MIB)
    del place
    eventually(lambda: not pinned)


@pytest.mark.parametrize("in_place", [False, True])
def test_large_transfers_are_whole_and_in_order(open_store, in_place):
    store, keys = open_store(64 * MIB, pinner=no_pinning if in_place else None), names("page", 13)
    write(store, ["first"], MIB + 8)
    eventually(lambda: bool(store.locate(["first"])[0].address) == in_place)
    write(store, keys, MIB + 8)
    assert held(store, keys[::-1], MIB + 8) == keys[::-1]


def test_kept_pages_go_last_until_their_time_is_up(open_store):
    store = open_store(20 * SIZE)
    write(store, ["saved"], priority=KEPT)
    write(store, ["present", "brief", "plain"])
    store.keep(["present"], Priority(50, time.monotonic() + 600))
    store.keep(["present", "brief"], Priority(50, time.monotonic() + 0.2))
    time.sleep(0.2)
    pass_through(store, 100)
    assert held(store, ["saved", "present", "brief", "plain"]) == ["saved", "present"]


def test_kept_pages_hold_at_most_half_and_the_lowest_and_the_tails_give_way(open_store, in_memory):
    store, high, low = open_store(20 * SIZE), names("high", 4), names("low", 16)
    write(store, high, priority=KEPT)
    write(store, low, priority=Priority(50))
    pass_through(store, 100)
    assert held(store, high + low) == high + low[:6]
    check_accounts(in_memory)
