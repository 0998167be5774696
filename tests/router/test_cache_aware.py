"""The policy alone, on a clock that the test moves, and in a simulated fleet."""

from types import SimpleNamespace

import pytest

from benchmarks.router_simulation import POLICIES, Server, Simulation, conversations, joint_hit_rate
from kvrelay.router import cache_aware
from kvrelay.router.cache_aware import CacheAware
from kvrelay.router.prompt import Prompt


class Fleet:
    def __init__(self, pool="none", size=2):
        self.now = 0
        self.policy = CacheAware(lambda: self.now)
        self.servers = [Server(1 << 20, pool) for _ in range(size)]

    def place(self, text, only=None, is_streamed=True):
        """Each character stands for 1,024 tokens."""
        prompt = Prompt.of("".join(each * 4096 for each in text))
        candidates = self.servers if only is None else [self.servers[only]]
        return self.policy.place(candidates, SimpleNamespace(prompt=prompt, is_streamed=is_streamed))

    def send(self, text, only=None, seconds=0, has_begun=True):
        placement = self.place(text, only)
        self.now += seconds
        placement.settle(has_begun)
        return self.servers.index(placement.server)


def test_conversations_spread_and_then_each_stays():
    fleet = Fleet(size=3)
    assert [fleet.send(name * 2) for name in "abc"] == [0, 1, 2]
    for turns in range(3, 30):
        assert [fleet.send(name * turns) for name in "cab"] == [2, 0, 1]


def test_a_lone_conversation_stays_though_other_servers_are_idle():
    fleet = Fleet("ok", size=8)
    assert {fleet.send("a" * turns) for turns in range(1, 100)} == {0}


@pytest.mark.parametrize(
    ("pool", "queue", "expected"), [("ok", 3, 0), ("ok", 6, 1), ("degraded", 6, 0), ("none", 6, 0), ("none", 12, 1)]
)
def test_a_queue_outweighs_a_hit_sooner_if_the_pool_can_give_it(pool, queue, expected):
    fleet = Fleet(pool)
    fleet.send("a", only=0)
    fleet.place("q" * queue, only=0)
    assert fleet.send("a") == expected


@pytest.mark.parametrize(("pool", "load_s", "expected"), [(None, 0.1, 1), (None, 1, 0), ("ok", 1, 0)])
def test_what_the_pool_costs_is_learnt_from_first_tokens(pool, load_s, expected):
    fleet = Fleet(pool)
    for name in "abcdefghijklmnop":
        fleet.send(name, only=0, seconds=1)
        fleet.send(name, only=1, seconds=load_s)
    fleet.send("z", only=0, seconds=1)
    fleet.place("Q" * 6, only=0)
    assert fleet.send("z") == expected


@pytest.mark.parametrize(("waited_s", "expected"), [(1, 1), (20, 0)])
def test_a_reply_that_is_not_streamed_leaves_the_queue_by_the_clock(waited_s, expected):
    fleet = Fleet()
    fleet.send("a", only=0, seconds=1)
    fleet.place("q" * 20, only=0, is_streamed=False)
    fleet.now += waited_s
    assert fleet.send("a") == expected


def test_a_server_with_too_many_open_requests_is_passed_over_whatever_it_holds():
    fleet = Fleet()
    fleet.send("a" * 100, only=0)
    fleet.servers[0].load, fleet.servers[1].load = 14, 6
    assert fleet.send("a" * 100) == 0
    fleet.servers[0].load = 18
    assert fleet.send("a" * 100) == 1


def test_a_hot_prefix_reaches_every_server_and_one_that_joins():
    fleet = Fleet(size=3)
    questions = ("s" * 7 + chr(256 + number) * 2 for number in range(1000))
    assert {fleet.send(next(questions)) for _ in range(60)} == {0, 1, 2}
    fleet.servers.append(Server(1 << 20))
    assert 3 in {fleet.send(next(questions)) for _ in range(10)}


def test_a_refused_prompt_is_not_remembered_and_displaces_nothing():
    fleet = Fleet()
    fleet.servers[1].cache_tokens = 4096
    fleet.send("a", only=1)
    before = fleet.policy.num_keys
    fleet.send("x" * 100, only=1, has_begun=False)
    assert (fleet.policy.num_keys, fleet.send("a")) == (before, 1)


@pytest.mark.parametrize("loss", ["restart", "eviction", "leaving"])
def test_what_a_server_has_lost_draws_nothing_to_it(loss):
    fleet = Fleet()
    (server := fleet.servers[1]).cache_tokens, server.load = 4096, 1
    fleet.send("a", only=1)
    assert fleet.send("a") == 1
    if loss == "restart":
        server.restarts += 1
    elif loss == "eviction":
        fleet.send("b" * 8, only=1)
    else:
        fleet.policy.forget(server)
    assert fleet.send("a") == 0


@pytest.mark.parametrize("pool", ["none", "ok"])
def test_a_simulated_fleet_hits_nearly_as_one_cache_would_and_stays_even(pool):
    requests = list(conversations(seed=1, num_requests=1000, num_servers=4, requests_per_s=4))
    ours, turns = (
        Simulation([Server(400_000, pool) for _ in range(4)], POLICIES[name]).run(requests)
        for name in ("cache-aware", "round-robin")
    )
    assert ours.hit_rate > 0.9 * joint_hit_rate(requests, 1_600_000) > turns.hit_rate
    assert ours.worst_load < 1.3
    assert sum(ours.first_tokens) < sum(turns.first_tokens)


def test_the_index_is_bounded(monkeypatch):
    monkeypatch.setattr(cache_aware, "MAX_KEYS", 400)
    fleet = Fleet(size=4)
    for number in range(100):
        fleet.send(chr(256 + number))
    assert fleet.policy.num_keys == 800
