"""Real servers that all tests share. Each starts when the first test asks for it."""

import pytest
from safetensors.torch import load_file, save_file

from kvrelay.bench.cluster import Cluster
from kvrelay.system.sizes import GIB
from tests.support.models import SMOL, save_tiny_model
from tests.support.servers import start_server
from tests.support.settings import waiting_pool
from tests.support.templates import HERMES, save_tokenizer


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Its context is so long that a request without `max_tokens` outlasts any test."""
    return save_tiny_model(tmp_path_factory.mktemp("long"), max_position_embeddings=131072)


@pytest.fixture(scope="session")
def shared_cluster():
    with Cluster() as cluster:
        yield cluster


@pytest.fixture(scope="session")
def settings(shared_cluster):
    """Those of `tiny`, for a server or an `LLM` that joins its pool."""
    pool = waiting_pool(shared_cluster.start_pool("folder", GIB))
    return {"dtype": "float32", "device": "cpu", "kv_cache_config": {"max_tokens": 131072}, **pool}


@pytest.fixture(scope="session")
def tiny(shared_cluster, model, settings):
    """Shared, so each test brings prompts of its own."""
    return start_server(shared_cluster, model, **settings).wait_ready()


@pytest.fixture(scope="session")
def smol(shared_cluster):
    return start_server(shared_cluster, SMOL, kv_cache_config={"max_tokens": 2048}).wait_ready()


@pytest.fixture(scope="session")
def agent_model(tmp_path_factory):
    """Random weights, with a template for tools and thought whose markers are tokens of their own.

    It ends its reply as soon as it may, so all that it writes was drawn from it by a grammar or by `ignore_eos`.
    """
    folder = save_tokenizer(tmp_path_factory.mktemp("agent"), HERMES, markers="added")
    save_tiny_model(folder, vocab_size=49160, hidden_size=32, max_position_embeddings=512)
    weights = load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][:, 0] = 100
    weights["lm_head.weight"][2, 0] = 10
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(scope="session")
def agent(agent_model):
    # It takes many tiny steps, in which more threads would only wait for each other.
    with Cluster(environment={"OMP_NUM_THREADS": "1"}) as cluster:
        yield start_server(cluster, agent_model, max_batch_size=16, max_queued_requests=160).wait_ready()
