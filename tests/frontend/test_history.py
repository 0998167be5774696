import random

from kvrelay.core.request import Image, Request
from kvrelay.core.sampling import SamplingParams
from kvrelay.frontend.history import History, Overlap, Turn


def turn(number, tokens, **fields):
    return Turn.of(Request(number, tokens, SamplingParams(), **fields))


def shared(ours, theirs):
    return next((i for i, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), min(len(ours), len(theirs)))


def test_the_nearest_turn_is_what_a_search_of_the_salts_own_would_find():
    rng, history, seen = random.Random(0), History(), {None: [[]], "a": [[]], "b": [[]]}
    for number in range(600):
        salt, tokens = rng.choice(list(seen)), rng.choices([1, 256, 257, 65537], k=rng.randint(1, 7))
        new = turn(number, tokens, cache_salt=salt, conversation_id=rng.choice([None, "x", "y"]))
        nearest = history.precedents(new).nearest
        assert (nearest.shared_tokens if nearest else 0) == max(shared(tokens, other) for other in seen[salt])
        history.add(new)
        seen[salt].append(tokens)


def test_the_oldest_are_forgotten_at_either_limit():
    for history in (History(max_turns=3), History(max_bytes=3 * len(turn(0, [0] * 10).content))):
        turns = [turn(number, [number] * 10, conversation_id=str(number)) for number in range(5)]
        for each in turns:
            history.add(each)
        assert [history.precedents(each) for each in turns] == [(None, None)] * 2 + [(Overlap(10, 10, True),) * 2] * 3


def test_a_growing_conversation_takes_one_place():
    history, other = History(max_turns=2), turn(0, [9], conversation_id="other")
    history.add(other)
    for number in range(1, 9):
        history.add(turn(number, list(range(number)), conversation_id="long"))
    assert history.precedents(other).last == Overlap(1, 1, True)


def test_images_with_the_same_placeholders_differ():
    history = History()
    turns = [turn(0, [5] * 9, images=(Image(3, 7, digest, b""),)) for digest in (b"a" * 32, b"b" * 32, None)]
    history.add(turns[0])
    assert [history.precedents(each).nearest.shared_tokens for each in turns] == [9, 3, 3]
