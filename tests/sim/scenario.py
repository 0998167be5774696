"""One seed makes one scenario: a model's shape, two servers' settings, traffic and faults."""

import asyncio
import random
from collections import Counter
from dataclasses import replace
from functools import partial

from kvrelay.connector import PATIENCE_SECONDS
from kvrelay.core.request import Image
from kvrelay.core.retention import Retention, TokenRangeRetention
from kvrelay.core.steering import Steering
from tests.sim.fakes import VOCAB
from tests.sim.world import World, make_spec

_ROUNDS = 120
_CONTEXT = 64
"""Where an open-ended reply ends."""


def simulate(seed):
    """Raises AssertionError on a violation. Gives counts of what happened, to show that the scenario bites."""
    rng = random.Random(seed)
    races = rng.random() < 0.2  # by chance alone, few loads would be both slow and of a kind that the model can share
    spec = make_spec(rng.choice((1, 2, 4))) if races else _random_spec(rng, layers=1 + seed % 2 * 3)
    ranks, max_drafts = rng.choice((1, 2, 3) if races else (1, 1, 1, 2, 3)), rng.choice((0, 0, 0, 1, 3))
    if seed % 5 == 4:  # a hybrid model, which takes no draft head
        spec, max_drafts = spec.with_state(rng.randint(1, 3) * spec.head_bytes // 4), 0
    is_mapped = seed % 2 and not races
    store_pages = rng.choice((20, 1000)) * ranks
    if by_layer := is_mapped and seed % 4 == 1:  # by chance alone, few loads would meet all conditions for that
        ranks, store_pages = 1, 1000
    with World(spec, seed, store_pages, ranks, max_drafts, _CONTEXT, is_mapped) as world:
        loses_reports = rng.random() < 0.1
        transceiver = {"kv_transfer_timeout_ms": rng.choice((30, 500, 60000))} if rng.random() < 0.3 else None
        connectors = rng.choice((("pool", "pool"),) * 4 + (("pool", None), ("tiers", None), ("tiers", "tiers")))
        connectors = ("pool", "pool") if races or by_layer else connectors
        meddlers = [_Meddler(_random_server(world, rng, kind, transceiver), rng, loses_reports) for kind in connectors]
        world.servers[0].generate_all([world.prompt(28) for _ in range(4)], max_tokens=2)  # something to hit
        if world.servers[0].executor.loads:
            _hit_alone(world, rng)
        world.store.fault_rate = rng.choice((0, 0, 0.02, 0.05, 0.15))
        world.store.latency = rng.choice((0.0002, 0.0002, 0.0002, 0.005, 0.03))
        for server in world.servers if races else ():
            _slow_down_reads(server, rng)
        cancelled = _run_traffic(world, rng, hands_off=transceiver is not None)
        world.store.fault_rate = 0
        for meddler in meddlers:
            meddler.server.tick()  # for a refusal that is waiting
            meddler.server.drain()
            meddler.check_reservations()
        return sum((_judge(meddler, cancelled) for meddler in meddlers), Counter())


def _random_spec(rng, layers):
    def sliding():
        return rng.randint(2, 14), rng.choice((0, 0, 3))

    full = (None, 0)
    shapes = ([full], [full], [sliding()], [sliding(), full], [full, sliding(), sliding()])
    return make_spec(rng.choice((1, 2, 4, 4, 5)), rng.choice(shapes), layers)


def _random_server(world, rng, connector, transceiver):
    spec = world.spec
    return world.add_server(
        spec.blocks_for(rng.choice((32, 48, 48, 64, 200))) * len(spec.attention_groups) + 3 * len(spec.state_groups),
        connector=connector,
        spare=rng.choice((0, 0, 3)) if connector == "pool" else 0,
        overlap=rng.choice((0, 0.5, 1)),
        max_batch_size=rng.choice((1, 3, 16, 16)),
        max_num_tokens=rng.choice((3, 7, 16, 64)),
        enable_chunked_prefill=rng.random() < 0.85,
        cache_transceiver_config=transceiver,
        scheduler_config={
            "capacity_scheduler_policy": rng.choice(("max_utilization", "max_utilization", "guaranteed_no_evict")),
            "enable_prefix_aware_scheduling": rng.random() < 0.8,
        },
        cache={
            "enable_block_reuse": connector == "tiers" or rng.random() < 0.9,
            "block_reuse_config": {
                "policy": rng.choice(("all_reusable", "per_request", "per_conversation")),
                "max_num_turns": rng.randint(1, 2),
            },
        },
        pool={
            "role": rng.choice(("both",) * 6 + ("producer", "consumer")) if connector == "pool" else "both",
            "async_load": connector == "tiers" or rng.random() < 0.7,
            "transfer_batch_size": rng.choice((1, 3, 64)),
            "staging_buffer_bytes": rng.choice((2, 8, 64)) * spec.page_stride_bytes,
            "load_timeout_ms": rng.choice((40, 2000)),
        },
    )


def _slow_down_reads(server, rng):
    """Each rank's by its own amount."""
    now = server.world.loop.time()
    server.scheduler.estimator.record([range(1000)], now - rng.choice((1, 10)), now)
    for connector in server.connectors:
        client, seconds = connector.worker.client, rng.choice((0, 0.02, 0.1))
        client.read = partial(_read_slowly, client.read, seconds)
        connector.worker._loader._link_to("0").record(30, rng.choice((0, 30 * seconds)))


async def _read_slowly(read, seconds_a_page, peer, keys, *rest):
    await asyncio.sleep(seconds_a_page * len(keys))
    return await read(peer, keys, *rest)


def _hit_alone(world, rng):
    """In traffic, few hits would find their server idle, and so be loaded layer by layer."""
    server = world.servers[0]
    server.connector.worker._mover.fault_rate = 0.05
    for earlier in list(world.truths.values()):
        server.engine.reset_cache()
        server.generate(earlier.request.prompt[: rng.choice((9, 17, 28))], max_tokens=2)
    server.connector.worker._mover.fault_rate = 0


def _run_traffic(world, rng, hands_off):
    cancelled, open_requests, prefills = set(), [], []
    for _ in range(_ROUNDS):
        server = rng.choice(world.servers)
        for _ in range(rng.choice((1, 1, 4)) if rng.random() < 0.08 else 0):
            request = _random_request(world, rng)
            if hands_off and rng.random() < 0.7:
                prefills.append((server, server.submit(**request | {"max_tokens": 1}, hands_off=True), request))
                open_requests.append(prefills[-1][:2])
            else:
                open_requests.append((server, server.submit(**request)))
        for entry in [entry for entry in prefills if entry[1].ticket and rng.random() < 0.5]:
            prefills.remove(entry)
            open_requests += _pass_ticket_on(world, rng, *entry)
        if open_requests and rng.random() < 0.03:
            owner, answer = rng.choice(open_requests[-4:])
            owner.engine.abort(answer.id)
            cancelled.add(answer.id)
        if rng.random() < 0.015:
            server.engine.reset_cache()
        if rng.random() < 0.03:
            _steer(world, rng, server)
        server.tick(rng.choice((0.0005, 0.002, 0.02, 0.1)))
    return cancelled


def _steer(world, rng, server):
    """The fake store cannot delete, so a deletion takes from the device what requests and loads are counting on."""
    request = world.make_request(**_random_request(world, rng))
    action = rng.choice(("lookup", "delete", "delete"))
    server.engine.steer(replace(request, prompt=[]) if rng.random() < 0.3 else request, Steering(action))


def _pass_ticket_on(world, rng, context, prefill, request):
    """As a router does, or one that gives up, dies, or mixes its requests up."""
    [generation], fate = [server for server in world.servers if server is not context], rng.random()
    if fate < 0.1:
        context.engine.release_handoff(prefill.ticket)
    if fate < 0.2:
        return []
    request = _random_request(world, rng) if fate < 0.25 else request
    return [(generation, generation.submit(**request, ticket=prefill.ticket)) for _ in range(rng.choice((1, 1, 1, 2)))]


def _random_request(world, rng):
    """New, or the same again, or a branch off an earlier request, or its next turn."""
    prompt, fields = world.prompt(rng.randint(1, 24)), {"cache_salt": rng.choice((None, None, None, "s"))}
    fields["conversation_id"] = rng.choice((None, "a", "b", "c"))
    images = _random_images(rng, len(prompt)) if rng.random() < 0.25 else ()
    if world.truths and rng.random() < 0.75:
        earlier = rng.choice(list(world.truths.values()))
        cut = rng.choice((len(earlier.request.prompt), len(earlier.tokens), rng.randint(1, len(earlier.tokens))))
        prompt = earlier.tokens[: min(cut, 30)] + world.prompt(rng.choice((0, 1, 5)))
        images = tuple(image for image in earlier.request.images if image.end <= min(cut, 30))
        if rng.random() < 0.8:
            fields = {"cache_salt": earlier.request.cache_salt, "conversation_id": earlier.request.conversation_id}
    if rng.random() < 0.15:
        rule = TokenRangeRetention(0, rng.choice((None, 8)), rng.choice((0, 100)), rng.choice((None, 20)))
        fields["retention"] = Retention((rule,))
    stop = [rng.randrange(VOCAB)] if rng.random() < 0.3 else []
    options = {
        "max_tokens": rng.choice((1, 3, 10, 20, None)),
        "stop_token_ids": stop,
        "reads_history": rng.random() < 0.1,
    }
    return {"prompt": prompt, "images": images, **options, **fields}


def _random_images(rng, length):
    edges = sorted(rng.sample(range(length + 1), min(length + 1, rng.choice((2, 4, 20)))))
    return tuple(Image(*span, rng.choice((b"a", b"b")), b"") for span in zip(edges[::2], edges[1::2], strict=False))


def _judge(meddler, cancelled):
    server, loses_reports = meddler.server, meddler.loses_reports
    has_state = bool(server.world.spec.state_groups)
    counts = Counter(preemptions=server.metric("preemptions_total"), quarantined=len(server.quarantined))
    counts.update(rejected=server.metric("pool_pages_rejected_total"), shed=server.metric("pool_pages_shed_total"))
    counts.update(trims=server.trims, loads_on_ranks=bool(server.followers) * server.metric("pool_pages_loaded_total"))
    counts.update(superseded_snapshots=server.metric("pool_snapshots_superseded_total"))
    counts.update(read_in_place=server.metric("pool_pages_read_directly_total"))
    if server.executor.loads:
        counts.update(loaded_by_layer=server.metric("pool_pages_loaded_by_layer_total"))
        counts.update(
            {f"spoiled_at_layer_{n}": each for n, each in server.connector.worker._mover.stages_spoiled.items()}
        )
    counts.update(trims_on_ranks=bool(server.followers) * server.trims, images=len(server.executor.encoders[0].begun))
    counts.update(
        open_ended_preemptions=meddler.preempted.count(None), hybrid_preemptions=has_state * len(meddler.preempted)
    )
    for steered in server.engine.take_answers():
        counts.update(deleted_pages=steered.count, looked_up_tokens=steered.cached.pool)
    for name in (
        "draft_tokens_proposed",
        "draft_tokens_accepted",
        "handoff_pages_received",
        "handoff_failures",
        "handoffs_expired",
    ):
        counts[name] = server.metric(f"{name}_total")
    assert server.pool.num_held == 0, "pages are held at rest"
    has_lost_room = loses_reports or server.quarantined or meddler.has_lost_shared_pages
    if server.settings.cache_transceiver_config and not has_lost_room:
        may_preempt = server.settings.scheduler_config.capacity_scheduler_policy == "max_utilization"
        assert set(meddler.preempted) <= ({None} if may_preempt else set()), "a request lost the room for its reply"
    assert not server.executor.encoders[0].firsts, "embeddings are held at rest"
    assert not server.cache.retention.conversations._active, "a conversation is stuck"
    for answer in server.answers.values():
        truth = server.world.truths[answer.id]
        assert answer.tokens == truth.reply[: len(answer.tokens)], f"request {answer.id} got a wrong answer"
        if answer.failure:
            was_starved = loses_reports and "deadlock" in answer.failure.message
            assert answer.failure.kind == "invalid" or was_starved, answer.failure
            counts["deadlocked" if was_starved else "refused"] += 1
        elif answer.id not in cancelled:
            is_whole = answer.tokens == truth.reply or _has_filled_the_cache(server, truth.request, answer)
            assert is_whole and answer.finish_reason, f"request {answer.id} did not finish"
            assert 0 <= answer.cached.total < len(truth.request.prompt)
            counts.update(answered=1, device_tokens=answer.cached.device, loaded_tokens=answer.cached.pool)
            counts.update(tokens_from_pooled_snapshots=has_state * answer.cached.pool)
    return counts


def _has_filled_the_cache(server, request, answer):
    spec, length = server.world.spec, len(request.prompt) + len(answer.tokens)
    pages = sum(spec.peak_pages(group, length, chunk_tokens=1) for group in range(len(spec.groups)))
    return request.params.max_tokens is None and pages > server.pool.capacity


class _Meddler:
    """Sits between the engine and its connector. It repeats and loses reports, and keeps the books on reservations."""

    def __init__(self, server, rng, loses_reports):
        self.server, self._rng, self.loses_reports = server, rng, loses_reports
        self._reserved = {}
        self._delivered, self._withheld = [], []
        self.has_lost_shared_pages = False
        self.preempted = []
        """The `max_tokens` of each."""
        self._suspend, server.cache.suspend = server.cache.suspend, self.suspend
        resumption = server.scheduler.resumption
        self._match_afresh, resumption._match_afresh = resumption._match_afresh, self.match_afresh
        if seconds_per_token := rng.choice((0, 1e-4, 1e-2)):
            server.scheduler.estimator.record([range(1000)], -1000 * seconds_per_token, 0)
        if server.connector:
            half, worker = server.connector.scheduler, server.connector.worker
            for peer in "01":  # as if some links were known to be slow
                server.connectors[-1].worker._loader._link_to(peer).record(10, rng.choice((0, 0, 0.5)))
            self._reserve, self._reports = half.reserve_prefix, worker.get_finished_prefix_loads
            half.reserve_prefix, half.release_prefix_reservation = self.reserve, self.release
            worker.get_finished_prefix_loads = self.reports

    def reserve(self, request, start, reservation_id):
        assert reservation_id not in self._reserved, "a reservation id is used twice"
        offer = self._reserve(request, start, reservation_id)
        if offer and offer.num_tokens:
            self._reserved[reservation_id] = set(range(start, start + offer.num_tokens))
        return offer

    def release(self, request, reservation_id, start, end):
        assert self._reserved[reservation_id] >= set(range(start, end)), "tokens are released twice"
        self._reserved[reservation_id] -= set(range(start, end))

    def reports(self):
        now = self.server.world.loop.time()
        for report in self._reports():
            is_lost = self.loses_reports and self._rng.random() < 0.3
            self._withheld.append((now + 2 * PATIENCE_SECONDS if is_lost else now, report))
        due = [report for time, report in self._withheld if time <= now]
        self._withheld = [entry for entry in self._withheld if entry[0] > now]
        stale = self._rng.sample(self._delivered, 1) if self._delivered and self._rng.random() < 0.2 else []
        self._delivered += due
        self.server.quarantined.update(page for report in due for page in report.unsafe_pages)
        return stale + due

    def match_afresh(self, seq, loaded_tokens):
        """After a failed load, a request needs pages of its own for blocks that it was to share with others."""
        loading = {ref.page for load in self.server.scheduler.loads._open.values() for ref in load.pages}
        shared = {page for page in seq.table.tails_first() if self.server.pool.holders(page) > 1} - loading
        self._match_afresh(seq, loaded_tokens)
        self.has_lost_shared_pages |= not shared.issubset(seq.table.tails_first())

    def suspend(self, table, num_settled):
        self.preempted.append(table.content.request.params.max_tokens)
        self._suspend(table, num_settled)

    def check_reservations(self):
        assert not any(self._reserved.values()), "reserved tokens were never released"
        assert not (self.server.connector and self.server.connector.scheduler.lookups), "lookups are left over"
