"""Tests of Triton kernels need a GPU. With TRITON_INTERPRET=1 their small cases run on a CPU."""

import os

import pytest
import torch

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cpu" if INTERPRETED else "cuda")
needs_triton = [] if INTERPRETED else [pytest.mark.gpu]


def error_of(got, expected):
    """The largest for any row, relative to that row's size."""
    got, expected = got.double(), expected.double()
    return ((got - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-9)).max().item()
