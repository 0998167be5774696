"""Keeps a busy machine from changing what is cached, and in which order.

An engine gives up a hit or a save that takes too long, and a tiny model outruns a load that pauses for a moment.
The simulator tests those rules on a clock of its own. On the real clock they are put out of reach.
"""

import time

from kvrelay.config.connector import PoolConfig
from kvrelay.handoff import mooncake_wire, receiver, sender
from kvrelay.pool import client, connector, saver, store_threads, tier_connector
from kvrelay.pool.mooncake import report_sources
from kvrelay.pool.stores import folder
from kvrelay.scheduler.pace import Pace
from tests.support.waiting import eventually

LONG_SECONDS = 30

_DEADLINES = [
    (connector, "_SLOW_INDEX_SECONDS"),
    (connector.PoolWorker, "shed_after_seconds"),
    (tier_connector.TierWorker, "shed_after_seconds"),
    (tier_connector.TierWorker, "own_write_seconds"),
    (saver, "_ROOM_SECONDS"),
    (folder, "_LOCK_SECONDS"),
    (report_sources, "MASTER_SECONDS"),
    (receiver, "BATCH_SECONDS"),
    (sender, "_LATE_HOLD_SECONDS"),
    (mooncake_wire, "_ASK_SECONDS"),
    (mooncake_wire, "_CONNECTION_SECONDS"),
]


def be_patient(assign):
    """`assign` is `setattr`, or one that can be undone."""
    for owner, name in _DEADLINES:
        assign(owner, name, LONG_SECONDS)
    assign(Pace, "seconds_for", lambda self, positions: 1e6)  # so waiting for the pool always beats computing
    assign(store_threads, "_LOWEST_PRIORITY", 0)  # on busy cores, a call that gave way would starve
    assign(client, "_BLAME_AFTER", 0)  # a call that hangs counts against the store, however late its thread began
    assign(client.StoreClient, "__init__", _with_a_longer_default_timeout(client.StoreClient.__init__))
    assign(connector.PoolScheduler, "reserve_prefix", _waiting_for_its_lookup(connector.PoolScheduler.reserve_prefix))


def _waiting_for_its_lookup(reserve):
    """So that requests are admitted in the order in which they came, and not in that in which their lookups end."""
    return lambda *arguments: eventually(lambda: reserve(*arguments), between=lambda: time.sleep(0.0005))


def _with_a_longer_default_timeout(init):
    def patient_init(self, *arguments):
        init(self, *arguments)
        if self.timeout == PoolConfig().load_timeout_ms / 1000:
            self.timeout = LONG_SECONDS

    return patient_init
