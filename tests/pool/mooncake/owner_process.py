"""`owner_process.py POOL SIZE` lends memory until SIGTERM. Once it is mounted, it prints its names."""

import signal
import sys
from pathlib import Path

from kvrelay.pool.config import MooncakeStoreConfig
from kvrelay.pool.stores.mooncake.client_config import render, wait_for_master
from kvrelay.pool.stores.mooncake.member import Member


def main(pool, size):
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    config = MooncakeStoreConfig(pool=pool, segment_size=size)
    member = Member(render(config, wait_for_master(config), inherit=False))
    memory = Path(f"/proc/self/fd/{member.segment.file}").readlink().name.split()[0]
    print(member.config.local_hostname, member.segment.endpoint, memory, flush=True)
    signal.sigwait([signal.SIGTERM])
    member.close(in_use=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
