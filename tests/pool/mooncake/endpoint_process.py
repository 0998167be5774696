"""`endpoint_process.py HOST [POOL]` starts a pool's member, or else a hand-off's transfer engine.

It prints "listening" as soon as Mooncake does, and waits for a line. Then it prints how the start ended.
"""

import errno
import os
import socket
import sys

from kvrelay.config.settings import CacheTransceiverConfig
from kvrelay.engine.handoff.mooncake import MooncakeTransport
from kvrelay.errors import ConfigError
from kvrelay.pool.config import MooncakeStoreConfig
from kvrelay.pool.stores.mooncake.client_config import render, wait_for_master
from kvrelay.pool.stores.mooncake.library import import_engine
from kvrelay.pool.stores.mooncake.member import Member


def refuse(*_):
    raise PermissionError(errno.EPERM, "Operation not permitted")


def pausing_after(call):
    def paused(*arguments):
        result = call(*arguments)
        if input("listening\n") == "old kernel":
            socket.socket.setsockopt = refuse
        return result

    return paused


def start(host, pool=None):
    if pool:
        Member._set_up = pausing_after(Member._set_up)
        config = MooncakeStoreConfig(pool=pool, segment_size=0, local_hostname=host)
        return Member(render(config, wait_for_master(config)))
    engine = import_engine().TransferEngine
    engine.initialize = pausing_after(engine.initialize)
    return MooncakeTransport(CacheTransceiverConfig(), host, None)


if __name__ == "__main__":
    own = socket.create_server(("", int(os.environ["OWN_PORT"])))
    try:
        endpoint = start(*sys.argv[1:])
        input("started\n")
    except ConfigError as error:
        input(f"{error}\n")
