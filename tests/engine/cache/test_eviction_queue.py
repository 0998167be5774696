"""The order of eviction, against sorting everything each time."""

import math
from random import Random

import pytest

from kvrelay.core.eviction import NORMAL, EvictionQueue, Priority


@pytest.mark.parametrize("seed", range(5))
def test_the_lowest_priority_goes_first_and_then_the_oldest(seed):
    rng, now, pushed = Random(seed), 0, {}
    queue = EvictionQueue(lambda: now)

    def rank(item):
        priority, age = pushed[item]
        return (priority if priority.expires_at > now else NORMAL).level, age

    for now in range(3000):
        item, action = rng.randrange(40), rng.random()
        if action < 0.6:
            other = Priority(rng.choice([0, NORMAL.level, 100]), rng.choice([math.inf, now + rng.randrange(60)]))
            pushed[item] = rng.choice([NORMAL, other]), now
            queue.push(item, pushed[item][0])
        elif action < 0.7:
            pushed.pop(item, None)
            queue.discard(item)
        elif pushed:
            first = min(pushed, key=rank)
            assert queue.pop() == first
            del pushed[first]
        assert (len(queue), set(queue)) == (len(pushed), set(pushed))
