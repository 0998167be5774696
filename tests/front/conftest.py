import pytest

from kvrelay.bench.cluster import Cluster
from kvrelay.config.sizes import GIB
from tests.support.models import SMOL, save_tiny_model
from tests.support.servers import start_server


def pytest_configure(config):
    # The OpenAI SDK says this at every use of /v1/completions.
    config.addinivalue_line("filterwarnings", "ignore:deprecated$:DeprecationWarning")


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Its context is so long that a request without `max_tokens` outlasts any test."""
    return save_tiny_model(tmp_path_factory.mktemp("long"), max_position_embeddings=131072)


@pytest.fixture(scope="session")
def shared_cluster():
    with Cluster() as cluster:
        yield cluster


@pytest.fixture(scope="session")
def pool(shared_cluster):
    return shared_cluster.start_pool("folder", GIB)


@pytest.fixture(scope="session")
def settings(pool):
    return {"dtype": "float32", "device": "cpu", "kv_cache_config": {"max_tokens": 131072}, **pool}


@pytest.fixture(scope="session")
def tiny(shared_cluster, model, settings):
    """Shared, so each test brings prompts of its own."""
    return start_server(shared_cluster, model, **settings).wait_ready()


@pytest.fixture(scope="module")
def smol():
    with Cluster() as cluster:
        yield start_server(cluster, SMOL, kv_cache_config={"max_tokens": 2048}).wait_ready()
