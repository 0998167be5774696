"""A prefix that a request asks to keep, and a pool with a disk under it, on both stores."""

import pytest

from kvrelay.config.load import load_settings
from kvrelay.core.request import CachedTokens
from kvrelay.errors import ConfigError
from tests.support.engines import BLOCK
from tests.support.small_pools import hit, keeping, pass_traffic, prompt_of


def test_a_kept_prefix_survives_traffic_that_evicts_the_rest(small_pool, llama, start_engine):
    engine = start_engine(llama, **small_pool())
    saved, loaded, local, part, expired, plain = prompts = [prompt_of(8, seed) for seed in range(6)]
    engine.generate_all([loaded, plain], max_tokens=1)
    engine.engine.reset_cache()
    engine.generate(local, max_tokens=1)

    cached = [engine.generate(prompt, max_tokens=1, **keeping()).cached for prompt in (saved, loaded, local)]
    assert cached == [CachedTokens(), CachedTokens(pool=8 * BLOCK), CachedTokens(device=8 * BLOCK)]
    engine.generate(part, max_tokens=1, **keeping(blocks=3))
    engine.generate(expired, max_tokens=1, **keeping(duration_ms=1))
    pass_traffic(engine)

    assert [hit(engine, llama, prompt).pool // BLOCK for prompt in prompts] == [8, 8, 8, 3, 0, 0]


def test_kept_prefixes_leave_half_of_the_pool_to_others(small_pool, llama, start_engine):
    engine = start_engine(llama, **small_pool())
    kept = [prompt_of(20, seed) for seed in range(8)]
    for prompt in kept:
        engine.generate(prompt, max_tokens=1, **keeping())
    pass_traffic(engine, times=2)
    engine.generate(plain := prompt_of(30, 99), max_tokens=1)

    assert hit(engine, llama, plain) == CachedTokens(pool=30 * BLOCK)
    assert [hit(engine, llama, prompt).pool // BLOCK for prompt in (kept[-1], kept[-2], kept[0])] == [20, 20, 0]


def test_what_memory_evicts_hits_from_the_disk_and_outlives_the_memory(small_pool, llama, start_engine, tmp_path):
    engine, prompt = start_engine(llama, pool_disk=tmp_path / "disk", **small_pool()), prompt_of(8, 0)
    engine.generate(prompt, max_tokens=1)
    assert hit(engine, llama, prompt) == CachedTokens(pool=8 * BLOCK)
    pass_traffic(engine)
    assert hit(engine, llama, prompt) == CachedTokens(disk=8 * BLOCK)

    engine.close()
    restarted = start_engine(llama, pool_disk=tmp_path / "disk", **small_pool("emptied"))
    assert hit(restarted, llama, prompt) == CachedTokens(disk=8 * BLOCK)


def test_a_disk_that_fails_leaves_the_memory_working_and_warns_once(llama, start_engine, tmp_path, caplog):
    engine = start_engine(llama, pool=tmp_path / "pool", pool_disk=tmp_path / "disk")
    (tmp_path / "disk").rename(tmp_path / "aside")
    (tmp_path / "disk").touch()
    for prompt in (prompt_of(4, 0), prompt_of(4, 1)):
        engine.generate(prompt, max_tokens=1)
        assert hit(engine, llama, prompt) == CachedTokens(pool=4 * BLOCK)
    assert caplog.text.count("the pool's disk takes no pages") == 1


@pytest.mark.parametrize(
    ("given", "error"),
    [
        ({"pool_disk": "/disk"}, "disk_path needs a pool"),
        ({"pool": "/pool", "pool_disk": "/pool/"}, "the pool's own folder"),
        ({"kv_connector_config": {"folder_store": {"path": "/pool", "disk_max_size": "1GiB"}}}, "needs disk_path"),
    ],
)
def test_a_disk_that_makes_no_sense_is_refused(given, error):
    with pytest.raises(ConfigError, match=error):
        load_settings("model", **given)
