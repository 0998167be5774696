"""A quick batch of seeds, and proof that the simulator would notice the bugs that it exists for."""

from collections import Counter

import pytest

from kvrelay.core.hashing import BlockHashes
from kvrelay.engine.cache.manager import CacheManager
from kvrelay.engine.cache.snapshots import Snapshots
from kvrelay.engine.parallel import tensor_parallel
from kvrelay.engine.parallel.trims import Agreement
from kvrelay.engine.scheduler.handoffs import Handoffs
from kvrelay.engine.scheduler.images import Images
from kvrelay.engine.scheduler.loads import Loads, Resumption
from kvrelay.engine.scheduler.saves import Saves
from kvrelay.pool.layerwise import LayerwiseCopy
from tests.sim.scenario import simulate

SEEDS = range(200)


@pytest.mark.slow
def test_no_seed_violates_an_invariant():
    totals = sum(map(simulate, SEEDS), Counter())
    events = {"device_tokens", "loaded_tokens", "preemptions", "rejected", "shed", "trims", "loads_on_ranks"}
    events |= {"draft_tokens_accepted", "handoff_pages_received", "handoff_failures", "handoffs_expired"}
    events |= {"deleted_pages", "looked_up_tokens", "trims_on_ranks", "images", "open_ended_preemptions"}
    events |= {"tokens_from_pooled_snapshots", "hybrid_preemptions", "read_in_place", "superseded_snapshots"}
    events |= {"loaded_by_layer", *(f"spoiled_at_layer_{layer}" for layer in range(4))}
    assert events <= set(totals)
    assert totals["draft_tokens_accepted"] < totals["draft_tokens_proposed"]


def test_a_seed_replays_exactly():
    assert [simulate(seed) for seed in range(5)] == [simulate(seed) for seed in range(5)]


def publish_an_uncomputed_page(patch):
    publish = CacheManager.publish

    def publish_all_known(self, table, num_settled):
        allocated = table.num_blocks * self.spec.tokens_per_block
        return publish(self, table, min(len(table.content.tokens), allocated))

    patch.setattr(CacheManager, "publish", publish_all_known)
    return "published with wrong content|saved with other content"


def free_a_page_under_a_save(patch):
    take = Saves.take

    def take_and_let_go(self):
        saves = take(self)
        self.finish(save.save_id for save in saves)  # the books still balance, so only the bytes can tell
        return saves

    patch.setattr(Saves, "take", take_and_let_go)
    return "saved with other content"


def accept_a_stale_completion(patch):
    find = Loads.find
    patch.setattr(Loads, "find", lambda self, report: find(self, report) or next(iter(self._open.values()), None))
    return "published with wrong content|saved with other content|wrong answer"


def leave_the_next_token_out_of_a_drafts_key(patch):
    init = BlockHashes.__init__
    patch.setattr(BlockHashes, "__init__", lambda self, *arguments: init(self, *arguments[:-1]))
    return "published with wrong content|saved with other content|wrong answer"


def trust_one_rank_for_all(patch):
    patch.setattr(
        tensor_parallel,
        "_on_all_ranks",
        lambda reports: max(reports, key=lambda report: sum(map(len, report.arrived.values()))),
    )
    return "published with wrong content"


def take_over_what_only_one_rank_gave_up(patch):
    patch.setattr(Agreement, "_safe_floor", property(lambda self: max(self._floors)))
    return "the model has taken over"


def run_ahead_of_the_encoder(patch):
    patch.setattr(Images, "clip", lambda self, seq, num_tokens: num_tokens)
    return "a step lacks an image"


def let_go_of_pages_before_their_hand_off(patch):
    orders = Handoffs.orders

    def order_and_let_go(self, takes):
        given = orders(self, takes)
        self.finish(list(self.holds))
        return given

    patch.setattr(Handoffs, "orders", order_and_let_go)
    return "saved with other content"


def take_a_snapshot_from_the_middle_of_a_block(patch):
    settle = Snapshots.settle
    patch.setattr(Snapshots, "clip", lambda self, content, start, num_tokens: num_tokens)

    def settle_as_if_whole(self, table, num_settled):
        block = num_settled // self._size - 1
        if block not in table.states:
            table.states[block] = table.states[block + 1][:]
            for page in table.states[block]:
                self._allocator.hold(page)
        return settle(self, table, (block + 1) * self._size)

    patch.setattr(Snapshots, "settle", settle_as_if_whole)
    return "published with wrong content|saved with other content"


def read_a_layer_before_it_arrives(patch):
    wait_for = LayerwiseCopy.wait_for
    patch.setattr(LayerwiseCopy, "wait_for", lambda self, layer: wait_for(self, layer - 1))
    patch.setattr(LayerwiseCopy, "wait_for_all", lambda self: wait_for(self, 1000))
    return "published with wrong content|saved with other content|wrong answer"


def trust_the_check_of_a_copy_that_was_not_waited_for(patch):
    end = LayerwiseCopy.end
    patch.setattr(LayerwiseCopy, "end", lambda self: end(self) or True)
    return "published with wrong content|saved with other content|wrong answer"


def keep_a_step_whose_layers_failed(patch):
    resume = Resumption._resume

    def resume_as_if_whole(self, load, arrived, report):
        is_by_layer = load.reservation.request.is_alone and not load.reservation.is_async
        resume(self, load, list(load.owed()) if is_by_layer else arrived, report)

    patch.setattr(Resumption, "_resume", resume_as_if_whole)
    return "published with wrong content|saved with other content|wrong answer"


@pytest.mark.parametrize(
    "plant",
    [
        publish_an_uncomputed_page,
        free_a_page_under_a_save,
        accept_a_stale_completion,
        leave_the_next_token_out_of_a_drafts_key,
        trust_one_rank_for_all,
        take_over_what_only_one_rank_gave_up,
        run_ahead_of_the_encoder,
        let_go_of_pages_before_their_hand_off,
        take_a_snapshot_from_the_middle_of_a_block,
        read_a_layer_before_it_arrives,
        trust_the_check_of_a_copy_that_was_not_waited_for,
        keep_a_step_whose_layers_failed,
    ],
)
def test_a_planted_bug_is_caught(plant, monkeypatch):
    with pytest.raises(AssertionError, match=plant(monkeypatch)):
        for seed in SEEDS:
            simulate(seed)
