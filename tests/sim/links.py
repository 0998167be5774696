"""What lies between ranks, and between servers."""

import asyncio
import os
from collections import deque
from contextlib import asynccontextmanager
from types import SimpleNamespace
from unittest import mock

from kvrelay.core.tickets import SECRET_VARIABLE, Endpoint, Signer
from kvrelay.engine.handoff.transport import Staged, TransportError
from tests.sim.fakes import GARBAGE


class FakeLink:
    """Messages are late by chance, unless they are waited for."""

    def __init__(self, rng, inbox, outbox):
        self._rng, self._inbox, self.send = rng, inbox, outbox.append

    @classmethod
    def pair(cls, rng):
        there, back = deque(), deque()
        return cls(rng, back, there), cls(rng, there, back)

    def receive(self, wait=0):
        count = len(self._inbox) if wait or self._rng.random() < 0.3 else self._rng.randint(0, len(self._inbox) // 2)
        return [self._inbox.popleft() for _ in range(count)]


class StandIn:
    """A follower's executor. Rank 0's does the work of all, so this only checks that the same plans arrive."""

    def __init__(self, executor, rank):
        self._plans, self._count, self._encoder = executor.plans, 0, executor.encoders[rank]

    def launch(self, plan):
        assert _without_draws(plan) == _without_draws(self._plans[self._count])
        self._encoder.check(plan, may_wait=True)
        self._count += 1
        return SimpleNamespace(result=lambda: None)


def _without_draws(plan):
    return [chunk._replace(draws=len(chunk.draws)) for chunk in plan.chunks], plan.copies


def fake_signer():
    with mock.patch.dict(os.environ, {SECRET_VARIABLE: "simulated"}):
        return Signer()


class FakeTransport:
    """As slow and as faulty as the world's store."""

    def __init__(self, world):
        self._world, self._holders = world, []

    async def listen(self, holder):
        self._holders.append(holder)
        return Endpoint("simulated", len(self._holders) - 1)

    @asynccontextmanager
    async def stage(self, sender, claim_id, keys):
        await self._travel()
        async with self._holders[sender.port].stage(claim_id, keys) as addresses:
            yield Staged("simulated", addresses)

    async def release(self, sender, claim_id):
        await self._travel()
        self._holders[sender.port].release(claim_id)

    def register(self, address, size):
        pass

    def read(self, peer, copies):
        world = self._world

        def arrive():
            for copy in copies[::2]:  # the others are the checksums, which a fake page has within it
                world.memory[copy.local][:] = world.memory[copy.remote]
                if world.store.fault(0.5):
                    world.memory[copy.local][0] = GARBAGE

        if world.store.fault():
            world.loop.call_later(world.rng.choice((0.001, 0.02, 1.0)), arrive)
            return False
        arrive()
        return True

    async def _travel(self):
        await asyncio.sleep(self._world.store.delay())
        if self._world.store.fault():
            raise TransportError("unreachable")
