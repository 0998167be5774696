"""What is encoded and when, on the simulator's clock."""

import asyncio

import pytest

from kvrelay.core.request import CachedTokens, Image
from kvrelay.engine.scheduler.images import MAX_IMAGES
from tests.sim.fakes import IMAGE_TOKEN
from tests.sim.world import World, make_spec


@pytest.fixture
def world():
    with World(make_spec(block=4)) as world:
        yield world


def with_images(count, digest=b"a"):
    """Each has six placeholders, and two other tokens before it."""
    images = tuple(Image(8 * n + 2, 8 * n + 8, digest, b"") for n in range(count))
    return {"prompt": [0, 1, *[IMAGE_TOKEN] * 6] * count + [2], "images": images}


def test_only_what_a_hit_leaves_is_encoded(world):
    world.add_server(connector="pool").generate(**with_images(1), max_tokens=1)
    reader = world.add_server(connector="pool")
    answers = [reader.generate(**with_images(2)) for _ in range(2)]
    assert all(map(reader.is_right, answers))
    assert [answer.cached for answer in answers] == [CachedTokens(pool=8), CachedTokens(device=16)]
    assert reader.executor.encoders[0].begun == [(answers[0].id, 10, 0)]


@pytest.mark.parametrize(("seconds_a_placeholder", "cached"), [(0, 0), (10, 16)])
def test_a_slow_load_is_weighed_against_the_encoder_too(world, seconds_a_placeholder, cached):
    world.add_server(connector="pool").generate(**with_images(2))
    reader = world.add_server(connector="pool")
    reader.scheduler.estimator.record([range(1000)], -1, 0)
    reader.executor.encoders[0].seconds_for = lambda placeholders: placeholders * seconds_a_placeholder
    world.store.latency, client = 0.001, reader.connector.worker.client
    read = client.read

    async def read_slowly(*arguments):
        await asyncio.sleep(0.4)
        return await read(*arguments)

    client.read = read_slowly
    answer = reader.generate(**with_images(2))
    assert (reader.is_right(answer), answer.cached) == (True, CachedTokens(pool=cached))


def test_more_images_than_the_encoder_may_hold_are_each_encoded_once(world):
    server = world.add_server(pages=200, overlap=1)
    answers = [server.submit(**with_images(MAX_IMAGES + 3, digest)) for digest in (b"a", b"b", b"c")]
    server.finish(*answers)
    assert all(server.is_right(answer) and answer.cached.total <= 2 for answer in answers)
    assert len(server.executor.encoders[0].begun) == 3 * (MAX_IMAGES + 3)


def test_a_wait_for_the_encoder_is_no_deadlock(world):
    server = world.add_server(pages=8)
    server.executor.encoders[0].seconds = lambda: 30
    answers = [server.submit(**with_images(2), max_tokens=1), server.submit([3] * 3, max_tokens=29)]
    server.finish(*answers)
    assert all(map(server.is_right, answers))


def test_a_request_that_is_cancelled_leaves_nothing_with_the_encoder(world):
    server = world.add_server()
    [encoder] = server.executor.encoders
    encoder.seconds = lambda: 30
    answer = server.admit(server.submit(**with_images(2)))
    assert len(encoder.firsts) == 2
    server.engine.abort(answer.id)
    server.tick()
    assert not encoder.firsts
