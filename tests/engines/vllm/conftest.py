"""These tests drive real vLLM, so they run only in an environment that has it. `make test-engines` builds one."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib.util import find_spec

import pytest

from tests.engines.vllm.engines import ENVIRONMENT, Vllm
from tests.engines.vllm.models import save_model

collect_ignore_glob = [] if find_spec("vllm") else ["test_*.py"]


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.timeout(900))  # on a busy machine, importing vLLM takes minutes


@pytest.fixture(scope="session", autouse=True)
def quiet_and_local():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in ENVIRONMENT.items():
            patch.setenv(name, os.environ.get(name, value))
        yield


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Gives the folder of a tiny model of some architecture, made once."""
    return cache(lambda model_type: save_model(tmp_path_factory.mktemp(model_type), model_type))


@pytest.fixture
def start_vllm(start_master):
    """Depends on `start_master` only so that engines leave a pool before its master stops."""
    engines = []

    def start(model, pool=None, **settings):
        engines.append(Vllm(model, pool, **settings))
        return engines[-1]

    yield start
    with ThreadPoolExecutor() as threads:
        list(threads.map(Vllm.close, engines))


@pytest.fixture
def folder(tmp_path):
    return {"pool": f"dir://{tmp_path}/pool"}
