"""The hand-off worker's own life, on the simulator's clock."""

import gc
import warnings

from kvrelay.core.tickets import TicketIssuer
from tests.sim.links import fake_signer
from tests.sim.world import World, make_spec


def test_a_release_that_is_cancelled_before_it_begins_leaves_no_coroutine_behind():
    gc.collect()  # so that whatever is found later was left by this test
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with World(make_spec()) as world:
            server = world.add_server(cache_transceiver_config={})
            server.engine.release_handoff(TicketIssuer(fake_signer(), [], 60).issue())
            server.step()
        del world, server
        gc.collect()
    assert [each.message for each in caught if issubclass(each.category, RuntimeWarning)] == []
