"""A connector that keeps each page in a file. It shows the API, and has none of a pool's deadlines or checksums.

kv_connector_config:
  connector_module: file_connector        # with this folder on PYTHONPATH
  connector_scheduler_class: FileScheduler
  connector_worker_class: FileWorker
  connector_options: {folder: /tmp/pages}
"""

import os
from hashlib import sha256
from pathlib import Path

import torch

from kvrelay.connector import (
    ConnectorContext,
    ConnectorRequest,
    KvCacheConnectorScheduler,
    KvCacheConnectorWorker,
    KvCacheLayout,
    LoadReport,
    Offer,
    PageRef,
    SchedulerOutput,
)


def path_of(context: ConnectorContext, group: int, block_hash: bytes) -> Path:
    """The name must cover everything that shaped the bytes, or a hit can be wrong."""
    identity = f"{context.model_fingerprint} {context.spec} {group}".encode()
    return Path(context.options["folder"]) / sha256(identity + block_hash).hexdigest()


class FileScheduler(KvCacheConnectorScheduler):
    def reserve_prefix(self, request: ConnectorRequest, num_computed_tokens: int, reservation_id: int) -> Offer:
        def is_stored(group: int, block: int) -> bool:
            return path_of(self.context, group, request.block_hashes[block]).exists()

        return Offer(request.longest_prefix(is_stored) - num_computed_tokens)

    def release_prefix_reservation(self, request: ConnectorRequest, reservation_id: int, start: int, end: int) -> None:
        """Nothing deletes these files, so there was nothing to protect."""


class FileWorker(KvCacheConnectorWorker):
    def register_kv_cache_layout(self, layout: KvCacheLayout) -> None:
        self._pages: torch.Tensor = layout.region.tensor
        self._reports: list[LoadReport] = []
        self._saved: list[int] = []
        Path(self.context.options["folder"]).mkdir(parents=True, exist_ok=True)

    def start_load_kv(self, meta: SchedulerOutput) -> None:
        for load in meta.prefix_loads:
            self._reports.append(load.report([ref for ref in load.pages if self._read(ref)]))
        for save in meta.saves:
            self._write(save.ref)
            self._saved.append(save.save_id)

    def get_finished_prefix_loads(self) -> list[LoadReport]:
        reports, self._reports = self._reports, []
        return reports

    def get_finished(self) -> list[int]:
        saved, self._saved = self._saved, []
        return saved

    def _read(self, ref: PageRef) -> bool:
        try:
            data = bytearray(path_of(self.context, ref.group, ref.block_hash).read_bytes())
        except OSError:
            return False
        if len(data) != self.context.spec.page_bytes:
            return False
        self._pages[ref.page].copy_(torch.frombuffer(data, dtype=torch.uint8))
        return True

    def _write(self, ref: PageRef) -> None:
        path = path_of(self.context, ref.group, ref.block_hash)
        if not path.exists():
            temporary = path.with_suffix(f".{os.getpid()}")
            temporary.write_bytes(self._pages[ref.page].cpu().numpy().tobytes())
            temporary.rename(path)
