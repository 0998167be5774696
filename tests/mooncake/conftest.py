import pytest

from kvrelay.pool.mooncake.client_config import CONFIG_VARIABLE
from kvrelay.scheduler.pace import Pace
from tests.support.mooncake import Owner


@pytest.fixture(scope="module", autouse=True)
def no_inherited_config():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv(CONFIG_VARIABLE, raising=False)
        yield


@pytest.fixture(autouse=True)
def loading_beats_computing(monkeypatch):
    """A tiny model can outrun a load, and then the cached count would depend on timing."""
    monkeypatch.setattr(Pace, "seconds_for", lambda self, num_tokens: 1e6)


@pytest.fixture
def start_owner():
    owners = []

    def start(master):
        owners.append(Owner(master.pool))
        return owners[-1].wait_ready()

    yield start
    for owner in owners:
        owner.kill()
