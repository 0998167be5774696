"""How ranks agree on the part of a load that the model takes over."""

from kvrelay.connector import LoadReport
from kvrelay.engine.parallel.trims import Agreement

ENDED = LoadReport(0, {})


def after_a_round(*floors):
    asked = []
    agreement = Agreement(len(floors), lambda *question: asked.append(question))
    for rank, floor in enumerate(floors):
        assert agreement.trim(64) == 0
        agreement.hear_floor(rank, floor)
    return agreement, asked


def test_the_model_gets_the_highest_floor_once_every_rank_has_given_it_up():
    agreement, asked = after_a_round(16, 48)
    assert (agreement.trim(64), asked) == (0, [(0, 64), (48, 0)])
    for rank in (0, 1):
        agreement.hear_floor(rank, 48)
    assert agreement.trim(64) == 48


def test_a_rank_that_is_still_writing_holds_the_model_back():
    agreement, asked = after_a_round(16, 48)
    agreement.trim(64)
    agreement.hear_floor(0, 32)
    agreement.hear_floor(1, 48)
    assert [agreement.trim(64), agreement.trim(64), asked[-1]] == [32, 32, (48, 0)]


def test_a_rank_that_has_ended_holds_it_back_only_if_a_read_may_still_arrive():
    for unsafe_pages, expected in (((), 48), ([7], 16)):
        agreement, _ = after_a_round(16, 48)
        agreement.hear_end(0, LoadReport(0, {}, unsafe_pages=unsafe_pages))
        agreement.hear_end(1, ENDED)
        assert agreement.conclude(ENDED).trimmed_to == expected
