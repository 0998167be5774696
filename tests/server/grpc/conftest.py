import pytest
from transformers import AutoTokenizer

from kvrelay.bench.cluster import Cluster
from kvrelay.checkpoint.files import resolve_model
from kvrelay.system.sizes import GIB
from tests.support.adapters import save_adapter
from tests.support.grpc_server import CONTEXT, GrpcServer
from tests.support.models import SMOL, save_tiny_model


@pytest.fixture(scope="session")
def tokenizer():
    return AutoTokenizer.from_pretrained(resolve_model(SMOL, weights=False))


@pytest.fixture(scope="session")
def model(tmp_path_factory, tokenizer):
    folder = save_tiny_model(
        tmp_path_factory.mktemp("grpc"), vocab_size=len(tokenizer), max_position_embeddings=CONTEXT
    )
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def adapter(tmp_path_factory, model):
    return save_adapter(tmp_path_factory.mktemp("adapter"), model)


@pytest.fixture(scope="session")
def cluster():
    with Cluster() as cluster:
        yield cluster


@pytest.fixture(scope="session")
def settings(cluster):
    return {"kv_cache_config": {"max_tokens": CONTEXT}, **cluster.start_pool("folder", GIB)}


@pytest.fixture(scope="session")
def server(cluster, model, adapter, settings):
    """Shared, so each test brings prompts of its own. It runs one request at a time, so one left running shows."""
    return GrpcServer(cluster, model, "--lora", f"7={adapter}", max_batch_size=1, **settings).wait_ready()
