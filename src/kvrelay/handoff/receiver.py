"""The generation server's side: takes this rank's heads of each page, from whichever ranks have them."""

import asyncio
import logging
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from kvrelay.connector import PATIENCE_SECONDS, LoadReport, PageRef
from kvrelay.connector.handoff import Take
from kvrelay.handoff.dock import Dock
from kvrelay.handoff.tickets import Claim, Endpoint
from kvrelay.handoff.wire import Copy, WireError
from kvrelay.pool.shards import overlapping, seed_from, spans
from kvrelay.pool.staging import Staging

log = logging.getLogger(__name__)

_LANES = 2
_BATCH_SECONDS = 5.0
_MAX_RELEASES = 64


@dataclass(slots=True)
class _Progress:
    claim: Claim
    batches: deque[Sequence[PageRef]]
    deadline: float
    arrived: list[PageRef] = field(default_factory=list)
    fault: str | None = None


class Receiver:
    def __init__(self, dock: Dock, bays: Staging) -> None:
        self._dock, self._bays = dock, bays
        self._releasing = asyncio.Semaphore(_MAX_RELEASES)

    async def take(self, take: Take) -> LoadReport:
        """Ends on time whatever happens, and says what arrived."""
        dock, pages = self._dock, take.load.pages
        batches = (pages[i : i + dock.pages_per_batch] for i in range(0, len(pages), dock.pages_per_batch))
        seconds = min(dock.timeout, PATIENCE_SECONDS / 2) + take.load.recompute_seconds
        progress = _Progress(dock.signer.claim(take.ticket), deque(batches), dock.background.loop.time() + seconds)
        if progress.claim.is_stale or dock.keys.total_heads % len(progress.claim.senders):
            progress.fault = "the ticket is too old, or is for another model"
        await asyncio.gather(*(self._lane(progress) for _ in range(_LANES)))
        dock.figures.add("handoff_pages_received", len(progress.arrived))
        if progress.fault:
            dock.figures.add("handoff_failures")
            log.warning(
                "request %d: the hand-off failed, so the rest is computed: %s", take.load.request_id, progress.fault
            )
        return take.load.report(progress.arrived)

    async def release(self, ticket: str) -> None:
        """If this fails, the sender's own deadline frees the pages."""
        claim = self._dock.signer.claim(ticket)
        for sender in () if claim.is_stale else claim.senders:
            with suppress(WireError, TimeoutError):
                async with asyncio.timeout(_BATCH_SECONDS), self._releasing:
                    await self._dock.wire.release(sender, claim.id)

    async def _lane(self, progress: _Progress) -> None:
        """Lanes overlap the sender's staging of one batch with the copy and the check of another."""
        try:
            while progress.batches and not progress.fault:
                await self._take_batch(progress.batches.popleft(), progress)
        except (WireError, TimeoutError) as error:
            progress.fault = str(error) or "no answer in time"
        except Exception as error:  # the load must still be reported, or it would hold its pages for ever
            log.exception("a hand-off failed")
            progress.fault = repr(error)

    async def _take_batch(self, refs: Sequence[PageRef], progress: _Progress) -> None:
        dock = self._dock
        async with asyncio.timeout_at(progress.deadline):
            [bay] = await self._bays.take(1)
        keys, cells = [dock.keys.whole(ref.group, ref.block_hash) for ref in refs], dock.cells(bay, len(refs))
        reads: list[asyncio.Future[bool]] = []
        try:
            async with asyncio.timeout_at(min(progress.deadline, dock.background.loop.time() + _BATCH_SECONDS)):
                senders = progress.claim.senders
                for rank, heads in overlapping(dock.keys.heads, len(senders), dock.keys.total_heads).items():
                    await self._read(senders[rank], heads, progress.claim, keys, cells, reads)
            await self._verify(refs, keys, cells, progress)
        finally:
            is_safe = all(
                read.done() and not read.cancelled() and read.exception() is None and read.result() for read in reads
            )
            (self._bays.give_back if is_safe else self._bays.set_aside)([bay])

    async def _read(
        self,
        sender: Endpoint,
        heads: range,
        claim: Claim,
        keys: list[str],
        cells: list[int],
        reads: list[asyncio.Future[bool]],
    ) -> None:
        dock = self._dock
        async with dock.wire.stage(sender, claim.id, keys) as (peer, addresses):
            if len(addresses) != len(cells):
                raise WireError("the context server does not hold these pages: too late, or another prompt or model")
            copies = [
                Copy(address + span.source, cell + span.target, span.size)
                for address, cell in zip(addresses, cells, strict=True)
                for span in spans(heads, dock.keys.heads, dock.spec.head_bytes)
            ]
            reads.append(dock.background.call_store(lambda: dock.wire.read(peer, copies)))
            if not await reads[-1]:
                raise WireError(f"the transfer from {peer} failed")

    async def _verify(self, refs: Sequence[PageRef], keys: list[str], cells: list[int], progress: _Progress) -> None:
        dock = self._dock
        seeds = [seed_from(key, dock.keys.heads.start) for key in keys]
        passed = await dock.background.copy(lambda: dock.mover.load([ref.page for ref in refs], seeds, cells))
        progress.arrived += [ref for ref, is_good in zip(refs, passed, strict=True) if is_good]
        if not all(passed):
            raise WireError("a page failed its check")
