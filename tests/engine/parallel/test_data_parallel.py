"""Owner 0 is in the test's process, and owner 1 is a process of its own."""

import threading

import pytest

from kvrelay.core.request import CachedTokens, Request
from kvrelay.core.sampling import SamplingParams
from kvrelay.engine.parallel.rank_chooser import RankChooser
from kvrelay.errors import ConfigError
from tests.engine.parallel.test_tensor_parallel import check, prompts_of
from tests.support.models import random_prompt, reference_tokens, save_tiny_model

TWO_OWNERS = {"tensor_parallel_size": 2, "enable_attention_dp": True}


@pytest.mark.parametrize(
    ("model_type", "pool"),
    [
        pytest.param("llama", "mooncake", marks=pytest.mark.mooncake),
        ("gpt_oss", "folder"),
        ("gemma3_text", "folder"),
    ],
    indirect=["pool"],
)
def test_two_owners_equal_transformers_and_share_pages_with_one_rank(model_type, pool, tiny_model, start_engine):
    model = tiny_model(model_type)
    two, one = start_engine(model, **TWO_OWNERS, max_num_tokens=37, overlap=True, **pool), start_engine(model, **pool)
    assert two.ready.kv_bytes_per_token == one.ready.kv_bytes_per_token
    assert two.ready.weight_bytes < one.ready.weight_bytes

    check(two, model, prompts_of(0), hits=False)
    by_owner_0 = two.own_metric("prompt_tokens_computed_total")
    assert 0 < by_owner_0 < two.metric("prompt_tokens_computed_total")
    two.engine.reset_cache()
    check(two, model, prompts_of(0), hits=True)  # three prompts in turn, so each now has the other owner
    assert two.own_metric("pool_pages_loaded_total") < two.metric("pool_pages_loaded_total")
    check(one, model, prompts_of(0), hits=True)

    check(one, model, prompts_of(1000), hits=False)
    check(two, model, prompts_of(1000), hits=True)
    assert two.metric("pages_in_use") == 0


def test_three_owners_divide_experts_whose_width_is_a_power_of_two(start_engine, tmp_path):
    """As with Mixtral's 14,336, a third of it is no whole number of the 16 bytes that torch wants in a row."""
    model = save_tiny_model(tmp_path / "model", "mixtral", intermediate_size=128)
    three = start_engine(model, tensor_parallel_size=3, enable_attention_dp=True, pool=tmp_path / "pool")
    check(three, model, prompts_of(0), hits=False)
    check(start_engine(model, pool=tmp_path / "pool"), model, prompts_of(0), hits=True)


def test_an_owner_whose_transfers_are_stuck_holds_nobody_up(gemma, start_engine, tmp_path):
    """The model has windows, so that it cannot simply take the stuck load over."""
    pooled, fresh = random_prompt(100), random_prompt(100, seed=1)
    start_engine(gemma, pool=tmp_path).generate(pooled)
    engine = start_engine(
        gemma, **TWO_OWNERS, pool=tmp_path, kv_connector_config={"folder_store": {"load_timeout_ms": 30000}}
    )
    store, thaw, stuck = engine.worker.client._store, threading.Event(), set()

    def freeze(name):
        call = getattr(store, name)
        setattr(store, name, lambda *arguments: (stuck.add(name), thaw.wait(60), call(*arguments))[-1])

    freeze("read")
    freeze("write")
    try:
        saving = engine.submit(fresh, conversation_id="on owner 0")
        parked = engine.submit(pooled, conversation_id="on owner 0")
        engine.run_until(lambda: saving.is_done and stuck == {"read", "write"})
        computed_by_owner_0 = engine.own_metric("prompt_tokens_computed_total")
        bystander = engine.submit(random_prompt(70, seed=2), max_tokens=40)
        engine.finish(bystander)

        assert bystander.tokens == reference_tokens(gemma, random_prompt(70, seed=2), 40)
        assert engine.own_metric("prompt_tokens_computed_total") == computed_by_owner_0
        assert not parked.tokens and engine.own_metric("pool_saves_pending") > 0
    finally:
        thaw.set()
    engine.finish(parked)
    assert (parked.tokens, parked.cached) == (reference_tokens(gemma, pooled), CachedTokens(pool=96))


def test_loads_that_would_block_all_owners_are_refused(llama, start_engine, tmp_path):
    with pytest.raises(ConfigError, match="needs async_load"):
        start_engine(llama, **TWO_OWNERS, pool=tmp_path, kv_connector_config={"folder_store": {"async_load": False}})


class Dealer:
    def __init__(self):
        self.choice, self._id = RankChooser(3, 4, blocks_per_owner=8), 0

    def __call__(self, prompt, ends=True, **fields):
        self._id += 1
        owner = self.choice.choose(Request(self._id, prompt, SamplingParams(), **fields))
        if ends:
            self.choice.end(self._id)
        return owner


def test_requests_go_where_their_prefix_or_their_conversation_is():
    deal = Dealer()
    assert [deal(random_prompt(9, seed), conversation_id=str(seed)) for seed in range(3)] == [0, 1, 2]
    assert deal([*random_prompt(9, 1), 5, 5]) == 1
    assert deal([7], conversation_id="0") == 0
    assert deal(random_prompt(9, 0), cache_salt="other", conversation_id="0") == 1
    assert deal([2**40]) == 2


def test_the_choices_of_a_hand_off_stay_together():
    deal = Dealer()
    assert {deal(random_prompt(9), ends=False, ticket="ticket") for _ in range(9)} == {0}


def test_a_hit_yields_to_load():
    deal = Dealer()
    assert [deal(random_prompt(9), ends=False) for _ in range(9)] == [0, 0, 0, 1, 1, 1, 2, 2, 2]
