"""The connector protocol, with scripted connectors on the simulator's device."""

from collections import Counter

import pytest

from kvrelay.connector import ASK_AGAIN, KvCacheConnectorScheduler, KvCacheConnectorWorker, LoadReport, Offer
from kvrelay.core.request import CachedTokens
from kvrelay.engine.scheduler.connector import join
from kvrelay.errors import ConfigError
from tests.sim.world import World, make_spec


class Script(KvCacheConnectorScheduler):
    save_when = "never"

    def __init__(self, offer):
        self.offer, self.asked, self.released = offer, 0, []

    def ask(self):
        self.asked += 1
        return self.offer


class Reserving(Script):
    def reserve_prefix(self, request, num_computed_tokens, reservation_id):
        return self.ask()

    def release_prefix_reservation(self, request, reservation_id, start, end):
        self.released.append((start, end))


class Querying(Script):
    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return self.ask()

    def cancel_load(self, request, start, end):
        self.released.append((start, end))


class Worker(KvCacheConnectorWorker):
    """Delivers the right bytes for the first `blocks` blocks, once `is_open`."""

    def __init__(self, server):
        self.server, self.loads, self.pending, self.is_open, self.blocks = server, [], [], True, 10**6

    def start_load_kv(self, meta):
        self.loads += meta.prefix_loads
        self.pending += meta.prefix_loads
        self._write()

    def get_finished_prefix_loads(self):
        if not self.is_open:
            return []
        self._write()
        done, self.pending = self.pending, []
        return [LoadReport(load.reservation_id, {0: range(self.blocks)}) for load in done]

    def _write(self):
        for ref in (ref for load in self.pending for ref in load.pages if self.is_open and ref.block < self.blocks):
            self.server.executor.page(ref.page)[:-1] = self.server.world.expected[0][ref.group, ref.block_hash]


@pytest.fixture
def world():
    with World(make_spec(block=32)) as world:
        yield world


def scripted(world, half, pages=32, **settings):
    server = world.add_server(pages, connector=lambda server: (half, Worker(server)), **settings)
    return server, server.connector.worker


def charges(plan):
    return [len(chunk.tokens) for chunk in plan.chunks]


@pytest.mark.parametrize("chunked", [True, False])
@pytest.mark.parametrize(("offered", "charged", "finished"), [(64, [32, 32], 2), (0, [96], 1)])
def test_a_reserved_prefix_is_not_charged_to_the_budget(world, chunked, offered, charged, finished):
    server, _ = scripted(world, Reserving(Offer(offered)), max_num_tokens=128, enable_chunked_prefill=chunked)
    answers = [server.submit(world.prompt(96)) for _ in range(2)]

    server.tick()

    assert charges(server.executor.plans[0]) == charged + [32] * (chunked and not offered)
    assert sum(bool(answer.tokens) for answer in answers) == finished
    server.finish(*answers)
    assert all(server.is_right(answer) and answer.cached == CachedTokens(pool=offered) for answer in answers)


@pytest.mark.parametrize(
    ("half", "settings"),
    [
        (Querying((64, False)), {}),
        (Reserving(Offer(64)), {"scheduler_config": {"enable_prefix_aware_scheduling": False}}),
    ],
)
def test_a_connector_that_is_asked_late_earns_no_budget(world, half, settings):
    server, _ = scripted(world, half, max_num_tokens=128, enable_chunked_prefill=False, **settings)
    answers = [server.submit(world.prompt(96)) for _ in range(2)]

    server.tick()

    assert (charges(server.executor.plans[0]), half.asked) == ([32], 1)
    server.finish(*answers)
    assert all(server.is_right(answer) and answer.cached.pool == 64 for answer in answers)
    assert half.asked == 2


@pytest.mark.parametrize(("offered", "released"), [(96, [(64, 96), (0, 64)]), (50, [(32, 50), (0, 32)]), (7, [(0, 7)])])
def test_an_offer_is_trimmed_to_whole_blocks_short_of_the_last_token(world, offered, released):
    server, _ = scripted(world, half := Reserving(Offer(offered)))
    assert server.is_right(server.generate(world.prompt(96)))
    assert half.released == released


def test_the_older_style_gets_back_only_what_is_not_loaded(world):
    server, _ = scripted(world, half := Querying((96, True)))
    answer = server.generate(world.prompt(96))
    assert (server.is_right(answer), answer.cached.pool, half.released) == (True, 64, [(64, 96)])


def test_a_rejected_candidate_gives_back_its_reservation_and_moves_no_data(world):
    server, worker = scripted(world, half := Reserving(Offer(64, is_async=True)), pages=4)
    first, second = (server.submit(world.prompt(96)) for _ in range(2))

    server.step()

    assert [load.request_id for load in worker.loads] == [first.id]
    assert (half.asked, half.released, server.pool.num_held) == (2, [(0, 64), (0, 64)], 2)
    server.finish(first, second)
    assert server.is_right(second)
    assert len(half.released) == half.asked


def test_a_load_keeps_its_pages_when_the_client_cancels(world):
    server, worker = scripted(world, half := Reserving(Offer(64, is_async=True)))
    worker.is_open = False
    prompt = world.prompt(96)
    cancelled = server.submit(prompt)
    server.tick()
    server.engine.abort(cancelled.id)
    server.tick()
    assert (server.pool.num_held, half.released) == (2, [])

    worker.is_open = True
    server.drain()
    assert (server.pool.num_held, half.released) == (0, [(0, 64)])
    again = server.generate(prompt)
    assert (server.is_right(again), again.cached) == (True, CachedTokens(device=64))


@pytest.mark.parametrize("offer", [ASK_AGAIN, Offer(64, is_async=True)])
def test_a_request_that_waits_is_parked_while_others_run(world, offer):
    server, worker = scripted(world, half := Reserving(offer))
    worker.is_open = False
    parked, short = server.submit(world.prompt(96)), server.submit(world.prompt(10))

    server.finish(short)
    assert parked.tokens == []

    half.offer, worker.is_open = Offer(64, is_async=True), True
    server.finish(parked)
    assert (server.is_right(parked), parked.cached.pool) == (True, 64)


@pytest.mark.parametrize("is_async", [True, False])
@pytest.mark.parametrize("overlap", [0, 1])
def test_a_load_that_falls_short_keeps_what_came_and_is_not_tried_again(world, is_async, overlap):
    server, worker = scripted(world, Reserving(Offer(96, is_async)), overlap=overlap)
    worker.blocks = 1
    answer = server.generate(world.prompt(100))
    assert (server.is_right(answer), answer.cached, len(worker.loads)) == (True, CachedTokens(pool=32), 1)


@pytest.mark.parametrize("offer", [ASK_AGAIN, Offer(64, is_async=True), Offer(64)])
def test_a_connector_that_never_answers_costs_time_but_not_the_answer(world, offer):
    server, worker = scripted(world, Reserving(offer))
    worker.is_open = False
    answer = server.submit(world.prompt(96))
    server.finish(answer)
    assert (server.is_right(answer), answer.cached) == (True, CachedTokens())


def test_pages_that_a_connector_never_gives_back_are_a_deadlock_but_only_once_it_is_overdue(world):
    server, worker = scripted(world, Reserving(Offer(64, is_async=True)), pages=4)
    worker.is_open = False
    answer = server.submit(world.prompt(96))
    server.run_until(lambda: world.loop.time() > 50)
    assert not answer.is_done

    server.finish(answer)
    assert "deadlock" in answer.failure.message
    assert "4 of 4 are held" in answer.failure.message
    assert "1 loads" in answer.failure.message


def test_a_server_that_was_frozen_gives_its_transfers_a_moment_to_end(world):
    server, worker = scripted(world, Reserving(Offer(64, is_async=True)), pages=4)
    worker.is_open = False
    answer = server.submit(world.prompt(96))
    server.tick(seconds=100)
    server.run_until(lambda: world.loop.time() > 100.5)
    worker.is_open = True
    server.finish(answer)
    assert server.is_right(answer)


def test_a_decode_step_with_nothing_to_transfer_never_calls_the_connector(world):
    server = world.add_server(connector="pool")
    answers = [server.submit(world.prompt(33), max_tokens=20) for _ in range(8)]
    server.run_until(lambda: all(answer.tokens for answer in answers) and not server.scheduler.saves)
    calls = Counter()
    for half in (server.connector.scheduler, server.connector.worker):
        for name in (name for name in dir(half) if not name.startswith("_") and callable(getattr(half, name))):
            method = getattr(half, name)
            setattr(half, name, lambda *args, name=name, method=method: calls.update([name]) or method(*args))

    server.tick()
    assert (charges(server.executor.plans[-1]), calls) == ([1] * 8, {})
    server.finish(*answers)
    assert calls["request_finished"] == 8


def test_half_a_protocol_is_refused_by_name():
    class Forgetful(KvCacheConnectorScheduler):
        def reserve_prefix(self, request, num_computed_tokens, reservation_id):
            return Offer(0)

    lacking = r"Forgetful\.release_prefix_reservation, .*start_load_kv, .*get_finished_prefix_loads, .*get_finished;"
    with pytest.raises(ConfigError, match=lacking):
        join(Forgetful(None), KvCacheConnectorWorker(None))
