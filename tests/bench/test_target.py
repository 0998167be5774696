"""The settings of the servers that a benchmark starts."""

from dataclasses import replace
from pathlib import Path

import pytest

from kvrelay.bench.load.multiturn import policy_setups
from kvrelay.bench.target import ServerPlan, Target, TargetOptions
from kvrelay.errors import ConfigError
from kvrelay.system.sizes import GIB, parse_size


def target(**changes):
    options = {"model": "any", "config": None, "overrides": {}, "urls": [], "store": "mooncake", "seed": 0}
    options |= {"segment_size": "2GiB", "cache_tokens": None, "direct_reads": True}
    return Target(TargetOptions(**options | changes), cache_tokens=100, pool_tokens=0)


def test_a_file_tunes_the_pool_of_only_the_servers_that_have_one(tmp_path):
    (config := tmp_path / "config.yaml").write_text("kv_connector_config: {mooncake_store: {transfer_batch_size: 5}}")
    tuned = target(config=config, direct_reads=False)
    plans = ServerPlan("a"), ServerPlan("b", lends=False), ServerPlan("c", pooled=False)
    *pooled, alone = (tuned.settings_for(plan, {"pool": "file://pool.json"}, 2).kv_connector_config for plan in plans)
    stores = [(each.store.segment_size, each.store.transfer_batch_size, each.store.direct_reads) for each in pooled]
    assert stores == [(GIB, 5, False), (0, 5, False)]
    assert alone is None


def test_each_policy_gets_a_server_with_the_same_cache():
    caches = [target(cache_tokens=64).settings_for(*each.plans, {}, 0).kv_cache_config for each in policy_setups()]
    assert [each.block_reuse_config.policy for each in caches] == ["all_reusable", "per_request", "per_conversation"]
    assert {each.max_tokens for each in caches} == {64}


def test_a_folder_has_no_direct_reads_to_turn_off():
    with pytest.raises(ConfigError, match="--store mooncake"):
        target(store="folder", direct_reads=False)


def test_a_hybrid_gets_room_for_its_snapshots_and_for_the_state_of_each_stream():
    model = str(Path(__file__).parents[2] / "examples" / "qwen3.5-9b-shape")
    options = replace(target().options, model=model, segment_size=None)
    hybrid = Target(options, cache_tokens=1000, pool_tokens=1000, streams=3, requests=2)
    snapshot_tokens = 24 * (3 * 8192 + 32 * 128 * 128) * 4 // 32768

    settings = hybrid.settings_for(ServerPlan("any", pooled=False), {}, 0)
    assert settings.kv_cache_config.max_tokens >= 1000 + 2 * 2 * snapshot_tokens
    assert parse_size(hybrid.pool_description.split()[-1]) >= (1000 + 2 * 2 * snapshot_tokens) * 32768
