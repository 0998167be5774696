"""Host memory for what every step streams through, in huge pages, whose addresses are cheaper to translate."""

import numpy as np
import torch
from torch import Tensor

ALIGNMENT = 64


def empty_bytes(size: int) -> Tensor:
    """From NumPy, which asks Linux for huge pages where torch does not."""
    memory = np.empty(size + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    return torch.from_numpy(memory[start : start + size])
