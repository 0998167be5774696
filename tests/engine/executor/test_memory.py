"""How large the cache is made."""

import psutil
import pytest
import torch

from kvrelay.config.settings import KvCacheConfig
from kvrelay.core.layout import CacheSpec, LayerGroup
from kvrelay.engine.executor.memory import count_pages
from kvrelay.errors import ConfigError
from kvrelay.system.memory import memory_limit
from kvrelay.system.sizes import MIB

SPEC = CacheSpec((LayerGroup((0, 1, 2, 3)),), 32, 8, 128, "bfloat16")


@pytest.mark.parametrize("name", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_cache_gets_what_the_model_leaves_of_a_share_of_the_whole_memory(name):
    device = torch.device(name)

    def cache_bytes(share, sharers=1):
        return count_pages(KvCacheConfig(gpu_memory_utilization=share), SPEC, device, sharers) * SPEC.page_stride_bytes

    total = memory_limit() if name == "cpu" else torch.cuda.get_device_properties(0).total_memory
    weights = torch.ones(64 * MIB, dtype=torch.uint8, device=device)
    held = psutil.Process().memory_info().rss if name == "cpu" else torch.cuda.memory_reserved()
    share = (held + 200 * MIB) / total
    assert cache_bytes(share) == pytest.approx(200 * MIB, rel=0.1)
    assert cache_bytes(2 * share, sharers=2) == pytest.approx(200 * MIB, rel=0.1)
    with pytest.raises(ConfigError, match=r"gpu_memory_utilization .* the model already takes"):
        cache_bytes(weights.nbytes / 2 / total)
