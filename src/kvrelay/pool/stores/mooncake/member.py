"""One process's membership of a Mooncake pool: its client, and the memory that it lends."""

import os
from pathlib import Path
from typing import Any

from kvrelay.errors import ConfigError
from kvrelay.pool.stores.mooncake.client_config import ClientConfig
from kvrelay.pool.stores.mooncake.ledger import Ledger, file_name
from kvrelay.pool.stores.mooncake.library import import_store, quieten
from kvrelay.pool.stores.mooncake.listeners import interface_of, listening_only_on
from kvrelay.pool.stores.mooncake.manifest import write_atomically
from kvrelay.pool.stores.mooncake.segments import SegmentExporter, lend

_never_closed: list[Any] = []
"""Destroying a client under a call crashes the process, and without a master it takes seconds. Exit frees these."""


class Member:
    def __init__(self, config: ClientConfig) -> None:
        self.config = config
        self.library = import_store()
        quieten()
        interface = interface_of(config.host)
        self.store = self.library.MooncakeDistributedStore()
        try:
            with listening_only_on(interface):
                self._set_up()
        except BaseException:
            del self.store  # which closes its ports, even while the error is kept
            raise
        size = config.global_segment_size
        self.segment = lend(self.library, self.store, size, config.protocol) if size else None
        self._exporter = SegmentExporter(config.master_server_address, self.segment) if self.segment else None
        self.ledger: Ledger | None = None

    def keep_record(self, run_dir: Path, **facts: object) -> None:
        config, segment = self.config, self.segment
        self.ledger = Ledger(
            run_dir,
            master_server_address=config.master_server_address,
            segment_name=config.local_hostname,
            endpoint=segment.endpoint if segment else "",
            segment_bytes=segment.size if segment else 0,
            **facts,
        )
        write_atomically(run_dir / file_name("mooncake", config.local_hostname), config)

    def close(self, *, in_use: bool) -> None:
        if self._exporter:
            self._exporter.close()
        if self.ledger:
            self.ledger.close()
        if in_use:
            _never_closed.append(self.store)
        else:
            self.store.close()  # unmounts, so that the master does not go on listing our pages
            if self.segment:
                os.close(self.segment.file)

    def _set_up(self) -> None:
        config = self.config
        options = {
            "local_hostname": config.local_hostname,
            "metadata_server": config.metadata_server,
            "global_segment_size": "0",  # the segment is our own shared memory, and is mounted afterwards
            "local_buffer_size": str(config.local_buffer_size),
            "protocol": config.protocol,
            "rdma_devices": config.device_name,
            "master_server_addr": config.master_server_address,
        }
        if (code := self.store.setup(options)) != 0:
            raise ConfigError(
                f"cannot join the Mooncake pool at {config.master_server_address} over {config.protocol} "
                f"(error {code}); KVRELAY_LOG_LEVEL=DEBUG shows Mooncake's own log"
            )
