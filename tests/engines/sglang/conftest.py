import sys
from functools import cache
from unittest.mock import MagicMock

import pytest
import sglang  # noqa: F401
import torch

# No build of torchvision goes with the CPU's torch. SGLang imports it for images, and must see it missing at first.
for name in ("torchvision", "torchvision.io", "torchvision.transforms", "torchvision.transforms.functional"):
    sys.modules[name] = MagicMock()

from kvrelay.sglang import identity, storage, weight_updates  # noqa: E402
from tests.engines.sglang.caches import Cache  # noqa: E402
from tests.support.models import save_tiny_model  # noqa: E402
from tests.support.mooncake import Master  # noqa: E402

torch.set_num_threads(1)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    @cache
    def folder(model_type="llama", seed=0):
        return save_tiny_model(tmp_path_factory.mktemp(model_type) / "model", model_type, seed)

    return folder


@pytest.fixture
def master(tmp_path):
    master = Master(tmp_path)
    yield master.start()
    master.stop()


@pytest.fixture
def folder_pool(tmp_path):
    return {"pool": f"dir://{tmp_path}/pool"}


@pytest.fixture
def mooncake_pool(master):
    return {"pool": f"file://{master.pool}", "segment_size": "32MiB"}


@pytest.fixture(params=["folder_pool", "mooncake_pool"])
def pool(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(autouse=True)
def unwatched_weights(monkeypatch):
    """As in a new process."""
    monkeypatch.setattr(storage, "weight_updates", weight_updates.WeightUpdates())
    for owner, beginnings in weight_updates._WRITERS.items():
        for name in [name for name in vars(owner) if name.startswith(beginnings)]:
            monkeypatch.setattr(owner, name, getattr(owner, name))


@pytest.fixture
def start(tiny_model, monkeypatch):
    """All caches of a test live in this process, which is older than their models' files."""
    monkeypatch.setattr(identity, "_started_at", lambda: None)
    caches = []

    def start(pool, model=None, **options):
        caches.append(Cache(model or tiny_model(), pool, **options))
        return caches[-1]

    yield start
    for each in caches:
        each.close()
