from itertools import count

import pytest

from kvrelay.pool.mooncake.client_config import CONFIG_VARIABLE
from tests.mooncake.helpers import Prompt
from tests.support.mooncake import Owner
from tests.support.patience import be_patient


@pytest.fixture(scope="module", autouse=True)
def no_inherited_config():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv(CONFIG_VARIABLE, raising=False)
        yield


@pytest.fixture(scope="module", autouse=True)
def patience():
    """For a whole module, since its tests share engines."""
    with pytest.MonkeyPatch.context() as patch:
        be_patient(patch.setattr)
        yield


@pytest.fixture(autouse=True)
def own_prompts(request):
    Prompt.seeds = (f"{request.node.name} {number}" for number in count())


@pytest.fixture
def start_owner():
    owners = []

    def start(master):
        owners.append(Owner(master.pool))
        return owners[-1].wait_ready()

    yield start
    for owner in owners:
        owner.kill()
