"""Picks the mover for a device and a layout."""

from functools import partial

import torch

from kvrelay.pool.memory import Device, Layout, PageMover, StridedLayout, no_pinning
from kvrelay.pool.transfer.cpu import CpuMover
from kvrelay.pool.transfer.strided import StridedCpuMover
from kvrelay.system.sizes import GIB, MIB


def pool_device(device: torch.device) -> Device:
    if device.type == "cpu":
        return Device(_cpu_mover, no_pinning, auto_staging_bytes=128 * MIB)
    from kvrelay.pool.transfer import cuda, strided_cuda  # CPU builds of torch come without Triton

    def mover(layout: Layout) -> PageMover:
        return strided_cuda.StridedCudaMover(layout) if isinstance(layout, StridedLayout) else cuda.CudaMover(layout)

    return Device(mover, partial(cuda.pin, device), GIB, is_host=False, least_piece_bytes=cuda.LEAST_PIECE_BYTES)


def _cpu_mover(layout: Layout) -> PageMover:
    return StridedCpuMover(layout) if isinstance(layout, StridedLayout) else CpuMover(layout)
