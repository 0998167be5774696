"""On Mooncake a salted page's key names its tenant, which the connector must pass on to find it."""

import pytest

from kvrelay.config.load import load_pool_settings
from kvrelay.connector import tenant_of
from kvrelay.pool.stores.mooncake.admin import MooncakeAdmin
from tests.engines.vllm.engines import BLOCK, assert_right, whole_blocks
from tests.support.models import random_prompt

PROMPT = random_prompt(200)
HIT = whole_blocks(PROMPT)


@pytest.mark.mooncake
def test_a_salt_is_hit_until_it_is_deleted(model, start_master, start_vllm):
    def check(*cases):
        for salt, cached in cases:
            assert_right(engine.generate(PROMPT, cache_salt=salt), llama, PROMPT, cached)
            engine.forget()

    llama, pool = model("llama"), {"pool": f"file://{start_master().pool}"}
    engine = start_vllm(llama, pool | {"segment_size": "16MiB"})
    check(("a", 0), ("b", 0), ("a", HIT))
    assert MooncakeAdmin(load_pool_settings(pool)).delete_tenant(tenant_of("a")).deleted_pages >= HIT // BLOCK
    check(("b", HIT), ("a", 0), ("a", HIT))
