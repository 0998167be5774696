import gc
import os
from functools import cache
from pathlib import Path

import hypothesis
import pytest
import torch

from kvrelay.errors import ConfigError
from kvrelay.kernels import native
from kvrelay.pool.stores.mooncake.library import import_store
from tests.support.engines import LocalEngine
from tests.support.models import save_tiny_model
from tests.support.mooncake import Master

# As plug-ins, since a fixture that several conftest files imported would be made once for each of them.
pytest_plugins = [
    "tests.support.image_fixtures",
    "tests.support.kernel_fixtures",
    "tests.support.mapped",
    "tests.support.server_fixtures",
    "tests.support.small_pools",
    "tests.support.quick",
]

torch.set_num_threads(1)  # tiny models gain nothing from more, and servers under test need the other cores

hypothesis.settings.register_profile(
    "repeatable", derandomize=True, deadline=None, suppress_health_check=[hypothesis.HealthCheck.too_slow]
)
hypothesis.settings.load_profile("repeatable")


def pytest_collection_finish():
    gc.freeze()  # a full collection over torch's and transformers' objects would stop every thread for a moment


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("mooncake"):
        try:
            import_store()
        except ConfigError as error:
            (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(str(error))


@pytest.fixture(autouse=True)
def seeded_torch():
    torch.default_generator.manual_seed(0)


@pytest.fixture(autouse=True)
def no_stale_graphs(request):
    """Only the collector frees an earlier engine's CUDA graphs, and a capture fails if it does so meanwhile."""
    if request.node.get_closest_marker("gpu"):
        gc.collect()


@pytest.fixture(scope="session", autouse=True)
def helpers_importable_in_other_processes():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parent.parent), prepend=os.pathsep)
        yield


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Gives the folder of a tiny model of some architecture, made once."""

    @cache
    def folder(model_type="llama"):
        return save_tiny_model(tmp_path_factory.mktemp(model_type), model_type)

    return folder


@pytest.fixture
def llama(tiny_model):
    return tiny_model("llama")


@pytest.fixture
def gemma(tiny_model):
    """Two sliding layers and a full one, so three layer groups."""
    return tiny_model("gemma3_text")


@pytest.fixture(params=["c", "torch", pytest.param("triton", marks=pytest.mark.gpu)])
def any_kernels(request, monkeypatch):
    """The settings of an engine on each kind of kernel."""
    if request.param == "torch":
        monkeypatch.setattr(native, "library", lambda: None)
    elif request.param == "c" and native.library() is None:
        pytest.skip("needs AVX2 and a C compiler")
    return {"device": "cuda", "max_batch_size": 4, "max_num_tokens": 256} if request.param == "triton" else {}


@pytest.fixture
def start_master(tmp_path):
    masters = []

    def start(*flags, **options):
        masters.append(Master(tmp_path, *flags, **options))
        return masters[-1].start()

    yield start
    for master in masters:
        master.stop()


@pytest.fixture
def start_engine(start_master):
    """Depends on `start_master` only so that engines leave a pool before its master stops."""
    engines = []

    def start(model, **settings):
        engines.append(LocalEngine(model, **settings))
        return engines[-1]

    yield start
    for engine in engines:
        engine.close()


@pytest.fixture(params=["folder", pytest.param("mooncake", marks=pytest.mark.mooncake)])
def pool(request, tmp_path, start_master):
    """The settings that join a fresh pool, on each store."""
    if request.param == "folder":
        return {"pool": f"dir://{tmp_path}/pool"}
    return {"pool": f"file://{start_master().pool}", "segment_size": "32MiB"}
