"""A hybrid's conversations on two servers at once, with a store that is slow and has no faults."""

import pytest

from kvrelay.engine.cache.snapshots import Snapshots
from kvrelay.pool import worker
from tests.sim.world import World, make_spec

BLOCK, CONVERSATIONS = 4, 3
SEEDS = range(6)


def run(world, *answers):
    def is_over():
        return all(each.is_done for each in answers) and all(server.engine.is_idle for server in world.servers)

    deadline = world.loop.time() + 60
    while not is_over():
        assert world.loop.time() < deadline, "it never finishes"
        world.rng.choice(world.servers).tick()
    assert all(map(world.servers[0].is_right, answers))


def submit_anywhere(world, prompts):
    """With nothing cached, so that every hit is the pool's."""
    for server in world.servers:
        server.engine.reset_cache()
    answers = [world.rng.choice(world.servers).submit(each, max_tokens=world.rng.choice((1, 14))) for each in prompts]
    run(world, *answers)
    return answers


def count_snapshots(world):
    prefix = world.keys.key(world.spec.state_groups[-1], b"")
    return sum(key.startswith(prefix) for key in world.store.objects)


def converse(seed):
    spec = make_spec(BLOCK)
    with World(spec.with_state(2 * spec.head_bytes // 4), seed, ranks=1 + seed % 2) as world:
        world.store.latency = world.rng.choice((0.0002, 0.005))
        for _ in range(2):
            world.add_server(256, connector="pool", overlap=0.5, pool={"wait_for_pool": True})
        histories = [[] for _ in range(CONVERSATIONS)]
        for _ in range(5):
            prompts = [history + world.prompt(world.rng.randint(9, 14)) for history in histories]
            answers = submit_anywhere(world, prompts)
            for history, answer in zip(histories, answers, strict=True):
                assert answer.cached.total >= len(history) - 2 * BLOCK, "a turn lost its snapshot"
            histories = [prompt + answer.tokens for prompt, answer in zip(prompts, answers, strict=True)]
        submit_anywhere(world, [history + world.prompt(9) for history in histories[1:]])
        assert count_snapshots(world) <= 2 * CONVERSATIONS, "superseded snapshots stay"

        for wave in range(4):  # of branches from one turn. Those of a wave race with each other's removals.
            answers = submit_anywhere(world, [histories[0] + world.prompt(12) for _ in range(3)])
            assert wave < 2 or all(each.cached.total >= len(histories[0]) - 2 * BLOCK for each in answers), "a branch"


@pytest.mark.parametrize("seed", SEEDS)
def test_turns_hit_and_leave_few_snapshots_and_a_branch_point_comes_back(seed):
    converse(seed)


def remove_nothing(patch):
    async def nothing(*_):
        pass

    patch.setattr(worker, "remove_superseded", nothing)
    return "superseded snapshots stay"


def mark_a_branch_point(patch):
    want = Snapshots.want
    patch.setattr(Snapshots, "want", lambda self, content, position, **_: want(self, content, position, lasts=False))
    return "a branch"


@pytest.mark.parametrize("plant", [remove_nothing, mark_a_branch_point])
def test_a_planted_bug_is_caught(plant, monkeypatch):
    with pytest.raises(AssertionError, match=plant(monkeypatch)):
        for seed in SEEDS:
            converse(seed)
