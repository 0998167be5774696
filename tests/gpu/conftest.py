import gc

import pytest


@pytest.fixture(autouse=True)
def no_stale_graphs():
    """Only the collector frees an earlier engine's CUDA graphs, and a capture fails if it does so meanwhile."""
    gc.collect()
