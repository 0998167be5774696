import os
import shutil
import subprocess
from contextlib import ExitStack
from itertools import count

import pytest

from kvrelay.pool.stores.mooncake.client_config import CONFIG_VARIABLE
from tests.pool.mooncake.helpers import Prompt
from tests.support.hosts import two_hosts
from tests.support.mooncake import Owner


@pytest.fixture(scope="module", autouse=True)
def no_inherited_config():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv(CONFIG_VARIABLE, raising=False)
        yield


@pytest.fixture(autouse=True)
def own_prompts(request):
    Prompt.seeds = (f"{request.node.name} {number}" for number in count())


@pytest.fixture
def hosts():
    if os.geteuid():
        pytest.skip("network namespaces need root")
    give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
    if not (shutil.which("ip") and shutil.which("tc")):
        give_up("needs ip and tc, from iproute2")
    with ExitStack() as stack:
        try:
            pair = stack.enter_context(two_hosts())
            pair[0].limit_sending("1gbit")
        except subprocess.CalledProcessError as error:
            give_up(f"{' '.join(error.cmd)}: {error.stderr}")
        yield pair


@pytest.fixture
def start_owner():
    owners = []

    def start(master):
        owners.append(Owner(master.pool))
        return owners[-1].wait_ready()

    yield start
    for owner in owners:
        owner.kill()
