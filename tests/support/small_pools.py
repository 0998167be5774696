"""A pool that a little traffic overflows."""

import time

import pytest

from kvrelay.core.retention import Retention, TokenRangeRetention
from kvrelay.pool.stores.mooncake.master import LEASE_MS
from kvrelay.system.sizes import MIB
from tests.support.engines import BLOCK
from tests.support.models import random_prompt, reference_tokens

POOL_PAGES = 120
"""About what a MiB holds."""


def keeping(blocks=None, duration_ms=600_000):
    return {"retention": Retention((TokenRangeRetention(0, blocks and blocks * BLOCK, 100, duration_ms),))}


def prompt_of(blocks, seed):
    return random_prompt(blocks * BLOCK + 1, seed)


@pytest.fixture(params=["folder", pytest.param("mooncake", marks=pytest.mark.mooncake)])
def small_pool(request, tmp_path, start_master):
    """Gives the settings of a new pool of one MiB."""

    def settings(name="pool", **more):
        if request.param == "folder":
            return {"kv_connector_config": {"folder_store": {"path": tmp_path / name, "max_size": MIB, **more}}}
        return {
            "pool": f"file://{start_master().pool}",
            "segment_size": MIB,
            "kv_connector_config": {"mooncake_store": more},
        }

    return settings


def pass_traffic(engine, times=3):
    if engine.worker._connection.host:
        time.sleep(LEASE_MS / 1000)  # or Mooncake would spare every page that was just used
    for seed in range(times * POOL_PAGES // 20):
        engine.generate(prompt_of(20, 1000 + seed), max_tokens=1)


def hit(engine, model, prompt):
    engine.engine.reset_cache()
    answer = engine.generate(prompt, max_tokens=2)
    assert answer.tokens == reference_tokens(model, prompt, 2)
    return answer.cached
