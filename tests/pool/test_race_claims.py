"""Who may write which page, whatever the order in which pages arrive."""

from random import Random

import pytest

from kvrelay.connector import PageRef, PrefixLoad
from kvrelay.core.rate import Rate
from kvrelay.pool.race import Race
from tests.sim.world import make_spec

BLOCK, FIRST, END = 4, 3, 60


@pytest.mark.parametrize("seed", range(40))
def test_no_page_has_two_writers_and_none_is_left_waiting(seed):
    rng, now, floor, writing = Random(seed), 0, FIRST, set()
    unclaimed = [PageRef(0, block, b"", block) for block in range(FIRST, END)]
    load = PrefixLoad(0, 0, FIRST * BLOCK, END * BLOCK, True, tuple(unclaimed), rng.choice((0.02, 1, 50)), True, True)
    race = Race(load, make_spec(block=BLOCK), lambda: now)
    race.begin_reading(Rate())
    head = [unclaimed.pop(0) for _ in range(rng.choice((0, 0, 15)))]  # as if it lay on this host
    race.written(race.claim(head))

    for _ in range(40):
        now += rng.random() / 10
        ref = unclaimed.pop(rng.choice((-1, -1, rng.randrange(len(unclaimed)))))
        claimed = race.claim([ref])
        is_cut_short = floor < END and not race.is_wanted(load.pages[-1])
        assert claimed == ({ref} if ref.block >= floor else set()) or (is_cut_short and not claimed)
        race.count_read(1)
        writing |= claimed
        written = {ref for ref in sorted(writing) if rng.random() < 0.3}
        race.written(written)
        writing -= written
        most = rng.randrange(1, 6)
        before, floor = floor, race.trim(most * BLOCK) // BLOCK
        assert before <= floor <= min(before + most, END, *(ref.block for ref in writing))

    assert not (writing and race.close())
    race.written(writing)
    if seed % 2:
        assert race.close()
        assert not race.claim(unclaimed)
    now += 1e6
    race.trim(END * BLOCK)
    assert not any(map(race.is_wanted, unclaimed))
