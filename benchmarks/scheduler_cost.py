"""Time the scheduler itself, with no model."""

import gc
import random
import time
from functools import partial
from itertools import count, product
from statistics import median

from kvrelay.config.settings import Settings
from kvrelay.core.request import Request
from kvrelay.core.sampling import SamplingParams
from kvrelay.core.step import StepResult
from kvrelay.core.traits import ModelTraits
from kvrelay.engine.cache.manager import CacheManager
from kvrelay.engine.cache.pages import PageAllocator
from kvrelay.engine.cache.table import Content
from kvrelay.engine.scheduler.scheduler import Scheduler
from tests.sim.world import make_spec

TRAITS = ModelTraits(50_000, 1 << 20)
BLOCK = 32
STEPS = 4 * BLOCK
rng, ids = random.Random(0), count()


def full_scheduler(num_pages):
    """Every page is cached, so that each allocation evicts."""
    settings = Settings(model="none", max_batch_size=4096, max_num_tokens=1 << 18)
    allocator = PageAllocator(num_pages, time.monotonic)
    pages = [allocator.allocate() for _ in range(num_pages)]
    for page in pages:
        allocator.publish(page, (0, page.to_bytes(32)))
    allocator.release(pages)
    cache = CacheManager(make_spec(BLOCK), allocator, settings.kv_cache_config, time.monotonic)
    return Scheduler(settings, TRAITS, cache, None, time.monotonic), cache


def request(length, max_tokens):
    return Request(next(ids), rng.choices(range(50_000), k=length), SamplingParams(max_tokens=max_tokens))


def step(scheduler):
    plan, _ = scheduler.plan()
    scheduler.settle(StepResult([rng.randrange(50_000)] * len(plan.chunks)))
    scheduler.take_outputs()


def seconds(work):
    began = time.process_time()
    work()
    return time.process_time() - began


def decoding(num_requests, num_pages):
    scheduler, _ = full_scheduler(num_pages)
    for index in range(num_requests):
        scheduler.add(request(100 + index % BLOCK, 2 * STEPS))
    step(scheduler)
    return scheduler


def step_seconds(sizes):
    """The sizes take turns, so that a noisy machine slows them alike."""
    schedulers = [decoding(*size) for size in sizes]
    gc.collect()
    gc.freeze()  # as the engine does once it has started
    rounds = [[seconds(partial(step, scheduler)) for scheduler in schedulers] for _ in range(STEPS)]
    return [median(times) for times in zip(*rounds, strict=True)]


def hash_and_match_seconds(length):
    scheduler, cache = full_scheduler(1 << 15)
    long = request(length, 1)
    scheduler.add(long)
    step(scheduler)

    def hash_and_match():
        content = Content(long, BLOCK, TRAITS)
        assert cache.match(content, content.prefix.num_tokens) == length - BLOCK

    return median(seconds(hash_and_match) for _ in range(9))


def main(options, stack):
    sizes = list(product((256, 2560), (1 << 15, 1 << 19)))
    for (num_requests, num_pages), cost in zip(sizes, step_seconds(sizes), strict=True):
        each = f"{cost * 1e6 / num_requests:.1f} us a request"
        print(f"{num_requests:5} requests, {num_pages:6} pages: {cost * 1e3:5.1f} ms a step, {each}")
    print(f"hashing and matching 131,072 tokens: {hash_and_match_seconds(1 << 17) * 1e3:.1f} ms")
