"""Lets a kernel start while the one before it still runs, on Hopper and later.

A decode step is hundreds of kernels of a few microseconds, so the gaps between them would be a tenth of it. A kernel
that is launched with `options` must wait in every program. Before that it may read only weights and the step's inputs.
"""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@cache
def is_hopper_or_later(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)


def options(device: torch.device) -> dict[str, Any]:
    return dict.fromkeys(("OVERLAP", "launch_pdl"), is_hopper_or_later(device))


@triton.jit
def start_next(OVERLAP: tl.constexpr):
    if OVERLAP:
        gdc_launch_dependents()


@triton.jit
def wait_for_previous(OVERLAP: tl.constexpr):
    if OVERLAP:
        gdc_wait()


@triton.jit
def take_turn(OVERLAP: tl.constexpr):
    """For a short kernel, behind which the next may as well be waiting."""
    start_next(OVERLAP)
    wait_for_previous(OVERLAP)
