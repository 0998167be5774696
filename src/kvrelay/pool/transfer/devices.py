"""Picks the mover for a device and a layout."""

from collections.abc import Callable
from functools import partial

import torch

from kvrelay.connector import KvCacheLayout
from kvrelay.pool.memory import Device, Layout, PageMover, StridedLayout, no_pinning
from kvrelay.pool.transfer.cpu import CpuMover
from kvrelay.pool.transfer.strided import PageMajorMover, StridedMover
from kvrelay.system.sizes import GIB, MIB


def pool_device(device: torch.device) -> Device:
    if device.type == "cpu":
        return Device(partial(_mover, CpuMover), no_pinning, auto_staging_bytes=128 * MIB)
    from kvrelay.pool.transfer import cuda  # CPU builds of torch come without Triton

    return Device(partial(_mover, cuda.CudaMover), partial(cuda.pin, device), auto_staging_bytes=GIB, is_host=False)


def _mover(page_major: Callable[[KvCacheLayout], PageMajorMover], layout: Layout) -> PageMover:
    return StridedMover(layout, page_major) if isinstance(layout, StridedLayout) else page_major(layout)
