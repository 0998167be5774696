"""Copies by address, with and without CUDA's batches, and pinning."""

import mmap
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch

from kvrelay.pool.memory import HostMemory

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("one_by_one", [False, True])
@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("size", [1000, 3_000_008])
def test_pages_go_there_and_back_and_touch_nothing_else(one_by_one, pinned, size, monkeypatch):
    from kvrelay.pool.transfer import cuda  # it needs Triton, which CPU installs lack

    if one_by_one:
        monkeypatch.setattr(cuda, "_BATCHES_SINCE", 1000)
    sent = torch.randint(1, 256, (3, size), dtype=torch.uint8, pin_memory=pinned)
    back = torch.zeros((3, size), dtype=torch.uint8, pin_memory=pinned)
    pages, order, stream = torch.zeros((5, size + 24), dtype=torch.uint8, device="cuda"), [4, 0, 2], torch.cuda.Stream()
    on_device = [pages[page].data_ptr() for page in order]
    torch.cuda.synchronize()

    cuda.queue_copies(on_device, [row.data_ptr() for row in sent], size, stream)
    cuda.queue_copies([row.data_ptr() for row in back], on_device, size, stream)
    stream.synchronize()

    assert torch.equal(pages[order, :size].cpu(), sent)
    assert torch.equal(back, sent)
    assert pages.count_nonzero() == sent.numel()


def test_more_pieces_than_fit_in_a_batch_keep_their_own_sizes():
    from kvrelay.pool.transfer import cuda

    sent, stream = torch.randint(1, 256, (2500, 64), dtype=torch.uint8, pin_memory=True), torch.cuda.Stream()
    rows, sizes = torch.zeros_like(sent, device="cuda"), torch.randint(1, 65, (len(sent),))
    offsets = 64 * torch.arange(len(sent)).numpy()
    torch.cuda.synchronize()

    cuda.queue_copies(rows.data_ptr() + offsets, sent.data_ptr() + offsets, sizes.numpy(), stream)
    stream.synchronize()

    assert torch.equal(rows.cpu(), sent * (torch.arange(64) < sizes[:, None]))


def test_memory_is_pinned_and_let_go_while_the_engine_captures_a_graph():
    from kvrelay.pool.transfer import cuda

    host, count, graph = torch.ones(1 << 20, dtype=torch.uint8), torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    with ThreadPoolExecutor(1) as pools_thread:
        with torch.cuda.graph(graph):
            count += 1
            unpin = pools_thread.submit(cuda.pin, count.device, host.data_ptr(), host.nbytes).result()
        assert host.is_pinned()
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            count += 1
            pools_thread.submit(unpin).result()
    graph.replay()

    assert (count.item(), host.is_pinned()) == (1, False)


def test_pages_that_span_pieces_of_pinned_memory_arrive_in_turns():
    from kvrelay.pool.transfer import cuda

    size, device, mapping = 5_000_000, torch.device("cuda", 0), mmap.mmap(-1, 200_000_000)
    memory, offsets = HostMemory(mapping, partial(cuda.pin, device), is_serving=True), np.arange(0, len(mapping), size)
    mapping[:] = sent = np.random.default_rng(0).bytes(len(mapping))
    pages = torch.zeros(len(mapping), dtype=torch.uint8, device=device)
    torch.cuda.synchronize()

    cuda.Link(device).queue(pages.data_ptr() + offsets, memory.address + offsets, offsets * 0 + size).synchronize()

    assert pages.cpu().numpy().tobytes() == sent


def test_a_stage_may_have_no_pieces():
    """A load may lack only the groups whose layers come later."""
    from kvrelay.pool.transfer import cuda

    nothing = np.zeros(0, np.int64)
    end = cuda.Link(torch.device("cuda", 0)).queue(nothing, nothing, nothing, after=torch.cuda.current_stream())
    torch.cuda.synchronize()
    assert end.query()
