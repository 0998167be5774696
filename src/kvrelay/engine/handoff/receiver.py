"""The generation server's side: takes this rank's heads of each page, from whichever ranks have them."""

import asyncio
import logging
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from kvrelay.connector import PATIENCE_SECONDS, LoadReport, PageRef
from kvrelay.core.tickets import Claim, Endpoint
from kvrelay.engine.handoff.orders import Take
from kvrelay.engine.handoff.transport import Copy, HandoffContext, Staged, TransportError
from kvrelay.pool.breaker import Breakers
from kvrelay.pool.counters import Counters
from kvrelay.pool.memory import Staging
from kvrelay.pool.shards import overlapping, seed_from, spans

log = logging.getLogger(__name__)

_LANES = 2
BATCH_SECONDS = 5.0
_MAX_RELEASES = 64


@dataclass(slots=True)
class _Progress:
    claim: Claim
    batches: deque[Sequence[PageRef]]
    deadline: float
    arrived: list[PageRef] = field(default_factory=list)
    fault: str | None = None


@dataclass(slots=True)
class _Batch:
    refs: Sequence[PageRef]
    keys: list[str]
    cells: list[int]
    may_be_written: bool = False
    """A read into its cells has begun, and has not ended well."""


class Receiver:
    def __init__(self, context: HandoffContext, buffers: Staging) -> None:
        self._context, self._buffers = context, buffers
        self._releasing = asyncio.Semaphore(_MAX_RELEASES)
        # So that a context server which has frozen keeps only some of the buffers, and only once.
        self._turns: WeakValueDictionary[Endpoint, asyncio.Semaphore] = WeakValueDictionary()
        self._breakers = Breakers(Counters(context.background.loop.time), context.background.loop.time)

    async def take(self, take: Take) -> LoadReport:
        """Ends on time whatever happens, and says what arrived."""
        context, pages = self._context, take.load.pages
        batches = (pages[i : i + context.pages_per_batch] for i in range(0, len(pages), context.pages_per_batch))
        seconds = min(context.timeout, PATIENCE_SECONDS / 2) + take.load.recompute_seconds
        progress = _Progress(
            context.signer.claim(take.ticket), deque(batches), context.background.loop.time() + seconds
        )
        if progress.claim.is_stale or not self._holders(progress.claim):
            progress.fault = "the ticket is too old, or is for another model"
        await asyncio.gather(*(self._lane(progress) for _ in range(_LANES)))
        context.counters.add("handoff_pages_received", len(progress.arrived))
        if progress.fault:
            context.counters.add("handoff_failures")
            log.warning(
                "request %d: the hand-off failed, so the rest is computed: %s", take.load.request_id, progress.fault
            )
        return take.load.report(progress.arrived)

    async def release(self, ticket: str) -> None:
        """If this fails, the sender's own deadline frees the pages."""
        claim = self._context.signer.claim(ticket)
        for sender in () if claim.is_stale else claim.senders:
            with suppress(TransportError, TimeoutError):
                async with asyncio.timeout(BATCH_SECONDS), self._releasing:
                    await self._context.transport.release(sender, claim.id)

    async def _lane(self, progress: _Progress) -> None:
        """Lanes overlap the sender's staging of one batch with the copy and the check of another."""
        turns = self._turns.setdefault(progress.claim.senders[0], asyncio.Semaphore(_LANES))
        try:
            while progress.batches and not progress.fault:
                refs = progress.batches.popleft()
                async with asyncio.timeout_at(progress.deadline):
                    await turns.acquire()
                try:
                    await self._take_batch(refs, progress)
                finally:
                    turns.release()
        except (TransportError, TimeoutError) as error:
            progress.fault = str(error) or "no answer in time"
        except Exception as error:  # the load must still be reported, or it would hold its pages for ever
            log.exception("a hand-off failed")
            progress.fault = repr(error)

    async def _take_batch(self, refs: Sequence[PageRef], progress: _Progress) -> None:
        context, server = self._context, "{}:{}".format(*progress.claim.senders[0])
        if not self._breakers.allows(server):
            raise TransportError(f"{server} has just failed to answer")
        async with asyncio.timeout_at(progress.deadline):
            [buffer] = await self._buffers.take(1)
        batch = _Batch(
            refs, [context.keys.whole(ref.group, ref.block_hash) for ref in refs], context.cells(buffer, len(refs))
        )
        given_up_at = context.background.loop.time() + BATCH_SECONDS
        try:
            async with asyncio.timeout_at(min(progress.deadline, given_up_at)):
                await self._fetch(batch, progress.claim)
            self._breakers.peer_answered(server)
            await self._verify(batch, progress)
        except TimeoutError:
            if given_up_at <= progress.deadline:
                self._breakers.peer_failed(server)
            raise
        finally:
            if batch.may_be_written:
                self._buffers.set_aside([buffer])
            else:
                context.background.start(context.recycle(self._buffers, buffer, len(refs)))

    def _holders(self, claim: Claim) -> dict[int, range]:
        """The senders that have our heads, and all the heads of each. There are none if it is another model."""
        keys, size = self._context.keys, len(claim.senders)
        shards = min(size, keys.total_heads)
        if size % shards or keys.total_heads % shards:
            return {}
        copies, wanted = size // shards, overlapping(keys.heads, shards, keys.total_heads)
        return {shard * copies + keys.rank % copies: heads for shard, heads in wanted.items()}

    async def _fetch(self, batch: _Batch, claim: Claim) -> None:
        for rank, heads in self._holders(claim).items():
            async with self._context.transport.stage(claim.senders[rank], claim.id, batch.keys) as staged:
                await self._read(batch, staged, heads)

    async def _read(self, batch: _Batch, staged: Staged, heads: range) -> None:
        context = self._context
        if len(staged.addresses) != len(batch.cells):
            raise TransportError("the context server does not hold these pages: too late, or another prompt or model")
        copies = [
            Copy(address + span.source, cell + span.target, span.size)
            for address, cell in zip(staged.addresses, batch.cells, strict=True)
            for span in spans(heads, context.keys.heads, context.spec.head_bytes)
        ]
        batch.may_be_written = True
        if not await context.background.call_store(lambda: context.transport.read(staged.peer, copies)):
            raise TransportError(f"the transfer from {staged.peer} failed")
        batch.may_be_written = False

    async def _verify(self, batch: _Batch, progress: _Progress) -> None:
        context = self._context
        seeds = [seed_from(key, context.keys.heads.start) for key in batch.keys]
        passed = await context.background.copy(lambda: context.mover.load(batch.refs, seeds, batch.cells))
        progress.arrived += [ref for ref, is_good in zip(batch.refs, passed, strict=True) if is_good]
        if not all(passed):
            raise TransportError("a page failed its check")
