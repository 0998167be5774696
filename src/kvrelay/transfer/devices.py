"""Picks the mover for a device."""

from functools import partial

import torch

from kvrelay.config.sizes import GIB, MIB
from kvrelay.pool.connector import Device
from kvrelay.transfer import cpu


def pool_device(device: torch.device) -> Device:
    if device.type == "cpu":
        return Device(cpu.CpuMover, cpu.pin, auto_staging_bytes=128 * MIB)
    from kvrelay.transfer import cuda  # CPU builds of torch come without Triton

    return Device(cuda.CudaMover, partial(cuda.pin, device), auto_staging_bytes=GIB)
